"""A description of queued work that is equal for two spans if one CUDA graph could serve for both."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from tools.stand_in_cuda.memory import Block, block_of


class Trace:
    def __init__(self) -> None:
        self._launches: list[tuple[str, Hashable]] = []
        self._temporaries: dict[int, int] = {}  # by the block's number, its place in the order of creation

    @property
    def launches(self) -> tuple[tuple[str, Hashable], ...]:
        """The name and the arguments of each. It can be hashed."""
        return tuple(self._launches)

    def add_allocation(self, block: Block) -> None:
        self._temporaries[block.number] = len(self._temporaries)

    def add_launch(self, name: str, arguments: Any) -> None:
        self._launches.append((name, self._describe(arguments)))

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return (self._address(value), tuple(value.shape), value.stride(), str(value.dtype))
        if isinstance(value, dict):
            return tuple((name, self._describe(part)) for name, part in value.items())
        if isinstance(value, tuple | list):
            return tuple(map(self._describe, value))
        return repr(value)  # as a number, NaN would differ from itself

    def _address(self, tensor: Tensor) -> Hashable:
        block = block_of(tensor)
        if block is None:
            is_scalar = tensor.dim() == 0
            return ("scalar", repr(tensor.item())) if is_scalar else "pageable"
        if block.number in self._temporaries:
            return ("temporary", self._temporaries[block.number], tensor.storage_offset())
        return ("block", block.number, tensor.storage_offset())

"""Device memory and pinned memory: CPU storages with a mark."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MARK = "_stand_in_block"
_block_numbers = itertools.count()


class StreamId(NamedTuple):
    device: int
    number: int  # 0 for the device's default stream

    def __str__(self) -> str:
        return f"stream {self.number} of cuda:{self.device}"


class Use(NamedTuple):
    sequence: int  # the sanitizer's number for the launch
    name: str
    place: str


@dataclass(eq=False)
class Block:
    """One allocation."""

    size: int
    stream: StreamId | None  # on which it was allocated; None for pinned memory
    in_graph_pool: bool = False
    number: int = field(default_factory=lambda: next(_block_numbers))
    foreign_uses: dict[StreamId, Use] = field(default_factory=dict)  # the last on each other stream
    recorded_streams: set[StreamId] = field(default_factory=set)


class Region(NamedTuple):
    """Some bytes of a block."""

    block: Block
    start: int
    stop: int

    def overlaps(self, other: "Region") -> bool:
        return self.block is other.block and max(self.start, other.start) < min(self.stop, other.stop)


class _Mark:
    """Only its storage refers to it, so it dies when the memory is freed."""

    def __init__(self, block: Block, on_free: Callable[[Block], None]) -> None:
        self.block = block
        self._on_free = on_free

    def __del__(self) -> None:
        self._on_free(self.block)


def mark(tensor: Tensor, block: Block, on_free: Callable[[Block], None]) -> None:
    setattr(tensor.untyped_storage(), _MARK, _Mark(block, on_free))


def block_of(tensor: Tensor) -> Block | None:
    """Return None for ordinary host memory."""
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided:
            return None
        found = getattr(tensor.untyped_storage(), _MARK, None)
    return None if found is None else found.block


def device_of(tensor: Tensor) -> int | None:
    """Return the number of the tensor's GPU, or None if it is on the host."""
    block = block_of(tensor)
    return None if block is None or block.stream is None else block.stream.device


def is_pinned(tensor: Tensor) -> bool:
    block = block_of(tensor)
    return block is not None and block.stream is None


def region_of(tensor: Tensor) -> Region:
    """Return the bytes from the first element of a device or pinned tensor to its last."""
    block = block_of(tensor)
    assert block is not None
    first = int(tensor.storage_offset())
    span = 0
    if tensor.numel():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Region(block, first * tensor.itemsize, (first + span) * tensor.itemsize)


def fill_bytes(storage: torch.UntypedStorage, byte: int) -> None:
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).fill_(byte)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dictionaries."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def replace_each(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of nested tuples, lists and dictionaries in which each value of that kind is replaced."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {name: replace_each(part, kind, replace) for name, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [replace_each(part, kind, replace) for part in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*parts) if is_named_tuple else type(value)(parts)
    return value

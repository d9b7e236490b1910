"""The work that a CUDA graph records."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tools.stand_in_cuda.memory import StreamId, block_of, replace_each
from tools.stand_in_cuda.places import calling_place


class Address:
    """Where a tensor lay. Like the pointer in a real graph, it does not keep the memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self) -> Tensor:
        """Raises ReferenceError if the memory has been freed."""
        storage = self._storage()
        if storage is None:
            raise ReferenceError
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


@dataclass(frozen=True)
class Node:
    name: str
    run: Callable[..., Any]  # it takes a stream, and then the arguments
    arguments: tuple[Any, ...]  # with an Address for each tensor
    place: str


class Capture:
    """A capture begins on one stream. Another one joins it by waiting for one of its events."""

    def __init__(self, origin: StreamId, error_mode: str) -> None:
        self.origin = origin
        self.nodes: list[Node] = []
        self.storages: list[torch.UntypedStorage] = []  # allocated during the capture
        self.follows: dict[StreamId, set[int]] = {origin: set()}  # for each stream, the nodes that it comes after
        self.has_failed = False
        self._thread = threading.get_ident()
        self._error_mode = error_mode

    def add(self, stream: StreamId, name: str, run: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.follows[stream].add(len(self.nodes))
        self.nodes.append(Node(name, run, replace_each(arguments, Tensor, _as_recorded), calling_place()))

    def forbids_syncs_in_this_thread(self) -> bool:
        if self._error_mode == "thread_local":
            return threading.get_ident() == self._thread
        return self._error_mode == "global"


def _as_recorded(tensor: Tensor) -> Address | Tensor:
    is_host_scalar = block_of(tensor) is None
    return tensor.clone() if is_host_scalar else Address(tensor)  # a launch takes such a scalar by value

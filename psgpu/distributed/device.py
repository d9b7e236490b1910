"""Moving data to and from the device that a worker computes on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from psgpu.errors import InputError

_ALIGNMENT = 256


class Device:
    """The CPU, where nothing has to move."""

    room: int | None = None  # bytes left for pass caches, if that is limited

    def __init__(self, device: torch.device) -> None:
        self.torch, self._module = device, torch.get_device_module(device)
        self.streams = {name: self._module.Stream() for name in ("compute", "copy", "callbacks")}

    def stage(self, item: Any) -> Any:
        """Make tuples of host tensors ready for `upload`. Any thread may call it."""
        return item

    def upload(self, staged: Iterable[Any]) -> Iterator[Any]:
        """Each item with its tensors on the device."""
        return iter(staged)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host, without waiting. Any thread may call the result to get the copies.

        The tensors must not change afterwards.
        """
        return lambda: tensors

    def on(self, stream: str) -> Any:
        return self._module.stream(self.streams[stream])

    def wait_for(self, stream: str) -> None:
        """Order later work on the compute stream after that stream's. The host does not wait."""
        self.streams["compute"].wait_stream(self.streams[stream])

    def measure_room(self, share: float) -> None:
        """Call it once the model has taken its memory. `share` is this worker's part of the device."""


class _Staged(NamedTuple):
    """A tree's tensors in one buffer, so that they travel in one copy."""

    buffer: Tensor
    leaves: list[Any]  # a tensor's place is held by (start, stop, dtype, shape)
    tree: pytree.TreeSpec


class CopyingDevice(Device):
    """A device with memory of its own: a GPU, or the CPU standing in for one.

    While the compute stream runs step N, the copy stream brings step N+1 from pinned memory. Only the
    thread that made this object queues work. Others allocate pinned memory and wait for events.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        if self._cuda:
            torch.cuda.set_device(device)
            torch.cuda.reset_peak_memory_stats(device)  # with --workers 0 the process has a past
        super().__init__(device)
        if self._cuda:
            torch.cuda.set_stream(self.streams["compute"])

    def stage(self, item: Any) -> _Staged:
        leaves, tree = pytree.tree_flatten(item)
        places, size = list(leaves), 0
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                places[i] = (size, size + leaf.nbytes, leaf.dtype, leaf.shape)
                size += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
        buffer = self._host_empty((size,), torch.uint8)
        for leaf, place in zip(leaves, places, strict=True):
            if isinstance(leaf, Tensor):
                _view(buffer, place).copy_(leaf)
        return _Staged(buffer, places, tree)

    def upload(self, staged: Iterable[_Staged]) -> Iterator[Any]:
        flying: deque[tuple[_Staged, Any]] = deque()
        for item in staged:
            with self.on("copy"):
                # torch keeps a pinned buffer out of use until the copies from it have run.
                copy = item.buffer.to(self.torch, non_blocking=True, copy=True)
            flying.append((item._replace(buffer=copy), self._copied()))
            if len(flying) > 1:
                yield self._land(*flying.popleft())
        while flying:
            yield self._land(*flying.popleft())

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        copies = [self._host_empty(tensor.shape, tensor.dtype) for tensor in tensors]
        self.streams["copy"].wait_stream(self.streams["compute"])
        with self.on("copy"):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
                self._keep(tensor, "copy")
        copied = self._copied()

        def result() -> Sequence[Tensor]:
            copied.synchronize()
            return copies

        return result

    def measure_room(self, share: float) -> None:
        if self._cuda:
            free, total = torch.cuda.mem_get_info()
            allowed = min(free + torch.cuda.memory_reserved(), int(share * total))
            self.room = allowed - torch.cuda.max_memory_allocated()

    def _land(self, item: _Staged, copied: Any) -> Any:
        copied.wait(self.streams["compute"])
        self._keep(item.buffer, "compute")
        leaves = [_view(item.buffer, leaf) if isinstance(leaf, tuple) else leaf for leaf in item.leaves]
        return pytree.tree_unflatten(leaves, item.tree)

    def _copied(self) -> Any:
        event = self._module.Event()
        event.record(self.streams["copy"])
        return event

    def _keep(self, tensor: Tensor, stream: str) -> None:
        """Keep the memory from being reused before that stream is done with it."""
        if self._cuda:
            tensor.record_stream(self.streams[stream])

    def _host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._cuda:
            return torch.empty(shape, dtype=dtype)
        with torch.cuda.device(self.torch):  # a new thread would otherwise start a context on GPU 0
            return torch.empty(shape, dtype=dtype, pin_memory=True)


def _view(buffer: Tensor, place: Any) -> Tensor:
    start, stop, dtype, shape = place
    return buffer[start:stop].view(dtype).view(shape)


def check_room(room: int | None, cache_bytes: int, samples: int, batch_size: int) -> None:
    """Refuse a pass whose rows cannot stand beside the previous pass's and the copy of those they share."""
    needed = 3 * cache_bytes
    if room is not None and needed > room:
        # Distinct keys grow more slowly than samples, though in click logs faster than their square root.
        size = int(samples * (0.9 * max(room, 0) / needed) ** 2) // batch_size * batch_size
        advice = f"--pass-size {size}" if size else f"--pass-size {batch_size} with a smaller --batch-size"
        raise InputError(
            f"a pass of {samples:,} samples needs {needed / 2**30:.2f} GiB of GPU memory on one worker, "
            f"and {max(room, 0) / 2**30:.2f} GiB is free. Use {advice}, or more GPUs."
        )

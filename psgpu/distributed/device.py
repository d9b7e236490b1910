"""Moving data to and from the device that a worker computes on."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from psgpu.errors import InputError
from psgpu.table.layout import empty_rows

# Steps run on "compute", transfers on "copy", and the work that follows a collective on "callbacks".
StreamName = Literal["compute", "copy", "callbacks"]
_ALIGNMENT = 256  # bytes; that of CUDA's own allocations


class Device:
    """The CPU, where nothing has to move.

    An *item* is a tensor, or tuples and lists nested to any depth that hold tensors among other things.
    """

    room: int | None = None  # bytes left for the rows of passes, if that is limited

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self._module = torch.get_device_module(device)
        self.streams = {name: self._module.Stream() for name in ("compute", "copy", "callbacks")}

    def stage(self, item: Any) -> Any:
        """Make an item of host tensors ready for `upload`. Any thread may call it."""
        return item

    def upload(self, staged: Iterable[Any]) -> Iterator[Any]:
        """Yield each item with its tensors on the device."""
        return iter(staged)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host, without waiting. Any thread may call the result to get the copies.

        The tensors must not change afterwards.
        """
        return lambda: tensors

    def empty_rows(self, count: int, words: int) -> Tensor:
        """Return uninitialised rows on the device."""
        if self.torch.type == "cpu":
            return torch.from_numpy(empty_rows(count, words))  # NumPy asks for huge pages, and torch does not
        return torch.empty((count, words), dtype=torch.float32, device=self.torch)

    def on(self, stream: StreamName) -> Any:
        """Return a context in which work is queued on that stream."""
        return self._module.stream(self.streams[stream])

    def wait_for(self, stream: StreamName) -> None:
        """Order later work on the compute stream after that stream's. The host does not wait."""
        self.streams["compute"].wait_stream(self.streams[stream])

    def measure_room(self, share: float) -> None:
        """Set `room`, once the model has taken its memory. `share` is this worker's part of the device."""

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the device and its compute stream are the current ones."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class _Span:
    """Where a tensor's bytes lie in a buffer."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class _Staged:
    """An item whose tensors lie in one buffer, so that they travel in one copy."""

    buffer: Tensor
    outline: Any  # the item, with a _Span in place of each tensor


@dataclass(frozen=True)
class _Upload:
    buffer: Tensor  # on the device
    outline: Any
    copied: Any  # an event on the copy stream


class CopyingDevice(Device):
    """A device with memory of its own: a GPU, or the CPU standing in for one.

    While the compute stream runs step N, the copy stream brings step N+1 from pinned memory. Only the
    thread that made this object queues work. Others allocate pinned memory and wait for events.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        if self._cuda:
            torch.cuda.set_device(device)
            torch.cuda.reset_peak_memory_stats(device)  # with --workers 0, the caller may have used the GPU before
        super().__init__(device)
        if self._cuda:
            torch.cuda.set_stream(self.streams["compute"])

    def stage(self, item: Any) -> _Staged:
        placed: list[tuple[Tensor, _Span]] = []
        size = 0

        def place(tensor: Tensor) -> _Span:
            nonlocal size
            span = _Span(size, size + tensor.nbytes, tensor.dtype, tensor.shape)
            placed.append((tensor, span))
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
            return span

        outline = _replace_each(item, Tensor, place)
        buffer = self._host_empty((size,), torch.uint8)
        for tensor, span in placed:
            span.view(buffer).copy_(tensor)
        return _Staged(buffer, outline)

    def upload(self, staged: Iterable[_Staged]) -> Iterator[Any]:
        uploads: deque[_Upload] = deque()
        for item in staged:
            with self.on("copy"):
                # torch keeps a pinned buffer out of use until the copies from it have run.
                buffer = item.buffer.to(self.torch, non_blocking=True, copy=True)
            uploads.append(_Upload(buffer, item.outline, self._record_copies()))
            if len(uploads) > 1:
                yield self._finish_upload(uploads.popleft())
        while uploads:
            yield self._finish_upload(uploads.popleft())

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        copies = [self._host_empty(tensor.shape, tensor.dtype) for tensor in tensors]
        self.streams["copy"].wait_stream(self.streams["compute"])
        with self.on("copy"):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
                self._keep_for(tensor, "copy")
        copied = self._record_copies()

        def result() -> Sequence[Tensor]:
            copied.synchronize()
            return copies

        return result

    def measure_room(self, share: float) -> None:
        if self._cuda:
            free, total = torch.cuda.mem_get_info()
            allowed = min(free + torch.cuda.memory_reserved(), int(share * total))
            self.room = allowed - torch.cuda.max_memory_allocated()

    def _finish_upload(self, upload: _Upload) -> Any:
        """Return the item, for use on the compute stream."""
        upload.copied.wait(self.streams["compute"])
        self._keep_for(upload.buffer, "compute")
        return _replace_each(upload.outline, _Span, lambda span: span.view(upload.buffer))

    def _record_copies(self) -> Any:
        """Return an event that marks the end of the copies queued so far."""
        event = self._module.Event()
        event.record(self.streams["copy"])
        return event

    def _keep_for(self, tensor: Tensor, stream: StreamName) -> None:
        """Keep the memory from being reused before that stream is done with it."""
        if self._cuda:
            tensor.record_stream(self.streams[stream])

    def _host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._cuda:
            return torch.empty(shape, dtype=dtype)
        with torch.cuda.device(self.torch):  # a new thread would otherwise start a context on GPU 0
            return torch.empty(shape, dtype=dtype, pin_memory=True)


def _replace_each(item: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of nested tuples and lists in which each value of that kind is replaced."""
    if isinstance(item, kind):
        return replace(item)
    if not isinstance(item, tuple | list):
        return item
    parts = [_replace_each(part, kind, replace) for part in item]
    is_named_tuple = hasattr(item, "_fields")
    return type(item)(*parts) if is_named_tuple else type(item)(parts)


def check_room(room: int | None, cache_bytes: int, samples: int, batch_size: int) -> None:
    """Raise if a pass's rows do not fit beside the previous pass's and a copy of those that are written back."""
    needed = 3 * cache_bytes
    if room is None or needed <= room:
        return
    free = max(room, 0)
    # Distinct keys grow more slowly than samples, though in click logs faster than their square root.
    fitting_samples = int(samples * (0.9 * free / needed) ** 2)
    size = fitting_samples // batch_size * batch_size
    advice = f"--pass-size {size}" if size else f"--pass-size {batch_size} with a smaller --batch-size"
    raise InputError(
        f"a pass of {samples:,} samples needs {needed / 2**30:.2f} GiB of GPU memory on one worker, "
        f"and {free / 2**30:.2f} GiB is free. Use {advice}, or more GPUs."
    )

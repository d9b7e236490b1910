"""A GPU: its streams, and the copies to and from it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.device import Device, Fetch, Item, StreamName
from psgpu.distributed.pinned_ring import Bytes, PinnedRing
from psgpu.native.threads import ONE_THREAD, Threads


class CudaDevice(Device):
    """While the compute stream trains on pass N, the feed stream takes in N+1 and the fetch stream sends results back.

    Each of the three has threads of its own, which wait only for their own stream.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        with torch.cuda.device(device):
            torch.cuda.reset_peak_memory_stats(device)  # with --workers 0, the caller may have used the GPU before
            self._streams = {name: torch.cuda.Stream() for name in get_args(StreamName)}
            self._ring = PinnedRing(device)

    def upload(self, array: NDArray[Any], threads: Threads = ONE_THREAD) -> Tensor:
        return self.upload_joined([array.reshape(-1)], threads).view(array.shape)

    def upload_joined(self, arrays: Sequence[NDArray[Any]], threads: Threads) -> Tensor:
        dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
        tensor = torch.empty(sum(map(len, arrays)), dtype=dtype, device=self.torch)
        self._ring.upload([_array_bytes(array) for array in arrays], _tensor_bytes(tensor), threads)
        return tensor

    @contextlib.contextmanager
    def filling(self, tensor: Tensor, threads: Threads) -> Iterator[NDArray[Any]]:
        array = _array_like(tensor)
        yield array
        self._ring.upload([_array_bytes(array)], _tensor_bytes(tensor), threads)

    def download(self, tensor: Tensor, threads: Threads = ONE_THREAD) -> NDArray[Any]:
        array = _array_like(tensor)
        self._ring.download(_tensor_bytes(tensor.contiguous()), _array_bytes(array), threads)
        return array

    def fetch(self, tensors: Sequence[Tensor]) -> Fetch:
        computed = self._work_so_far()

        def download(threads: Threads) -> list[NDArray[Any]]:
            with self.on("fetch"):
                computed.synchronize()  # if the stream waited instead, other threads' downloads would too
                self._keep_for_current_stream(tensors)
                return [self.download(tensor, threads) for tensor in tensors]

        return download

    def hand_over(self, item: Item) -> Callable[[], Item]:
        made = self._work_so_far()

        def take() -> Item:
            made.wait(torch.cuda.current_stream(self.torch))
            self._keep_for_current_stream(item)
            return item

        return take

    def empty_rows(self, count: int, words: int) -> Tensor:
        return torch.empty((count, words), dtype=torch.float32, device=self.torch)

    @contextlib.contextmanager
    def on(self, stream: StreamName) -> Iterator[None]:
        # Without the first context, a new thread would start CUDA on GPU 0 as well.
        with torch.cuda.device(self.torch), torch.cuda.stream(self._streams[stream]):
            yield

    def wait_for(self, stream: StreamName) -> None:
        torch.cuda.current_stream(self.torch).wait_stream(self._streams[stream])

    def measure_room(self, share: float) -> None:
        free, total = torch.cuda.mem_get_info()
        allowed = min(free + torch.cuda.memory_reserved(), int(share * total))
        self.room = allowed - torch.cuda.max_memory_allocated()

    def _work_so_far(self) -> torch.cuda.Event:
        """Return an event that marks the end of what is queued on the current stream."""
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.torch))
        return event

    def _keep_for_current_stream(self, item: object) -> None:
        """Keep the memory of the item's tensors from being reused before this stream is done with it."""
        if isinstance(item, Tensor):
            item.record_stream(torch.cuda.current_stream(self.torch))
        elif isinstance(item, tuple | list):
            for part in item:
                self._keep_for_current_stream(part)


def open_device(name: str) -> Device:
    """`name` is "cpu", or a GPU's as in "cuda:0"."""
    device = torch.device(name)
    return CudaDevice(device) if device.type == "cuda" else Device(device)


def _array_like(tensor: Tensor) -> NDArray[Any]:
    return np.empty(tensor.shape, torch.empty(0, dtype=tensor.dtype).numpy().dtype)


def _array_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _tensor_bytes(tensor: Tensor) -> Tensor:
    """The tensor is contiguous. One with at most one element may still have any strides, which `view` refuses."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

"""A fixed number of pinned buffers, through which all large copies to and from a GPU go.

The GPU copies at full speed, and beside its kernels, only from and to pinned memory. Pinning is slow and takes the
pages from the system, so it is done once, whatever the size of a pass.
"""

import bisect
import contextlib
import itertools
import queue
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.native.threads import Threads

Bytes = NDArray[np.uint8]

BUFFERS = 32  # two for each of the most reader threads: one is being filled while the GPU empties the other
BUFFER_BYTES = 2 << 20


class _Buffer:
    def __init__(self, pinned: Tensor) -> None:
        self.tensor = pinned
        self.array: Bytes = pinned.numpy()
        self.copied = torch.cuda.Event(blocking=True)  # the end of its last copy. A thread that waits for it sleeps


class PinnedRing:
    """Safe from any thread. Tensors are flat bytes on the GPU, and copies are queued on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()  # oldest first
        for pinned in torch.empty((BUFFERS, BUFFER_BYTES), dtype=torch.uint8, pin_memory=True):
            self._free.put(_Buffer(pinned))

    def upload(self, parts: Sequence[Bytes], target: Tensor, threads: Threads) -> None:
        """Copy the parts one after another. When it returns, they have been read, and the copies are queued."""
        stream = torch.cuda.current_stream(self._device)
        part_starts = list(itertools.accumulate(map(len, parts), initial=0))

        def upload_chunk(start: int) -> None:
            chunk = target[start : start + BUFFER_BYTES]
            with self._buffer(stream) as buffer:
                _fill(buffer.array[: len(chunk)], parts, part_starts, start)
                chunk.copy_(buffer.tensor[: len(chunk)], non_blocking=True)
                buffer.copied.record(stream)

        threads.map(upload_chunk, range(0, len(target), BUFFER_BYTES))

    def download(self, source: Tensor, target: Bytes, threads: Threads) -> None:
        """It returns when the target is filled."""
        stream = torch.cuda.current_stream(self._device)

        def download_chunk(start: int) -> None:
            chunk = source[start : start + BUFFER_BYTES]
            with self._buffer(stream) as buffer:
                buffer.tensor[: len(chunk)].copy_(chunk, non_blocking=True)
                buffer.copied.record(stream)
                buffer.copied.synchronize()
                target[start : start + len(chunk)] = buffer.array[: len(chunk)]

        threads.map(download_chunk, range(0, len(source), BUFFER_BYTES))

    @contextlib.contextmanager
    def _buffer(self, stream: torch.cuda.Stream) -> Iterator[_Buffer]:
        """Lend a buffer that the GPU is done with, and make the stream current."""
        buffer = self._free.get()
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                buffer.copied.synchronize()
                yield buffer
        finally:
            self._free.put(buffer)


def _fill(out: Bytes, parts: Sequence[Bytes], part_starts: Sequence[int], start: int) -> None:
    """Fill `out` with the bytes from `start` on of the joined parts."""
    part = bisect.bisect_right(part_starts, start) - 1
    filled = 0
    while filled < len(out):
        first = start + filled - part_starts[part]
        piece = parts[part][first : first + len(out) - filled]
        out[filled : filled + len(piece)] = piece
        filled += len(piece)
        part += 1

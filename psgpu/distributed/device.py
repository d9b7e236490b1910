"""The device that a worker computes on, as the rest of psgpu sees it. This class is the CPU, where nothing moves."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.errors import InputError
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import empty_rows

# Steps run on "compute", and the next pass is prepared on "feed". Results go to the host on "fetch", and the work
# that follows a collective runs on "callbacks".
StreamName = Literal["compute", "feed", "fetch", "callbacks"]
Fetch = Callable[[Threads], list[NDArray[Any]]]
Item = TypeVar("Item")


class Device:
    """Any thread may move data, in the order of its current stream. The `threads` share the host's part of that.

    On the CPU, the result of a move is the same memory. So neither side may change while the other is in use.
    """

    room: int | None = None  # bytes left for passes, if that is limited

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def upload(self, array: NDArray[Any], threads: Threads = ONE_THREAD) -> Tensor:
        return torch.from_numpy(array)

    def upload_joined(self, arrays: Sequence[NDArray[Any]], threads: Threads) -> Tensor:
        """Return one or more flat arrays of one dtype as a single tensor."""
        return torch.from_numpy(np.concatenate(arrays))

    @contextlib.contextmanager
    def filling(self, tensor: Tensor, threads: Threads) -> Iterator[NDArray[Any]]:
        """Give an array to fill. After the block, the contiguous tensor has its content."""
        yield tensor.numpy()

    def download(self, tensor: Tensor, threads: Threads = ONE_THREAD) -> NDArray[Any]:
        """Wait for the tensor's values, and return them."""
        return tensor.numpy()

    def fetch(self, tensors: Sequence[Tensor]) -> Fetch:
        """Return a function with which another thread downloads the tensors, so that this one does not wait.

        They must not change afterwards.
        """
        return lambda threads: [tensor.numpy() for tensor in tensors]

    def hand_over(self, item: Item) -> Callable[[], Item]:
        """Return a function that gives the item to another stream, once this one's work so far is done.

        The item is a tensor, or tuples and lists nested to any depth that hold tensors among other things.
        """
        return lambda: item

    def empty_rows(self, count: int, words: int) -> Tensor:
        """Return uninitialised rows on the device."""
        return torch.from_numpy(empty_rows(count, words))  # NumPy asks for huge pages, and torch does not

    def on(self, stream: StreamName) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the calling thread queues its work on that stream of this device."""
        return contextlib.nullcontext()

    def wait_for(self, stream: StreamName) -> None:
        """Order later work on the current stream after that stream's. The host does not wait."""

    def measure_room(self, share: float) -> None:
        """Set `room`, once the model has taken its memory. `share` is this worker's part of the device."""


def check_room(room: int, *, pass_bytes: int, step_bytes: int, samples: int, batch_size: int) -> None:
    """Raise if a pass of that many samples and one of its steps need more of the device than there is room for."""
    needed = pass_bytes + step_bytes
    if needed <= room:
        return
    free = max(room, 0)
    left_for_pass = max(free - step_bytes, 0)  # a smaller pass does not make its steps smaller
    # Distinct keys grow more slowly than samples, though in click logs faster than their square root.
    fitting_samples = int(samples * (0.9 * left_for_pass / max(pass_bytes, 1)) ** 2)
    size = fitting_samples // batch_size * batch_size
    advice = f"--pass-size {size}" if size else f"--pass-size {batch_size} with a smaller --batch-size"
    raise InputError(
        f"a pass of {samples:,} samples needs {needed / 2**30:.2f} GiB of GPU memory on one worker, "
        f"and {free / 2**30:.2f} GiB is free. Use {advice}, or more GPUs."
    )

"""Collectives among worker processes. In a group of one they do nothing."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.graphs import between_graphs
from psgpu.distributed.local_links import MOST_MEMBERS, LocalLinks
from psgpu.distributed.value_codec import decode, encode
from psgpu.errors import JobError, PeerError

Value = TypeVar("Value")

# NCCL and gloo lack these integers, and differ on the sum of two bools.
_TRAVEL_AS_INT64 = (torch.bool, torch.int16, torch.uint16, torch.uint32, torch.uint64)


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor itself, or a copy in int64 if its type cannot be sent or added. Copying back restores it."""
    return tensor.long() if tensor.dtype in _TRAVEL_AS_INT64 else tensor


def lost_peer(cause: Exception | str) -> PeerError:
    first_line = str(cause).partition("\n")[0]
    return PeerError(f"lost touch with another worker: {first_line}")


@contextlib.contextmanager
def reaching_peers() -> Iterator[None]:
    """Put this around communication alone: gloo reports a dead or late peer as a plain RuntimeError."""
    try:
        yield
    except (JobError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise lost_peer(error) from error
    except OSError as error:  # of the local links
        raise lost_peer(error.strerror or error) from error


class Group:
    """A process group. Only one thread may use it, and every member makes the same calls in the same order.

    A call raises PeerError if a member has died, or does not arrive in time.
    """

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self._links: LocalLinks | None = None

    def link_locally(self, prefix: str, timeout: float) -> None:
        """Let host memory be exchanged over Unix sockets, if all members give the same prefix for their paths."""
        if 1 < self.size <= MOST_MEMBERS and len(set(self.gather_objects(prefix))) == 1:
            with reaching_peers():
                self._links = LocalLinks(prefix, self.rank, self.size, lambda: self.gather_integers([0]), timeout)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace the tensor's values by their sums over the members, and return it."""
        if self.size > 1:
            between_graphs(lambda: self._in_place(dist.all_reduce, tensor))
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Replace the tensor's values by the first member's."""
        if self.size > 1:
            self._in_place(partial(dist.broadcast, group_src=0), tensor)

    def _in_place(self, collective: Callable[..., Any], tensor: Tensor) -> None:
        travelling = widened(tensor)
        with reaching_peers():
            collective(travelling, group=self.process_group)
        if travelling is not tensor:
            tensor.copy_(travelling)

    def send(self, tensor: Tensor, to: int) -> None:
        with reaching_peers():
            dist.send(tensor, group_dst=to, group=self.process_group)

    def receive(self, tensor: Tensor, source: int) -> None:
        with reaching_peers():
            dist.recv(tensor, group_src=source, group=self.process_group)

    def gather_objects(self, own: Value) -> list[Value]:
        """Return every member's value. `value_codec.encode` says which values can travel."""
        if self.size == 1:
            return [own]
        encoded = encode(own)
        sizes = [size for (size,) in self.gather_integers([len(encoded)])]
        everyone = [_padded(b"", max(sizes)) for _ in sizes]
        with reaching_peers():
            dist.all_gather(everyone, _padded(encoded, max(sizes)), group=self.process_group)
        return [
            own if member == self.rank else decode(everyone[member].numpy().data[:size])
            for member, size in enumerate(sizes)
        ]

    def broadcast_object(self, own: Any) -> Any:
        """Return the first member's value."""
        if self.size == 1:
            return own
        encoded = encode(own) if self.rank == 0 else b""
        size = torch.tensor([len(encoded)])
        self.broadcast(size)
        content = _padded(encoded, int(size))
        self.broadcast(content)
        return own if self.rank == 0 else decode(content.numpy().data)

    def gather_integers(self, own: Sequence[int]) -> list[list[int]]:
        """Like `gather_objects`, in one collective instead of two. Every member gives as many integers."""
        if self.size == 1:
            return [list(own)]
        everyone: list[list[int]] = self.transpose(np.array([own] * self.size, np.int64)).tolist()
        return everyone

    def transpose(self, array: NDArray[Any]) -> NDArray[Any]:
        """Send `array[i]` to member i. Row i of the result comes from member i."""
        return self.exchange_array(array, [1] * self.size, [1] * self.size)

    def exchange(self, received: Tensor, sent: Tensor, receive_sizes: list[int], send_sizes: list[int]) -> None:
        """Send the first `send_sizes[0]` rows to member 0, the next ones to member 1 and so on; receive likewise."""
        between_graphs(lambda: self._exchange(received, sent, receive_sizes, send_sizes))

    def _exchange(self, received: Tensor, sent: Tensor, receive_sizes: list[int], send_sizes: list[int]) -> None:
        if sent.is_cuda and "nccl" not in dist.get_backend(self.process_group):  # gloo exchanges only host memory
            on_host = torch.empty_like(received, device="cpu")
            self._exchange(on_host, sent.cpu(), receive_sizes, send_sizes)
            received.copy_(on_host)
            return
        if self._links and sent.is_cpu:
            to_fill = _by_member(received, receive_sizes)
            to_send = _by_member(sent, send_sizes)
            with reaching_peers():
                self._links.exchange(to_fill, to_send)
            return
        with reaching_peers():
            dist.all_to_all_single(received, sent, receive_sizes, send_sizes, group=self.process_group)

    def exchange_array(self, sent: NDArray[Any], receive_sizes: Any, send_sizes: Any) -> NDArray[Any]:
        """Like `exchange`, for an array of any dtype, which travels as its bytes. Returns the received rows."""
        received = np.empty((sum(receive_sizes), *sent.shape[1:]), sent.dtype)
        row_bytes = sent.itemsize * math.prod(sent.shape[1:])
        self.exchange(
            _as_bytes(received),
            _as_bytes(np.require(sent, requirements=["C_CONTIGUOUS", "WRITEABLE"])),
            receive_sizes=[int(rows) * row_bytes for rows in receive_sizes],
            send_sizes=[int(rows) * row_bytes for rows in send_sizes],
        )
        return received


def _padded(data: bytes, size: int) -> Tensor:
    padded = np.zeros(size, np.uint8)
    padded[: len(data)] = np.frombuffer(data, np.uint8)
    return torch.from_numpy(padded)


def _as_bytes(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def _by_member(rows: Tensor, sizes: Sequence[int]) -> list[memoryview]:
    """Return the bytes of each member's rows. The tensor is contiguous."""
    content = rows.numpy().reshape(-1).view(np.uint8).data
    row_bytes = rows.element_size() * math.prod(rows.shape[1:])
    bounds = itertools.accumulate((size * row_bytes for size in sizes), initial=0)
    return [content[start:stop] for start, stop in itertools.pairwise(bounds)]

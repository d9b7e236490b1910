"""Collectives among the workers. With one worker they do nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


class Group:
    """A process group. Only one thread may use it, and every worker makes the same calls in the same order."""

    def __init__(self, group: Any = None) -> None:
        self.process_group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """In place."""
        if self.size > 1:
            dist.broadcast(tensor, group_src=source, group=self.process_group)

    def gather_objects(self, own: Any) -> list[Any]:
        everyone = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, own, group=self.process_group)
        return everyone

    def broadcast_object(self, own: Any) -> Any:
        held = [own]
        if self.size > 1:
            dist.broadcast_object_list(held, group_src=0, group=self.process_group)
        return held[0]

    def gather_integers(self, own: Sequence[int]) -> list[list[int]]:
        if self.size == 1:
            return [list(own)]
        everyone: list[list[int]] = self.transpose(np.array([own] * self.size, np.int64)).tolist()
        return everyone

    def transpose(self, array: NDArray[Any]) -> NDArray[Any]:
        """Send `array[i]` to worker i."""
        return self.exchange_array(array, [1] * self.size, [1] * self.size)

    def exchange(self, received: Tensor, sent: Tensor, receive_sizes: list[int], send_sizes: list[int]) -> None:
        if sent.is_cuda and "nccl" not in dist.get_backend(self.process_group):  # gloo exchanges only host memory
            on_host = torch.empty_like(received, device="cpu")
            self.exchange(on_host, sent.cpu(), receive_sizes, send_sizes)
            received.copy_(on_host)
        else:
            dist.all_to_all_single(received, sent, receive_sizes, send_sizes, group=self.process_group)

    def exchange_array(self, sent: NDArray[Any], receive_sizes: Any, send_sizes: Any) -> NDArray[Any]:
        """Send consecutive runs of rows to the workers in turn. Any dtype travels as its bytes."""
        received = np.empty((sum(receive_sizes), *sent.shape[1:]), sent.dtype)
        row_bytes = sent.itemsize * int(np.prod(sent.shape[1:]))
        sizes = ([int(size) * row_bytes for size in sizes] for sizes in (receive_sizes, send_sizes))
        self.exchange(_bytes(received), _bytes(np.require(sent, requirements=["C", "W"])), *sizes)
        return received


def _bytes(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))

"""Moving data to and from the device that a worker computes on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


class Device:
    """The CPU, where nothing has to move."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")

    def upload(self, items: Iterable[Item]) -> Iterator[Item]:
        """Each item with its tensors on the device."""
        return iter(items)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host, without waiting. Any thread may call the result to get the copies.

        The tensors must not change afterwards.
        """
        return lambda: tensors

"""The interface of the pool and update kernels.

A *bag* is the keys of one slot of one sample. An *occurrence* is one key in one bag, and a batch's *distinct* rows are
those of its keys without repeats.
"""

import abc
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import Layout, settings


class Routing(NamedTuple):
    """Which of a batch's distinct rows each bag holds."""

    bags: int
    distinct: int  # the number of distinct rows
    inverse: Tensor  # int32 [occurrences]: the distinct row of each
    offsets: Tensor  # int32 [bags + 1] into `inverse`; empty if every bag holds exactly one key
    segments: Any = None  # whatever else the back end's `route` prepares for its `merge`


class Cache(NamedTuple):
    """The rows that one worker holds on its device."""

    keys: Tensor  # int64 [n], with the bits of the uint64 keys
    rows: Tensor  # float32 [n, words]


class Kernels(abc.ABC):
    """The kernels for one table on one device. Results are written into `out`."""

    def __init__(self, table: TableConfig, seed: int, device: torch.device, threads: Threads = ONE_THREAD) -> None:
        self.layout = Layout.of(table)
        self.settings = settings(table)
        self.seed = seed
        self.device = device
        self.threads = threads
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, *shape: int) -> Tensor:
        """An uninitialised float32 tensor, valid until the name is asked for again, so that steps allocate none."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            capacity = size + size // 4  # batches vary, and a slightly larger one should fit too
            with torch.inference_mode(False):  # a later caller may be outside that mode, and must be able to write
                self._buffers[name] = torch.empty(capacity, dtype=torch.float32, device=self.device)
        return self._buffers[name][:size].view(shape)

    def route(self, bags: int, distinct: int, inverse: NDArray[np.int32], offsets: NDArray[np.int32]) -> Routing:
        """Make a batch's routing. This runs on the host, ahead of the step, on any thread."""
        return Routing(bags, distinct, torch.from_numpy(inverse), torch.from_numpy(offsets))

    @abc.abstractmethod
    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        """Copy the weights [distinct, width] of the rows `targets`, after show and click if `out` is two wider."""

    @abc.abstractmethod
    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        """Sum the `weights` [distinct, columns] of each bag's rows, into [bags, columns]."""

    @abc.abstractmethod
    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        """Sum the `grads` [bags, width] of each distinct row's bags, into [distinct, width]."""

    @abc.abstractmethod
    def update(
        self,
        cache: Cache,
        targets: Tensor,
        counts: Tensor,
        grads: Tensor,
        routing: Routing,
        scale: float,
        bad: Tensor,
    ) -> None:
        """Merge `scale * grads` and apply the rule to the rows `targets`, with merged counts [distinct, 3].

        `bad` is a scalar that is 0 or NaN. If it is NaN, no row changes. A merged gradient that is not
        finite makes it NaN and is not applied; other rows of that step may be.
        """

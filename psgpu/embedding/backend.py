"""The interface of the pool and update kernels.

A *bag* is the keys of one slot of one sample. An *occurrence* is one key in one bag, and a batch's *distinct* rows are
those of its keys without repeats.
"""

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.embedding.segments import Segments
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import STEP, Layout, settings


class Routing(NamedTuple):
    """Which of a batch's distinct rows each bag holds. One made on the device has unused rows and occurrences."""

    bags: int
    distinct: int  # the number of distinct rows, unused ones included
    inverse: Tensor  # int32 [occurrences]: the distinct row of each, or -1 if it is unused
    offsets: Tensor  # int32 [bags + 1] into `inverse`; empty if occurrence i is bag i
    segments: Segments | None = None  # only if it was made on the device
    factors: Tensor | None = None  # float32 [occurrences]: the weight of each key, if the table has any


class Cache(NamedTuple):
    """The rows that one worker holds on its device."""

    keys: Tensor  # int64 [n], with the bits of the uint64 keys
    rows: Tensor  # float32 [n, words]


class Kernels(abc.ABC):
    """The kernels for one table on one device. Results are written into `out`.

    The numba kernels take the plans of a `Planner`, and the Triton kernels those of a `DevicePlanner`. Those skip an
    unused row, whose target is -1, and leave its part of `out` unset.
    """

    def __init__(self, table: TableConfig, seed: int, device: torch.device, threads: Threads = ONE_THREAD) -> None:
        self.layout = Layout.of(table)
        self.settings = torch.from_numpy(settings(table)).to(device)
        # How many steps the table has taken, if a rule counts them. On the device, a replayed step counts itself too.
        self.steps = self.settings[STEP] if self.layout.step_words() else None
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

    def _count_step(self) -> None:
        if self.steps is not None:
            self.steps.add_(1)

    @abc.abstractmethod
    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        """Copy the weights [distinct, width] of the rows `targets`, after show and click if `out` is two wider."""

    @abc.abstractmethod
    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        """Sum the `weights` [distinct, columns] of each bag's rows, into [bags, columns].

        The routing's factors apply to the table's own columns, and not to show and click before them.
        """

    @abc.abstractmethod
    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        """Sum the `grads` [bags, width] of each distinct row's bags, times any factors, into [distinct, width]."""

    @abc.abstractmethod
    def update(
        self,
        cache: Cache,
        targets: Tensor,
        counts: Tensor,
        grads: Tensor,
        routing: Routing,
        scale: Tensor,
        bad: Tensor,
    ) -> None:
        """Merge `scale * grads` and apply the rule to the rows `targets`, with merged counts [distinct, 3].

        `scale` and `bad` are float32 scalars on the device, and `bad` is 0 or NaN. A merged gradient that is not finite
        makes it NaN. If it is NaN, no row changes. Each call is one of the table's `steps`, even without a row.
        """

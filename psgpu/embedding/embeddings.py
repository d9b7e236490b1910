"""All of a model's tables in one process: planning, pulling, pooling and updating."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.data.columns import Columns
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.cache import PulledRows
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.plan import Plan, Planner
from psgpu.embedding.row_source import RowSource
from psgpu.native.key_index import KeyIndex
from psgpu.system.timers import StageTimers

BackendName = Literal["numba", "triton"]


def kernels_class(backend: BackendName) -> type[Kernels]:
    if backend == "numba":
        return NumbaKernels
    from psgpu.embedding.cuda.triton_kernels import TritonKernels  # Triton may not be installed

    return TritonKernels


class Embeddings:
    """Every list that it takes or returns has an item for each table, by rising id."""

    def __init__(
        self,
        columns: Columns,
        tables: Sequence[TableConfig],
        source: RowSource,
        *,
        use_cvm: bool,
        backend: BackendName,
        device: torch.device,
        group: Group,
    ) -> None:
        self._columns = columns
        self._tables = columns.schema.tables
        self._source = source
        self._kernels = [kernels_class(backend)(table, source.seed(table.id), device) for table in tables]
        self.layouts = [kernels.layout for kernels in self._kernels]
        self._lookups = [
            Lookup(kernels, len(table.slots), group, use_cvm)
            for kernels, table in zip(self._kernels, self._tables, strict=True)
        ]

    def planners(self, threads: int, timers: StageTimers) -> list[Planner]:
        position_of = {name: position for position, name in enumerate(self._columns.keys)}
        number_of = self._columns.schema.slot_numbers()
        planners = []
        for kernels, table in zip(self._kernels, self._tables, strict=True):
            positions = [position_of[name] for name in table.slots]
            numbers = [number_of[name] for name in table.slots]
            planners.append(Planner(kernels, positions, numbers, threads, timers))
        return planners

    def pull(self, indexes: Sequence[KeyIndex], previous: Sequence[KeyIndex] = ()) -> list[PulledRows]:
        """Read the rows of these keys from the source, but for those that carry over from the `previous` ones."""
        carried: Sequence[KeyIndex | None] = previous or [None] * len(indexes)
        return [
            PulledRows.pull(self._source, table.id, layout, index.keys, before)
            for table, layout, index, before in zip(self._tables, self.layouts, indexes, carried, strict=True)
        ]

    def pool(self, caches: Sequence[Cache], plans: Sequence[Plan], samples: int) -> tuple[Tensor, ...]:
        """Return the embeddings [samples, slots, width], which are valid until the next call."""
        return tuple(
            lookup.forward(cache, plan, samples)
            for lookup, cache, plan in zip(self._lookups, caches, plans, strict=True)
        )

    def update(
        self, caches: Sequence[Cache], plans: Sequence[Plan], grads: Sequence[Tensor], global_samples: int, bad: Tensor
    ) -> None:
        """Apply the rules to the cached rows. `Kernels.update` explains `bad`."""
        for lookup, cache, plan, grad in zip(self._lookups, caches, plans, grads, strict=True):
            lookup.backward(cache, plan, grad, global_samples, bad)

"""All of a model's tables in one process: numbering, planning, pulling, pooling and updating."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.data.columns import Columns
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.bags import Integers
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.numbering import Numbering
from psgpu.embedding.ownership import Ownership
from psgpu.embedding.plan import Plan, Planner
from psgpu.embedding.row_source import RowSource
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import Keys, empty_rows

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
        threads: Threads = ONE_THREAD,
    ) -> None:
        """`threads` share the work of `pool` and `update` on the CPU."""
        self._columns = columns
        self._tables = columns.schema.tables
        self._source = source
        self._kernels = [kernels_class(backend)(table, source.seed(table.id), device, threads) for table in tables]
        self.layouts = [kernels.layout for kernels in self._kernels]
        self._lookups = [
            Lookup(kernels, len(table.slots), group, use_cvm)
            for kernels, table in zip(self._kernels, self._tables, strict=True)
        ]

    def numberings(self) -> list[Numbering]:
        position_of = {name: position for position, name in enumerate(self._columns.keys)}
        return [Numbering([position_of[name] for name in table.slots]) for table in self._tables]

    def planners(self, ownerships: Sequence[Ownership], cache_rows: Sequence[Integers]) -> list[Planner]:
        """Return the planners of one pass. `cache_rows` says where each owned key's row is."""
        number_of = self._columns.schema.slot_numbers()
        return [
            Planner(kernels, [number_of[name] for name in table.slots], ownership.limit, rows)
            for kernels, table, ownership, rows in zip(self._kernels, self._tables, ownerships, cache_rows, strict=True)
        ]

    def pull(self, keys: Sequence[Keys], blank: Sequence[int] | None = None) -> list[Cache]:
        """Read these keys' rows from the source, into host memory. The first `blank` rows are left unset."""
        caches = []
        for i, (table, layout) in enumerate(zip(self._tables, self.layouts, strict=True)):
            first = blank[i] if blank else 0
            rows = empty_rows(len(keys[i]), layout.words)
            self._source.read(table.id, keys[i][first:], rows[first:])
            caches.append(Cache(torch.from_numpy(keys[i].view(np.int64)), torch.from_numpy(rows)))
        return caches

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

"""All of a model's tables in one process: numbering, planning, pulling, pooling and updating."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.data.columns import Columns
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache, Kernels
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.cuda.device_numbering import DeviceNumbering
from psgpu.embedding.cuda.sorted_index import SortedIndex
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.numbering import HostNumbering, Numbering
from psgpu.embedding.ownership import Ownership
from psgpu.embedding.plan import Plan, Planner
from psgpu.embedding.row_index import HashIndex, RowIndex
from psgpu.embedding.row_source import RowSource
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.layout import Keys, Rows

if TYPE_CHECKING:
    from psgpu.embedding.cuda.device_plan import DevicePlanner

BackendName = Literal["numba", "triton"]


def kernels_class(backend: BackendName) -> type[Kernels]:
    if backend == "numba":
        return NumbaKernels
    from psgpu.embedding.cuda.triton_kernels import TritonKernels  # Triton may not be installed

    return TritonKernels


class Embeddings:
    """Every list that it takes or returns has an item for each table, by rising id.

    Embeddings and their gradients have one for each sequence after those, as in `Batch.lookups`.
    """

    def __init__(
        self,
        columns: Columns,
        tables: Sequence[TableConfig],
        source: RowSource,
        *,
        use_cvm: bool,
        backend: BackendName,
        device: Device,
        group: Group,
        threads: Threads = ONE_THREAD,
    ) -> None:
        """`threads` share the work of `pool` and `update` on the CPU."""
        self.on_device = backend == "triton"  # whether keys are numbered and planned there, or on the host
        self._columns = columns
        self._device = device
        self._tables = columns.schema.tables
        self._source = source
        self._kernels = [
            kernels_class(backend)(table, source.seed(table.id), device.torch, threads) for table in tables
        ]
        self.layouts = [kernels.layout for kernels in self._kernels]
        # By table id, for the tables whose rules count steps. `update` changes these scalars in place.
        self.step_counters = {
            table.id: kernels.steps
            for table, kernels in zip(tables, self._kernels, strict=True)
            if kernels.steps is not None
        }
        self.set_steps({table_id: source.steps(table_id) for table_id in self.step_counters})
        self._features = [TableFeatures.of(columns, table) for table in self._tables]
        self._lookups = [
            Lookup(kernels, features.bags, group, use_cvm)
            for kernels, features in zip(self._kernels, self._features, strict=True)
        ]

    def steps(self) -> dict[int, int]:
        """Return the values of the `step_counters`. It waits for the device, if there are any."""
        return {table_id: int(counter) for table_id, counter in self.step_counters.items()}

    def set_steps(self, steps: Mapping[int, int]) -> None:
        for table_id, counter in self.step_counters.items():
            if table_id in steps:
                counter.fill_(steps[table_id])

    def numberings(self) -> list[Numbering]:
        return [DeviceNumbering(own, self._device) if self.on_device else HostNumbering(own) for own in self._features]

    def row_indexes(self) -> list[RowIndex]:
        """Return those of empty caches."""
        return [SortedIndex(self._device.torch) if self.on_device else HashIndex() for _ in self._tables]

    def host_planners(self, ownerships: Sequence[Ownership], cache_rows: Sequence[Tensor]) -> list[Planner]:
        """Return the planners of one pass. `cache_rows` says where each owned key's row is."""
        return [
            Planner(slot_numbers, ownership.limit, rows.numpy())
            for slot_numbers, ownership, rows in zip(self._slot_numbers(), ownerships, cache_rows, strict=True)
        ]

    def device_planners(self) -> list["DevicePlanner"]:
        """Return the planners of all passes."""
        from psgpu.embedding.cuda.device_plan import DevicePlanner  # Triton may not be installed
        from psgpu.embedding.cuda.triton_kernels import TritonKernels

        planners = []
        for kernels, slot_numbers in zip(self._kernels, self._slot_numbers(), strict=True):
            assert isinstance(kernels, TritonKernels)
            planners.append(DevicePlanner(kernels, slot_numbers))
        return planners

    def read(self, table: int, keys: Keys, rows: Rows) -> None:
        """Fill `rows` from the source. `table` is a position in the lists."""
        self._source.read(self._tables[table].id, keys, rows)

    def pool(self, caches: Sequence[Cache], plans: Sequence[Plan], samples: int) -> tuple[Tensor, ...]:
        """Return the embeddings [samples, slots or length, width], which are valid until the next call."""
        of_tables = []
        of_sequences = []
        for lookup, features, cache, plan in zip(self._lookups, self._features, caches, plans, strict=True):
            pooled, *sequences = features.split(lookup.forward(cache, plan, samples))
            of_tables.append(pooled)
            of_sequences += sequences
        return (*of_tables, *of_sequences)

    def update(
        self,
        caches: Sequence[Cache],
        plans: Sequence[Plan],
        grads: Sequence[Tensor],
        global_samples: Tensor,
        bad: Tensor,
    ) -> None:
        """Apply the rules to the cached rows. `Kernels.update` explains `bad`."""
        of_sequences = iter(grads[len(self._tables) :])
        for table, (lookup, features) in enumerate(zip(self._lookups, self._features, strict=True)):
            joined = features.join([grads[table], *itertools.islice(of_sequences, len(features.lengths))])
            lookup.backward(caches[table], plans[table], joined, global_samples, bad)

    def _slot_numbers(self) -> list[list[int]]:
        number_of = self._columns.schema.slot_numbers()
        names = self._columns.keys
        return [[number_of[names[position]] for position in own.bag_positions()] for own in self._features]

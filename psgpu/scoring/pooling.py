"""From samples to their embeddings, for rows that are only read. It pools with the kernels of training."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import Columns
from psgpu.data.samples import Samples
from psgpu.embedding.cpu.numba_kernels import pool_kernel, weighted_pool_kernel
from psgpu.embedding.lookup import apply_cvm
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.jit import at, kernel
from psgpu.schema import CVM_COLUMNS
from psgpu.table.layout import Keys
from psgpu.table.sparse_table import Flags

Integers = NDArray[np.int32]

# Takes a table's id, keys, and whether show and click are wanted. Returns what `Table.pull` does.
Pull = Callable[[int, Keys, bool], tuple[NDArray[np.float32], Flags]]
KeyCounts = NDArray[np.int64]  # [2, slots]: for each of `Columns.keys`, the keys that were ASKED for and those FOUND
ASKED, FOUND = range(2)


class _Table(NamedTuple):
    id: int
    width: int  # of an embedding
    features: TableFeatures
    slot_of_bag: Integers


class Pooling:
    """Safe from any thread."""

    def __init__(self, columns: Columns, use_cvm: bool, pull: Pull) -> None:
        self._use_cvm = use_cvm
        self._pull = pull
        self._slots = len(columns.keys)
        self._tables = []
        for table in columns.schema.tables:
            features = TableFeatures.of(columns, table)
            self._tables.append(_Table(table.id, table.width, features, np.array(features.bag_positions(), np.int32)))

    def lookups(self, samples: Samples) -> tuple[list[Tensor], KeyCounts]:
        """Return what `Batch.with_lookups` takes, and how many keys the tables had."""
        counts = np.zeros((2, self._slots), np.int64)
        of_tables = []
        of_sequences = []
        for table in self._tables:
            pooled, *sequences = table.features.split(self._sums(table, table.features.as_bags(samples), counts))
            of_tables.append(pooled)
            of_sequences += sequences
        return of_tables + of_sequences, counts

    def _sums(self, table: _Table, bags: Samples, counts: KeyCounts) -> Tensor:
        """Return [samples, bags, width]."""
        occurrences = len(bags.keys.data)
        wanted = np.empty(occurrences, np.uint64)
        slots = np.empty(occurrences, np.int32)
        inverse = np.empty(occurrences, np.int32)
        offsets = np.empty(bags.sizes.size + 1, np.int32)
        count = _route(bags.keys.data, bags.sizes, table.slot_of_bag, wanted, slots, inverse, offsets)

        weights, found = self._pull(table.id, wanted[:count], self._use_cvm)
        _count(slots, found, counts)

        sums = np.empty((bags.sizes.size, table.width), np.float32)
        if bags.weights is None:
            pool_kernel(table.width)(weights, inverse, offsets, sums)
        else:
            pool = weighted_pool_kernel(table.width, CVM_COLUMNS if self._use_cvm else 0)
            pool(weights, inverse, offsets, bags.weights.data, sums)
        embeddings = torch.from_numpy(sums.reshape(*bags.sizes.shape, table.width))
        if self._use_cvm:
            apply_cvm(embeddings)
        return embeddings


@kernel
def _route(
    keys: Keys,
    sizes: NDArray[np.uint16],
    slot_of_bag: Integers,
    wanted: Keys,
    slots: Integers,
    inverse: Integers,
    offsets: Integers,
) -> int:
    """Write the keys to pull with their slots, and `inverse` and `offsets` as in a `Routing`. Return their number.

    A key that the first sample has at the same place is not pulled again. That finds all of a broadcast column, and of
    what is made of such columns, without a hash table. The first sample's keys are numbered as they come.
    """
    offset = at(offsets, 0)
    offset[0] = 0
    count = 0
    occurrence = 0
    bags = sizes.shape[1]
    for sample in range(sizes.shape[0]):
        for bag in range(bags):
            for place in range(at(sizes, sample * bags + bag)[0]):
                key = at(keys, occurrence)[0]
                of_first = offset[bag] + place
                if sample > 0 and of_first < offset[bag + 1] and at(keys, of_first)[0] == key:
                    at(inverse, occurrence)[0] = of_first
                else:
                    at(inverse, occurrence)[0] = count
                    at(wanted, count)[0] = key
                    at(slots, count)[0] = at(slot_of_bag, bag)[0]
                    count += 1
                occurrence += 1
            offset[sample * bags + bag + 1] = occurrence
    return count


@kernel
def _count(slots: Integers, found: Flags, counts: KeyCounts) -> None:
    for i in range(len(found)):
        counts[ASKED, slots[i]] += 1
        counts[FOUND, slots[i]] += found[i]

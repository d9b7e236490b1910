"""The rows of a pass, on their way from their source to the device."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from psgpu.embedding.backend import Cache
from psgpu.embedding.row_source import RowSource
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys, Layout, empty_rows


class PulledRows(NamedTuple):
    """One table's rows. Those that the previous pass has too are still blank, since that pass is changing them."""

    keys: Tensor  # int64 [n], bit patterns
    rows: Tensor  # float32 [n, words]
    shared: Tensor  # the places of the blank rows
    sources: Tensor  # their places in the previous pass

    @classmethod
    def pull(cls, source: RowSource, table: int, layout: Layout, keys: Keys, previous: KeyIndex | None) -> Self:
        """`previous` has the previous pass's keys, if its rows carry over. All others must be at the source."""
        rows = empty_rows(len(keys), layout.words)
        places_before = previous.find(keys) if previous else np.empty(0, np.int32)
        shared = np.flatnonzero(places_before >= 0)
        if len(shared):
            fresh = np.flatnonzero(places_before < 0)
            source.read(table, keys[fresh], rows, fresh)
        else:
            source.read(table, keys, rows)
        return cls(
            keys=torch.from_numpy(keys.view(np.int64)),
            rows=torch.from_numpy(rows),
            shared=torch.from_numpy(shared),
            sources=torch.from_numpy(places_before[shared]),
        )

    def count_stored(self, layout: Layout) -> int:
        """Count the rows that have ever been pushed. No row may be blank."""
        rows = self.rows.numpy()
        was_shown = layout.counts(rows)[:, 0] > 0
        has_slot = rows[:, layout.slot] >= 0
        return int(np.count_nonzero(was_shown | has_slot))

    def to_cache(self, carried_from: Cache | None) -> Cache:
        """Fill in the blank rows from the previous pass's cache. Both are on the device."""
        if carried_from is not None and len(self.shared):
            self.rows.index_copy_(0, self.shared, carried_from.rows.index_select(0, self.sources))
        return Cache(self.keys, self.rows)

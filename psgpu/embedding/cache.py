"""The rows of a pass, on their way from the servers to the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgpu.client.connection import Shards
from psgpu.client.row_transfer import read_rows
from psgpu.embedding.backend import Cache
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys, Layout, empty_rows


class PulledRows(NamedTuple):
    """Complete but for the rows shared with the previous pass, which is still changing them."""

    keys: Tensor
    rows: Tensor
    shared: Tensor  # their places here
    sources: Tensor  # and in the previous pass

    @classmethod
    def pull(cls, shards: Shards, table: int, keys: Keys, previous: KeyIndex) -> "PulledRows":
        """Every pass before the previous one must have been written back."""
        rows, found = empty_rows(len(keys), shards.table(table).row_words), previous.find(keys)
        shared = np.flatnonzero(found >= 0)
        if len(shared):
            fresh = np.flatnonzero(found < 0)
            read_rows(shards, table, keys[fresh], rows, fresh)
        else:
            read_rows(shards, table, keys, rows)
        return cls(*map(torch.from_numpy, (keys.view(np.int64), rows, shared, found[shared])))

    def stored(self, layout: Layout) -> int:
        """How many have ever been pushed. None may be shared."""
        rows = self.rows.numpy()
        return int(np.count_nonzero((layout.counts(rows)[:, 0] > 0) | (rows[:, layout.slot] >= 0)))

    def to_cache(self, carried_from: Cache | None) -> Cache:
        """On the device, where the shared rows carry over."""
        if carried_from is not None and len(self.shared):
            self.rows.index_copy_(0, self.shared, carried_from.rows.index_select(0, self.sources))
        return Cache(self.keys, self.rows)

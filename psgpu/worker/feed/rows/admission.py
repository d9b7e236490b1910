"""Deciding where the rows of a pass will lie on the device, and pulling those that are not there yet.

While there is room, a pass's new rows are appended to those that are there. When there is none, the cache begins anew
with the pass's rows alone: those that it had are kept, and all others are evicted.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache
from psgpu.embedding.bags import Integers
from psgpu.embedding.embeddings import Embeddings
from psgpu.native.jit import kernel
from psgpu.native.key_index import MAX_KEYS, KeyIndex
from psgpu.table.layout import WORD_BYTES, Keys, Layout

_KEY_BYTES = 8


class Arrival(NamedTuple):
    """How one table's cache changes for a pass."""

    rows: Integers  # where in the cache each of the pass's keys will be
    capacity: int  # rows to make room for, if the cache must grow for that
    kept: Integers | None  # None if `pulled` is appended. Else it is the new cache, and these old rows fill its start
    pulled: Any  # a Cache, staged for the device


class Admission:
    """Knows which keys are on the device. It is for the thread that prepares passes, and so one pass ahead."""

    def __init__(self, embeddings: Embeddings, device: Device, room_bytes: int) -> None:
        """The rows of one pass are admitted even if they take more than `room_bytes`."""
        self._embeddings = embeddings
        self._device = device
        self._room_bytes = room_bytes
        self.forget()

    def forget(self) -> None:
        """Have the next pass pull all its rows, and evict all that are there."""
        self._indexes = [KeyIndex() for _ in self._embeddings.layouts]  # from each key to its row in the cache
        # The keys of a cache that has just begun anew. They enter its index only when another pass needs that.
        self._not_indexed = [np.empty(0, np.uint64) for _ in self._indexes]

    def bytes_of(self, counts: Sequence[int]) -> int:
        """Return the device memory for that many rows of each table."""
        layouts = self._embeddings.layouts
        return sum(
            count * (_KEY_BYTES + layout.words * WORD_BYTES) for count, layout in zip(counts, layouts, strict=True)
        )

    def admit(self, keys: Sequence[Keys], counts_stored: bool = False) -> tuple[list[Arrival], int]:
        """Take in each table's distinct keys of a pass. The servers must have all rows that were evicted so far.

        With `counts_stored`, which needs an empty cache, it also returns how many of the keys the servers had.
        """
        for index, earlier in zip(self._indexes, self._not_indexed, strict=True):
            index.reserve(len(earlier))
            index.insert(earlier)
        found = [index.find(own) for index, own in zip(self._indexes, keys, strict=True)]
        sizes = [len(index) + int(np.count_nonzero(rows < 0)) for index, rows in zip(self._indexes, found, strict=True)]
        needed_bytes = self.bytes_of(sizes)
        if any(map(len, self._indexes)) and needed_bytes <= self._room_bytes and max(sizes) <= MAX_KEYS:
            growth = min(2, self._room_bytes / needed_bytes)  # so that a row is seldom moved
            return self._append(keys, found, capacities=[int(growth * size) for size in sizes]), 0
        return self._begin_anew(keys, found, counts_stored)

    def _append(self, keys: Sequence[Keys], found: Sequence[Integers], capacities: Sequence[int]) -> list[Arrival]:
        new_keys = []
        for index, own, rows in zip(self._indexes, keys, found, strict=True):
            absent = np.flatnonzero(rows < 0)
            new_keys.append(own.take(absent))
            rows.put(absent, index.insert(new_keys[-1]))
        self._not_indexed = [np.empty(0, np.uint64) for _ in keys]
        return [
            Arrival(rows=rows, kept=None, capacity=capacity, pulled=self._device.stage(pulled))
            for rows, capacity, pulled in zip(found, capacities, self._embeddings.pull(new_keys), strict=True)
        ]

    def _begin_anew(
        self, keys: Sequence[Keys], found: Sequence[Integers], counts_stored: bool
    ) -> tuple[list[Arrival], int]:
        self.forget()
        kept = [np.empty(np.count_nonzero(rows >= 0), np.int32) for rows in found]
        self._not_indexed = [np.empty_like(own) for own in keys]
        for own, rows, old_rows, ordered in zip(keys, found, kept, self._not_indexed, strict=True):
            _put_kept_first(own, rows, old_rows, ordered)
        pulled = self._embeddings.pull(self._not_indexed, blank=[len(old_rows) for old_rows in kept])
        stored = sum(map(_count_stored, pulled, self._embeddings.layouts)) if counts_stored else 0
        arrivals = [
            Arrival(rows=rows, kept=old_rows, capacity=len(rows), pulled=self._device.stage(cache))
            for rows, old_rows, cache in zip(found, kept, pulled, strict=True)
        ]
        return arrivals, stored


@kernel
def _put_kept_first(keys: Keys, rows: Integers, kept: Integers, ordered_keys: Keys) -> None:
    """Replace each key's old row, or -1, by its new row. Fills `kept` with the old rows, and orders the keys."""
    next_kept = 0
    next_new = len(kept)
    for i in range(len(keys)):
        if rows[i] >= 0:
            kept[next_kept] = rows[i]
            rows[i] = next_kept
            next_kept += 1
        else:
            rows[i] = next_new
            next_new += 1
        ordered_keys[rows[i]] = keys[i]


def _count_stored(pulled: Cache, layout: Layout) -> int:
    """Count the rows that have ever been pushed."""
    rows = pulled.rows.numpy()
    was_shown = layout.counts(rows)[:, 0] > 0
    has_slot = rows[:, layout.slot] >= 0
    return int(np.count_nonzero(was_shown | has_slot))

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
        found = [index.find(own) for index, own in zip(self._indexes, keys, strict=True)]
        sizes = [len(index) + int(np.count_nonzero(rows < 0)) for index, rows in zip(self._indexes, found, strict=True)]
        needed_bytes = self.bytes_of(sizes)
        appends = any(map(len, self._indexes)) and needed_bytes <= self._room_bytes and max(sizes) <= MAX_KEYS

        kept: list[Integers | None] = []
        arriving = []
        for table, (own, rows) in enumerate(zip(keys, found, strict=True)):
            is_there = rows >= 0
            if appends:
                kept.append(None)
            else:
                kept.append(rows[is_there])
                self._indexes[table] = KeyIndex(expected=len(own))
                rows[is_there] = self._indexes[table].insert(own[is_there])
            index = self._indexes[table]
            first = len(index) if appends else 0
            rows[~is_there] = index.insert(own[~is_there])
            arriving.append(index.keys[first:].copy())

        pulled = self._embeddings.pull(arriving, blank=[0 if rows is None else len(rows) for rows in kept])
        stored = sum(map(_count_stored, pulled, self._embeddings.layouts)) if counts_stored else 0
        growth = min(2, self._room_bytes / max(1, needed_bytes))  # so that a row is seldom moved
        arrivals = [
            Arrival(rows, max(len(index), int(growth * len(index))), old_rows, self._device.stage(cache))
            for rows, index, old_rows, cache in zip(found, self._indexes, kept, pulled, strict=True)
        ]
        return arrivals, stored


def _count_stored(pulled: Cache, layout: Layout) -> int:
    """Count the rows that have ever been pushed."""
    rows = pulled.rows.numpy()
    was_shown = layout.counts(rows)[:, 0] > 0
    has_slot = rows[:, layout.slot] >= 0
    return int(np.count_nonzero(was_shown | has_slot))

"""Deciding where the rows of a pass will lie on the device, and pulling those that are not there yet.

While there is room, a pass's new rows are appended to those that are there. When there is none, the cache begins anew
with the pass's rows alone: those that it had are kept, and all others are evicted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.found_keys import Flags, are_stored
from psgpu.embedding.row_index import Placed
from psgpu.native.key_index import MAX_KEYS
from psgpu.native.threads import Threads
from psgpu.table.layout import WORD_BYTES

_KEY_BYTES = 8
_SORTED_INDEX_BYTES = 64  # for each row, while the index on the device takes in a pass


class Arrival(NamedTuple):
    """How one table's cache changes for a pass. The tensors are on the device."""

    rows: Tensor  # where in the cache each of the pass's keys will be
    capacity: int  # rows to make room for, if the cache must grow for that
    kept: Tensor | None  # None if `pulled` is appended. Else it is the new cache, and these old rows fill its start
    pulled: Cache
    is_stored: Flags | None  # on the host, if asked for: whether each of the pass's keys has ever been trained


class Admission:
    """Knows which keys are on the device. It is for the thread that prepares passes, and so one pass ahead."""

    def __init__(self, embeddings: Embeddings, device: Device, room_bytes: int, threads: Threads) -> None:
        """The rows of one pass are admitted even if they take more than `room_bytes`."""
        self._embeddings = embeddings
        self._device = device
        self._room_bytes = room_bytes
        self._threads = threads
        self._indexes = embeddings.row_indexes()
        self._is_stored: dict[int, Flags] = {}  # by table, for each row on the device. Without an entry, all are

    def forget(self) -> None:
        """Have the next pass pull all its rows, and evict all that are there."""
        self._indexes = self._embeddings.row_indexes()
        self._is_stored.clear()

    def note_training(self) -> None:
        """From here on, all rows that are on the device count as stored, although the servers may not have them yet."""
        self._is_stored.clear()

    def bytes_of(self, counts: Sequence[int], copies: int = 1) -> int:
        """Return the device memory for `copies` of that many rows of each table, and for their index."""
        tables = zip(counts, self._embeddings.layouts, strict=True)
        row_bytes = sum(count * (_KEY_BYTES + layout.words * WORD_BYTES) for count, layout in tables)
        index_bytes = _SORTED_INDEX_BYTES * sum(counts) if self._embeddings.on_device else 0
        return copies * row_bytes + index_bytes

    def keep_within(self, spare_bytes: int) -> None:
        """Let the cache grow to only half of what a pass leaves free, as growing takes a copy.

        That holds for smaller passes after it too: in the next epoch this one comes again.
        """
        self._room_bytes = min(self._room_bytes, spare_bytes // 2)

    def admit(self, keys: Sequence[Tensor], tells_stored: bool = False) -> list[Arrival]:
        """Take in each table's distinct keys of a pass. The servers must have all rows that were evicted so far.

        With `tells_stored`, each arrival has `is_stored`. Rows that earlier passes have left on the device count as
        stored unless those passes set `tells_stored` too, so set it for every pass of a phase that does not train.
        """
        found = [index.find(own) for index, own in zip(self._indexes, keys, strict=True)]
        sizes = [len(index) + own.absent for index, own in zip(self._indexes, found, strict=True)]
        needed_bytes = self.bytes_of(sizes)
        appends = any(map(len, self._indexes)) and needed_bytes <= self._room_bytes and max(sizes) <= MAX_KEYS
        arrivals = []
        for table, index in enumerate(self._indexes):
            if appends:
                placed = index.append(found[table])
                growth = min(2, self._room_bytes / needed_bytes)  # so that a row is seldom moved
            else:
                placed = index.begin_anew(found[table])
                growth = 1
            arrivals.append(self._pull(table, placed, int(growth * len(index)), tells_stored))
        return arrivals

    def _pull(self, table: int, placed: Placed, capacity: int, tells_stored: bool) -> Arrival:
        layout = self._embeddings.layouts[table]
        first_new = 0 if placed.kept is None else len(placed.kept)
        new_keys = self._device.download(placed.keys[first_new:], self._threads).view(np.uint64)
        rows = self._device.empty_rows(len(placed.keys), layout.words)
        with self._device.filling(rows[first_new:], self._threads) as new_rows:
            self._embeddings.read(table, new_keys, new_rows)
            new_are_stored = are_stored(new_rows, layout) if tells_stored else None
        is_stored = None if new_are_stored is None else self._follow_stored(table, placed, new_are_stored)
        pulled = Cache(placed.keys, rows)
        return Arrival(rows=placed.rows, capacity=capacity, kept=placed.kept, pulled=pulled, is_stored=is_stored)

    def _follow_stored(self, table: int, placed: Placed, new_are_stored: Flags) -> Flags:
        """Return the flags of the pass's keys. An unknown key keeps its row on the device, and stays unknown."""
        old_are_stored = self._is_stored.get(table)
        if old_are_stored is None:
            old_are_stored = np.ones(len(self._indexes[table]) - len(new_are_stored), bool)
        elif placed.kept is not None:
            old_are_stored = old_are_stored.take(self._device.download(placed.kept, self._threads))
        self._is_stored[table] = np.concatenate([old_are_stored, new_are_stored])
        return self._is_stored[table].take(self._device.download(placed.rows, self._threads))

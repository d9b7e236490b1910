"""Copies in memory of some of a table's rows, or of all. A row's number here is its *slot*.

Each slot counts its hits, up to a small limit. For every row that is offered after a read from the disk, a hand moves
on by one slot. If the count there is zero, the row takes that slot; if not, the count falls by one, and the row stays
out. So a flood of keys that come once replaces few of those that come often.
"""

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import kernel
from psgpu.native.pages import Growing, Pages
from psgpu.table.layout import Keys, Layout
from psgpu.table.store import packed_rows
from psgpu.table.store.packed_rows import Found, Packed
from psgpu.table.store.row_arena import RowArena
from psgpu.tier.address_index import MAX_KEYS

_SLOT_BYTES = 9  # its key and its count of hits
_MOST_HITS = 7


class RowCache:
    """The store's lock must be held: shared for `note_hits` and for reading, and exclusively for all else."""

    def __init__(self, layout: Layout, most_bytes: int | None) -> None:
        """Without `most_bytes` it takes every row, and needs neither keys nor counts."""
        self.is_bounded = most_bytes is not None
        self.arena = RowArena(layout)
        self.slots_made = 0
        self._layout = layout
        self._capacity = MAX_KEYS
        if most_bytes is not None:
            self._capacity = min(MAX_KEYS, most_bytes // (_SLOT_BYTES + packed_rows.nbytes(layout, 1, with_embedx=1)))
        self._keys = Pages(np.uint64, 1)
        self._hits = Pages(np.uint8, 1)
        self._free = Growing(np.int32)
        self._hand = 0

    def __len__(self) -> int:
        return self.slots_made - len(self._free)

    @property
    def free_slots(self) -> int:
        return self._capacity - len(self)

    def nbytes(self, new_rows: int = 0, with_embedx: int = 0) -> int:
        """The memory that it uses, or would use after that many more rows were offered."""
        rows = len(self) + min(new_rows, self.free_slots)
        tails = min(rows, self.arena.tails_used + with_embedx)
        return packed_rows.nbytes(self._layout, rows, tails) + (_SLOT_BYTES * rows if self.is_bounded else 0)

    def reserve(self, rows: int) -> None:
        """Map all the memory that it takes to add or change that many rows."""
        slots = min(self._capacity, self.slots_made + rows)
        self.arena.reserve(slots, tails=min(slots, self.arena.tails_used + rows), most=self._capacity)
        if self.is_bounded:
            self._keys.reserve(slots, self._capacity)
            self._hits.reserve(slots, self._capacity)

    def note_hits(self, slots: Found) -> None:
        """Readers race here, and may lose a hit."""
        if self.is_bounded:
            _note_hits(self._hits.array, slots)

    def take_free(self, wanted: int) -> Found:
        """Return that many slots without a row, or all that there are."""
        reused = self._free.take_last(wanted)
        first_new = self.slots_made
        self.slots_made = min(self._capacity, first_new + wanted - len(reused))
        return np.concatenate([reused, np.arange(first_new, self.slots_made, dtype=np.int32)])

    def choose_victims(self, wanted: int) -> tuple[NDArray[np.intp], Found, Keys]:
        """Return which of that many rows get a slot in the full cache, those slots, and the keys that lose them."""
        visited = (self._hand + np.arange(min(wanted, self._capacity), dtype=np.int32)) % np.int32(self._capacity or 1)
        self._hand = (self._hand + len(visited)) % (self._capacity or 1)
        hits = self._hits.array[visited]
        self._hits.array[visited] = np.maximum(hits, 1) - 1
        winners = np.flatnonzero(hits == 0)
        slots = visited[winners]
        return winners, slots, self._keys.array[slots]

    def fill(self, slots: Found, keys: Keys, rows: Packed) -> None:
        """Give the slots to these keys."""
        self.arena.copy_in(rows, slots)
        if self.is_bounded:
            self._keys.array[slots] = keys
            self._hits.array[slots] = 0

    def release(self, slots: Found) -> None:
        self.arena.free_tails(slots)
        self._free.extend(len(slots))[:] = slots


@kernel
def _note_hits(hits: NDArray[np.uint8], slots: Found) -> None:
    for i in range(len(slots)):
        if slots[i] >= 0 and hits[slots[i]] < _MOST_HITS:
            hits[slots[i]] += 1

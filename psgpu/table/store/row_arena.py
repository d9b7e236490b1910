"""Memory for packed rows, which grows without a copy."""

import numpy as np

from psgpu.native.pages import Pages
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.store import packed_rows
from psgpu.table.store.packed_rows import Floats, Found, Packed


class RowArena:
    """Its owner numbers the rows, and holds the locks. A view that is alive during `reserve` makes that copy all."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._heads = Pages(np.float32, 1, packed_rows.head_words(layout))
        self._tails = Pages(np.float32, 1, packed_rows.tail_words(layout))
        self._tail_pool = packed_rows.new_tail_pool()

    @property
    def heads(self) -> Floats:
        return self._heads.array

    @property
    def tails_used(self) -> int:
        return int(self._tail_pool[packed_rows.TAILS_USED])

    def packed(self, found: Found) -> Packed:
        return Packed(self._heads.array, self._tails.array, found)

    def has_room_for(self, heads: int, tails: int) -> bool:
        return heads <= len(self._heads.array) and tails <= len(self._tails.array)

    def reserve(self, heads: int, tails: int, most: int | None = None) -> None:
        """With `most`, there will never be more rows than that."""
        self._heads.reserve(heads, most)
        self._tails.reserve(tails, most)

    def pack(self, rows: Found, stored: StoredRows) -> None:
        pack = packed_rows.pack(self._layout)
        pack(self._heads.array, self._tails.array, self._tail_pool, rows, stored.rows, stored.history)

    def copy_in(self, source: Packed, rows: Found) -> None:
        """Store the source's row i as `rows[i]`, unless one of the two is -1."""
        packed_rows.copy_rows(*source, self._heads.array, self._tails.array, self._tail_pool, rows)

    def free_tails(self, rows: Found) -> None:
        packed_rows.free_tails(self._heads.array, self._tails.array, self._tail_pool, rows)

    def close_gaps(self, count: int, removed: Found) -> None:
        """Free the rows that `KeyIndex.remove` returned in an index that had `count`, and move rows as it did."""
        packed_rows.release(self._heads.array, self._tails.array, self._tail_pool, count, removed)

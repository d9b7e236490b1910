"""A table's rows, all in host memory."""

import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from psgpu.native.bits import Bits, Numbers
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys, Layout, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.store import operation_kernel, packed_rows
from psgpu.table.store.packed_rows import Found, Packed
from psgpu.table.store.row_arena import RowArena
from psgpu.table.store.row_store import ROWS_PER_LOCK, FrozenRows, Result, RowStore, Write
from psgpu.table.store.shared_lock import SharedLock

_SAMPLED_KEYS = 256  # of a write, to guess whether most of its keys are new


class MemoryStore(RowStore):
    """Rows are numbered without gaps, and a scan's cursor is a row number.

    The writer reads without the lock, as no other thread changes anything.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._lock = SharedLock()
        self._index = KeyIndex()
        self._arena = RowArena(layout)
        self._changed: Bits | None = None  # row numbers, once they are tracked
        self._frozen: weakref.WeakSet[_FrozenInMemory] = weakref.WeakSet()

    def __len__(self) -> int:
        return len(self._index)

    @property
    def keys_with_embedx(self) -> int:
        return self._arena.tails_used

    @property
    def changed_rows(self) -> int:
        return len(self._changed or ())

    def nbytes(self, new_keys: int = 0, with_embedx: int = 0) -> int:
        keys = len(self) + new_keys
        return self._index.bytes_for(keys) + packed_rows.nbytes(self.layout, keys, self.keys_with_embedx + with_embedx)

    def read(self, keys: Keys, use: Callable[[Packed], Result]) -> Result:
        with self._lock.shared():
            return use(self._arena.packed(self._index.find(keys)))

    def scan(self, cursor: int, limit: int, use: Callable[[Keys, Packed], Result]) -> tuple[Result, int]:
        with self._lock.shared():
            start = min(cursor, len(self))
            stop = min(start + limit, len(self))
            found = np.arange(start, stop, dtype=np.int32)
            result = use(self._index.keys[start:stop].copy(), self._arena.packed(found))
            return result, stop if stop < len(self) else 0

    def put(self, stored: StoredRows, write: Write) -> None:
        self.update(stored.keys, lambda _: stored, write, may_fail=False)

    def update(self, keys: Keys, change: Callable[[Packed], StoredRows], write: Write, *, may_fail: bool) -> None:
        if not (may_fail or write.check) and self._can_insert_unseen(keys):
            self._insert_unseen(keys, change)
            return
        found = self._index.find(keys)
        stored = change(self._arena.packed(found))
        new = np.flatnonzero(found < 0)
        if write.check:
            write.check(stored, len(new))
        self._reserve(new_keys=len(new), rows=len(keys))
        self._keep_for_frozen(found)
        with self._lock.exclusive():
            found[new] = self._index.insert(keys[new])
            self._arena.pack(found, stored)
        self._note_changed(found)

    def remove(self, keys: Keys) -> None:
        """Their memory is kept for later keys."""
        for start in range(0, len(keys), ROWS_PER_LOCK):
            some_keys = keys[start : start + ROWS_PER_LOCK]
            count_before = len(self)
            if self._frozen:
                self._keep_for_frozen(self._index.find(some_keys))
                last_rows = np.arange(max(0, count_before - len(some_keys)), count_before, dtype=np.int32)
                self._keep_for_frozen(last_rows)  # they move into the gaps
            with self._lock.exclusive():
                removed = self._index.remove(some_keys)
                self._arena.close_gaps(count_before, removed)
            if self._changed is not None:
                self._changed.follow_removals(count_before, removed)

    def apply(self, operation: RowOperation) -> None:
        encoded = operation_kernel.encode([operation])
        for start in range(0, len(self), ROWS_PER_LOCK):
            stop = min(start + ROWS_PER_LOCK, len(self))
            self._keep_for_frozen(np.arange(start, stop, dtype=np.int32))
            with self._lock.exclusive():
                operation_kernel.apply_to_heads(self.layout, encoded, self._arena.heads[start:stop])

    def expect(self, count: int) -> None:
        self._index.reserve(count, self._lock.exclusive)

    def track_changes(self) -> None:
        self._changed = Bits()

    def freeze(self, changed_only: bool) -> FrozenRows:
        assert self._changed is not None or not changed_only
        rows = self._changed.copy() if changed_only and self._changed is not None else Bits.below(len(self))
        frozen = _FrozenInMemory(rows, self._copy_rows, self._lock)
        self._frozen.add(frozen)
        return frozen

    def _can_insert_unseen(self, keys: Keys) -> bool:
        """Whether to insert the keys without a `find` first, which saves a search for each new one.

        For stored keys it would only keep readers out for longer. Nor may the index grow for keys that it has.
        """
        if len(keys) <= _SAMPLED_KEYS or self._frozen or not self._index.has_room_for(len(self) + len(keys)):
            return False
        absent = np.count_nonzero(self._index.find(keys[:_SAMPLED_KEYS]) < 0)
        return bool(absent > _SAMPLED_KEYS // 2)

    def _insert_unseen(self, keys: Keys, change: Callable[[Packed], StoredRows]) -> None:
        count_before = len(self)
        self._reserve(new_keys=len(keys), rows=len(keys))
        with self._lock.exclusive():
            rows = self._index.insert(keys.copy())  # a message's are read-only, which numba would compile for
            found = np.where(rows < count_before, rows, -1)
            self._arena.pack(rows, change(self._arena.packed(found)))
        self._note_changed(rows)

    def _reserve(self, new_keys: int, rows: int) -> None:
        """Map all the memory that a write can need. This comes first, so that running out of it changes nothing."""
        keys = len(self) + new_keys
        tails = self.keys_with_embedx + rows
        if not self._arena.has_room_for(keys, tails):
            with self._lock.exclusive():
                self._arena.reserve(keys, tails)
        self._index.reserve(keys, self._lock.exclusive)
        if self._changed is not None:
            self._changed.reserve(keys)

    def _note_changed(self, rows: Found) -> None:
        if self._changed is not None:
            self._changed.add(rows.astype(np.int64))

    def _keep_for_frozen(self, rows: Found) -> None:
        """These rows are about to change or to move."""
        if self._frozen:
            for frozen in self._frozen:
                frozen.keep(rows.astype(np.int64))

    def _copy_rows(self, rows: Numbers) -> StoredRows:
        return self._arena.packed(rows.astype(np.int32)).unpacked(self.layout, self._index.keys[rows])


class _FrozenInMemory(FrozenRows):
    """The rows stay in the store. The writer copies one only if it changes it before it has been taken."""

    def __init__(self, rows: Bits, copy_rows: Callable[[Numbers], StoredRows], store_lock: SharedLock) -> None:
        self._in_place = rows
        self._copies: deque[StoredRows] = deque()
        self._left = len(rows)
        self._next_row = 0
        self._copy_rows = copy_rows
        self._store_lock = store_lock
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._left

    def keep(self, rows: Numbers) -> None:
        with self._lock:
            needed = np.unique(rows[self._in_place.has(rows)])
            if len(needed):
                self._copies.append(self._copy_rows(needed))
                self._in_place.discard(needed)

    def take(self, limit: int) -> StoredRows:
        with self._store_lock.shared(), self._lock:
            taken = self._take_copies(limit) if self._copies else self._take_in_place(limit)  # copies cost memory
            self._left -= len(taken.keys)
            return taken

    def _take_copies(self, limit: int) -> StoredRows:
        copies = self._copies.popleft()
        if len(copies.keys) > limit:
            self._copies.appendleft(copies.part(slice(limit, None)))
        return copies.part(slice(limit))

    def _take_in_place(self, limit: int) -> StoredRows:
        rows = self._in_place.members(self._next_row, limit)
        taken = self._copy_rows(rows)
        self._in_place.discard(rows)
        self._next_row = int(rows.max(initial=0))
        return taken

"""A sparse table in host memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.native.pages import Pages
from psgpu.table import lifecycle
from psgpu.table.layout import Keys, Layout, Rows, StoredRows, settings
from psgpu.table.pushes import merge_pushes
from psgpu.table.rules import apply_pushes
from psgpu.table.store import packed_rows
from psgpu.table.store.packed_rows import Floats, Found
from psgpu.table.store.shared_lock import SharedLock

Admit = Callable[[StoredRows, int], None]  # sees a write and its number of new keys first, and may raise
_HISTORY = slice(packed_rows.DELTA_SCORE, packed_rows.UNSEEN_DAYS + 1)
_NOT_PUSHED = np.empty((0, 3), np.float32)
_CHUNK = 1 << 14  # rows that a sweep changes while readers wait


class Table:
    """For any number of readers beside one writer. A reader sees a write's rows all before or all after it."""

    def __init__(self, config: TableConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.layout = Layout.of(config)
        self._settings = settings(config)
        self._lock = SharedLock()
        self._index = KeyIndex()
        self._heads = Pages(np.float32, 1, packed_rows.head_words(self.layout))
        self._tails = Pages(np.float32, 1, packed_rows.tail_words(self.layout))
        self._account = np.zeros(3, np.int64)
        self._pull = [packed_rows.pull((self.layout, counts)) for counts in (False, True)]

    def __len__(self) -> int:
        return len(self._index)

    @property
    def keys_with_embedx(self) -> int:
        return int(self._account[packed_rows.TAILS_USED])

    def nbytes(self, more: int = 0) -> int:
        """Memory in use, or with that many more keys that have no embedx yet."""
        keys, tail_words = len(self) + more, self.keys_with_embedx * packed_rows.tail_words(self.layout)
        return self._index.bytes_for(keys) + 4 * (keys * packed_rows.head_words(self.layout) + tail_words)

    def read(self, keys: Keys) -> Rows:
        """Whole rows. An absent key gives its initial row and is not stored."""
        with self._lock.shared():
            return self._unpack(keys, self._index.find(keys))

    def pull(self, keys: Keys, counts: bool = False) -> tuple[Floats, NDArray[np.bool_]]:
        """Weights [n, width], after show and click if `counts`; and which keys are stored."""
        out, spare = np.empty((len(keys), 2 * counts + self.layout.width), "f4"), np.empty(self.layout.words, "f4")
        with self._lock.shared():
            found = self._index.find(keys)
            arrays = self._heads.array, self._tails.array, keys, found, spare, out
            self._pull[counts](self._settings, np.uint64(self.seed), *arrays)
            del arrays  # a view that outlived the lock would make the next growth copy the table
        return out, found >= 0

    def scan(
        self, start: int, limit: int, selection: lifecycle.Selection = "all", config: TableConfig | None = None
    ) -> StoredRows:
        """Copies of the selected ones among `limit` rows in storage order. Only `remove` changes that order."""
        with self._lock.shared():
            span = slice(min(start, len(self)), min(start + limit, len(self)))
            found = np.arange(span.start, span.stop, dtype=np.int32)
            keys, history = self._index.keys[span].copy(), self._heads.array[span, _HISTORY].copy()
            if selection != "all":
                chosen = lifecycle.selected(config or self.config, selection, self._counts(span), history)
                keys, found, history = keys[chosen], found[chosen], history[chosen]
            return StoredRows(keys, self._unpack(keys, found), history)

    def push(self, keys: Keys, counts: Floats, grads: Floats, admit: Admit | None = None) -> None:
        """One merged update per key, from counts [n, 3] and gradients [n, width]. All of it or none."""
        keys, counts, grads = merge_pushes(keys, counts, grads)
        order, found = np.arange(len(keys), dtype=np.int32), self._index.find(keys)
        rows = self._unpack(keys, found)
        apply_pushes(self.layout)(self._settings, np.uint64(self.seed), keys, rows, order, counts, grads, 1.0)
        if not (packed_rows.finite(grads.reshape(-1)) and packed_rows.all_finite(self.layout, rows)):
            raise InputError("the push would overflow a row to NaN or Inf; nothing was changed")
        self._put(StoredRows(keys, rows, self._next_history(self.config, found, rows, counts)), found, admit)

    def write(self, keys: Keys, rows: Rows, scoring: TableConfig, admit: Admit | None = None) -> None:
        """Replace or create trained rows. `scoring` turns the change in counts into delta_score."""
        self._check(rows)
        found = self._index.find(keys)
        self._put(StoredRows(keys, rows, self._next_history(scoring, found, rows, _NOT_PUSHED)), found, admit)

    def restore(self, stored: StoredRows, admit: Admit | None = None) -> None:
        """The inverse of `scan`."""
        self._check(stored.rows)
        self._put(stored, self._index.find(stored.keys), admit)

    def remove(self, keys: Keys) -> None:
        """Later keys take over the memory."""
        for start in range(0, len(keys), _CHUNK):
            with self._lock.exclusive():
                count, removed = len(self), self._index.remove(keys[start : start + _CHUNK])
                packed_rows.release(self._heads.array, self._tails.array, self._account, count, removed)

    def shrink(self, config: TableConfig, dry_run: bool = False) -> Keys:
        """Decay show and click, and delete the stale rows. Returns their keys."""
        stale = [np.empty(0, np.uint64)]
        for span in self._sweep():
            counts = lifecycle.decayed(config, self._counts(span))
            stale.append(self._index.keys[span][lifecycle.stale(config, counts, self._heads.array[span, _HISTORY])])
            if not dry_run:
                self._counts(span)[:] = counts
        keys = np.concatenate(stale)
        if not dry_run:
            self.remove(keys)
        return keys

    def age(self) -> None:
        for span in self._sweep():
            self._heads.array[span, packed_rows.UNSEEN_DAYS] += 1

    def mark_published(self, selection: lifecycle.Selection, config: TableConfig) -> None:
        for span in self._sweep():
            history = self._heads.array[span, _HISTORY]
            history[lifecycle.selected(config, selection, self._counts(span), history), 0] = 0

    def warm_up(self, clients: bool) -> None:
        """Compile or load the kernels by using them on this table, so that no first call is slow."""
        keys = np.frombuffer(np.zeros(64, np.uint64).tobytes(), np.uint64)  # read-only, as those of a message are
        rows = np.frombuffer(self.read(keys).tobytes(), np.float32).reshape(len(keys), -1)
        self.write(keys, rows, self.config)
        if clients:
            self.push(keys, np.ones((len(keys), 3), np.float32), rows[:, : self.layout.width].copy())
            self.pull(keys), self.pull(keys, counts=True)
            self.restore(self.scan(0, 1))
            self.remove(keys)

    def _sweep(self) -> Iterator[slice]:
        for start in range(0, len(self), _CHUNK):
            with self._lock.exclusive():
                yield slice(start, min(start + _CHUNK, len(self)))

    def _counts(self, span: slice) -> NDArray[Any]:
        return self.layout.counts(self._heads.array[span, packed_rows.COUNTS : packed_rows.COUNTS + self.layout.slot])

    def _check(self, rows: Rows) -> None:
        if not packed_rows.all_finite(self.layout, rows):
            raise InputError("a row holds NaN or Inf; nothing was changed")

    def _unpack(self, keys: Keys, found: Found) -> Rows:
        rows = np.empty((len(keys), self.layout.words), np.float32)
        heads, tails = self._heads.array, self._tails.array
        packed_rows.unpack(self.layout)(self._settings, np.uint64(self.seed), heads, tails, keys, found, rows)
        return rows

    def _next_history(self, scoring: TableConfig, found: Found, rows: Rows, pushed: Floats) -> Floats:
        history = np.empty((len(rows), 2), np.float32)
        packed_rows.next_history(self.layout)(settings(scoring), self._heads.array, found, rows, pushed, history)
        return history

    def _put(self, stored: StoredRows, found: Found, admit: Admit | None) -> None:
        new = np.flatnonzero(found < 0)
        if admit:
            admit(stored, len(new))
        with self._lock.exclusive():
            # All memory is mapped first, so that running out of it changes nothing.
            self._heads.reserve(len(self) + len(new))
            self._tails.reserve(self.keys_with_embedx + len(found))
            self._index.reserve(len(self) + len(new))
            found[new] = self._index.insert(stored.keys[new])
            packed_rows.pack(self.layout)(self._heads.array, self._tails.array, self._account, found, *stored[1:])

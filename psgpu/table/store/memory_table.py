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
from psgpu.table.layout import (
    COUNT_COLUMNS,
    DELTA_SCORE,
    HISTORY_COLUMNS,
    SCORE_COLUMNS,
    STORED_DELTA_SCORE,
    UNSEEN_DAYS,
    WORD_BYTES,
    Keys,
    Layout,
    Rows,
    Scores,
    StoredRows,
    settings,
)
from psgpu.table.pushes import merge_pushes
from psgpu.table.rules import apply_pushes
from psgpu.table.store import packed_rows
from psgpu.table.store.packed_rows import Floats, Found
from psgpu.table.store.shared_lock import SharedLock

# It is called before a write, with the rows and the number of new keys among them. It refuses the write by raising.
Admit = Callable[[StoredRows, int], None]

_NO_PUSHED_COUNTS = np.empty((0, COUNT_COLUMNS), np.float32)
_ROWS_PER_LOCK = 1 << 14  # an operation on the whole table lets readers in after this many rows
_SAMPLED_KEYS = 256  # of a write, to guess whether most of its keys are new


class Table:
    """One shard's rows of a sparse table, in memory.

    It is safe for any number of readers beside one writer. A reader sees a write's rows all before or all after it.
    The writer reads without the lock, as no other thread changes anything. No view of the heads or the tails may
    outlive the lock in a reader: it would make the next growth copy the table.
    """

    def __init__(self, config: TableConfig, seed: int) -> None:
        self.config = config
        self.seed = seed
        self.layout = Layout.of(config)
        self._settings = settings(config)
        self._lock = SharedLock()
        self._index = KeyIndex()
        self._heads = Pages(np.float32, 1, packed_rows.head_words(self.layout))
        self._tails = Pages(np.float32, 1, packed_rows.tail_words(self.layout))
        self._tail_pool = packed_rows.new_tail_pool()
        self._pull_kernels = {counts: packed_rows.pull(self.layout, counts) for counts in (False, True)}

    def __len__(self) -> int:
        return len(self._index)

    @property
    def keys_with_embedx(self) -> int:
        return int(self._tail_pool[packed_rows.TAILS_USED])

    def nbytes(self, more: int = 0) -> int:
        """The memory that the table uses, or would use with `more` new keys that have no embedx yet."""
        keys = len(self) + more
        head_words = keys * packed_rows.head_words(self.layout)
        tail_words = self.keys_with_embedx * packed_rows.tail_words(self.layout)
        return self._index.bytes_for(keys) + WORD_BYTES * (head_words + tail_words)

    def read(self, keys: Keys) -> Rows:
        """The keys' whole rows. An absent key gives its initial row and is not stored."""
        with self._lock.shared():
            return self._unpack(keys, self._index.find(keys))

    def read_stored(self, keys: Keys) -> tuple[Rows, NDArray[np.bool_]]:
        """The whole rows of the keys that exist, in order; and which those are."""
        with self._lock.shared():
            found = self._index.find(keys)
            exists = found >= 0
            if exists.all():
                return self._unpack(keys, found), exists
            stored = np.flatnonzero(exists)
            return self._unpack(keys[stored], found[stored]), exists

    @property
    def has_one_initial_row(self) -> bool:
        """Whether all keys start alike: with an embed_w of zero, and without embedx."""
        return self.layout.embed_dim > 0 and self.config.zero_init

    def initial_row(self) -> Rows:
        """The row [1, words] of any absent key, if the table `has_one_initial_row`."""
        assert self.has_one_initial_row
        return self._unpack(keys=np.zeros(1, np.uint64), found=np.full(1, -1, np.int32))

    def pull(self, keys: Keys, counts: bool = False) -> tuple[Floats, NDArray[np.bool_]]:
        """The weights [n, width], or with `counts` [n, 2 + width] with show and click first; and which keys exist."""
        columns = 2 + self.layout.width if counts else self.layout.width
        out = np.empty((len(keys), columns), np.float32)
        spare_row = np.empty(self.layout.words, np.float32)
        pull = self._pull_kernels[counts]
        with self._lock.shared():
            found = self._index.find(keys)
            seed = np.uint64(self.seed)
            pull(self._settings, seed, self._heads.array, self._tails.array, keys, found, spare_row, out)
        return out, found >= 0

    def scores(self, keys: Keys) -> tuple[Scores, NDArray[np.bool_]]:
        """The show, click and delta_score [m, 3] of the m keys that exist, in order; and which those are."""
        with self._lock.shared():
            found = self._index.find(keys)
            exists = found >= 0
            heads = self._heads.array.take(found[exists], axis=0)
        scores = np.empty((len(heads), SCORE_COLUMNS), np.float64)
        scores[:, :STORED_DELTA_SCORE] = packed_rows.counts_of(self.layout, heads)
        scores[:, STORED_DELTA_SCORE] = heads[:, packed_rows.HISTORY + DELTA_SCORE]
        return scores, exists

    def scan(
        self, start: int, limit: int, selection: lifecycle.Selection = "all", config: TableConfig | None = None
    ) -> StoredRows:
        """Copy those of the `limit` rows from `start` that `selection` takes, by `config` or the table's own.

        Rows are in storage order, which only `remove` changes.
        """
        with self._lock.shared():
            span = slice(min(start, len(self)), min(start + limit, len(self)))
            found = np.arange(span.start, span.stop, dtype=np.int32)
            keys = self._index.keys[span].copy()
            history = self._history(span).copy()
            if selection != "all":
                chosen = lifecycle.selected(config or self.config, selection, self._counts(span), history)
                keys = keys[chosen]
                found = found[chosen]
                history = history[chosen]
            return StoredRows(keys, self._unpack(keys, found), history)

    def push(self, keys: Keys, counts: Floats, grads: Floats, admit: Admit | None = None) -> None:
        """Update each key once, from its merged counts [n, 3] and gradients [n, width]. An error changes nothing."""
        keys, counts, grads = merge_pushes(keys, counts, grads)
        found = self._index.find(keys)
        rows = self._unpack(keys, found)
        targets = np.arange(len(keys), dtype=np.int32)
        apply_pushes(self.layout)(self._settings, np.uint64(self.seed), keys, rows, targets, counts, grads, scale=1.0)
        if not (packed_rows.finite(grads.reshape(-1)) and packed_rows.all_finite(self.layout, rows)):
            raise InputError("the push would overflow a row to NaN or Inf; nothing was changed")
        history = self._next_history(self.config, found, rows, counts)
        self._put(StoredRows(keys, rows, history), found, admit)

    def write(self, keys: Keys, rows: Rows, scoring: TableConfig, admit: Admit | None = None) -> None:
        """Replace or create trained rows. `scoring` turns the change in counts into delta_score."""
        self._replace(keys, rows, lambda found: self._next_history(scoring, found, rows, _NO_PUSHED_COUNTS), admit)

    def restore(self, stored: StoredRows, admit: Admit | None = None) -> None:
        """Store rows with their history, as `scan` gave them."""
        self._replace(stored.keys, stored.rows, lambda _: stored.history, admit)

    def expect(self, count: int) -> None:
        """Give the index its size for that many keys at once, which is quicker than growing to it."""
        with self._lock.exclusive():
            self._index.reserve(count)

    def remove(self, keys: Keys) -> None:
        """Delete those of the keys that exist. Their memory is kept for later keys."""
        for start in range(0, len(keys), _ROWS_PER_LOCK):
            with self._lock.exclusive():
                count_before = len(self)
                removed = self._index.remove(keys[start : start + _ROWS_PER_LOCK])
                packed_rows.release(self._heads.array, self._tails.array, self._tail_pool, count_before, removed)

    def shrink(self, config: TableConfig, dry_run: bool = False) -> Keys:
        """Decay show and click, and delete the stale rows. Returns their keys."""
        stale_keys = [np.empty(0, np.uint64)]
        for span in self._locked_spans():
            counts = lifecycle.decayed(config, self._counts(span))
            is_stale = lifecycle.stale(config, counts, self._history(span))
            stale_keys.append(self._index.keys[span][is_stale])
            if not dry_run:
                self._counts(span)[:] = counts
        keys = np.concatenate(stale_keys)
        if not dry_run:
            self.remove(keys)
        return keys

    def age(self) -> None:
        """Add a day to every row's unseen_days."""
        for span in self._locked_spans():
            self._history(span)[:, UNSEEN_DAYS] += 1

    def mark_published(self, selection: lifecycle.Selection, config: TableConfig) -> None:
        """Zero the delta_score of the rows that `selection` takes."""
        for span in self._locked_spans():
            history = self._history(span)
            published = lifecycle.selected(config, selection, self._counts(span), history)
            history[published, DELTA_SCORE] = 0

    def warm_up(self, clients: bool) -> None:
        """Compile or load the kernels, so that no first call is slow. It writes to this table, so use a spare one.

        Without `clients` it leaves out the kernels that a training job does not need.
        """
        # numba compiles separately for read-only arrays, which those of a message are.
        keys = np.frombuffer(np.zeros(64, np.uint64).tobytes(), np.uint64)
        rows = np.frombuffer(self.read(keys).tobytes(), np.float32).reshape(len(keys), -1)
        self.write(keys, rows, self.config)
        if clients:
            counts = np.ones((len(keys), COUNT_COLUMNS), np.float32)
            self.push(keys, counts, grads=rows[:, : self.layout.width].copy())
            self.pull(keys)
            self.pull(keys, counts=True)
            self.restore(self.scan(0, 1))
            self.remove(keys)

    def _locked_spans(self) -> Iterator[slice]:
        """Yield all rows, a span at a time. The caller's loop body runs under the exclusive lock."""
        for start in range(0, len(self), _ROWS_PER_LOCK):
            with self._lock.exclusive():
                yield slice(start, min(start + _ROWS_PER_LOCK, len(self)))

    def _counts(self, span: slice) -> NDArray[Any]:
        """A view [n, 2] of show and click."""
        return packed_rows.counts_of(self.layout, self._heads.array[span])

    def _history(self, span: slice) -> Floats:
        """A view [n, 2] of delta_score and unseen_days."""
        return self._heads.array[span, packed_rows.HISTORY : packed_rows.HISTORY + HISTORY_COLUMNS]

    def _unpack(self, keys: Keys, found: Found) -> Rows:
        rows = np.empty((len(keys), self.layout.words), np.float32)
        keys = keys.view()
        keys.flags.writeable = False  # as a message's are, or numba would compile the kernel twice
        unpack = packed_rows.unpack(self.layout)
        unpack(self._settings, np.uint64(self.seed), self._heads.array, self._tails.array, keys, found, rows)
        return rows

    def _next_history(self, scoring: TableConfig, found: Found, rows: Rows, pushed: Floats) -> Floats:
        history = np.empty((len(rows), HISTORY_COLUMNS), np.float32)
        packed_rows.next_history(self.layout)(settings(scoring), self._heads.array, found, rows, pushed, history)
        return history

    def _replace(self, keys: Keys, rows: Rows, history_of: Callable[[Found], Floats], admit: Admit | None) -> None:
        """Store whole rows. `history_of` gives their history from the keys' row numbers before the write."""
        if not packed_rows.all_finite(self.layout, rows):
            raise InputError("a row holds NaN or Inf; nothing was changed")
        if admit or not self._can_insert_unseen(keys):
            found = self._index.find(keys)
            self._put(StoredRows(keys, rows, history_of(found)), found, admit)
            return
        with self._lock.exclusive():
            count_before = len(self)
            self._reserve(new_keys=len(keys), rows=len(keys))
            row_numbers = self._index.insert(keys.copy())  # a message's are read-only, which numba would compile for
            found = np.where(row_numbers < count_before, row_numbers, -1)
            self._pack(row_numbers, rows, history_of(found))

    def _can_insert_unseen(self, keys: Keys) -> bool:
        """Whether to insert the keys without a `find` first, which saves a search for each new one.

        For stored keys it would only keep readers out for longer. Nor may the index grow for keys that it has.
        """
        if len(keys) <= _SAMPLED_KEYS or not self._index.has_room_for(len(self) + len(keys)):
            return False
        absent = np.count_nonzero(self._index.find(keys[:_SAMPLED_KEYS]) < 0)
        return bool(absent > _SAMPLED_KEYS // 2)

    def _put(self, stored: StoredRows, found: Found, admit: Admit | None) -> None:
        """Store the rows at the row numbers `found`. Where that is -1, the key is inserted and `found` filled in."""
        new = np.flatnonzero(found < 0)
        if admit:
            admit(stored, len(new))
        with self._lock.exclusive():
            self._reserve(new_keys=len(new), rows=len(found))
            found[new] = self._index.insert(stored.keys[new])
            self._pack(found, stored.rows, stored.history)

    def _reserve(self, new_keys: int, rows: int) -> None:
        """Map all the memory that a write can need. This comes first, so that running out of it changes nothing."""
        self._heads.reserve(len(self) + new_keys)
        self._tails.reserve(self.keys_with_embedx + rows)
        self._index.reserve(len(self) + new_keys)

    def _pack(self, row_numbers: Found, rows: Rows, history: Floats) -> None:
        pack = packed_rows.pack(self.layout)
        pack(self._heads.array, self._tails.array, self._tail_pool, row_numbers, rows, history)

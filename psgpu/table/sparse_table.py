"""One shard of a sparse table: what pulls, pushes and writes do with the rows of a store."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.errors import InputError
from psgpu.table import lifecycle
from psgpu.table.layout import (
    COUNT_COLUMNS,
    DELTA_SCORE,
    HISTORY_COLUMNS,
    MOST_STEPS,
    PRECISIONS,
    SCORE_COLUMNS,
    STORED_DELTA_SCORE,
    Keys,
    Layout,
    Rows,
    Scores,
    StoredRows,
    settings,
)
from psgpu.table.pushes import merge_pushes
from psgpu.table.row_operation import RowOperation
from psgpu.table.rules import apply_pushes
from psgpu.table.store import packed_rows
from psgpu.table.store.memory_store import MemoryStore
from psgpu.table.store.packed_rows import Floats, Packed
from psgpu.table.store.row_store import PLAIN_WRITE, Result, RowStore, Write

Flags = NDArray[np.bool_]

_NO_PUSHED_COUNTS = np.empty((0, COUNT_COLUMNS), np.float32)
_SCANNED_WORDS = 1 << 19  # of the rows that a walk over the whole table takes at once
_KEYS_THAT_GROW_AN_INDEX = 1000


class Page(NamedTuple):
    """A step of a scan."""

    rows: StoredRows
    next: int  # the cursor for the following rows, or 0 after the last


class Table:
    """Like its store, it is safe for any number of readers beside one writer."""

    def __init__(self, config: TableConfig, seed: int, store: RowStore | None = None) -> None:
        """Without a `store`, the rows are in memory.

        If the store's layout is for serving, rows can be read, restored and removed, but not trained.
        """
        self.config = config
        self.seed = seed
        self.store = MemoryStore(Layout.of(config)) if store is None else store
        self.layout = self.store.layout
        # The highest number of a step that a row has taken, or None if the rules count no steps. Only the rows store
        # it, so it comes along wherever they go: into checkpoints, onto the disk and to other shards.
        self.steps = 0 if self.layout.step_words() else None
        self._settings = settings(config)
        self._pull_kernels = {counts: packed_rows.pull(self.layout, counts) for counts in (False, True)}

    def __len__(self) -> int:
        return len(self.store)

    @property
    def precision(self) -> RowPrecision:
        """That in which embedx is held. Reads give float32 all the same."""
        return PRECISIONS[self.layout.precision]

    def read(self, keys: Keys) -> Rows:
        """The keys' whole rows. An absent key gives its initial row and is not stored."""
        return self.store.read(keys, partial(self._unpack, keys))

    def read_stored(self, keys: Keys) -> tuple[Rows, Flags]:
        """The whole rows of the keys that exist, in order; and which those are."""

        def unpack_stored(packed: Packed) -> tuple[Rows, Flags]:
            exists = packed.found >= 0
            if exists.all():
                return self._unpack(keys, packed), exists
            stored = np.flatnonzero(exists)
            return self._unpack(keys[stored], packed.chosen(stored)), exists

        return self.store.read(keys, unpack_stored)

    @property
    def has_one_initial_row(self) -> bool:
        """Whether all keys start alike: with an embed_w of zero, and without embedx."""
        return self.layout.embed_dim > 0 and self.config.zero_init

    def initial_row(self) -> Rows:
        """The row [1, words] of any absent key, if the table `has_one_initial_row`."""
        assert self.has_one_initial_row
        return self._unpack(np.zeros(1, np.uint64), Packed.absent(self.layout, 1))

    def pull(self, keys: Keys, counts: bool = False) -> tuple[Floats, Flags]:
        """The weights [n, width], or with `counts` [n, 2 + width] with show and click first; and which keys exist."""
        columns = 2 + self.layout.width if counts else self.layout.width
        out = np.empty((len(keys), columns), np.float32)
        spare_row = np.empty(self.layout.words, np.float32)
        kernel = self._pull_kernels[counts]

        def fill(packed: Packed) -> packed_rows.Found:
            kernel(self._settings, np.uint64(self.seed), packed.heads, packed.tails, keys, packed.found, spare_row, out)
            return packed.found

        return out, self.store.read(keys, fill) >= 0

    def scores(self, keys: Keys) -> tuple[Scores, Flags]:
        """The show, click and delta_score [m, 3] of the m keys that exist, in order; and which those are."""

        def copy_heads(packed: Packed) -> tuple[Floats, Flags]:
            exists = packed.found >= 0
            return packed.heads.take(packed.found[exists], axis=0), exists

        heads, exists = self.store.read(keys, copy_heads)
        scores = np.empty((len(heads), SCORE_COLUMNS), np.float64)
        scores[:, :STORED_DELTA_SCORE] = packed_rows.counts_of(self.layout, heads)
        scores[:, STORED_DELTA_SCORE] = packed_rows.history_of(self.layout, heads)[:, DELTA_SCORE]
        return scores, exists

    def scan(
        self, cursor: int, limit: int, selection: lifecycle.Selection = "all", config: TableConfig | None = None
    ) -> Page:
        """Copy those of the next `limit` rows that `selection` takes, by `config` or the table's own."""

        def copy_selected(keys: Keys, packed: Packed) -> StoredRows:
            if selection == "all":
                return packed.unpacked(self.layout, keys)
            chosen = np.flatnonzero(lifecycle.selected(config or self.config, selection, *self._facts(packed)))
            return packed.chosen(chosen).unpacked(self.layout, keys[chosen])

        return Page(*self.store.scan(cursor, limit, copy_selected))

    def batches(self) -> Iterator[StoredRows]:
        """Yield all rows. Nothing may be written meanwhile."""
        return self._walk(lambda keys, packed: packed.unpacked(self.layout, keys))

    def counts(self) -> Iterator[tuple[Keys, lifecycle.Counts]]:
        """Yield all keys with their show and click. Nothing may be written meanwhile."""
        return self._walk(lambda keys, packed: (keys, self._facts(packed)[0]))

    def stale_keys(self, config: TableConfig) -> Keys:
        """Those that a shrink with these thresholds would delete."""

        def stale(keys: Keys, packed: Packed) -> Keys:
            counts, history = self._facts(packed)
            return keys[lifecycle.stale(config, lifecycle.decayed(config, counts), history)]

        return np.concatenate(list(self._walk(stale)))

    def push(self, keys: Keys, counts: Floats, grads: Floats, write: Write = PLAIN_WRITE, step: int = 0) -> None:
        """Update each key once, from its merged counts [n, 3] and gradients [n, width]. An error changes nothing.

        `step` is the number of the step that the push is part of, or 0 for the one after `steps`.
        """
        assert not self.layout.serving
        keys, counts, grads = merge_pushes(keys, counts, grads)
        step_settings = self._settings
        if self.steps is not None:
            step = min(step or self.steps + 1, MOST_STEPS)
            step_settings = settings(self.config, step)

        def updated(old: Packed) -> StoredRows:
            rows = self._unpack(keys, old)
            targets = np.arange(len(keys), dtype=np.int32)
            seed = np.uint64(self.seed)
            apply_pushes(self.layout)(step_settings, seed, keys, rows, targets, counts, grads, scale=1.0)
            if not (packed_rows.finite(grads.reshape(-1)) and packed_rows.all_finite(self.layout, rows)):
                raise InputError("the push would overflow a row to NaN or Inf; nothing was changed")
            return StoredRows(keys, rows, self._next_history(self.config, old, rows, counts))

        self.store.update(keys, updated, write, may_fail=True)
        if self.steps is not None:
            self.steps = max(self.steps, step)

    def write(self, keys: Keys, rows: Rows, scoring: TableConfig, write: Write = PLAIN_WRITE) -> None:
        """Replace or create trained rows. `scoring` turns the change in counts into delta_score."""
        assert not self.layout.serving

        def with_history(old: Packed) -> StoredRows:
            return StoredRows(keys, rows, self._next_history(scoring, old, rows, _NO_PUSHED_COUNTS))

        self._check_finite(rows)
        self.store.update(keys, with_history, write, may_fail=False)
        self._note_steps(rows)

    def restore(self, stored: StoredRows, write: Write = PLAIN_WRITE) -> None:
        """Store rows with their history, as `scan` gave them. An embedx that is in the table's precision is exact."""
        self._check_finite(stored.rows)
        self.store.put(stored, write)
        self._note_steps(stored.rows)

    def recount_steps(self) -> None:
        """Read `steps` from the rows, after they were put into the store directly. Nothing may be written meanwhile."""
        if self.steps is not None:
            for batch in self.batches():
                self._note_steps(batch.rows)

    def warm_up(self, clients: bool) -> None:
        """Compile or load the kernels, so that no first call is slow. It writes to this table, so use a spare one.

        Without `clients` it leaves out the kernels that a training job does not need.
        """
        # numba compiles separately for read-only arrays, which those of a message are.
        keys = np.frombuffer(np.arange(64, dtype=np.uint64).tobytes(), np.uint64)
        rows = np.frombuffer(self.read(keys).tobytes(), np.float32).reshape(len(keys), -1)
        self.write(keys, rows, self.config)
        self.read(keys)
        if clients:
            counts = np.ones((len(keys), COUNT_COLUMNS), np.float32)
            self.push(keys, counts, grads=rows[:, : self.layout.width].copy())
            self.pull(keys)
            self.pull(keys, counts=True)
            self.store.expect(_KEYS_THAT_GROW_AN_INDEX)
            self.store.track_changes()
            frozen = self.store.freeze(changed_only=False)
            self.restore(self.scan(0, len(keys)).rows)
            frozen.take(len(keys))
            self.store.apply(RowOperation(kind="age"))
            self.store.remove(keys)

    def warm_up_serving(self) -> None:
        """Likewise for reads and deletes, as each layout for serving has its own kernels. Nothing changes."""
        for keys in (np.frombuffer(b"", np.uint64), np.empty(0, np.uint64)):  # read-only or not
            self.read(keys)
            self.pull(keys)
            self.pull(keys, counts=True)
        MemoryStore(self.layout).remove(np.frombuffer(bytes(8), np.uint64))

    def _walk(self, use: Callable[[Keys, Packed], Result]) -> Iterator[Result]:
        return self.store.walk(_SCANNED_WORDS // self.layout.words, use)

    def _facts(self, packed: Packed) -> tuple[lifecycle.Counts, lifecycle.History]:
        """Copies of the counts and of the history."""
        heads = packed.heads.take(packed.found, axis=0)
        return packed_rows.counts_of(self.layout, heads), packed_rows.history_of(self.layout, heads)

    def _unpack(self, keys: Keys, packed: Packed) -> Rows:
        return packed.whole_rows(self.layout, keys, self._settings, self.seed)

    def _next_history(self, scoring: TableConfig, old: Packed, rows: Rows, pushed: Floats) -> Floats:
        history = np.empty((len(rows), HISTORY_COLUMNS), np.float32)
        packed_rows.next_history(self.layout)(settings(scoring), old.heads, old.found, rows, pushed, history)
        return history

    def _note_steps(self, rows: Rows) -> None:
        if self.steps is not None:
            highest = rows[:, self.layout.step_words()].max(initial=self.steps)
            self.steps = int(min(highest, MOST_STEPS))

    def _check_finite(self, rows: Rows) -> None:
        if not packed_rows.all_finite(self.layout, rows):
            raise InputError("a row holds NaN or Inf; nothing was changed")

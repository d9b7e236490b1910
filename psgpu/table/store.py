"""A sparse table in host memory."""

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table import TableConfig
from psgpu.errors import InputError
from psgpu.table import packing
from psgpu.table.index import KeyIndex
from psgpu.table.layout import Keys, Layout, Rows, StoredRows, settings
from psgpu.table.lock import SharedLock
from psgpu.table.pages import Pages
from psgpu.table.pushes import merge_pushes
from psgpu.table.rules import apply_pushes

Floats = NDArray[np.float32]
_HISTORY = slice(packing.DELTA_SCORE, packing.UNSEEN_DAYS + 1)
_NOT_PUSHED = np.empty((0, 3), np.float32)


class Table:
    """Safe from any thread. A reader sees each call's rows all before or all after any write."""

    def __init__(self, config: TableConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.layout = Layout.of(config)
        self._settings = settings(config)
        self._lock = SharedLock()
        self._index = KeyIndex()
        self._heads = Pages(np.float32, 1, packing.head_words(self.layout))
        self._tails = Pages(np.float32, 1, packing.tail_words(self.layout))
        self.keys_with_embedx = 0

    def __len__(self) -> int:
        return len(self._index)

    @property
    def nbytes(self) -> int:
        words = len(self) * packing.head_words(self.layout) + self.keys_with_embedx * packing.tail_words(self.layout)
        return self._index.nbytes + 4 * words

    def read(self, keys: Keys) -> Rows:
        """Whole rows. An absent key gives its initial row and is not stored."""
        with self._lock.shared():
            return self._unpack(keys, self._index.find(keys))

    def pull(self, keys: Keys, counts: bool = False) -> Floats:
        """Weights [n, width], after show and click if `counts`."""
        rows = self.read(keys)
        weights = rows[:, self.layout.weights : self.layout.embed_state]
        return np.concatenate([self.layout.counts(rows), weights], axis=1, dtype=np.float32) if counts else weights

    def push(self, keys: Keys, counts: Floats, grads: Floats) -> None:
        """One merged update per key, from counts [n, 3] and gradients [n, width]. All of it or none."""
        keys, counts, grads = merge_pushes(keys, counts, grads)
        order = np.arange(len(keys), dtype=np.int32)
        with self._lock.exclusive():
            rows = self._unpack(keys, self._index.find(keys))
            apply_pushes(self.layout)(self._settings, np.uint64(self.seed), keys, rows, order, counts, grads, 1.0)
            if not (packing.finite(grads.reshape(-1)) and packing.all_finite(self.layout, rows)):
                raise InputError("the push would overflow a row to NaN or Inf; nothing was changed")
            self._pack(keys, rows, self._settings, counts)

    def write(self, keys: Keys, rows: Rows, scoring: TableConfig) -> None:
        """Replace or create trained rows. `scoring` turns the change in counts into delta_score."""
        self._check(rows)
        with self._lock.exclusive():
            self._pack(keys, rows, settings(scoring), _NOT_PUSHED)

    def scan(self, start: int, limit: int) -> StoredRows:
        """Copies of stored rows in storage order."""
        with self._lock.shared():
            stop = min(len(self), start + limit)
            start = min(start, stop)
            keys = self._index.keys[start:stop].copy()
            rows = self._unpack(keys, np.arange(start, stop, dtype=np.int32))
            return StoredRows(keys, rows, self._heads.array[start:stop, _HISTORY].copy())

    def restore(self, stored: StoredRows) -> None:
        """The inverse of `scan`."""
        keys, rows, history = stored
        self._check(rows)
        with self._lock.exclusive():
            found = self._pack(keys, rows, self._settings, _NOT_PUSHED)
            self._heads.array[found, _HISTORY] = history

    def warm_up(self, pushes: bool) -> None:
        """Compile or load the kernels by using them on this table, so that no first call is slow."""
        keys = np.frombuffer(np.zeros(64, np.uint64).tobytes(), np.uint64)  # read-only, as those of a message are
        rows = np.frombuffer(self.read(keys).tobytes(), np.float32).reshape(len(keys), -1)
        self.write(keys, rows, self.config)
        if pushes:
            self.push(keys, np.ones((len(keys), 3), np.float32), rows[:, : self.layout.width].copy())

    def _check(self, rows: Rows) -> None:
        if not packing.all_finite(self.layout, rows):
            raise InputError("a row holds NaN or Inf; nothing was changed")

    def _unpack(self, keys: Keys, found: NDArray[np.int32]) -> Rows:
        rows = np.empty((len(keys), self.layout.words), np.float32)
        heads, tails = self._heads.array, self._tails.array
        packing.unpack(self.layout)(self._settings, np.uint64(self.seed), heads, tails, keys, found, rows)
        return rows

    def _pack(self, keys: Keys, rows: Rows, scoring: Floats, pushed: Floats) -> NDArray[np.int32]:
        # All memory is mapped first, so that running out of it changes nothing.
        self._heads.reserve(len(self) + len(keys))
        self._tails.reserve(self.keys_with_embedx + len(keys))
        self._index.reserve(len(self) + len(keys))
        found = self._index.insert(keys)
        self.keys_with_embedx = packing.pack(self.layout)(
            scoring, self._heads.array, self._tails.array, self.keys_with_embedx, found, rows, pushed
        )
        return found

"""Which key is in which row of one table's cache, and where a pass's keys will be."""

import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgpu.embedding.bags import Integers
from psgpu.native.jit import kernel
from psgpu.native.key_index import KeyIndex, Keys


class Found(NamedTuple):
    keys: Tensor  # int64: the distinct keys of a pass
    rows: Tensor  # int32: the row of each, or -1
    absent: int  # how many have none


class Placed(NamedTuple):
    rows: Tensor  # int32: where in the cache each of the pass's keys will be
    kept: Tensor | None  # None if rows are appended. Else the cache begins anew, and these old rows fill its start
    keys: Tensor  # of the appended rows, or of the whole new cache


class RowIndex(abc.ABC):
    """For each pass, call `find`, and give its result to `append` or to `begin_anew`."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def find(self, keys: Tensor) -> Found: ...

    @abc.abstractmethod
    def append(self, found: Found) -> Placed:
        """Give the absent keys the next rows."""

    @abc.abstractmethod
    def begin_anew(self, found: Found) -> Placed:
        """Forget all other keys. Those that had a row come first, and then the absent ones."""


class HashIndex(RowIndex):
    """For a cache in host memory."""

    def __init__(self) -> None:
        self._index = KeyIndex()
        # The keys of a cache that has just begun anew. They enter the index only when another pass needs that.
        self._not_indexed = np.empty(0, np.uint64)

    def __len__(self) -> int:
        return len(self._index) + len(self._not_indexed)

    def find(self, keys: Tensor) -> Found:
        self._index.reserve(len(self._not_indexed))
        self._index.insert(self._not_indexed)
        self._not_indexed = np.empty(0, np.uint64)
        rows = self._index.find(keys.numpy().view(np.uint64))
        return Found(keys, torch.from_numpy(rows), absent=int(np.count_nonzero(rows < 0)))

    def append(self, found: Found) -> Placed:
        rows = found.rows.numpy()
        absent = np.flatnonzero(rows < 0)
        new_keys = found.keys.numpy().take(absent)
        rows.put(absent, self._index.insert(new_keys.view(np.uint64)))
        return Placed(found.rows, kept=None, keys=torch.from_numpy(new_keys))

    def begin_anew(self, found: Found) -> Placed:
        keys = found.keys.numpy().view(np.uint64)
        kept = np.empty(len(keys) - found.absent, np.int32)
        self._index = KeyIndex()
        self._not_indexed = np.empty_like(keys)
        _put_kept_first(keys, found.rows.numpy(), kept, self._not_indexed)
        return Placed(found.rows, torch.from_numpy(kept), keys=torch.from_numpy(self._not_indexed.view(np.int64)))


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

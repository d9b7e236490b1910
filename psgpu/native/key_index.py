"""Keys to consecutive row numbers.

Open addressing with linear probing. An entry holds the top 32 bits of the key's hash and its row number
plus one. A match is confirmed against the key itself, so no two keys share a row and no key is reserved.
"""

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, kernel, prefetch
from psgpu.native.pages import Pages

Keys = NDArray[np.uint64]

MAX_KEYS = 2**31 - 2
_MAX_LOAD = 0.7
_AHEAD = 24
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


class KeyIndex:
    def __init__(self, expected: int = 0) -> None:
        self._count = 0
        self._bits = max(6, int(expected / _MAX_LOAD).bit_length())
        self._entries = Pages(np.uint64, 1 << self._bits)
        self._keys = Pages(np.uint64, self._limit)

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Keys:
        """The key of each row. Drop the view before the next insert."""
        return self._keys.array[: self._count]

    @property
    def _limit(self) -> int:
        return min(MAX_KEYS, int(_MAX_LOAD * (1 << self._bits)))

    def find(self, keys: Keys) -> NDArray[np.int32]:
        """Row number of each key, -1 where absent. Safe beside other finds, not beside insert."""
        rows = np.empty(len(keys), np.int32)
        _find(self._entries.array, self._bits, self._keys.array, keys, rows)
        return rows

    def reserve(self, count: int) -> None:
        """Grow now, so that holding that many keys needs no more memory to be mapped."""
        if count > MAX_KEYS:
            raise MemoryError(f"an index holds at most {MAX_KEYS:,} keys")
        if count > self._limit:
            bits = _bits_for(count)
            entries = Pages(np.uint64, 1 << bits)
            self._keys.reserve(int(_MAX_LOAD * (1 << bits)))
            _move(self._entries.array, entries.array, bits)
            self._entries, self._bits = entries, bits

    def insert(self, keys: Keys, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        """Row number of each key. New keys get the next numbers, in order of first appearance."""
        rows, done = np.empty(len(keys), np.int32) if out is None else out, 0
        while done < len(keys):
            self.reserve(self._count + 1)
            done, self._count = _insert(
                self._entries.array, self._bits, self._keys.array, self._count, self._limit, keys, rows, done
            )
        return rows

    def remove(self, keys: Keys) -> NDArray[np.int32]:
        """The row that each key had when its turn came, or -1. Each time, the last row takes that number."""
        rows = np.empty(len(keys), np.int32)
        self._count = _remove(self._entries.array, self._bits, self._keys.array, self._count, keys, rows)
        return rows

    def bytes_for(self, count: int) -> int:
        return 8 * count + (8 << (self._bits if count <= self._limit else _bits_for(count)))


def _bits_for(count: int) -> int:
    return int(count / _MAX_LOAD + 1).bit_length()


@inline
def _hash(key: np.uint64) -> np.uint64:
    # Not the sharding hash: the keys of one shard must spread over all entries.
    return (key ^ (key >> _HALF)) * np.uint64(0x9E3779B97F4A7C15)


@inline
def _home(hashed: np.uint64, bits: int) -> np.int64:
    return np.int64(hashed >> np.uint64(64 - bits))


@inline
def _probe(entries: Pointer, bits: int, stored: Pointer, key: np.uint64) -> tuple[np.int64, np.int64]:
    """The key's row, or -1, and the entry where the search ended."""
    hashed = _hash(key)
    place = _home(hashed, bits)
    while True:
        entry = entries[place]
        row = np.int64(entry & _LOW) - 1
        if row < 0 or ((entry ^ hashed) <= _LOW and stored[row] == key):
            return row, place
        place = (place + 1) & ((1 << bits) - 1)


@inline
def _look_ahead(entries: Pointer, bits: int, stored: Pointer, keys: Pointer, left: int) -> None:
    if left > _AHEAD:
        prefetch(at(entries, _home(_hash(keys[_AHEAD]), bits)))
        prefetch(at(stored, np.int64(entries[_home(_hash(keys[_AHEAD // 2]), bits)] & _LOW) - 1))


@kernel
def _find(entries: Keys, bits: int, stored: Keys, keys: Keys, rows: NDArray[np.int32]) -> None:
    """In two sweeps, each of which misses the cache once for a key, and knows where well ahead."""
    entry, key, row, mask = at(entries, 0), at(keys, 0), at(rows, 0), (1 << bits) - 1
    for i in range(len(keys)):
        if i + _AHEAD < len(keys):
            ahead = at(entry, _home(_hash(key[i + _AHEAD]), bits))
            prefetch(ahead)
            prefetch(at(ahead, 2))
        hashed = _hash(key[i])
        place = _home(hashed, bits)
        while (entry[place] != 0) & ((entry[place] ^ hashed) > _LOW):
            place = (place + 1) & mask
        row[i] = np.int64(entry[place] & _LOW) - 1
    for i in range(len(keys)):
        if i + _AHEAD < len(keys):
            prefetch(at(stored, row[i + _AHEAD]))
        if row[i] >= 0 and at(stored, row[i])[0] != key[i]:
            row[i] = _probe(entry, bits, at(stored, 0), key[i])[0]


@kernel
def _insert(
    entries: Keys,
    bits: int,
    stored: Keys,
    count: int,
    limit: int,
    keys: Keys,
    rows: NDArray[np.int32],
    start: int,
) -> tuple[int, int]:
    """Insert from `start` until the index is full. Returns the keys done and the new count."""
    for i in range(start, len(keys)):
        _look_ahead(at(entries, 0), bits, at(stored, 0), at(keys, i), len(keys) - i)
        key = at(keys, i)[0]
        row, place = _probe(at(entries, 0), bits, at(stored, 0), key)
        if row < 0:
            if count == limit:
                return i, count
            at(stored, count)[0] = key
            row = np.int64(count)
            count += 1
            at(entries, place)[0] = (_hash(key) & ~_LOW) | np.uint64(count)
        at(rows, i)[0] = row
    return len(keys), count


@kernel
def _remove(table: Keys, bits: int, stored: Keys, count: int, keys: Keys, rows: NDArray[np.int32]) -> int:
    entries, mask = at(table, 0), (1 << bits) - 1
    for i in range(len(keys)):
        _look_ahead(entries, bits, at(stored, 0), at(keys, i), len(keys) - i)
        row, hole = _probe(entries, bits, at(stored, 0), keys[i])
        rows[i] = row
        if row < 0:
            continue
        place = (hole + 1) & mask
        while entries[place]:  # close the hole with each later entry whose search passes it
            if (place - _home(entries[place], bits)) & mask >= (place - hole) & mask:
                entries[hole], hole = entries[place], place
            place = (place + 1) & mask
        entries[hole] = 0
        count -= 1
        if row < count:
            place = _probe(entries, bits, at(stored, 0), stored[count])[1]
            entries[place], stored[row] = (entries[place] & ~_LOW) | np.uint64(row + 1), stored[count]
    return count


@kernel
def _move(old: Keys, new: Keys, bits: int) -> None:
    # An entry holds the hash bits that place it, so this reads and writes in order and touches no key.
    entries = at(new, 0)
    for i in range(len(old)):
        entry = at(old, i)[0]
        if entry:
            place = _home(entry, bits)
            while entries[place]:
                place = (place + 1) & ((1 << bits) - 1)
            entries[place] = entry

"""A hash table from 64-bit keys to consecutive row numbers.

It uses open addressing with linear probing, over 2**bits entries. An entry is 0 if it is empty, and otherwise

    top 32 bits: those of the key's hash        low 32 bits: the row number plus one

The keys lie in a second array, by row. A match of the hash bits is confirmed there, so no two keys share a row and no
key is reserved. A key's *home* is the position where its search begins: the top `bits` bits of its hash.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, kernel, prefetch
from psgpu.native.pages import Pages

Keys = NDArray[np.uint64]
Entries = NDArray[np.uint64]
RowNumbers = NDArray[np.int32]

MAX_KEYS = 2**31 - 2
_MAX_LOAD = 0.7  # some entry is always empty, so every search ends
_MIN_BITS = 6
_KEYS_AHEAD = 24  # how far ahead to prefetch: the work on this many keys takes about as long as a cache miss
_QUICK_KEYS_AHEAD = 96  # the same in `_find_at_home`, which does less for each key
_ROW_MASK = np.uint64(0xFFFFFFFF)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / 1.618...


class KeyIndex:
    """Numbers keys from 0 without gaps. It grows as needed; room for `expected` keys is made at once."""

    def __init__(self, expected: int = 0) -> None:
        self._count = 0
        self._bits = max(_MIN_BITS, int(expected / _MAX_LOAD).bit_length())
        self._entries = Pages(np.uint64, 1 << self._bits)
        self._keys = Pages(np.uint64, self._capacity)

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Keys:
        """The key of each row. Drop the view before the next insert."""
        return self._keys.array[: self._count]

    @property
    def _capacity(self) -> int:
        return min(MAX_KEYS, int(_MAX_LOAD * (1 << self._bits)))

    def find(self, keys: Keys) -> RowNumbers:
        """Row number of each key, -1 where absent. Safe beside other finds, not beside insert."""
        rows = np.empty(len(keys), np.int32)
        _find(self._entries.array, self._bits, self._keys.array, keys, rows)
        return rows

    def find_at_home(self, keys: Keys, out: RowNumbers) -> RowNumbers:
        """Write the row numbers of the keys whose entry is at their home, and return the positions of the other keys.

        This is much quicker than `find`, and finds nearly all frequent keys, as those were inserted early.
        Safe beside other finds, not beside insert.
        """
        missed = np.empty(len(keys), np.int32)
        return missed[: _find_at_home(self._entries.array, self._bits, self._keys.array, keys, out, missed)]

    def reserve(self, count: int, without_finds: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Grow at once, so that holding that many keys needs no more memory to be mapped.

        Finds may go on meanwhile if `without_finds` keeps them out. That context is left after a moment.
        """
        if count > MAX_KEYS:
            raise MemoryError(f"an index holds at most {MAX_KEYS:,} keys")
        if count <= self._capacity:
            return
        bits = _bits_for(count)
        old_entries = self._entries  # this frees them only after the context
        entries = Pages(np.uint64, 1 << bits)
        _rehash(old_entries.array, entries.array, bits)
        with without_finds():
            self._keys.reserve(int(_MAX_LOAD * (1 << bits)))
            self._entries = entries
            self._bits = bits

    def insert(self, keys: Keys, out: RowNumbers | None = None) -> RowNumbers:
        """Row number of each key, in `out` if given. New keys get the next numbers, in order of first appearance."""
        rows = np.empty(len(keys), np.int32) if out is None else out
        done = 0
        while done < len(keys):
            self.reserve(self._count + 1)
            done, self._count = _insert(
                self._entries.array, self._bits, self._keys.array, self._count, self._capacity, keys, rows, done
            )
        return rows

    def remove(self, keys: Keys) -> RowNumbers:
        """Remove the keys one by one. Each time, the key of the last row moves to the freed row.

        Returns the row that each key had at the moment of its removal, or -1 if it was absent.
        """
        rows = np.empty(len(keys), np.int32)
        self._count = _remove(self._entries.array, self._bits, self._keys.array, self._count, keys, rows)
        return rows

    def bytes_for(self, count: int) -> int:
        """The memory that this index would use if it held that many keys."""
        bits = self._bits if count <= self._capacity else _bits_for(count)
        return 8 * (count + (1 << bits))  # keys and entries are 8 bytes each

    def has_room_for(self, count: int) -> bool:
        """Whether it can hold that many keys without growing."""
        return count <= self._capacity


def _bits_for(count: int) -> int:
    return int(count / _MAX_LOAD + 1).bit_length()


@inline
def _hash(key: np.uint64) -> np.uint64:
    # Fibonacci hashing, whose top bits are the well-mixed ones. A product carries bits only upwards, so the key's top
    # half is folded down first. It is not the sharding hash: the keys of one shard must spread over all entries.
    return (key ^ (key >> np.uint64(32))) * _GOLDEN_RATIO


@inline
def _home(hashed: np.uint64, bits: int) -> np.int64:
    """An entry may stand in for its key's hash, as `bits` is at most 32."""
    return np.int64(hashed >> np.uint64(64 - bits))


@inline
def _row_of(entry: np.uint64) -> np.int64:
    """The entry's row, or -1 if it is empty."""
    return np.int64(entry & _ROW_MASK) - 1


@inline
def _with_row(hashed: np.uint64, row: int | np.int64) -> np.uint64:
    """The entry for a row, from its key's hash or from its former entry."""
    return (hashed & ~_ROW_MASK) | np.uint64(row + 1)


@inline
def _probe(entries: Pointer, bits: int, row_keys: Pointer, key: np.uint64) -> tuple[np.int64, np.int64]:
    """The key's row and its entry's position. For an absent key, -1 and the empty position where it would go."""
    hashed = _hash(key)
    position = _home(hashed, bits)
    while True:
        entry = entries[position]
        row = _row_of(entry)
        # The XOR leaves only row bits if the hash bits are equal.
        if row < 0 or ((entry ^ hashed) <= _ROW_MASK and row_keys[row] == key):
            return row, position
        position = (position + 1) & ((1 << bits) - 1)


@inline
def _prefetch_probes(entries: Pointer, bits: int, row_keys: Pointer, keys: Pointer, keys_left: int) -> None:
    """Prefetch a later key's home entry. For a key half as far, whose entry has arrived, prefetch the stored key."""
    if keys_left > _KEYS_AHEAD:
        prefetch(at(entries, _home(_hash(keys[_KEYS_AHEAD]), bits)))
        nearer_entry = entries[_home(_hash(keys[_KEYS_AHEAD // 2]), bits)]
        prefetch(at(row_keys, _row_of(nearer_entry)))


@kernel
def _find(entry_array: Entries, bits: int, row_keys: Keys, key_array: Keys, row_array: RowNumbers) -> None:
    """Write each key's row number, or -1.

    It takes two loops. Each misses the cache once for a key, at an address that it knows early and prefetches.
    """
    entries = at(entry_array, 0)
    keys = at(key_array, 0)
    rows = at(row_array, 0)
    count = len(key_array)
    mask = (1 << bits) - 1

    # Take the first entry with the same hash bits.
    for i in range(count):
        if i + _KEYS_AHEAD < count:
            later_home = at(entries, _home(_hash(keys[i + _KEYS_AHEAD]), bits))
            prefetch(later_home)
            prefetch(at(later_home, 2))  # a search may run into the next cache line
        hashed = _hash(keys[i])
        position = _home(hashed, bits)
        # Skip other keys' entries. With `&` this is one unpredictable branch, where `and` would make two.
        while (entries[position] != 0) & ((entries[position] ^ hashed) > _ROW_MASK):
            position = (position + 1) & mask
        rows[i] = _row_of(entries[position])

    # Confirm the key, and search in full in the rare case that another key has the same hash bits.
    for i in range(count):
        if i + _KEYS_AHEAD < count:
            prefetch(at(row_keys, rows[i + _KEYS_AHEAD]))
        if rows[i] >= 0 and at(row_keys, rows[i])[0] != keys[i]:
            rows[i], _ = _probe(entries, bits, at(row_keys, 0), keys[i])


@kernel
def _find_at_home(
    entry_array: Entries, bits: int, row_keys: Keys, key_array: Keys, row_array: RowNumbers, missed: RowNumbers
) -> int:
    """Returns the number of missed keys. Like `_find` it takes two loops, but no branch in them depends on a key."""
    entries = at(entry_array, 0)
    keys = at(key_array, 0)
    rows = at(row_array, 0)
    count = len(key_array)
    for i in range(count):
        prefetch(at(entries, _home(_hash(keys[min(i + _QUICK_KEYS_AHEAD, count - 1)]), bits)))
        rows[i] = _row_of(entries[_home(_hash(keys[i]), bits)])

    misses = 0
    for i in range(count):
        prefetch(at(row_keys, rows[min(i + _QUICK_KEYS_AHEAD, count - 1)]))
        row = rows[i]
        at(missed, misses)[0] = i  # it stays there only if it is counted
        misses += (row < 0) | (at(row_keys, max(row, 0))[0] != keys[i])
    return misses


@kernel
def _insert(
    entries: Entries, bits: int, row_keys: Keys, count: int, capacity: int, keys: Keys, rows: RowNumbers, start: int
) -> tuple[int, int]:
    """Insert `keys[start:]` until the index is full. Returns how many of `keys` are done, and the index's new count."""
    for i in range(start, len(keys)):
        _prefetch_probes(at(entries, 0), bits, at(row_keys, 0), at(keys, i), len(keys) - i)
        key = at(keys, i)[0]
        row, position = _probe(at(entries, 0), bits, at(row_keys, 0), key)
        if row < 0:
            if count == capacity:
                return i, count
            at(row_keys, count)[0] = key
            row = np.int64(count)
            count += 1
            at(entries, position)[0] = _with_row(_hash(key), row)
        at(rows, i)[0] = row
    return len(keys), count


@inline
def _erase(entries: Pointer, bits: int, hole: np.int64) -> None:
    """Empty a position. A search stops at an empty entry, so later entries whose search passes the hole move back."""
    mask = (1 << bits) - 1
    position = (hole + 1) & mask
    while entries[position]:
        distance_from_home = (position - _home(entries[position], bits)) & mask
        distance_from_hole = (position - hole) & mask
        if distance_from_home >= distance_from_hole:
            entries[hole] = entries[position]
            hole = position
        position = (position + 1) & mask
    entries[hole] = 0


@kernel
def _remove(entry_array: Entries, bits: int, row_keys: Keys, count: int, keys: Keys, rows: RowNumbers) -> int:
    """Returns the index's new count."""
    entries = at(entry_array, 0)
    for i in range(len(keys)):
        _prefetch_probes(entries, bits, at(row_keys, 0), at(keys, i), len(keys) - i)
        row, position = _probe(entries, bits, at(row_keys, 0), keys[i])
        rows[i] = row
        if row < 0:
            continue
        _erase(entries, bits, position)
        count -= 1
        if row < count:
            last_key = row_keys[count]
            _, position = _probe(entries, bits, at(row_keys, 0), last_key)
            entries[position] = _with_row(entries[position], row)
            row_keys[row] = last_key
    return count


@kernel
def _rehash(old: Entries, new: Entries, bits: int) -> None:
    # An entry holds the hash bits that place it, so this reads and writes in order and touches no key.
    entries = at(new, 0)
    for i in range(len(old)):
        entry = at(old, i)[0]
        if entry:
            position = _home(entry, bits)
            while entries[position]:
                position = (position + 1) & ((1 << bits) - 1)
            entries[position] = entry

"""A hash table from each key to its row's address on disk, and to its slot in the cache if it has one.

It is all that a key costs in memory, so it is kept between 64% and 80% full: 20 to 25 bytes a key. An entry is

    the key's hash        the address's low 32 bits  |  1 bit: has embedx  |  31 bits: the slot plus two

and is empty if its second word is 0. The hash can be undone, so it stands for the key.

A key's *home* is its hash scaled to the table's size. Probing is linear from there, and runs on into spare entries
behind the table, not around. The entries are kept in the order of their hashes, so a search for an absent key stops at
the first larger hash, however long the run of full entries is.

Growing moves entries only upwards, and keeps their order. The table therefore grows in place, from the top down, a few
entries at a time. Meanwhile the keys whose old home is below the *boundary* are still in their old places.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, copy, inline, kernel, prefetch, signed
from psgpu.native.pages import Pages
from psgpu.table.layout import Keys
from psgpu.table.sharding import mix, unmix
from psgpu.table.store.packed_rows import Found
from psgpu.tier.disk_rows import Numbers

Entries = NDArray[np.uint64]  # [entries, 2]
Flags = NDArray[np.bool_]

MAX_KEYS = 1_500_000_000
ADDRESS_SPAN = 1 << 32  # the addresses in use must lie closer together than this

_MAX_LOAD = 0.8
_GROWTH = 1.25
_LEAST_SIZE = 1024
_SPARE_ENTRIES = 4096  # with a salted hash, a run of full entries is that long with a chance below 1e-40
_ENTRIES_PER_STEP = 1 << 16  # of growing, between which finds go on
_ENTRY_WORDS = 2
_ENTRY_BYTES = 16
_KEYS_AHEAD = 16
_WORDS_PER_LINE = 8  # of the processor's cache
_LINES_OF_SEARCH = 2  # most searches end within this many
_LINES_OF_RUN = 6  # likewise, the runs that an insertion moves

# The numbers in a *shape*, which tell the kernels where a key's home is and what an address means.
_SHAPE_NUMBERS = 5
_SALT, _SIZE, _OLD_SIZE, _BOUNDARY, _FIRST_ADDRESS = range(_SHAPE_NUMBERS)

_HAS_EMBEDX = np.uint64(1 << 31)
_SLOT_BITS = np.uint64((1 << 31) - 1)
_LOW_HALF = np.uint64((1 << 32) - 1)
_HALF = np.uint64(32)
_NO_SLOT = np.uint64(1)


class Places(NamedTuple):
    """Of some keys. -1 stands for an absent key, and for a row that is not in the cache."""

    addresses: Numbers
    slots: Found


class AddressIndex:
    """Any number of finds may run together. Every other method needs them kept out, unless it says otherwise."""

    def __init__(self) -> None:
        self.keys_with_embedx = 0
        self._count = 0
        self._entries = Pages(np.uint64, _LEAST_SIZE + _SPARE_ENTRIES, 2)
        self._shape = np.zeros(_SHAPE_NUMBERS, np.uint64)
        self._shape[_SALT] = secrets.randbits(64)
        self._shape[_SIZE] = _LEAST_SIZE

    def __len__(self) -> int:
        return self._count

    @property
    def room(self) -> int:
        """The number of keys that it takes without growing."""
        return min(int(_MAX_LOAD * int(self._shape[_SIZE])), MAX_KEYS)

    @property
    def useful_room(self) -> int:
        """The same, without what only removed keys have needed."""
        return min(self.room, int(_GROWTH * self._count))

    def bytes_for(self, count: int) -> int:
        """The memory that it would use if it held that many keys."""
        return _ENTRY_BYTES * (self._size_for(count) + _SPARE_ENTRIES)

    def find(self, keys: Keys) -> Places:
        places = _new_places(keys)
        _find(self._entries.array, self._shape, _writable(keys), *places)
        return places

    def put(self, keys: Keys, addresses: Numbers, have_embedx: Flags) -> Places:
        """Give each key an address, for which room must be reserved. It keeps its slot. Returns the former places."""
        before = _new_places(keys)
        new_keys, more_embedx = _put(self._entries.array, self._shape, _writable(keys), addresses, have_embedx, *before)
        self._count += new_keys
        self.keys_with_embedx += more_embedx
        return before

    def set_slots(self, keys: Keys, slots: Found) -> None:
        """Absent keys stay absent."""
        _set_slots(self._entries.array, self._shape, _writable(keys), slots)

    def remove(self, keys: Keys) -> Places:
        """Returns the places that the keys had."""
        before = _new_places(keys)
        removed, with_embedx = _remove(self._entries.array, self._shape, _writable(keys), *before)
        self._count -= removed
        self.keys_with_embedx -= with_embedx
        return before

    def batches(self, limit: int) -> Iterator[tuple[Keys, Places]]:
        """Yield all keys, up to `limit` at a time. Meanwhile no key may be added or removed."""
        for start in range(0, len(self._entries.array), limit):
            keys = np.empty(limit, np.uint64)
            addresses, slots = _new_places(keys)
            count = _list(self._entries.array[start : start + limit], self._shape, keys, addresses, slots)
            yield keys[:count], Places(addresses[:count], slots[:count])

    def forget_addresses_below(self, address: int) -> None:
        """No key has such an address any more."""
        self._shape[_FIRST_ADDRESS] = address

    def reserve(self, count: int, without_others: Callable[[], AbstractContextManager[None]]) -> None:
        """Make room for that many keys. Others may find and set slots meanwhile, if `without_others` keeps them out."""
        if count > MAX_KEYS:
            raise MemoryError(f"a table on disk holds at most {MAX_KEYS:,} keys in a shard")
        old_size = int(self._shape[_SIZE])
        size = self._size_for(count)
        if size == old_size:
            return
        spare = np.empty((_ENTRIES_PER_STEP + _SPARE_ENTRIES, 2), np.uint64)
        with without_others():
            self._entries.reserve(size + _SPARE_ENTRIES, most=0)
            self._shape[_SIZE] = size
            self._shape[_OLD_SIZE] = old_size
            self._shape[_BOUNDARY] = old_size + _SPARE_ENTRIES
        while self._shape[_BOUNDARY]:
            with without_others():
                _lower_boundary(self._entries.array, self._shape, spare)

    def _size_for(self, count: int) -> int:
        size = int(self._shape[_SIZE])
        return size if count <= self.room else int(max(_GROWTH * size, count / _MAX_LOAD + 1))


def _new_places(keys: Keys) -> Places:
    return Places(addresses=np.empty(len(keys), np.int64), slots=np.empty(len(keys), np.int32))


def _writable(keys: Keys) -> Keys:
    """A message's keys are read-only, for which numba would compile each kernel again."""
    return keys if keys.flags.writeable else keys.copy()


@inline
def _hash(shape: Pointer, key: np.uint64) -> np.uint64:
    return mix(key ^ shape[_SALT])


@inline
def _home(shape: Pointer, hashed: np.uint64) -> np.int64:
    high_half = hashed >> _HALF
    old_home = (high_half * shape[_OLD_SIZE]) >> _HALF
    return np.int64(old_home if old_home < shape[_BOUNDARY] else (high_half * shape[_SIZE]) >> _HALF)


@inline
def _search(entries: Entries, shape: Pointer, keys: Keys, i: int, lines: int) -> tuple[np.int64, np.uint64]:
    """The position that `keys[i]` has or would get, and its entry's second word, which is 0 if it is absent.

    It prefetches that many cache lines from the home of a later key.
    """
    if i + _KEYS_AHEAD < len(keys):
        later = at(entries, 2 * _home(shape, _hash(shape, keys[i + _KEYS_AHEAD])))
        for line in range(lines):
            prefetch(at(later, _WORDS_PER_LINE * line))
    hashed = _hash(shape, keys[i])
    position = _home(shape, hashed)
    entry = at(entries, 2 * position)
    while (entry[1] != 0) & (entry[0] < hashed):
        position += 1
        entry = at(entry, 2)
    return position, entry[1] if entry[0] == hashed else np.uint64(0)


@inline
def _insert(entry: Pointer, hashed: np.uint64, value: np.uint64) -> None:
    """The entries from this one to the next empty one move up."""
    while value:
        displaced_hash = entry[0]
        displaced_value = entry[1]
        entry[0] = hashed
        entry[1] = value
        hashed = displaced_hash
        value = displaced_value
        entry = at(entry, 2)


@inline
def _erase(entries: Entries, shape: Pointer, position: np.int64) -> None:
    """A search stops at an empty entry, so the following ones move down, up to the first that is at its home."""
    entry = at(entries, 2 * position)
    following = at(entry, 2)
    while following[1] and _home(shape, following[0]) <= position:
        copy(entry, following, _ENTRY_WORDS)
        position += 1
        entry = following
        following = at(entry, 2)
    entry[1] = 0


@inline
def _address(shape: Pointer, value: np.uint64) -> np.int64:
    first = shape[_FIRST_ADDRESS]
    return np.int64(first + (((value >> _HALF) - first) & _LOW_HALF)) if value else np.int64(-1)


@inline
def _slot(value: np.uint64) -> np.int64:
    return max(np.int64(value & _SLOT_BITS) - 2, np.int64(-1))


@kernel
def _find(entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, slots: Found) -> None:
    for i in range(len(keys)):
        _, value = _search(entries, at(shape, 0), keys, i, _LINES_OF_SEARCH)
        addresses[i] = _address(at(shape, 0), value)
        slots[i] = _slot(value)


@kernel
def _list(entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, slots: Found) -> int:
    """Returns how many of the entries have a key."""
    count = 0
    for i in range(len(entries)):
        keys[count] = unmix(entries[i, 0]) ^ shape[_SALT]  # it stays there only if it is counted
        addresses[count] = _address(at(shape, 0), entries[i, 1])
        slots[count] = _slot(entries[i, 1])
        count += entries[i, 1] != 0
    return count


@kernel
def _put(
    entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, have_embedx: Flags, before: Numbers, slots: Found
) -> tuple[int, int]:
    """Returns how many more keys there are, and how many more with embedx."""
    new_keys = 0
    more_embedx = 0
    for i in range(len(keys)):
        position, old = _search(entries, at(shape, 0), keys, i, _LINES_OF_RUN)
        before[i] = _address(at(shape, 0), old)
        slots[i] = _slot(old)
        more_embedx += signed(have_embedx[i]) - signed(old & _HAS_EMBEDX != 0)
        flag = _HAS_EMBEDX if have_embedx[i] else np.uint64(0)
        value = (np.uint64(addresses[i]) << _HALF) | flag | max(old & _SLOT_BITS, _NO_SLOT)
        entry = at(entries, 2 * position)
        if old:
            entry[1] = value
        else:
            _insert(entry, _hash(at(shape, 0), keys[i]), value)
            new_keys += 1
    return new_keys, more_embedx


@kernel
def _set_slots(entries: Entries, shape: Keys, keys: Keys, slots: Found) -> None:
    for i in range(len(keys)):
        position, value = _search(entries, at(shape, 0), keys, i, _LINES_OF_SEARCH)
        if value:
            at(entries, 2 * position)[1] = (value & ~_SLOT_BITS) | np.uint64(slots[i] + 2)


@kernel
def _remove(entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, slots: Found) -> tuple[int, int]:
    """Returns how many keys were there, and how many of those had embedx."""
    removed = 0
    with_embedx = 0
    for i in range(len(keys)):
        position, value = _search(entries, at(shape, 0), keys, i, _LINES_OF_SEARCH)
        addresses[i] = _address(at(shape, 0), value)
        slots[i] = _slot(value)
        if value:
            removed += 1
            with_embedx += value & _HAS_EMBEDX != 0
            _erase(entries, at(shape, 0), position)
    return removed, with_embedx


@kernel
def _lower_boundary(entries: Entries, shape: Keys, spare: Entries) -> None:
    """Move the entries just below the boundary to their new places, none of which is below the new boundary.

    They are in order, so this needs no search. Nor can they reach those that have moved already: an empty entry lay
    between the two, and growing brings two homes at most one entry closer, by rounding.
    """
    stop = signed(shape[_BOUNDARY])
    start = max(stop - _ENTRIES_PER_STEP, 0)
    while start > 0 and entries[start - 1, 1]:  # no search may cross the boundary
        start -= 1
    count = 0
    for position in range(start, stop):
        entry = at(entries, 2 * position)
        copy(at(spare, 2 * count), entry, _ENTRY_WORDS)  # it stays there only if it is counted
        count += entry[1] != 0
        entry[1] = 0
    shape[_BOUNDARY] = start
    target = np.int64(start - 1)
    for i in range(count):
        moved = at(spare, 2 * i)
        target = max(_home(at(shape, 0), moved[0]), target + 1)
        copy(at(entries, 2 * target), moved, _ENTRY_WORDS)

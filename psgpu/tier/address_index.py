"""A hash table from each key to its row's address on disk, and to its slot in the cache if it has one.

It is all that a key costs in memory, so it is kept between 64% and 80% full: 20 to 25 bytes a key. An entry is

    the key        the address's low 32 bits  |  1 bit: has embedx  |  31 bits: the slot plus two

and is empty if its second word is 0. Probing is linear, and runs on into spare entries behind the table, not around.

A key's *home* is its hash scaled to the table's size, so growing moves entries only upwards. The table therefore grows
in place, from the top down, a few entries at a time. Meanwhile the keys whose old home is below the *boundary* are
still in their old places.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, kernel, prefetch, signed
from psgpu.native.pages import Pages
from psgpu.table.layout import Keys
from psgpu.table.sharding import mix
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
_ENTRY_BYTES = 16
_KEYS_AHEAD = 16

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
        """All the keys must be present."""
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
def _home(shape: Pointer, key: np.uint64) -> np.int64:
    hashed = mix(key ^ shape[_SALT]) >> _HALF
    old_home = (hashed * shape[_OLD_SIZE]) >> _HALF
    return np.int64(old_home if old_home < shape[_BOUNDARY] else (hashed * shape[_SIZE]) >> _HALF)


@inline
def _entry_of(entries: Entries, shape: Pointer, key: np.uint64) -> Pointer:
    """The key's entry, or the empty one where it would go."""
    entry = at(entries, 2 * _home(shape, key))
    while (entry[1] != 0) & (entry[0] != key):
        entry = at(entry, 2)
    return entry


@inline
def _prefetched_entry_of(entries: Entries, shape: Pointer, keys: Keys, i: int) -> Pointer:
    """The entry of `keys[i]`. It prefetches that of a later key, and the next cache line, where a search often ends."""
    if i + _KEYS_AHEAD < len(keys):
        later = at(entries, 2 * _home(shape, keys[i + _KEYS_AHEAD]))
        prefetch(later)
        prefetch(at(later, 8))
    return _entry_of(entries, shape, keys[i])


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
        value = _prefetched_entry_of(entries, at(shape, 0), keys, i)[1]
        addresses[i] = _address(at(shape, 0), value)
        slots[i] = _slot(value)


@kernel
def _list(entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, slots: Found) -> int:
    """Returns how many of the entries have a key."""
    count = 0
    for i in range(len(entries)):
        keys[count] = entries[i, 0]  # it stays there only if it is counted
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
        entry = _prefetched_entry_of(entries, at(shape, 0), keys, i)
        old = entry[1]
        before[i] = _address(at(shape, 0), old)
        slots[i] = _slot(old)
        new_keys += old == 0
        more_embedx += signed(have_embedx[i]) - signed(old & _HAS_EMBEDX != 0)
        flag = _HAS_EMBEDX if have_embedx[i] else np.uint64(0)
        entry[0] = keys[i]
        entry[1] = (np.uint64(addresses[i]) << _HALF) | flag | max(old & _SLOT_BITS, _NO_SLOT)
    return new_keys, more_embedx


@kernel
def _set_slots(entries: Entries, shape: Keys, keys: Keys, slots: Found) -> None:
    for i in range(len(keys)):
        entry = _prefetched_entry_of(entries, at(shape, 0), keys, i)
        entry[1] = (entry[1] & ~_SLOT_BITS) | np.uint64(slots[i] + 2)


@kernel
def _remove(entries: Entries, shape: Keys, keys: Keys, addresses: Numbers, slots: Found) -> tuple[int, int]:
    """Returns how many keys were there, and how many of those had embedx."""
    removed = 0
    with_embedx = 0
    for i in range(len(keys)):
        value = _prefetched_entry_of(entries, at(shape, 0), keys, i)[1]
        addresses[i] = _address(at(shape, 0), value)
        slots[i] = _slot(value)
        if value:
            removed += 1
            with_embedx += value & _HAS_EMBEDX != 0
            _erase(entries, at(shape, 0), keys[i])
    return removed, with_embedx


@inline
def _erase(entries: Entries, shape: Pointer, key: np.uint64) -> None:
    """A search stops at an empty entry, so later entries whose search passes the hole move back."""
    hole = _home(shape, key)
    while entries[hole, 0] != key:
        hole += 1
    position = hole + 1
    while entries[position, 1]:
        if _home(shape, entries[position, 0]) <= hole:
            entries[hole, 0] = entries[position, 0]
            entries[hole, 1] = entries[position, 1]
            hole = position
        position += 1
    entries[hole, 1] = 0


@kernel
def _lower_boundary(entries: Entries, shape: Keys, spare: Entries) -> None:
    """Move the entries just below the boundary to their new places, none of which is below the new boundary."""
    stop = signed(shape[_BOUNDARY])
    start = max(stop - _ENTRIES_PER_STEP, 0)
    while start > 0 and entries[start - 1, 1]:  # no search may cross the boundary
        start -= 1
    count = 0
    for position in range(start, stop):
        spare[count, 0] = entries[position, 0]
        spare[count, 1] = entries[position, 1]
        count += entries[position, 1] != 0
        entries[position, 1] = 0
    shape[_BOUNDARY] = start
    for i in range(count):
        entry = _entry_of(entries, at(shape, 0), spare[i, 0])
        entry[0] = spare[i, 0]
        entry[1] = spare[i, 1]

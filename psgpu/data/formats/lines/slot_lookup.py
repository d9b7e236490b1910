"""A hash table in which a kernel finds a slot by its name, and notes the names that it does not find."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.data.text_blocks import Text
from psgpu.data.xxh64 import xxh64
from psgpu.native.jit import Pointer, at, inline, signed

_HASH, _SLOT = range(2)  # the columns of the entries
_START, _STOP = range(2)  # the columns of the unknown names
_FREE = -1  # in place of a slot: the entry is not in use
FIRST_UNKNOWN = -2  # in place of a slot: the name was the first to be noted. Later ones count down from here.
_MAX_UNKNOWN = 4096  # names that one run of a parser's kernel notes
_MAX_REMEMBERED = 100_000  # unknown names that a parser keeps


class SlotLookup(NamedTuple):
    """Open addressing with linear probing. A name is known by 63 bits of its hash alone, which fit an int64.

    The number of entries is a power of two. At least half of them stay free, so every search ends.
    """

    entries: NDArray[np.int64]  # [entries, hash and slot]
    unknown: NDArray[np.int64]  # [most_unknown, start and stop]: where names that were not found lie in the text
    unknown_count: NDArray[np.int64]  # [1]


def slot_entries(names: Sequence[str], first_slot: int, most_unknown: int = _MAX_UNKNOWN) -> NDArray[np.int64]:
    """Return the entries for slots of these names, numbered from `first_slot`."""
    size = 1 << (2 * (len(names) + most_unknown)).bit_length()
    entries = np.full((size, 2), _FREE, np.int64)
    for slot, name in enumerate(names, first_slot):
        hashed = xxhash.xxh64_intdigest(name.encode()) >> 1
        place = hashed % size
        while entries[place, _SLOT] != _FREE:
            place = (place + 1) % size
        entries[place] = hashed, slot
    return entries


def new_lookup(entries: NDArray[np.int64], most_unknown: int = _MAX_UNKNOWN) -> SlotLookup:
    """Return a lookup for one run of a kernel. It has its own copy of the entries, as unknown names join them."""
    return SlotLookup(
        entries=entries.copy(), unknown=np.empty((most_unknown, 2), np.int64), unknown_count=np.zeros(1, np.int64)
    )


def unknown_names(lookup: SlotLookup, text: Text, first: int = 0) -> list[str]:
    """Return the names that were noted in this text. `first` were noted before it."""
    spans = lookup.unknown[first : lookup.unknown_count[0]].tolist()
    return [text[start:stop].tobytes().decode(errors="replace") for start, stop in spans]


def remember_unknown(lookup: SlotLookup, text: Text, unknown: set[str]) -> None:
    """Add the names that were noted in this text to a parser's, unless it has very many."""
    if len(unknown) < _MAX_REMEMBERED:
        unknown.update(unknown_names(lookup, text))


@inline
def find_slot(lookup: SlotLookup, text: Pointer, start: int, stop: int, note_unknown: bool) -> int:
    """Return the slot named `text[start:stop]`, or a negative number. An unknown name is noted only once."""
    entries = lookup.entries
    mask = len(entries) - 1
    hashed = signed(xxh64(at(text, start), stop - start, np.uint64(0)) >> np.uint64(1))
    place = hashed & mask
    while entries[place, _SLOT] != _FREE and entries[place, _HASH] != hashed:
        place = (place + 1) & mask
    if note_unknown and entries[place, _SLOT] == _FREE and lookup.unknown_count[0] < len(lookup.unknown):
        noted = lookup.unknown_count[0]
        entries[place, _HASH] = hashed
        entries[place, _SLOT] = FIRST_UNKNOWN - noted
        lookup.unknown[noted, _START] = start
        lookup.unknown[noted, _STOP] = stop
        lookup.unknown_count[0] = noted + 1
    return signed(entries[place, _SLOT])

"""Giving the keys of a pass consecutive numbers, so that nothing later has to hash them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psgpu.data.samples import Samples
from psgpu.embedding.bags import Bags, Integers
from psgpu.errors import InputError
from psgpu.native.key_index import MAX_KEYS, KeyIndex, Keys
from psgpu.native.pages import Arena
from psgpu.native.ragged import offsets_of
from psgpu.native.threads import Threads

_SPARE_KEYS = 1 << 19  # an index with room to spare seldom grows, and has more of its keys at their home


class Numbered(NamedTuple):
    """One table's keys in the samples that a worker has read."""

    keys: Keys  # by number, which is in order of first appearance
    bags: Bags


class Numbering:
    """Numbers one table's keys, pass after pass. Call `add` for all samples of a pass, and then `finish`.

    Most keys have been seen before, and all threads look those up. The others are then inserted in their order,
    so the numbers do not depend on the threads.
    """

    def __init__(self, slots: Sequence[int]) -> None:
        """`slots` are the positions of the table's slots in a sample."""
        self._slots = slots
        self._index = KeyIndex()
        self._samples = 0
        self._numbers = Arena(np.int32)
        # These two stay empty as long as every bag has held exactly one key.
        self._sizes = Arena(np.uint16, len(slots))
        self._offsets = Arena(np.int64)

    def add(self, pieces: Sequence[Samples], threads: Threads) -> None:
        """A thread takes a piece at a time."""
        pieces = threads.map(lambda piece: piece.with_slots(self._slots), pieces)
        key_starts = offsets_of([len(piece.keys.data) for piece in pieces])
        if len(self._numbers) + key_starts[-1] > MAX_KEYS:
            raise InputError(
                f"a worker's share of a pass holds more than {MAX_KEYS:,} keys, the limit. Lower --pass-size."
            )
        if len(self._offsets) or not all(map(_has_one_key_each, pieces)):
            self._add_sizes(pieces, threads)
        self._samples += sum(map(len, pieces))
        self._index.reserve(min(len(self._index) + min(int(key_starts[-1]), _SPARE_KEYS), MAX_KEYS))
        numbers = np.split(self._numbers.extend(int(key_starts[-1])), key_starts[1:-1])

        def look_up(piece: int) -> tuple[Integers, Keys]:
            keys = pieces[piece].keys.data
            missed = self._index.find_at_home(keys, out=numbers[piece])
            return missed, keys.take(missed)

        for out, (missed, missed_keys) in zip(numbers, threads.map(look_up, range(len(pieces))), strict=True):
            out.put(missed, self._index.insert(missed_keys))

    def finish(self) -> Numbered:
        """Return the added samples' keys, and begin the next pass."""
        keys = self._index.keys.copy()
        self._index = KeyIndex(expected=len(keys))
        self._samples = 0
        if not len(self._offsets):
            return Numbered(keys, Bags.of_single_keys(self._numbers.finish(), len(self._slots)))
        return Numbered(keys, Bags(self._numbers.finish(), self._sizes.finish(), self._offsets.finish()))

    def _add_sizes(self, pieces: Sequence[Samples], threads: Threads) -> None:
        if not len(self._offsets):  # make up for the samples so far
            self._sizes.extend(self._samples)[:] = 1
            self._offsets.extend(self._samples + 1)[:] = np.arange(self._samples + 1) * len(self._slots)
        starts = offsets_of([len(piece) for piece in pieces])
        keys_before = len(self._numbers) + offsets_of([len(piece.keys.data) for piece in pieces])
        sizes = self._sizes.extend(int(starts[-1]))
        ends = self._offsets.extend(int(starts[-1]))

        def fill(piece: int) -> None:
            own = slice(starts[piece], starts[piece + 1])
            sizes[own] = pieces[piece].sizes
            np.add(pieces[piece].keys.offsets[1:], keys_before[piece], out=ends[own])

        threads.map(fill, range(len(pieces)))


def _has_one_key_each(samples: Samples) -> bool:
    return len(samples.keys.data) == samples.sizes.size and bool(samples.sizes.max(initial=1) == 1)

"""A batch's distinct keys and their merged counts. None of it depends on the model, so it is done ahead.

Keys are numbers here. Each kernel is one flat loop, which the processor runs much faster than one that does it all.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.embedding.bags import Floats, Integers, renumber
from psgpu.native.jit import Pointer, at, inline, kernel, prefetch
from psgpu.table.layout import CLICK, COUNT_COLUMNS, SHOW, SLOT

_STAMPS_AHEAD = 48


class ByOwner(NamedTuple):
    sizes: NDArray[np.int64]  # [workers]: how many of the keys each one owns
    numbers: Integers  # the owners' own numbers for the keys, owner after owner


class Deduplicator:
    """Finds the distinct numbers of one batch after another, all of which are below `limit`. It is for one thread.

    Each number has a *stamp*: `first_stamp` plus its position among the batch's distinct ones. After a batch,
    `first_stamp` moves past all stamps. So a smaller stamp means "not yet in this batch", and nothing is cleared.
    """

    def __init__(self, limit: int) -> None:
        self._stamps = np.full(limit, -1, np.int32)
        self._first_stamp = 0
        self._distinct = np.empty(0, np.int32)

    def replace_by_positions(self, numbers: Integers) -> Integers:
        """Return the distinct numbers in order of first appearance, and replace each number by its position there."""
        most_distinct = min(len(numbers), len(self._stamps))
        if most_distinct >= len(self._distinct):
            self._distinct = np.empty(2 * most_distinct + 1, np.int32)
        if self._first_stamp + most_distinct >= 2**31:
            self._stamps[:] = -1
            self._first_stamp = 0
        count = _replace_by_positions(numbers, self._stamps, self._first_stamp, self._distinct)
        self._first_stamp += count
        return self._distinct[:count].copy()


def group_by_owner(distinct: Integers, inverse: Integers, workers: int) -> ByOwner:
    """Sort the distinct keys by owner, keeping their order otherwise, and make `inverse` point into the result.

    Here a key's number is its owner's own number for it times `workers`, plus the owner.
    """
    grouped = ByOwner(sizes=np.zeros(workers, np.int64), numbers=np.empty_like(distinct))
    new_positions = np.empty_like(distinct)
    _group_by_owner(distinct, grouped.sizes, np.empty(workers, np.int64), grouped.numbers, new_positions)
    renumber(inverse, new_positions)
    return grouped


def count_samples(
    distinct: int, inverse: Integers, offsets: Integers, shows: Floats, clicks: Floats, slot_numbers: Floats
) -> Floats:
    """Return [distinct, 3]: each key's shows and clicks over its occurrences, and the smallest of their slots."""
    counts = np.empty((distinct, COUNT_COLUMNS), np.float32)
    _count_samples(inverse, offsets, shows, clicks, slot_numbers, counts)
    return counts


def merge_counts(distinct: int, inverse: Integers, asked_counts: Floats) -> Floats:
    """Like `count_samples`, at a key's owner, from the counts [n, 3] of the workers that ask for it."""
    counts = np.empty((distinct, COUNT_COLUMNS), np.float32)
    _merge_counts(inverse, asked_counts, counts)
    return counts


@kernel
def _replace_by_positions(number_array: Integers, stamp_array: Integers, first_stamp: int, out: Integers) -> int:
    """Returns how many distinct numbers it has put into `out`, which must have room for one more."""
    numbers = at(number_array, 0)
    stamps = at(stamp_array, 0)
    count = 0
    for i in range(len(number_array)):
        prefetch(at(stamps, numbers[min(i + _STAMPS_AHEAD, len(number_array) - 1)]))
        number = numbers[i]
        # The processor cannot predict whether a number is new, so a mask stands in for the branch.
        position = stamps[number] - first_stamp
        new_mask = position >> 63  # -1, which is all ones, for a new number, and otherwise 0
        position = (position & ~new_mask) | (count & new_mask)
        stamps[number] = first_stamp + position
        numbers[i] = position
        at(out, count)[0] = number  # it stays there only if it is counted
        count -= new_mask
    return count


@kernel
def _group_by_owner(
    distinct: Integers, sizes: NDArray[np.int64], starts: NDArray[np.int64], out: Integers, new_positions: Integers
) -> None:
    """A counting sort. `sizes` comes in as zeros, and `starts` [workers] is scratch space."""
    workers = np.uint32(len(sizes))
    for i in range(len(distinct)):
        at(sizes, np.uint32(distinct[i]) % workers)[0] += 1
    start = 0
    for owner in range(len(sizes)):
        starts[owner] = start
        start += sizes[owner]
    for i in range(len(distinct)):
        number = np.uint32(distinct[i])
        next_position = at(starts, number % workers)
        at(out, next_position[0])[0] = number // workers
        new_positions[i] = next_position[0]
        next_position[0] += 1


@inline
def _start_counts(counts: Floats) -> None:
    for i in range(len(counts)):
        count = at(counts, COUNT_COLUMNS * i)
        count[SHOW] = 0
        count[CLICK] = 0
        count[SLOT] = np.inf


@inline
def _add_occurrence(count: Pointer, show: float, click: float, slot: float) -> None:
    count[SHOW] += show
    count[CLICK] += click
    count[SLOT] = slot if slot < count[SLOT] else count[SLOT]


@kernel
def _count_samples(
    inverse: Integers, offsets: Integers, shows: Floats, clicks: Floats, slot_numbers: Floats, counts: Floats
) -> None:
    _start_counts(counts)
    slots = len(slot_numbers)
    slot_number = at(slot_numbers, 0)
    for sample in range(len(shows)):
        show = shows[sample]
        click = clicks[sample]
        if len(offsets) == 0:  # every bag holds one key
            position = at(inverse, sample * slots)
            for slot in range(slots):
                _add_occurrence(at(counts, COUNT_COLUMNS * position[slot]), show, click, slot_number[slot])
            continue
        position = at(inverse, 0)
        offset = at(offsets, sample * slots)
        for slot in range(slots):
            for i in range(offset[slot], offset[slot + 1]):
                _add_occurrence(at(counts, COUNT_COLUMNS * position[i]), show, click, slot_number[slot])


@kernel
def _merge_counts(inverse: Integers, asked_counts: Floats, counts: Floats) -> None:
    _start_counts(counts)
    for i in range(len(inverse)):
        asked = at(asked_counts, COUNT_COLUMNS * i)
        _add_occurrence(at(counts, COUNT_COLUMNS * inverse[i]), asked[SHOW], asked[CLICK], asked[SLOT])

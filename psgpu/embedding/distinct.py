"""A batch's distinct rows and their merged counts. None of it depends on the model, so it is done ahead."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data import columns
from psgpu.data.samples import Samples
from psgpu.native.jit import Pointer, at, copy, inline, kernel, prefetch
from psgpu.table.layout import CLICK, COUNT_COLUMNS, LINE_WORDS, SHOW, SLOT

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]

ONE_KEY_EACH = np.empty(0, np.int32)  # in place of offsets

# Shuffled samples lie anywhere in the pass, so their data is prefetched in three stages. Each stage reads what the one
# before it has fetched: a sample's offset, then its keys, and for the very next sample the stamps of those keys.
_OFFSETS_AHEAD = 12
_KEYS_AHEAD = 6
_MOST_KEYS_PREFETCHED = 256
_MOST_STAMPS_PREFETCHED = 32


class Distinct(NamedTuple):
    rows: Integers  # in order of first appearance
    counts: Floats  # [distinct, 3]: show, click, smallest slot
    inverse: Integers  # [occurrences]: the position of each in `rows`
    offsets: Integers  # [bags + 1] into `inverse`, or ONE_KEY_EACH

    @property
    def bags(self) -> int:
        return len(self.offsets) - 1 if len(self.offsets) else len(self.inverse)


class Deduplicator:
    """Finds the distinct rows of one batch after another, in a pass with that many rows. It is for one thread.

    Each row has a *stamp*: `first_stamp` plus its position among the batch's distinct rows. After a batch,
    `first_stamp` moves past all stamps. So a smaller stamp means "not yet in this batch", and nothing is cleared.
    """

    def __init__(self, rows: int) -> None:
        self._stamps = np.full(rows, -1, np.int32)
        self._first_stamp = 0
        # The current batch's results. Between batches, every row of the counts is (0, 0, inf).
        self._rows = np.empty(0, np.int32)
        self._counts = np.empty((0, COUNT_COLUMNS), np.float32)

    def of_samples(self, samples: Samples, order: NDArray[np.int64], slot_numbers: Floats) -> Distinct:
        """`samples.keys` holds row numbers. `order` picks the batch's samples; -1 is padding, whose bags are empty."""
        sample_offsets = samples.keys.offsets
        chosen = order[order >= 0]
        occurrences = int((sample_offsets[chosen + 1] - sample_offsets[chosen]).sum())
        self._prepare(occurrences)
        inverse = np.empty(occurrences, np.int32)
        offsets = np.empty(len(order) * len(slot_numbers) + 1, np.int32)
        distinct, one_key_each = _of_samples(
            keys=samples.keys.data,
            sample_offsets=sample_offsets,
            sizes=samples.sizes,
            values=samples.values,
            order=order,
            slot_numbers=slot_numbers,
            stamps=self._stamps,
            first_stamp=self._first_stamp,
            rows=self._rows,
            counts=self._counts,
            inverse=inverse,
            offsets=offsets,
        )
        return self._finish(distinct, inverse, ONE_KEY_EACH if one_key_each else offsets)

    def of_requests(self, rows: Integers, counts: Floats) -> Distinct:
        """Merge, at their owner, the rows that the workers ask for. Each comes with that worker's counts [n, 3]."""
        self._prepare(len(rows))
        inverse = np.empty(len(rows), np.int32)
        distinct = _of_requests(rows, counts, self._stamps, self._first_stamp, self._rows, self._counts, inverse)
        return self._finish(distinct, inverse, ONE_KEY_EACH)

    def _prepare(self, occurrences: int) -> None:
        """Make room for a batch's results, and start the stamps again if they could overflow an int32."""
        most_distinct = min(occurrences, len(self._stamps))
        if most_distinct > len(self._rows):
            self._rows = np.empty(2 * most_distinct, np.int32)
            self._counts = np.zeros((2 * most_distinct, COUNT_COLUMNS), np.float32)
            self._counts[:, SLOT] = np.inf
        if self._first_stamp + most_distinct >= 2**31:
            self._stamps[:] = -1
            self._first_stamp = 0

    def _finish(self, distinct: int, inverse: Integers, offsets: Integers) -> Distinct:
        counts = np.empty((distinct, COUNT_COLUMNS), np.float32)
        _move_counts(self._counts, counts)
        self._first_stamp += distinct
        return Distinct(self._rows[:distinct].copy(), counts, inverse, offsets)


@inline
def _add_occurrence(
    row: int,
    show: float,
    click: float,
    slot: float,
    stamps: Pointer,
    first_stamp: int,
    distinct: int,
    rows: Pointer,
    counts: Pointer,
) -> tuple[int, int]:
    """Count one occurrence of a row. Returns its position among the distinct rows, and their new number."""
    # The processor cannot predict whether a row is new, so a mask stands in for the branch.
    position = stamps[row] - first_stamp
    new_mask = position >> 63  # -1, which is all ones, for a new row, and otherwise 0
    position = (position & ~new_mask) | (distinct & new_mask)
    stamps[row] = first_stamp + position
    rows[position] = row
    count = at(counts, COUNT_COLUMNS * position)
    count[SHOW] += show
    count[CLICK] += click
    count[SLOT] = min(count[SLOT], slot)
    return position, distinct - new_mask


@kernel
def _of_samples(
    keys: Integers,
    sample_offsets: NDArray[np.int64],
    sizes: NDArray[np.uint16],
    values: Floats,
    order: NDArray[np.int64],
    slot_numbers: Floats,
    stamps: Integers,
    first_stamp: int,
    rows: Integers,
    counts: Floats,
    inverse: Integers,
    offsets: Integers,
) -> tuple[int, bool]:
    """Fill the last four arrays. Returns the number of distinct rows, and whether every bag holds exactly one key."""
    slots = len(slot_numbers)
    distinct = 0
    written = 0
    uneven = 0  # not 0 once a bag's size differs from 1
    offsets[0] = 0
    for i in range(len(order)):
        if i + _OFFSETS_AHEAD < len(order) and order[i + _OFFSETS_AHEAD] >= 0:
            far = order[i + _OFFSETS_AHEAD]
            near = max(0, order[i + _KEYS_AHEAD])  # sample 0 stands in for padding
            following = max(0, order[i + 1])
            prefetch(at(sample_offsets, far))
            prefetch(at(values, far * values.shape[1]))
            prefetch(at(sizes, far * slots))
            prefetch(at(sizes, far * slots + slots - 1))
            start = sample_offsets[near]
            stop = min(sample_offsets[near + 1], start + _MOST_KEYS_PREFETCHED)
            for key in range(start, stop + LINE_WORDS - 1, LINE_WORDS):  # the keys need not begin on a cache line
                prefetch(at(keys, key))
            start = sample_offsets[following]
            stop = min(sample_offsets[following + 1], start + _MOST_STAMPS_PREFETCHED)
            for key in range(start, stop):
                prefetch(at(stamps, at(keys, key)[0]))

        sample = order[i]
        bag_ends = at(offsets, i * slots + 1)
        if sample < 0:
            for slot in range(slots):
                bag_ends[slot] = written
            uneven = 1
            continue
        shifted_keys = at(keys, sample_offsets[sample] - written)  # so that `written` indexes it, like `inverse`
        bag_sizes = at(sizes, sample * slots)
        show = values[sample, columns.SHOW]
        click = values[sample, columns.LABEL]
        for slot in range(slots):
            slot_number = at(slot_numbers, slot)[0]
            end = written + bag_sizes[slot]
            while written < end:
                position, distinct = _add_occurrence(
                    row=shifted_keys[written],
                    show=show,
                    click=click,
                    slot=slot_number,
                    stamps=at(stamps, 0),
                    first_stamp=first_stamp,
                    distinct=distinct,
                    rows=at(rows, 0),
                    counts=at(counts, 0),
                )
                at(inverse, written)[0] = position
                written += 1
            bag_ends[slot] = written
            uneven |= bag_sizes[slot] ^ 1
    return distinct, uneven == 0


@kernel
def _of_requests(
    asked_rows: Integers,
    asked_counts: Floats,
    stamps: Integers,
    first_stamp: int,
    rows: Integers,
    counts: Floats,
    inverse: Integers,
) -> int:
    """Fill the last three arrays. Returns the number of distinct rows."""
    distinct = 0
    for i in range(len(asked_rows)):
        count = at(asked_counts, COUNT_COLUMNS * i)
        inverse[i], distinct = _add_occurrence(
            row=asked_rows[i],
            show=count[SHOW],
            click=count[CLICK],
            slot=count[SLOT],
            stamps=at(stamps, 0),
            first_stamp=first_stamp,
            distinct=distinct,
            rows=at(rows, 0),
            counts=at(counts, 0),
        )
    return distinct


@kernel
def _move_counts(counts: Floats, out: Floats) -> None:
    """Copy the merged counts out, and leave the buffer ready for the next batch."""
    copy(at(out, 0), at(counts, 0), out.size)
    for i in range(len(out)):
        count = at(counts, COUNT_COLUMNS * i)
        count[SHOW] = 0
        count[CLICK] = 0
        count[SLOT] = np.inf

"""A batch's distinct rows and their merged counts. None of it depends on the model, so it is done ahead."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import LABEL, SHOW
from psgpu.data.samples import Samples
from psgpu.native.jit import Pointer, at, copy, inline, kernel, prefetch

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]
ONE_KEY_EACH = np.empty(0, np.int32)
_AHEAD = 6


class Distinct(NamedTuple):
    rows: Integers  # in order of first appearance
    counts: Floats  # [distinct, 3]: show, click, smallest slot
    inverse: Integers
    offsets: Integers


class Deduplicator:
    """For one thread and one pass. `seen` holds a stamp per row, so it is never cleared between batches."""

    def __init__(self, rows: int) -> None:
        self._seen = np.full(rows, -1, np.int32)
        self._stamp = 0
        self._rows, self._counts = np.empty(0, np.int32), np.empty((0, 3), np.float32)

    def of_samples(self, samples: Samples, order: NDArray[np.int64], slot_numbers: Floats) -> Distinct:
        """`samples.keys` holds row numbers. `order` picks the batch's samples; -1 is padding."""
        starts, real = samples.keys.offsets, order[order >= 0]
        occurrences = int((starts[real + 1] - starts[real]).sum())
        inverse, offsets = self._start(occurrences), np.empty(len(order) * len(slot_numbers) + 1, np.int32)
        distinct, one_each = _of_samples(
            *(samples.keys.data, starts, samples.sizes, samples.values, order, slot_numbers),
            *(self._seen, self._stamp, self._rows, self._counts, inverse, offsets),
        )
        return self._finish(distinct, inverse, ONE_KEY_EACH if one_each else offsets)

    def of_requests(self, rows: Integers, counts: Floats) -> Distinct:
        """At an owner: the rows that the workers ask for, each with that worker's counts."""
        inverse = self._start(len(rows))
        distinct = _of_requests(rows, counts, self._seen, self._stamp, self._rows, self._counts, inverse)
        return self._finish(distinct, inverse, ONE_KEY_EACH)

    def _start(self, occurrences: int) -> Integers:
        most = min(occurrences, len(self._seen))
        if most > len(self._rows):
            self._rows, self._counts = np.empty(2 * most, np.int32), np.zeros((2 * most, 3), np.float32)
            self._counts[:, 2] = np.inf
        if self._stamp + most >= 2**31:
            self._seen[:], self._stamp = -1, 0
        return np.empty(occurrences, np.int32)

    def _finish(self, distinct: int, inverse: Integers, offsets: Integers) -> Distinct:
        counts = np.empty((distinct, 3), np.float32)
        _move_counts(self._counts, counts)
        self._stamp += distinct
        return Distinct(self._rows[:distinct].copy(), counts, inverse, offsets)


@inline
def _note(
    row: int,
    show: float,
    click: float,
    slot: float,
    seen: Pointer,
    stamp: int,
    distinct: int,
    rows: Pointer,
    counts: Pointer,
) -> tuple[int, int]:
    """The row's place among the distinct ones, and their new number. Free of branches: newness is unpredictable."""
    place = seen[row] - stamp
    new = place >> 63
    place = (place & ~new) | (distinct & new)
    seen[row], rows[place] = stamp + place, row
    count = at(counts, 3 * place)
    count[0] += show
    count[1] += click
    count[2] = min(count[2], slot)
    return place, distinct - new


@kernel
def _of_samples(
    keys: Integers,
    starts: NDArray[np.int64],
    sizes: NDArray[np.uint16],
    values: Floats,
    order: NDArray[np.int64],
    slot_numbers: Floats,
    seen: Integers,
    stamp: int,
    rows: Integers,
    counts: Floats,
    inverse: Integers,
    offsets: Integers,
) -> tuple[int, bool]:
    slots = len(slot_numbers)
    distinct = written = uneven = 0
    offsets[0] = 0
    for i in range(len(order)):
        if i + 2 * _AHEAD < len(order) and order[i + 2 * _AHEAD] >= 0:
            far, near, next_ = order[i + 2 * _AHEAD], max(0, order[i + _AHEAD]), max(0, order[i + 1])
            prefetch(at(starts, far))
            prefetch(at(values, far * values.shape[1]))
            prefetch(at(sizes, far * slots))
            prefetch(at(sizes, far * slots + slots - 1))
            for ahead in range(starts[near], min(starts[near + 1], starts[near] + 256) + 15, 16):
                prefetch(at(keys, ahead))
            for ahead in range(starts[next_], min(starts[next_ + 1], starts[next_] + 32)):
                prefetch(at(seen, at(keys, ahead)[0]))
        sample, ends = order[i], at(offsets, i * slots + 1)
        if sample < 0:
            for slot in range(slots):
                ends[slot] = written
            uneven = 1
            continue
        key, size = at(keys, starts[sample] - written), at(sizes, sample * slots)
        show, click = values[sample, SHOW], values[sample, LABEL]
        for slot in range(slots):
            number, end = at(slot_numbers, slot)[0], written + size[slot]
            while written < end:
                at(inverse, written)[0], distinct = _note(
                    key[written],
                    show,
                    click,
                    number,
                    at(seen, 0),
                    stamp,
                    distinct,
                    at(rows, 0),
                    at(counts, 0),
                )
                written += 1
            ends[slot] = written
            uneven |= size[slot] ^ 1
    return distinct, not uneven


@kernel
def _of_requests(
    asked: Integers,
    given: Floats,
    seen: Integers,
    stamp: int,
    rows: Integers,
    counts: Floats,
    inverse: Integers,
) -> int:
    distinct = 0
    for i in range(len(asked)):
        count = at(given, 3 * i)
        inverse[i], distinct = _note(
            asked[i], count[0], count[1], count[2], at(seen, 0), stamp, distinct, at(rows, 0), at(counts, 0)
        )
    return distinct


@kernel
def _move_counts(counts: Floats, out: Floats) -> None:
    """Copy the merged counts out, and leave the buffer ready for the next batch."""
    copy(at(out, 0), at(counts, 0), out.size)
    for i in range(len(out)):
        count = at(counts, 3 * i)
        count[0], count[1], count[2] = 0, 0, np.inf

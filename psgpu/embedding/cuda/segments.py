"""A batch's gradients as segments to sum, one for each distinct row, so that merging needs no atomics."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.native.jit import at, kernel

FAN_IN = 32
Integers = NDArray[np.int32]


class Segments(NamedTuple):
    """Sum i adds the terms `terms[starts[i] : starts[i + 1]]`: a bag's number, or ~n for partial sum n."""

    terms: Tensor
    starts: Tensor


def make_segments(distinct: int, inverse: Integers, offsets: Integers) -> tuple[Segments, ...]:
    """Rounds of partial sums, numbered in order, and then the rows' sums. None has more than FAN_IN terms."""
    counts = np.bincount(inverse, minlength=distinct)
    terms = np.empty(len(inverse), np.int32)
    _sort_bags(inverse, offsets, np.cumsum(counts) - counts, terms)
    rounds, partials = [], 0
    while counts.max(initial=0) > FAN_IN:
        pieces = np.where(counts > FAN_IN, -(-counts // FAN_IN), 0)
        left = np.where(pieces, pieces, counts)
        moved, sizes = np.empty(counts[pieces > 0].sum(), np.int32), np.empty(pieces.sum(), np.int64)
        kept = np.empty(left.sum(), np.int32)
        _split(terms, counts, partials, moved, sizes, kept)
        rounds.append(_segments(moved, sizes))
        terms, counts, partials = kept, left, partials + len(sizes)
    return (*rounds, _segments(terms, counts))


def _segments(terms: Integers, sizes: NDArray[np.int64]) -> Segments:
    starts = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    return Segments(torch.from_numpy(terms), torch.from_numpy(starts))


@kernel
def _sort_bags(inverse: Integers, offsets: Integers, places: NDArray[np.int64], terms: Integers) -> None:
    bag = 0
    for i in range(len(inverse)):
        while len(offsets) and at(offsets, bag + 1)[0] <= i:
            bag += 1
        place = at(places, at(inverse, i)[0])
        at(terms, place[0])[0] = bag if len(offsets) else i
        place[0] += 1


@kernel
def _split(
    terms: Integers, counts: NDArray[np.int64], first: int, moved: Integers, sizes: NDArray[np.int64], kept: Integers
) -> None:
    """Move the terms of each long segment into partial sums, numbered from `first`, and keep those instead."""
    read = written = gone = partial = 0
    for row in range(len(counts)):
        count = counts[row]
        for i in range(count):
            if count <= FAN_IN:
                kept[written] = terms[read + i]
                written += 1
                continue
            if i % FAN_IN == 0:
                kept[written], sizes[partial] = ~(first + partial), min(FAN_IN, count - i)
                written += 1
                partial += 1
            moved[gone] = terms[read + i]
            gone += 1
        read += count

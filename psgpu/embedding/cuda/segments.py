"""A batch's gradients as segments to sum, one for each distinct row, so that merging needs no atomics.

A segment's terms are added one after another, so a frequent key would keep the whole launch waiting. Its segment is
therefore cut into partial sums, which an earlier launch computes side by side, in as many rounds as it takes.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.native.jit import at, kernel

FAN_IN = 32  # the most terms in a segment
Integers = NDArray[np.int32]


class Segments(NamedTuple):
    """Sum i adds the terms `terms[starts[i] : starts[i + 1]]`: a bag's number, or ~n for partial sum n."""

    terms: Tensor
    starts: Tensor


def make_segments(distinct: int, inverse: Integers, offsets: Integers) -> tuple[Segments, ...]:
    """The rounds of partial sums, and last the sums of the distinct rows. Partial sums are numbered across rounds.

    `inverse` and `offsets` are those of a `Routing`.
    """
    term_counts = np.bincount(inverse, minlength=distinct)
    terms = np.empty(len(inverse), np.int32)
    _sort_bags_by_row(inverse, offsets, np.cumsum(term_counts) - term_counts, terms)
    rounds = []
    partials_made = 0
    while term_counts.max(initial=0) > FAN_IN:
        is_long = term_counts > FAN_IN
        partial_counts = np.where(is_long, (term_counts + FAN_IN - 1) // FAN_IN, 0)
        next_counts = np.where(is_long, partial_counts, term_counts)
        partial_terms = np.empty(term_counts[is_long].sum(), np.int32)
        partial_sizes = np.empty(partial_counts.sum(), np.int64)
        next_terms = np.empty(next_counts.sum(), np.int32)
        _split_long_segments(terms, term_counts, partials_made, partial_terms, partial_sizes, next_terms)
        rounds.append(_segments(partial_terms, partial_sizes))
        partials_made += len(partial_sizes)
        terms = next_terms
        term_counts = next_counts
    return (*rounds, _segments(terms, term_counts))


def _segments(terms: Integers, sizes: NDArray[np.int64]) -> Segments:
    starts = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=starts[1:])
    return Segments(torch.from_numpy(terms), torch.from_numpy(starts))


@kernel
def _sort_bags_by_row(inverse: Integers, offsets: Integers, starts: NDArray[np.int64], terms: Integers) -> None:
    """A counting sort. `starts` holds each row's first position in `terms`, and is advanced as they fill."""
    has_offsets = len(offsets) > 0  # without them, occurrence i is bag i
    bag = 0
    for i in range(len(inverse)):
        while has_offsets and at(offsets, bag + 1)[0] <= i:
            bag += 1
        next_position = at(starts, at(inverse, i)[0])
        at(terms, next_position[0])[0] = bag if has_offsets else i
        next_position[0] += 1


@kernel
def _split_long_segments(
    terms: Integers,
    term_counts: NDArray[np.int64],
    first_partial: int,
    partial_terms: Integers,
    partial_sizes: NDArray[np.int64],
    next_terms: Integers,
) -> None:
    """Move the terms of each long segment into partial sums, which are numbered from `first_partial`.

    `next_terms` gets a long segment's partial sums, and a short segment's terms as they are.
    """
    start = 0
    kept = 0
    moved = 0
    partial = 0
    for row in range(len(term_counts)):
        count = term_counts[row]
        for i in range(count):
            if count <= FAN_IN:
                next_terms[kept] = terms[start + i]
                kept += 1
                continue
            if i % FAN_IN == 0:
                next_terms[kept] = ~(first_partial + partial)
                partial_sizes[partial] = min(FAN_IN, count - i)
                kept += 1
                partial += 1
            partial_terms[moved] = terms[start + i]
            moved += 1
        start += count

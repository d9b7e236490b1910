"""GAUC: the mean AUC of the groups that have both classes, weighted by their sizes. Jobs and dumps share this."""

import math

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.native.jit import kernel
from psgpu.table.sharding import group_by


def group_aucs(members: ScoredRows, groups: NDArray[np.int32]) -> Floats:
    """Return [n, 2]: the size and the AUC of each group that has both classes.

    `groups` numbers each member's group, from 0. No bit of the result depends on the members' order.
    """
    aucs = aucs_by_group(members, groups)
    return aucs[aucs[:, 0] > 0]


def aucs_by_group(members: ScoredRows, groups: NDArray[np.int32]) -> Floats:
    """Like `group_aucs`, with a row for each number up to the highest. Without both classes, a group has zeros."""
    negatives, positives = members.by_class()
    if members.are_single_samples:  # then all sums are whole, and ties may come in any order
        rising = np.argsort(members.predictions)
    else:
        rising = np.lexsort((negatives, positives, members.predictions))
    by_group, sizes = group_by(groups[rising], groups=0)  # stable, so each group's predictions still rise
    result = np.zeros((len(sizes), 2))
    _fill_aucs(rising[by_group], sizes, members.predictions, negatives, positives, result)
    return result


def mean_auc(aucs: Floats) -> float | None:
    """Return the GAUC of rows of `group_aucs`, or None if there are none. Its sums are exact, so any order will do."""
    if not len(aucs):
        return None
    sizes, values = aucs.T
    return math.fsum(sizes * values) / math.fsum(sizes)


def distinct_pairs(rows: NDArray[np.int64], groups: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return each pair of a row and a group once: a row that has a value twice is one member of its group."""
    pairs = np.unique(rows << 32 | groups)  # one word for each pair sorts much faster than two columns
    return pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)


@kernel
def _fill_aucs(
    order: NDArray[np.int64],
    sizes: NDArray[np.int64],
    predictions: Floats,
    negatives: Floats,
    positives: Floats,
    out: Floats,
) -> None:
    """`order` has the members of one group after another, by rising prediction."""
    i = 0
    for group in range(len(sizes)):
        stop = i + sizes[group]
        right_pairs = 0.0
        all_negatives = 0.0
        all_positives = 0.0
        while i < stop:
            prediction = predictions[order[i]]
            tied_negatives = negatives[order[i]]
            tied_positives = positives[order[i]]
            i += 1
            while i < stop and predictions[order[i]] == prediction:
                tied_negatives += negatives[order[i]]
                tied_positives += positives[order[i]]
                i += 1
            right_pairs += tied_positives * (all_negatives + tied_negatives / 2)
            all_negatives += tied_negatives
            all_positives += tied_positives
        pairs = all_negatives * all_positives
        if pairs > 0:
            out[group, 0] = all_negatives + all_positives
            out[group, 1] = right_pairs / pairs

"""How GAUC changes between two runs, with a 95% interval that takes the groups, not the instances, as independent."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.group_auc import aucs_by_group, mean_auc
from psgpu.analysis.id_join import RowNumbers
from psgpu.analysis.metric_changes import Z_95
from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.scores import Scores

FEWEST_GROUPS = 5  # with both classes, for an interval


class GroupAucs(NamedTuple):
    """Of the groups that have both classes."""

    keys: NDArray[np.uint64]  # [groups]: the value that makes each group
    aucs: Floats  # [groups, 2]: its size and its AUC


def group_aucs_of(scores: Scores, rows: RowNumbers) -> GroupAucs:
    """The groups as they would be in a dump of these instances alone."""
    assert scores.groups is not None
    is_chosen = np.zeros(len(scores.labels), bool)
    is_chosen[rows] = True
    members, numbers = scores.groups.members
    chosen = is_chosen[members]
    aucs = aucs_by_group(scores.take(members[chosen]), numbers[chosen])
    defined = np.flatnonzero(aucs[:, 0])
    return GroupAucs(scores.groups.keys[defined], aucs[defined])


def gauc_change(a: GroupAucs, b: GroupAucs) -> dict[str, Any] | None:
    """Each run's GAUC, the change, its interval, and the number of groups. None if a run has no GAUC.

    The variance is the jackknife's: each group is left out of both runs in turn, which pairs them by the groups' keys.
    """
    gauc_a = mean_auc(a.aucs)
    gauc_b = mean_auc(b.aucs)
    if gauc_a is None or gauc_b is None:
        return None
    change = gauc_b - gauc_a
    keys, numbers = np.unique(np.concatenate([a.keys, b.keys]), return_inverse=True)
    interval = None
    if min(len(a.keys), len(b.keys)) >= FEWEST_GROUPS:
        shifts = np.bincount(numbers, np.concatenate([-_shifts(a.aucs, gauc_a), _shifts(b.aucs, gauc_b)]))
        margin = _t_95(len(keys) - 1) * math.sqrt((len(keys) - 1) * shifts.var())
        interval = [change - margin, change + margin]
    return {"a": gauc_a, "b": gauc_b, "change": change, "interval": interval, "groups_with_both_classes": len(keys)}


def _shifts(aucs: Floats, gauc: float) -> Floats:
    """How far GAUC moves when each group is left out."""
    sizes, values = aucs.T
    return np.asarray(sizes * (gauc - values) / (sizes.sum() - sizes))


def _t_95(degrees: int) -> float:
    """Student's quantile, by its series in 1 / degrees. From 4 degrees of freedom on, that is right to 0.3%."""
    z = Z_95
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    return sum(term / float(degrees) ** power for power, term in enumerate(terms))

"""How AUC and logloss change between two predictions of the same instances, with 95% confidence intervals."""

import math
from typing import Any

import numpy as np

from psgpu.analysis.quality import losses
from psgpu.analysis.scores import Floats

_Z_95 = 1.959963984540054  # standard deviations to each side


def changes(labels: Floats, a: Floats, b: Floats) -> dict[str, Any]:
    """For "auc" and "logloss": the value under predictions `a` and `b`, the change, and its interval.

    "auc" is None for one class only, and an interval is None where too few instances give a variance.
    """
    losses_a = losses(labels, a)
    losses_b = losses(labels, b)
    return {
        "samples": len(labels),
        "auc": _auc_change(labels, a, b),
        "logloss": _change(losses_a.mean(), losses_b.mean(), [losses_b - losses_a]),
    }


def _auc_change(labels: Floats, a: Floats, b: Floats) -> dict[str, Any] | None:
    """DeLong's method. An instance's placement is the share of the other class below it; the clicks' mean is AUC."""
    clicked = labels > 0
    if clicked.all() or not clicked.any():
        return None
    positives_a = _placements(a[clicked], a[~clicked])
    positives_b = _placements(b[clicked], b[~clicked])
    negatives_a = _placements(a[~clicked], a[clicked])
    negatives_b = _placements(b[~clicked], b[clicked])
    return _change(positives_a.mean(), positives_b.mean(), [positives_b - positives_a, negatives_b - negatives_a])


def _placements(values: Floats, others: Floats) -> Floats:
    """For each value, the share of the others that lie below it. Ties count half."""
    order = np.argsort(values)  # searching for sorted values is much faster
    rising = values[order]
    others = np.sort(others)
    below = np.searchsorted(others, rising, "left")
    below_or_tied = np.searchsorted(others, rising, "right")
    shares = np.empty(len(values))
    shares[order] = (below + below_or_tied) / (2 * len(others))
    return shares


def _change(a: float, b: float, differences: list[Floats]) -> dict[str, Any]:
    """`differences` are independent samples of paired differences; the variances of their means add up."""
    change = float(b - a)
    interval = None
    if all(len(sample) > 1 for sample in differences):
        margin = _Z_95 * math.sqrt(sum(sample.var(ddof=1) / len(sample) for sample in differences))
        interval = [change - margin, change + margin]
    return {"a": float(a), "b": float(b), "change": change, "interval": interval}

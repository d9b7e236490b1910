"""How metrics change between two predictions of the same instances, with 95% confidence intervals."""

import math
from typing import Any

import numpy as np

from psgpu.analysis.quality import losses
from psgpu.analysis.scored_rows import Floats

Z_95 = 1.959963984540054  # standard deviations to each side


def changes(labels: Floats, a: Floats, b: Floats, shows: Floats | None = None) -> dict[str, Any]:
    """For "auc" and "logloss": the value under predictions `a` and `b`, the change, and its interval.

    "auc" is None for one class only, and an interval is None where too few instances give a variance.
    With `shows`, an instance has that weight, and is still one independent observation.
    """
    return {
        "samples": len(labels),
        "auc": _auc_change(labels, a, b, shows),
        "logloss": _change_of_mean(losses(labels, a), losses(labels, b), shows),
    }


def value_changes(labels: Floats, a: Floats, b: Floats, shows: Floats | None = None) -> dict[str, Any]:
    """Like `changes`, for a target with a squared loss: "mse" and "mae"."""
    result: dict[str, Any] = {"samples": len(labels)}
    for name, power in (("mse", 2), ("mae", 1)):
        result[name] = _change_of_mean(np.abs(a - labels) ** power, np.abs(b - labels) ** power, shows)
    return result


def _auc_change(labels: Floats, a: Floats, b: Floats, shows: Floats | None) -> dict[str, Any] | None:
    """DeLong's method. An instance's placement is the share of the other class below it; the clicks' mean is AUC.

    A soft label puts a part of its instance into each class. The two parts are not independent, so an instance's
    influence on the change is their sum, and the variance is that of the influences.
    """
    weights = 1 if shows is None else shows
    clicks = weights * labels
    others = weights * (1 - labels)
    if not clicks.any() or not others.any():
        return None
    others_below_a, clicks_below_a = placements(a, others, clicks)
    others_below_b, clicks_below_b = placements(b, others, clicks)
    variance = None
    if all(parts.sum() > 1 and np.count_nonzero(parts) > 1 for parts in (clicks, others)):
        of_clicks = _influences(others_below_b - others_below_a, clicks)
        of_others = _influences(clicks_below_a - clicks_below_b, others)
        variance = float(np.square(of_clicks + of_others).sum())
    return _change(np.average(others_below_a, weights=clicks), np.average(others_below_b, weights=clicks), variance)


def placements(predictions: Floats, *classes: Floats) -> list[Floats]:
    """For each class, given as its part in each instance: its share that lies below each instance. Ties count half."""
    _, levels = np.unique(predictions, return_inverse=True)
    by_class = []
    for parts in classes:
        at_level = np.bincount(levels, parts)
        by_class.append(((np.cumsum(at_level) - at_level / 2) / parts.sum())[levels])
    return by_class


def _influences(values: Floats, weights: Floats) -> Floats:
    """With weights of 0 and 1, their squares add up to the unbiased variance of the chosen values' mean."""
    total = float(weights.sum())
    return np.asarray(weights * (values - np.average(values, weights=weights)) / math.sqrt(total * (total - 1)))


def _change_of_mean(a: Floats, b: Floats, shows: Floats | None) -> dict[str, Any]:
    deviations = b - a
    if shows is not None:  # each instance's influence on the weighted mean
        deviations = shows / shows.mean() * (deviations - np.average(deviations, weights=shows))
    variance = float(deviations.var(ddof=1)) / len(a) if len(a) > 1 else None
    return _change(np.average(a, weights=shows), np.average(b, weights=shows), variance)


def _change(a: float, b: float, variance: float | None) -> dict[str, Any]:
    change = float(b - a)
    interval = None
    if variance is not None:
        margin = Z_95 * math.sqrt(variance)
        interval = [change - margin, change + margin]
    return {"a": float(a), "b": float(b), "change": change, "interval": interval}

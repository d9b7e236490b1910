"""Exact metrics of labels and predictions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis import metrics
from psgpu.analysis.scores import Floats, Scores, Segments
from psgpu.native.jit import kernel
from psgpu.table.sharding import group_by

_CHUNK = 1 << 16
_LEAST = np.finfo(np.float64).eps  # a prediction of 0 or 1 is taken to be this far inside, as scikit-learn does


def ranked(labels: Floats, predictions: Floats) -> NDArray[np.uint64]:
    """Numbers that sort as the predictions do, with the click in their lowest bit."""
    words = predictions.view(np.uint64) << np.uint64(1)
    words |= labels > 0
    return words


def levels(labels: Floats, predictions: Floats) -> tuple[Floats, NDArray[np.int64]]:
    """The distinct predictions, rising, and [n, 2] counts of their instances without and with a click."""
    words = ranked(labels, predictions)
    words.sort()
    distinct, counts = np.empty(len(words), np.uint64), np.empty((len(words), 2), np.int64)
    size = _count_levels(words, distinct, counts)
    return distinct[:size].view(np.float64), counts[:size]


def losses(labels: Floats, predictions: Floats) -> Floats:
    clicks, others = (np.clip(chance, _LEAST, 1 - _LEAST) for chance in (predictions, 1 - predictions))
    return np.asarray(-labels * np.log(clicks) - (1 - labels) * np.log(others))


def measure(labels: Floats, predictions: Floats) -> dict[str, Any]:
    """A metric that is undefined is None."""
    count, sums, (scores, counts) = len(labels), np.zeros(3), levels(labels, predictions)
    actual, expected = float(labels.mean()), float(predictions.mean())
    parts: list[tuple[Any, Any, Any]] = [(labels, predictions, np.broadcast_to(1.0, count))]
    if labels.sum() == counts[:, 1].sum():  # every label is 0 or 1, so equal predictions can be taken together
        parts = [(np.broadcast_to(float(click), len(scores)), scores, counts[:, click]) for click in range(2)]
    for part in parts:
        for start in range(0, len(part[0]), _CHUNK):
            own, predicted, times = (array[start : start + _CHUNK] for array in part)
            errors = np.abs(predicted - own)
            sums += [(terms * times).sum() for terms in (losses(own, predicted), errors, errors * errors)]
    logloss, mae, squared = (sums / count).tolist()
    auc, positives = metrics.auc(counts), counts[::-1, 1]
    precision = np.cumsum(positives) / np.cumsum(positives + counts[::-1, 0])
    buckets = (scores.astype(np.float32) * np.float32(metrics.CALIBRATION_BUCKETS - 1)).astype(np.int64)
    calibration = np.stack([np.bincount(buckets, column, metrics.CALIBRATION_BUCKETS) for column in counts.T], 1)
    entropy = -sum(share * math.log(share) for share in (actual, 1 - actual) if share > 0)
    return {
        "samples": count,
        "clicks": int(positives.sum()),
        "auc": auc,
        "logloss": logloss,
        "normalized_entropy": logloss / entropy if entropy > 0 else None,
        "pr_auc": None if auc is None else float((precision * positives).sum() / positives.sum()),
        "mae": mae,
        "rmse": math.sqrt(squared),
        "actual_ctr": actual,
        "predicted_ctr": expected,
        "copc": actual / expected if expected > 0 else None,
        "bucket_error": metrics.bucket_error(calibration.astype(np.int64)),
    }


def split(segments: Segments) -> list[NDArray[np.int64]]:
    """Each segment's instances."""
    rows, codes = segments.members
    order, sizes = group_by(codes, len(segments))
    return np.split(rows[order], np.cumsum(sizes)[:-1]) if len(segments) else []


def assess(scores: Scores) -> dict[str, Any]:
    """Segments come worst first, by normalised entropy; those of one class come last."""
    labels, predictions = scores.labels, scores.predictions
    result = measure(labels, predictions)
    if scores.groups is not None:
        rows, codes = scores.groups.members
        words = ranked(labels[rows], predictions[rows])
        rising = np.argsort(words)
        order, sizes = group_by(codes[rising], len(scores.groups))
        total, weight, groups = _sum_aucs(words[rising[order]], sizes)
        result |= {"gauc": total / weight if weight else None, "groups": len(sizes), "groups_with_both_classes": groups}
    if scores.by is not None:
        found = [
            {"segment": name} | measure(labels[rows], predictions[rows])
            for name, rows in zip(scores.by.names, split(scores.by), strict=True)
        ]
        result["segments"] = sorted(
            found, key=lambda segment: (-(segment["normalized_entropy"] or 0), -segment["logloss"])
        )
    return result


@kernel
def _count_levels(words: NDArray[np.uint64], distinct: NDArray[np.uint64], counts: NDArray[np.int64]) -> int:
    size = 0
    for word in words:
        if not size or distinct[size - 1] != word >> np.uint64(1):
            distinct[size], counts[size, 0], counts[size, 1] = word >> np.uint64(1), 0, 0
            size += 1
        counts[size - 1, np.int64(word & np.uint64(1))] += 1
    return size


@kernel
def _sum_aucs(words: NDArray[np.uint64], sizes: NDArray[np.int64]) -> tuple[float, int, int]:
    """Each group's words are sorted. Over the groups that have an AUC, sums size x AUC, size, and 1."""
    total, weight, groups, start = 0.0, 0, 0, 0
    for size in sizes:
        area, negatives, tied = 0.0, 0, 0
        for i in range(start, start + size):
            if i > start and words[i] >> np.uint64(1) != words[i - 1] >> np.uint64(1):
                tied = 0
            if words[i] & np.uint64(1):
                area += negatives - tied / 2
            else:
                negatives, tied = negatives + 1, tied + 1
        if 0 < negatives < size:
            total, weight, groups = total + size * area / (negatives * (size - negatives)), weight + size, groups + 1
        start += size
    return total, weight, groups

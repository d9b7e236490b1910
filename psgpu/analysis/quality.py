"""Exact metrics of labels and predictions."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis import metrics
from psgpu.analysis.field_segments import FieldSegments
from psgpu.analysis.group_auc import group_aucs, mean_auc
from psgpu.analysis.metrics import Buckets, Metrics
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.analysis.scores import Scores
from psgpu.native.jit import kernel

_CHUNK = 1 << 16  # instances whose errors are computed at a time, so that the temporary arrays stay small
_EPSILON = np.finfo(np.float64).eps  # a prediction of 0 or 1 is taken to be this far inside, as scikit-learn does


class Levels(NamedTuple):
    """Instances with equal predictions, taken together."""

    predictions: Floats  # [n]: the distinct ones, rising
    counts: Buckets  # samples without and with a click


def assess(scores: Scores) -> Metrics:
    """The metrics of all instances, with GAUC and each segment's metrics if the scores have groups and segments.

    Segments come worst first, by normalised entropy; those of one class come last. A squared loss goes by RMSE.
    """
    measure_rows = measure if scores.loss == "binary" else measure_values
    result = measure_rows(scores) | {"unlabelled": scores.unlabelled}
    if scores.groups is not None:
        result |= _group_auc(scores, scores.groups)
    if scores.by is not None:
        segments = [
            heading | measure_rows(scores.take(rows))
            for heading, rows in zip(scores.by.headings(), scores.by.split(), strict=True)
        ]
        result["segments"] = sorted(segments, key=_badness, reverse=True)
    return result


def measure(rows: ScoredRows) -> Metrics:
    """The metrics of at least one instance, with labels and predictions from 0 to 1. One that is undefined is None."""
    levels = levels_of(rows)
    auc = metrics.auc(levels.counts)
    logloss, mae, mean_squared_error = _mean_errors(rows, levels).tolist()
    negatives, positives = (float(column.sum()) for column in levels.counts.T)
    actual_ctr = positives / (negatives + positives)
    predicted_ctr = float(np.average(rows.predictions, weights=rows.shows))
    entropy = -sum(share * math.log(share) for share in (actual_ctr, 1 - actual_ctr) if share > 0)
    return {
        **_sizes(rows),
        "clicks": metrics.as_count(positives),
        "auc": auc,
        "logloss": logloss,
        "normalized_entropy": logloss / entropy if entropy > 0 else None,
        "pr_auc": None if auc is None else _average_precision(levels),
        "mae": mae,
        "rmse": math.sqrt(mean_squared_error),
        "actual_ctr": actual_ctr,
        "predicted_ctr": predicted_ctr,
        "copc": actual_ctr / predicted_ctr if predicted_ctr > 0 else None,
        "bucket_error": _bucket_error(levels),
    }


def measure_values(rows: ScoredRows) -> Metrics:
    """Like `measure`, for a target with a squared loss."""

    def mean(values: Floats) -> float:
        return float(np.average(values, weights=rows.shows))

    errors = np.abs(rows.predictions - rows.labels)
    return {
        **_sizes(rows),
        "mae": mean(errors),
        "rmse": math.sqrt(mean(errors * errors)),
        "actual_mean": mean(rows.labels),
        "predicted_mean": mean(rows.predictions),
    }


def levels_of(rows: ScoredRows) -> Levels:
    if not rows.are_single_samples:
        predictions, levels = np.unique(rows.predictions, return_inverse=True)
        return Levels(predictions, np.stack([np.bincount(levels, samples) for samples in rows.by_class()], axis=1))
    words = _sort_words(rows.labels, rows.predictions)
    words.sort()
    distinct = np.empty(len(words), np.uint64)
    counts = np.empty((len(words), 2), np.int64)
    size = _count_levels(words, distinct, counts)
    return Levels(distinct[:size].view(np.float64), counts[:size])


def losses(labels: Floats, predictions: Floats) -> Floats:
    """Each instance's logloss."""
    click_chance = np.clip(predictions, _EPSILON, 1 - _EPSILON)
    no_click_chance = np.clip(1 - predictions, _EPSILON, 1 - _EPSILON)
    return np.asarray(-labels * np.log(click_chance) - (1 - labels) * np.log(no_click_chance))


def _sizes(rows: ScoredRows) -> Metrics:
    if rows.shows is None:
        return {"samples": len(rows.labels)}
    return {"samples": len(rows.labels), "shows": metrics.as_count(rows.shows.sum())}


def _badness(segment: Metrics) -> tuple[float, float]:
    if "logloss" not in segment:
        return segment["rmse"], segment["mae"]
    return segment["normalized_entropy"] or 0, segment["logloss"]


def _sort_words(labels: Floats, predictions: Floats) -> NDArray[np.uint64]:
    """One number for each instance: its prediction's bits, and below them one bit for its click.

    Floats that are not negative sort as their bits do, and need no sign bit. So a plain sort of these numbers orders
    the instances by prediction, and among equals puts the clicks last.
    """
    words = predictions.view(np.uint64) << np.uint64(1)
    words |= labels > 0
    return words


def _mean_errors(rows: ScoredRows, levels: Levels) -> Floats:
    """The means of the logloss, of the absolute error and of the squared error."""
    sums = np.zeros(3)

    def add(labels: Floats, predictions: Floats, weights: NDArray[Any]) -> None:
        for start in range(0, len(labels), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            errors = np.abs(predictions[chunk] - labels[chunk])
            terms = losses(labels[chunk], predictions[chunk]), errors, errors * errors
            sums[:] += [(term * weights[chunk]).sum() for term in terms]

    samples_are_binary = rows.are_single_samples or rows.shows is not None
    if samples_are_binary:  # then a level needs two logarithms, however many instances it has
        for label in (0, 1):
            add(np.broadcast_to(float(label), len(levels.predictions)), levels.predictions, levels.counts[:, label])
    else:
        add(rows.labels, rows.predictions, np.broadcast_to(1.0, len(rows.labels)))
    return sums / (len(rows.labels) if rows.shows is None else float(rows.shows.sum()))


def _average_precision(levels: Levels) -> float:
    negatives, positives = levels.counts[::-1].T  # from the highest prediction down
    precision = np.cumsum(positives) / np.cumsum(positives + negatives)
    return float((precision * positives).sum() / positives.sum())


def _bucket_error(levels: Levels) -> float:
    # In float32, so that an instance falls into the same bucket as in the trainer.
    buckets = (levels.predictions.astype(np.float32) * np.float32(metrics.CALIBRATION_BUCKETS - 1)).astype(np.int64)
    per_class = [np.bincount(buckets, counts, minlength=metrics.CALIBRATION_BUCKETS) for counts in levels.counts.T]
    return metrics.bucket_error(np.stack(per_class, axis=1))


def _group_auc(rows: ScoredRows, groups: FieldSegments) -> Metrics:
    members, group_numbers = groups.members
    aucs = group_aucs(rows.take(members), group_numbers)
    return {"gauc": mean_auc(aucs), "groups": len(groups), "groups_with_both_classes": len(aucs)}


@kernel
def _count_levels(words: NDArray[np.uint64], distinct: NDArray[np.uint64], counts: NDArray[np.int64]) -> int:
    """From sorted `_sort_words`, fill in the distinct predictions' bits and their counts. Returns their number."""
    size = 0
    for word in words:
        prediction = word >> np.uint64(1)
        click = np.int64(word & np.uint64(1))
        if size == 0 or distinct[size - 1] != prediction:
            distinct[size] = prediction
            counts[size, 0] = 0
            counts[size, 1] = 0
            size += 1
        counts[size - 1, click] += 1
    return size

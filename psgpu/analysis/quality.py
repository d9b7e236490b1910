"""Exact metrics of labels and predictions, both from 0 to 1. A label above 0 is a click."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis import metrics
from psgpu.analysis.field_segments import FieldSegments
from psgpu.analysis.metrics import Metrics
from psgpu.analysis.scores import Floats, Scores
from psgpu.native.jit import kernel
from psgpu.table.sharding import group_by

_CHUNK = 1 << 16  # instances whose errors are computed at a time, so that the temporary arrays stay small
_EPSILON = np.finfo(np.float64).eps  # a prediction of 0 or 1 is taken to be this far inside, as scikit-learn does


class Levels(NamedTuple):
    """Instances with equal predictions, taken together."""

    predictions: Floats  # [n]: the distinct ones, rising
    counts: NDArray[np.int64]  # [n, 2]: instances without and with a click


def assess(scores: Scores) -> Metrics:
    """The metrics of all instances, with GAUC and each segment's metrics if the scores have groups and segments.

    Segments come worst first, by normalised entropy; those of one class come last.
    """
    result = measure(scores.labels, scores.predictions)
    if scores.groups is not None:
        result |= _group_auc(scores.labels, scores.predictions, scores.groups)
    if scores.by is not None:
        segments = [
            {"segment": name} | measure(scores.labels[rows], scores.predictions[rows])
            for name, rows in zip(scores.by.names, scores.by.split(), strict=True)
        ]
        result["segments"] = sorted(segments, key=_badness, reverse=True)
    return result


def measure(labels: Floats, predictions: Floats) -> Metrics:
    """The metrics of at least one instance. One that is undefined is None."""
    levels = levels_of(labels, predictions)
    auc = metrics.auc(levels.counts)
    logloss, mae, mean_squared_error = (_error_sums(labels, predictions, levels) / len(labels)).tolist()
    actual_ctr = float(labels.mean())
    predicted_ctr = float(predictions.mean())
    entropy = -sum(share * math.log(share) for share in (actual_ctr, 1 - actual_ctr) if share > 0)
    return {
        "samples": len(labels),
        "clicks": int(levels.counts[:, 1].sum()),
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


def levels_of(labels: Floats, predictions: Floats) -> Levels:
    words = _sort_words(labels, predictions)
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


def _badness(segment: Metrics) -> tuple[float, float]:
    return segment["normalized_entropy"] or 0, segment["logloss"]


def _sort_words(labels: Floats, predictions: Floats) -> NDArray[np.uint64]:
    """One number for each instance: its prediction's bits, and below them one bit for its click.

    Floats that are not negative sort as their bits do, and need no sign bit. So a plain sort of these numbers orders
    the instances by prediction, and among equals puts the clicks last.
    """
    words = predictions.view(np.uint64) << np.uint64(1)
    words |= labels > 0
    return words


def _error_sums(labels: Floats, predictions: Floats, levels: Levels) -> Floats:
    """The sums of the logloss, of the absolute error and of the squared error."""
    sums = np.zeros(3)

    def add(labels: Floats, predictions: Floats, weights: NDArray[Any]) -> None:
        for start in range(0, len(labels), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            errors = np.abs(predictions[chunk] - labels[chunk])
            terms = losses(labels[chunk], predictions[chunk]), errors, errors * errors
            sums[:] += [(term * weights[chunk]).sum() for term in terms]

    labels_are_binary = labels.sum() == levels.counts[:, 1].sum()
    if labels_are_binary:  # then a level needs two logarithms, however many instances it has
        for label in (0, 1):
            add(np.broadcast_to(float(label), len(levels.predictions)), levels.predictions, levels.counts[:, label])
    else:
        add(labels, predictions, np.broadcast_to(1.0, len(labels)))
    return sums


def _average_precision(levels: Levels) -> float:
    negatives, positives = levels.counts[::-1].T  # from the highest prediction down
    precision = np.cumsum(positives) / np.cumsum(positives + negatives)
    return float((precision * positives).sum() / positives.sum())


def _bucket_error(levels: Levels) -> float:
    # In float32, so that an instance falls into the same bucket as in the trainer.
    buckets = (levels.predictions.astype(np.float32) * np.float32(metrics.CALIBRATION_BUCKETS - 1)).astype(np.int64)
    per_class = [np.bincount(buckets, counts, minlength=metrics.CALIBRATION_BUCKETS) for counts in levels.counts.T]
    return metrics.bucket_error(np.stack(per_class, axis=1).astype(np.int64))


def _group_auc(labels: Floats, predictions: Floats, groups: FieldSegments) -> Metrics:
    """GAUC: the mean AUC of the groups that have both classes, weighted by their sizes."""
    rows, group_numbers = groups.members
    words = _sort_words(labels[rows], predictions[rows])
    by_word = np.argsort(words)
    by_group, sizes = group_by(group_numbers[by_word], len(groups))  # stable, so each group's words stay sorted
    weighted_auc, instances, counted_groups = _sum_aucs(words[by_word[by_group]], sizes)
    return {
        "gauc": weighted_auc / instances if instances else None,
        "groups": len(sizes),
        "groups_with_both_classes": counted_groups,
    }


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


@kernel
def _sum_aucs(words: NDArray[np.uint64], sizes: NDArray[np.int64]) -> tuple[float, int, int]:
    """Over the groups that have both classes: the sum of size * AUC, the sum of the sizes, and their number.

    `words` are the `_sort_words` of one group after another, sorted within each group.
    """
    weighted_auc = 0.0
    instances = groups = start = 0
    for size in sizes:
        right_pairs = 0.0
        negatives = tied_negatives = 0
        for i in range(start, start + size):
            if i > start and words[i] >> np.uint64(1) != words[i - 1] >> np.uint64(1):
                tied_negatives = 0
            if words[i] & np.uint64(1):  # a click comes after all negatives with its prediction, which count half
                right_pairs += negatives - tied_negatives / 2
            else:
                negatives += 1
                tied_negatives += 1
        positives = size - negatives
        if negatives and positives:
            weighted_auc += size * right_pairs / (negatives * positives)
            instances += size
            groups += 1
        start += size
    return weighted_auc, instances, groups

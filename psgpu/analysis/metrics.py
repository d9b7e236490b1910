"""Metrics from statistics that can be summed over workers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# AUC buckets are even in the logit, so they are as fine at a click rate of 0.1% as at 50%.
AUC_BUCKETS = 1 << 18
AUC_LOGIT_LIMIT = 16.0
# Bucket error is defined on Paddle's buckets, which are even in the prediction.
CALIBRATION_BUCKETS = 4096
# Over a target's labelled samples. A row may stand for several of those.
SUMS = ("samples", "logloss", "absolute_error", "squared_error", "label", "prediction")
# Over the rows, each counted once: all of them, those with a label, and the predictions of all.
ROW_SUMS = ("rows", "labelled", "prediction")

_NAMES = ("clicks", "auc", "logloss", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc", "bucket_error")
_LEAST_PREDICTED_CTR = 1e-6  # up to here COPC is reported as 0
# Paddle's constants for the bucket error.
_WIDEST_WINDOW = 0.01
_MOST_RELATIVE_ERROR = 0.05

Metrics = dict[str, Any]
Buckets = NDArray[Any]  # [n, 2]: samples without and with a click; floats if labels are soft


def summarise(auc_buckets: Buckets, calibration: Buckets, sums: NDArray[np.float64]) -> Metrics:
    """The metrics of a binary target. `sums` are the SUMS of at least one sample. An undefined metric is None."""
    samples, logloss, absolute_error, squared_error, label, prediction = map(float, sums)
    predicted_ctr = prediction / samples
    return {
        "samples": round(samples),
        "clicks": as_count(auc_buckets[:, 1].sum()),
        "auc": auc(auc_buckets),
        "logloss": logloss / samples,
        "mae": absolute_error / samples,
        "rmse": math.sqrt(squared_error / samples),
        "actual_ctr": label / samples,
        "predicted_ctr": predicted_ctr,
        "copc": label / prediction if predicted_ctr > _LEAST_PREDICTED_CTR else 0.0,
        "bucket_error": bucket_error(calibration),
    }


def summarise_values(sums: NDArray[np.float64]) -> Metrics:
    """Like `summarise`, for a target with a squared loss. What only clicks have is None."""
    samples, _, absolute_error, squared_error, label, prediction = map(float, sums)
    return {
        "samples": round(samples),
        **dict.fromkeys(_NAMES),
        "mae": absolute_error / samples,
        "rmse": math.sqrt(squared_error / samples),
        "actual_mean": label / samples,
        "predicted_mean": prediction / samples,
    }


def without_labels(mean_prediction: float, is_binary: bool) -> Metrics:
    """The metrics of a target that no sample has a label for."""
    undefined = {"samples": 0, **dict.fromkeys(_NAMES)}
    if is_binary:
        return undefined | {"predicted_ctr": mean_prediction}
    return undefined | {"actual_mean": None, "predicted_mean": mean_prediction}


def as_count(total: Any) -> int | float:
    """A number of samples or clicks: an int if it is whole."""
    return int(total) if float(total).is_integer() else float(total)


def auc(buckets: Buckets) -> float | None:
    """The AUC of counts [n, 2] in rising order of score, or None for one class only. Ties count half."""
    negatives = buckets[:, 0].astype(np.float64)
    positives = buckets[:, 1].astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    if not pairs:
        return None
    negatives_below = np.cumsum(negatives) - negatives / 2
    return float((positives * negatives_below).sum() / pairs)


def bucket_error(buckets: Buckets) -> float:
    """Paddle's mean relative gap between actual and predicted clicks, from counts [n, 2].

    A window of buckets grows until it has enough samples, and then counts. One that gets too wide first is dropped.
    """
    weighted_error = 0.0
    counted_samples = 0
    first_rate = -math.inf  # of the window; this value starts a new one
    for i, (negatives, positives) in enumerate(buckets.tolist()):
        rate = i / len(buckets)
        if rate - first_rate > _WIDEST_WINDOW:
            first_rate = rate
            samples = clicks = 0
            expected_clicks = 0.0
        samples += negatives + positives
        clicks += positives
        expected_clicks += rate * (negatives + positives)
        if expected_clicks <= 0:
            continue
        relative_standard_error = math.sqrt((1 - expected_clicks / samples) / expected_clicks)
        if relative_standard_error < _MOST_RELATIVE_ERROR:
            weighted_error += abs(clicks / expected_clicks - 1) * samples
            counted_samples += samples
            first_rate = -math.inf
    return weighted_error / counted_samples if counted_samples else 0.0

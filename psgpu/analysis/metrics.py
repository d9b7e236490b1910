"""Click metrics from statistics that can be summed over workers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# AUC buckets are even in the logit, so they are as fine at a click rate of 0.1% as at 50%.
AUC_BUCKETS = 1 << 18
AUC_LOGIT_LIMIT = 16.0
# Bucket error is defined on Paddle's buckets, which are even in the prediction.
CALIBRATION_BUCKETS = 4096
SUMS = ("samples", "logloss", "absolute_error", "squared_error", "label", "prediction")

_LEAST_PREDICTED_CTR = 1e-6  # up to here COPC is reported as 0
# Paddle's constants for the bucket error.
_WIDEST_WINDOW = 0.01
_MOST_RELATIVE_ERROR = 0.05

Metrics = dict[str, Any]


def summarise(auc_buckets: NDArray[np.int64], calibration: NDArray[np.int64], sums: NDArray[np.float64]) -> Metrics:
    """Buckets are [n, 2]: samples without and with a click. `sums` are the SUMS. An undefined metric is None."""
    samples, logloss, absolute_error, squared_error, label, prediction = map(float, sums)
    predicted_ctr = prediction / samples
    return {
        "samples": round(samples),
        "clicks": int(auc_buckets[:, 1].sum()),
        "auc": auc(auc_buckets),
        "logloss": logloss / samples,
        "mae": absolute_error / samples,
        "rmse": math.sqrt(squared_error / samples),
        "actual_ctr": label / samples,
        "predicted_ctr": predicted_ctr,
        "copc": label / prediction if predicted_ctr > _LEAST_PREDICTED_CTR else 0.0,
        "bucket_error": bucket_error(calibration),
    }


def auc(buckets: NDArray[np.integer]) -> float | None:
    """The AUC of counts [n, 2] in rising order of score, or None for one class only. Ties count half."""
    negatives = buckets[:, 0].astype(np.float64)
    positives = buckets[:, 1].astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    if not pairs:
        return None
    negatives_below = np.cumsum(negatives) - negatives / 2
    return float((positives * negatives_below).sum() / pairs)


def bucket_error(buckets: NDArray[np.integer]) -> float:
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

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

Metrics = dict[str, Any]


def summarise(auc_buckets: NDArray[np.int64], calibration: NDArray[np.int64], sums: NDArray[np.float64]) -> Metrics:
    """Buckets are [n, 2]: samples without and with a click. A metric that is undefined is None."""
    samples, logloss, absolute, squared, label, prediction = map(float, sums)
    return {
        "samples": round(samples),
        "clicks": int(auc_buckets[:, 1].sum()),
        "auc": auc(auc_buckets),
        "logloss": logloss / samples,
        "mae": absolute / samples,
        "rmse": math.sqrt(squared / samples),
        "actual_ctr": label / samples,
        "predicted_ctr": prediction / samples,
        "copc": label / prediction if prediction / samples > 1e-6 else 0.0,
        "bucket_error": bucket_error(calibration),
    }


def auc(buckets: NDArray[np.integer]) -> float | None:
    """From counts [n, 2] in rising order of score. Ties count half."""
    negatives, positives = buckets[:, 0].astype(np.float64), buckets[:, 1].astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / pairs) if pairs else None


def bucket_error(buckets: NDArray[np.integer]) -> float:
    """Paddle's mean relative gap between actual and predicted clicks, over windows with enough samples."""
    anchor, samples, expected, clicks = -1.0, 0, 0.0, 0
    total, weight = 0.0, 0
    for i, (negatives, positives) in enumerate(buckets.tolist()):
        rate = i / len(buckets)
        if abs(rate - anchor) > 0.01:
            anchor, samples, expected, clicks = rate, 0, 0.0, 0
        samples += negatives + positives
        expected += rate * (negatives + positives)
        clicks += positives
        if expected > 0 and math.sqrt((1 - expected / samples) / expected) < 0.05:
            total += abs(clicks / expected - 1) * samples
            weight += samples
            anchor = -1.0
    return total / weight if weight else 0.0


def shown(value: Any) -> str:
    if value is None:
        return "undefined"
    return f"{value:.6g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)

"""What the report calls each metric, and the line that explains it."""

from typing import NamedTuple


class Term(NamedTuple):
    title: str
    meaning: str


# In the order of the report's table.
TERMS = {
    "samples": Term("Samples", "Those in the dump that have this label."),
    "shows": Term("Impressions", "What the samples stand for. Each counts that many times in the other metrics."),
    "clicks": Term("Clicks", "The sum of the labels: a click is a label of 1, whatever it stands for."),
    "auc": Term("AUC", "The chance that a click is ranked above a sample without one. 0.5 is guessing, 1 is perfect."),
    "gauc": Term("GAUC", "AUC within each group, such as one user's samples, averaged by the groups' sizes."),
    "groups_with_both_classes": Term("Groups in GAUC", "Those that have both a click and a sample without one."),
    "pr_auc": Term("PR AUC", "Average precision. Guessing gives the actual CTR, and 1 is perfect."),
    "logloss": Term("Logloss", "Binary cross-entropy, the loss of training. Lower is better."),
    "normalized_entropy": Term(
        "Normalised entropy", "Logloss divided by that of always predicting the actual CTR. Below 1 beats that."
    ),
    "actual_ctr": Term("Actual CTR", "Click-through rate: the mean label."),
    "predicted_ctr": Term("Predicted CTR", "The mean prediction."),
    "copc": Term("COPC", "Clicks over predicted clicks. 1 is calibrated, and above 1 the model predicts too few."),
    "bucket_error": Term("Bucket error", "The mean gap of COPC from 1 among similar predictions. Little data gives 0."),
    "mse": Term("MSE", "Mean squared error."),
    "rmse": Term("RMSE", "Root of the mean squared difference between prediction and label."),
    "mae": Term("MAE", "Mean absolute difference between prediction and label."),
    "actual_mean": Term("Actual mean", "The mean label."),
    "predicted_mean": Term("Predicted mean", "The mean prediction."),
    "unlabelled": Term("Left out", "Samples without this label."),
}

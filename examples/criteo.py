"""Train on raw Criteo logs with three seeds, and print the mean AUC and logloss.

    python examples/criteo.py TRAIN EVAL [MODEL ...]

The settings suit about 110,000 training lines. They were chosen by training on three quarters of such a set and
evaluating on its last quarter. The crosses are the 20 pairs of features that best explained what a model without
crosses got wrong in those three quarters.
"""

import sys

from three_seeds import print_means

CROSSES = [
    "C6*C23,C14*C24,C4*C14,C6*C20,C14*C26,C6*C19,C14*C16,C12*C14,C3*C14,C14*C21,C15*C24,C22*C23,C17*C23,C15*C26",
    "C15*C20,C20*C23,I2_bucket*C16,I2_bucket*C4,I4_bucket*I13_bucket,I6_bucket*C18",
]
SETTINGS = {"bucketize": True, "quantiles": 32, "cross": ",".join(CROSSES), "batch_size": 256, "dense_lr_decay": 0.994}
DEEP = {
    "hidden": [256, 128],
    "model_arg": {"dense_norm": True},
    "sparse_lr": 0.011,
    "sparse_l2": 0.1,
    "dense_lr": 0.005,
    "weight_decay": 0.1,
}
LINEAR = {"sparse_lr": 0.025, "dense_lr": 0.003}

if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    train_files, eval_files, *models = sys.argv[1:]
    for model in models or ["deepfm"]:
        print_means(train=train_files, eval=eval_files, model=model, **SETTINGS, **LINEAR if model == "lr" else DEEP)

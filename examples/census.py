"""Train PLE on two labels with three seeds, and print each label's mean AUC and logloss.

    python examples/census.py TRAIN EVAL

The files have the labels `income` and `single`, and all other columns are features. The settings suit the
Census-Income data, split as docs/performance.md says, and were chosen on the validation part.
"""

import sys

from three_seeds import print_means

SETTINGS = {
    "model": "ple",
    "label": "income,single",
    "bucketize": True,
    "quantiles": 256,
    "hidden": [64],
    "dropout": 0.2,
    "model_arg": {"dense_norm": True},
    "batch_size": 512,
    "epochs": 4,
    "sparse_optimizer": "adam",  # nearly every key is frequent, and adagrad divides its gradient by its shows
    "sparse_lr": 0.01,
    "dense_lr": 0.004,
    "dense_lr_decay": 0.9975,
}

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print_means(train=sys.argv[1], eval=sys.argv[2], **SETTINGS)

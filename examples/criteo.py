"""Train on raw Criteo logs with three seeds, and print the mean AUC and logloss.

    python examples/criteo.py TRAIN EVAL [MODEL ...]

The settings suit about 110,000 training lines. They were chosen by training on three quarters of such a
set and evaluating on its last quarter.
"""

import statistics
import sys
import tempfile

import psgpu

SETTINGS = {"bucketize": True, "batch_size": 256, "sparse_lr": 0.02, "dense_lr": 0.001, "dense_lr_decay": 0.9947}
DEEP = {"hidden": [256, 128], "batch_norm": True}
LINEAR = {"sparse_lr": 0.05, "dense_lr": 0.003}

if len(sys.argv) < 3:
    sys.exit(__doc__)
for model in sys.argv[3:] or ["wide_deep"]:
    options = (
        SETTINGS | (LINEAR if model == "lr" else DEEP) | {"model": model, "train": sys.argv[1], "eval": sys.argv[2]}
    )
    results = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as output:
            config = psgpu.JobConfig(**options, seed=seed, workers=0, checkpoint=False, output=output)
            results.append(psgpu.train(config).metrics["eval"])
    print(model, *(f"{name} {statistics.mean(result[name] for result in results):.4f}" for name in ("auc", "logloss")))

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


def evaluate(model: str, train_files: str, eval_files: str, seed: int) -> dict[str, float]:
    options = SETTINGS | (LINEAR if model == "lr" else DEEP)
    with tempfile.TemporaryDirectory() as output:
        config = psgpu.JobConfig(
            train=train_files,
            eval=eval_files,
            model=model,
            seed=seed,
            workers=0,  # in this process
            checkpoint=False,
            output=output,
            **options,
        )
        return psgpu.train(config).metrics["eval"]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    train_files, eval_files, *models = sys.argv[1:]
    for model in models or ["wide_deep"]:
        results = [evaluate(model, train_files, eval_files, seed) for seed in range(3)]
        auc = statistics.mean(result["auc"] for result in results)
        logloss = statistics.mean(result["logloss"] for result in results)
        print(f"{model} auc {auc:.4f} logloss {logloss:.4f}")

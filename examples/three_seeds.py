"""What the examples on public data share: a job is trained with three seeds, and its evaluations are averaged."""

import statistics
import sys
import tempfile
from typing import Any

import psgpu

SEEDS = (0, 1, 2)


def evaluate(seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the evaluation's metrics for each label."""
    with tempfile.TemporaryDirectory() as output:
        config = psgpu.JobConfig(
            seed=seed,
            workers=0,  # in this process
            threads_per_worker=1,  # so that sums are rounded alike with any number of CPUs
            checkpoint=False,
            output=output,
            **settings,
        )
        return psgpu.train(config).metrics["eval"]["labels"]


def print_means(**settings: Any) -> None:
    """Print a line for each label. It begins with the model's name, and with the label's if there are several."""
    try:
        evaluations = [evaluate(seed, settings) for seed in SEEDS]
    except psgpu.InputError as error:
        sys.exit(str(error))
    labels = list(evaluations[0])
    model = settings["model"].removeprefix("__main__:")
    for label in labels:
        auc = statistics.mean(metrics[label]["auc"] for metrics in evaluations)
        logloss = statistics.mean(metrics[label]["logloss"] for metrics in evaluations)
        name = model if len(labels) == 1 else f"{model}/{label}"
        print(f"{name} auc {auc:.4f} logloss {logloss:.4f}")

"""Whole jobs, run as users run them."""

import json
import subprocess
import sys
import time
from typing import Any

from tools.bench.probe import WORK, Figures, run_probe
from tools.bench.workloads import WORKLOADS, descriptor

_DEFAULTS = {"model": "dnn", "hidden": "64,32", "batch_size": 4096, "device": "cpu"}


def job(workload: str = "w", files: int | None = None, **options: Any) -> Figures:
    """Train on the workload's first `files`, or on all. An option of None is left out.

    `rate` runs from text on disk to rows back in the server. The stages' rates are from the first worker's timers.
    """
    source = WORKLOADS[workload]
    directory = source.written()
    output = WORK / "out"
    paths = [directory / f"data/part-{number}" for number in range(files or source.files)]
    command = [sys.executable, "-m", "psgpu.cli.train", "--overwrite", "--train", *paths]
    inputs = {"fleet_desc": descriptor(), "data_feed": directory / "feed", "output": output}
    for name, value in (inputs | _DEFAULTS | options).items():
        if value is not None:
            command += ["--" + name.replace("_", "-"), str(value)]

    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr)
    process_seconds = time.perf_counter() - began

    summary = json.loads((output / "summary.json").read_text())
    train = summary["train"]
    worker = summary["workers"][0]
    assert train["samples"] == len(paths) * source.lines
    if workload in ("w", "w10") and files is None and "model" not in options:
        assert train["auc"] > 0.68, "the model did not learn"
    return {
        "rate": train["samples"] / train["seconds"],
        "seconds": train["seconds"],
        "process_seconds": process_seconds,
        "auc": train["auc"],
        "peak_bytes": worker["peak_bytes"],
        "key_rate": worker["keys"] / (worker["seconds"]["gather"] + worker["seconds"]["update"]),
        **_feed_figures(summary["workers"], train["samples"]),
        **{f"{stage}_rate": train["samples"] / seconds for stage, seconds in worker["seconds"].items() if seconds},
    }


def _feed_figures(workers: list[dict[str, Any]], samples: int) -> Figures:
    """The feed's time is all that a worker spends off its stepping thread, so this needs one compute thread."""
    feeding = [worker for worker in workers if "keys" in worker]  # later pipeline stages have no feed
    shares = []
    for count in ("bytes", "keys", "rows"):
        loads = [worker[count] for worker in feeding]
        shares.append(max(loads) * len(loads) / sum(loads))
    feed_seconds = sum(worker["cpu_seconds"] - worker["step_cpu_seconds"] for worker in feeding)
    return {"busiest_share": max(shares), "feed_rate_per_core": samples / feed_seconds}


def import_torch() -> Figures:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return {"process_seconds": time.perf_counter() - began}


if __name__ == "__main__":
    run_probe(job, import_torch)

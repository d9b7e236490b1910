"""Whole jobs, run as users run them."""

import json
import subprocess
import sys
import time
from typing import Any

from tools.bench.probe import WORK, Figures, run_probe
from tools.bench.workloads import WORKLOADS, descriptor


def job(workload: str = "w", files: int | None = None, **options: Any) -> Figures:
    """`rate` runs from text on disk to rows back in the server. StageTimers are the first worker's seconds."""
    directory, output = WORKLOADS[workload].written(), WORK / "out"
    paths = [directory / f"data/part-{number}" for number in range(files or WORKLOADS[workload].files)]
    command = [sys.executable, "-m", "psgpu.cli.train", "--overwrite", "--train", *paths]
    inputs = {"fleet_desc": descriptor(), "data_feed": directory / "feed", "output": output}
    for name, value in (
        inputs | {"model": "dnn", "hidden": "64,32", "batch_size": 4096, "device": "cpu"} | options
    ).items():
        command += [] if value is None else ["--" + name.replace("_", "-"), str(value)]
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr)
    process_seconds, summary = time.perf_counter() - began, json.loads((output / "summary.json").read_text())
    train, worker = summary["train"], summary["workers"][0]
    assert train["samples"] == len(paths) * WORKLOADS[workload].lines
    assert workload not in ("w", "w10") or files or "model" in options or train["auc"] > 0.68, "the model did not learn"
    return {
        "rate": train["samples"] / train["seconds"],
        "seconds": train["seconds"],
        "process_seconds": process_seconds,
        "auc": train["auc"],
        "peak_bytes": worker["peak_bytes"],
        "key_rate": worker["keys"] / (worker["seconds"]["gather"] + worker["seconds"]["update"]),
        **_balance(summary["workers"], train["samples"]),
        **{f"{stage}_rate": train["samples"] / seconds for stage, seconds in worker["seconds"].items() if seconds},
    }


def _balance(workers: list[dict[str, Any]], samples: int) -> Figures:
    """The feed is all that a worker does off its stepping thread, so this needs one compute thread."""
    feeding = [worker for worker in workers if "keys" in worker]
    shares = [
        max(own) * len(own) / sum(own)
        for own in ([worker[name] for worker in feeding] for name in ("bytes", "keys", "rows"))
    ]
    feed_seconds = sum(worker["cpu_seconds"] - worker["step_cpu_seconds"] for worker in feeding)
    return {"busiest_share": max(shares), "feed_rate_per_core": samples / feed_seconds}


def import_torch() -> Figures:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return {"process_seconds": time.perf_counter() - began}


if __name__ == "__main__":
    run_probe(job, import_torch)

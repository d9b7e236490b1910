"""Whole jobs, run as users run them."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

from tools.bench.criteo_files import Form, criteo_files
from tools.bench.peers import RELEASE, earlier_code
from tools.bench.probe import ROOT, WORK, Figures, environment_with, run_probe, timing_processes
from tools.bench.workloads import WORKLOADS, Workload, descriptor

_DEFAULTS = {"model": "dnn", "hidden": "64,32", "batch_size": 4096, "device": "cpu"}


def job(
    workload: str = "w",
    form: Form | Literal["multislot"] = "multislot",
    files: int | None = None,
    released: bool = False,
    **options: Any,
) -> Figures:
    """Train on the workload's first `files`, or on all, with today's code or the release's. None leaves an option out.

    `rate` and `seconds` cover the first epoch, from files on disk to rows back in the server, without the start of the
    processes and the final save. `later_rate` covers the other epochs, each from the end of the one before.
    `process_seconds` and `process_cpu_seconds` cover the launcher, the workers and the servers from start to exit.
    The stages' rates are from the first worker's timers.
    """
    source = WORKLOADS[workload]
    paths, data_options = _data(source, form)
    paths = paths[:files]
    code = earlier_code(RELEASE) if released else ROOT
    summary, spent = _run(paths, data_options | _DEFAULTS | options, code=code)

    epochs = [epoch["train"] for epoch in summary["epochs"]]
    samples = len(paths) * source.lines
    assert all(epoch["samples"] == samples for epoch in epochs)
    if workload in ("w", "w10") and files is None and "model" not in options:
        assert epochs[0]["auc"] > 0.68, "the model did not learn"

    worker = summary["workers"][0]
    all_samples = samples * len(epochs)
    figures = {
        "rate": samples / epochs[0]["seconds"],
        "seconds": epochs[0]["seconds"],
        **spent,
        "auc": epochs[0]["auc"],
        "last_auc": epochs[-1]["auc"],
        "logloss": epochs[0]["logloss"],
        "peak_bytes": worker["peak_bytes"],
        "key_rate": worker["keys"] / (worker["seconds"]["gather"] + worker["seconds"]["update"]),
        **{f"{stage}_rate": all_samples / seconds for stage, seconds in worker["seconds"].items() if seconds},
    }
    if len(epochs) > 1:
        figures["later_seconds"] = sum(epoch["seconds"] for epoch in epochs[1:])
        figures["later_rate"] = (all_samples - samples) / figures["later_seconds"]
    if options.get("threads_per_worker") == 1:
        figures |= _feed_figures(summary["workers"], all_samples)
    return figures


def cached_job(**arguments: Any) -> Figures:
    """Measure a second job, which reads the parsed passes that the first has kept."""
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        job(**arguments, cache_dir=directory)
        return job(**arguments, cache_dir=directory)


def stored_table_job(dim: int, on_disk: bool) -> Figures:
    """Train on W with a table that has all of its keys already. `on_disk` leaves a tenth of that in the cache."""
    from tools.bench.disk_tables import live_bytes

    table = {"fleet_desc": descriptor(dim), "checkpoint": False}
    first_job = WORK / f"w-table-{dim}"
    if not (first_job / "summary.json").exists():
        job(fleet_desc=descriptor(dim), output=first_job, overwrite=True)
    keys = json.loads((first_job / "summary.json").read_text())["tables"]["0"]["keys"]
    if on_disk:
        table |= {"table_dir": WORK, "cache_memory": live_bytes(keys, dim) // 10}
    return job(**table, init_from=first_job, init_parts="tables")


def gpu_job(from_text: bool, **options: Any) -> Figures:
    """A GPU needs a fraction of a second for W, so time as many later epochs as take a second or more.

    With `from_text`, each of them parses the files, and pulls and writes back its rows, as a first epoch does.
    """
    without_caches = {"cache": False, "resident_memory": 0} if from_text else {}
    epochs = 8 if from_text else 25
    while True:
        figures = job(model="dnn", device="cuda", epochs=epochs, checkpoint=False, **without_caches, **options)
        assert figures["last_auc"] > 0.68, "the model did not learn"
        if figures["later_seconds"] >= 1:
            return figures
        epochs *= 4


def _data(source: Workload, form: Form | Literal["multislot"]) -> tuple[list[Path], dict[str, Any]]:
    """Return the workload's files in that form, and the options that describe them."""
    if form == "multislot":
        directory = source.written()
        return [directory / f"data/part-{number}" for number in range(source.files)], {"data_feed": directory / "feed"}
    return criteo_files(source, form), {"dense": "I*", "sparse": "C*"}


def _run(paths: list[Path], options: dict[str, Any], code: Path) -> tuple[dict[str, Any], Figures]:
    """Run the `psgpu-train` of the package in the folder `code`. Return its summary, and its processes' times."""
    with tempfile.TemporaryDirectory(dir=WORK) as temporary:
        output = options.get("output", temporary)
        # -P: the working directory holds today's code, and must not hide the release's.
        command = [sys.executable, "-Pm", "psgpu.cli.train", "--train", *paths]
        for name, value in ({"fleet_desc": descriptor(), "output": output} | options).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                command += [f"--{flag}", str(value)]
        with timing_processes() as spent:
            subprocess.run(command, check=True, stdout=sys.stderr, env=environment_with(code))
        return json.loads(Path(output, "summary.json").read_text()), spent


def _feed_figures(workers: list[dict[str, Any]], samples: int) -> Figures:
    """The feed's time is all that a worker spends off its stepping thread. The servers' is not part of it.

    That holds with one compute thread: torch then has no others that spin, and the feed has threads of its own.
    """
    feeding = [worker for worker in workers if "keys" in worker]  # later pipeline stages have no feed
    shares = []
    for count in ("bytes", "keys", "rows"):
        loads = [worker[count] for worker in feeding]
        shares.append(max(loads) * len(loads) / sum(loads))
    feed_seconds = sum(worker["cpu_seconds"] - worker["step_cpu_seconds"] for worker in feeding)
    return {"busiest_share": max(shares), "feed_rate_per_core": samples / feed_seconds}


def import_torch() -> Figures:
    with timing_processes() as spent:
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return spent


if __name__ == "__main__":
    run_probe(job, cached_job, stored_table_job, gpu_job, import_torch)

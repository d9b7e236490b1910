"""What publications in fp16 and int8 save in a replica's memory, and what they cost in speed and in AUC."""

import contextlib
import importlib
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import psgpu
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from psgpu.table.layout import PRECISIONS
from tools.bench.passes import some_keys
from tools.bench.probe import ROOT, WORK, Figures, run_probe, seconds_of
from tools.bench.servers import fill, psgpu_server, status_bytes
from tools.bench.workloads import descriptor

_TURNS_AT_PULLS = 500
_PULLED_KEYS = (26, 5000)
_SEEDS = (0, 1, 2)


def replicas(dim: int = 63, keys: int = 20_000_000) -> Figures:
    """Measure the resident memory of a replica of one table in each precision, and let them take turns at pulls.

    Every row has embedx. `trainable` is the server that published them, which has the optimizer's state too.
    """
    fleet = descriptor(dim)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch, contextlib.ExitStack() as stack:
        with psgpu_server("--fleet-desc", fleet) as server:
            figures = {"empty_bytes": float(status_bytes(server.pid, "VmRSS"))}
            fill(server.address, keys)
            figures["trainable_bytes"] = status_bytes(server.pid, "VmRSS")
            with psgpu.Tables(server.address) as tables:
                bases = {own: tables.publish_base(Path(scratch, own), precision=own) for own in PRECISIONS}

        clients = {}
        for precision, base in bases.items():
            with psgpu_server("--load", base, "--read-only"):
                pass  # it has compiled the kernels, and the compiler's memory is not counted
            replica = stack.enter_context(psgpu_server("--follow", Path(base).parent))
            figures[f"{precision}_file_bytes"] = sum(file.stat().st_size for file in Path(base).iterdir())
            figures[f"{precision}_bytes"] = status_bytes(replica.pid, "VmRSS")
            figures[f"{precision}_net_bytes"] = figures[f"{precision}_bytes"] - figures["empty_bytes"]
            clients[precision] = stack.enter_context(psgpu.Client(replica.address))
        return figures | _pull_times(clients, keys)


def _pull_times(clients: dict[str, psgpu.Client], keys: int) -> Figures:
    rng = np.random.default_rng(0)
    stored = some_keys(0, keys)
    samples = defaultdict(list)
    for size in _PULLED_KEYS:
        for precision, client in [*clients.items()] * _TURNS_AT_PULLS:
            seconds = seconds_of(partial(client.pull, rng.choice(stored, size)))
            samples[f"{precision}_pull_{size}_ms"].append(1e3 * seconds)
    return {name: statistics.median(values) for name, values in samples.items()}


def criteo_folder() -> Path | None:
    """It has `train` and `eval`. The data is not ours to distribute, so PSGPU_TEST_DATA must have it."""
    folder = os.environ.get("PSGPU_TEST_DATA")
    return Path(folder, "data/criteo") if folder and Path(folder, "data/criteo").is_dir() else None


def quality(dim: int = 63) -> Figures:
    """Train examples/criteo.py's deepfm with three seeds, and evaluate a base of all its keys in each precision."""
    by_seed = [_aucs(dim, seed) for seed in _SEEDS]
    figures = {f"{precision}_auc": statistics.mean(aucs[precision] for aucs in by_seed) for precision in PRECISIONS}
    for precision in ("fp16", "int8"):
        figures[f"{precision}_worst_loss_in_millionths"] = 1e6 * max(aucs["fp32"] - aucs[precision] for aucs in by_seed)
    return figures


def _aucs(dim: int, seed: int) -> Figures:
    data = criteo_folder()
    assert data
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        job = psgpu.JobConfig(
            train=str(data / "train"),
            output=str(scratch / "job"),
            publish=str(scratch / "models"),
            publish_every=1000,  # so only at the end, with the dense weights that the bases below take over
            base_threshold=0,
            embedding_dim=dim,
            seed=seed,
            workers=0,
            threads_per_worker=1,
            **_example_settings(),
        )
        psgpu.train(job)
        with psgpu_server("--load", scratch / "job") as server, psgpu.Tables(server.address) as tables:
            bases = {own: tables.publish_base(scratch / "models", precision=own) for own in PRECISIONS}
        aucs = {}
        for precision, base in bases.items():
            config = PredictConfig(checkpoint=base, data=str(data / "eval"), output=str(scratch / precision), workers=0)
            aucs[precision] = predict(config).metrics["eval"]["auc"]
        return aucs


def _example_settings() -> dict[str, Any]:
    sys.path.append(str(ROOT / "examples"))
    example = importlib.import_module("criteo")
    return {"model": "deepfm", **example.SETTINGS, **example.DEEP}


if __name__ == "__main__":
    run_probe(replicas, quality)

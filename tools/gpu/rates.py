"""The stage `bench`. Every figure is timed over a second or more, on workload W at batch 16,384."""

import json
from typing import Any

from tools.bench.probe import Figures, probe_command
from tools.gpu.tasks import StageRun

_BATCH = 16_384
_PROBE_SECONDS = 150  # so that one that hangs leaves time for the others
_MILLION = 1e6
_LARGE_MODEL = [400, 400, 400]
_STEPS: dict[str, dict[str, Any]] = {
    "embedding step at embedx_dim 63": {"dim": 63},
    "embedding step": {},
    "whole step, large model": {"hidden": _LARGE_MODEL},
}


def measure_rates(stage: StageRun) -> None:
    """The figures that have targets come first.

    On an H100 with 16 cores, a job with the small model should train 3 million samples/s from text, and 10 million from
    the cache. The embedding step should take a fifth of the time of `nn.EmbeddingBag` with Adagrad, and reach half of a
    copy's bandwidth at `embedx_dim` 63.
    """
    _time_jobs(stage, cuda_graph=True)
    copy = _probe(stage, "copy", "gpu_steps:copy_bandwidth")
    if copy:
        stage.note("copy, GB/s", copy["bytes_per_second"] / 1e9)
    for name, settings in _STEPS.items():
        _time_steps(stage, name, settings, copy)
    _time_jobs(stage, cuda_graph=False)
    name = "whole step, large model, tf32"
    if figures := _probe(stage, name, "gpu_steps:gpu_steps", batch=_BATCH, hidden=_LARGE_MODEL, precision="tf32"):
        stage.note(f"{name}, as a graph, million samples/s", figures["graph_rate"] / _MILLION)


def _time_jobs(stage: StageRun, cuda_graph: bool) -> None:
    for source in ("text", "the cache"):
        name = f"job from {source}{', --cuda-graph' if cuda_graph else ''}"
        arguments = {"from_text": source == "text", "batch_size": _BATCH, "cuda_graph": cuda_graph}
        if figures := _probe(stage, name, "jobs:gpu_job", **arguments):
            stage.note(f"{name}, million samples/s", figures["later_rate"] / _MILLION)


def _time_steps(stage: StageRun, name: str, settings: dict[str, Any], copy: Figures | None) -> None:
    ours = _probe(stage, name, "gpu_steps:gpu_steps", batch=_BATCH, **settings)
    peer_arguments = {"peer": "bag", "device": "cuda", "batch": _BATCH, **settings}
    theirs = _probe(stage, f"{name}, nn.EmbeddingBag", "torch_steps:peer_steps", **peer_arguments)
    if theirs:
        stage.note(f"{name}, nn.EmbeddingBag, million samples/s", theirs["rate"] / _MILLION)
    if not ours:
        return
    for way, rate in (("eager", ours["rate"]), ("as a graph", ours["graph_rate"])):
        stage.note(f"{name}, {way}, million samples/s", rate / _MILLION)
        if theirs:
            stage.note(f"{name}, {way}, times nn.EmbeddingBag", rate / theirs["rate"])
    stage.note(f"{name}, planned beforehand, million samples/s", ours["planned_rate"] / _MILLION)
    if copy and "hidden" not in settings:
        share = ours["bytes_per_second"] / copy["bytes_per_second"]
        stage.note(f"{name}, planned beforehand, share of the copy's bandwidth", share)


def _probe(stage: StageRun, task: str, call: str, **arguments: Any) -> Figures | None:
    output = stage.run(task, probe_command(call, arguments), _PROBE_SECONDS)
    if output is None:
        return None
    # A library may still print a warning when the process ends.
    figures: Figures = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    return figures

"""What a worker does to its model before the first step, on the CPU and in the calling process, for `--dry-run`."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.job_plan import JobPlan


def rehearse(plan: JobPlan) -> None:
    """Raise and warn as the workers would when they build and load the model."""
    stages = plan.topology.stages
    # This backend traces the model, which is where the compiler refuses one, and builds nothing.
    step = replace(plan.step, compile_backend="eager", compile_mode="default")
    if stages > 1:  # a pipeline compiles its stages, and never the whole model
        step = replace(step, compile="off")
    with _leaving_no_trace():
        model = DenseModel(replace(plan, step=step), Device(torch.device("cpu")), Groups())
        if stages > 1:
            model.local.split(stages)
    model.local.warn_of_skipped_dumps()


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keep the caller's random state, write no bytecode beside the model, and keep its prints out of the results."""
    callers_choice = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with torch.random.fork_rng([]), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.dont_write_bytecode = callers_choice

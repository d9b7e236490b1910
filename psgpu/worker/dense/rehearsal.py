"""What a worker does to its model before the first step, on the CPU and in the calling process, for `--dry-run`."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.errors import warn
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.job_plan import JobPlan

_NO_GROUP = "process group has not been initialized"  # in torch's error


def rehearse(plan: JobPlan) -> None:
    """Raise and warn as the workers would when they build and load the model."""
    stages = plan.topology.stages
    # This backend traces the model, which is where the compiler refuses one, and builds nothing.
    step = replace(plan.step, compile_backend="eager", compile_mode="default")
    if stages > 1:  # a pipeline compiles its stages, and never the whole model
        step = replace(step, compile="off")
    with _leaving_no_trace(), _as_first_of(plan.topology.workers * stages):
        model = DenseModel(replace(plan, step=step), Device(torch.device("cpu")), Groups())
        if stages > 1:
            model.local.split(stages)
        model.local.warn_of_skipped_dumps()


@contextlib.contextmanager
def _as_first_of(processes: int) -> Iterator[None]:
    """Give the model the process group that it has in a job of several processes, without the others or a socket."""
    if processes == 1 or dist.is_initialized():
        yield
    elif hasattr(dist.Backend, "FAKE"):
        callers_hook = sys.excepthook  # torch wraps it, to put the rank before each line
        dist.init_process_group("fake", rank=0, world_size=processes)
        try:
            yield
        finally:
            dist.destroy_process_group()
            sys.excepthook = callers_hook
    else:
        try:
            yield
        except Exception as error:
            if _NO_GROUP not in str(error):
                raise
            warn("the model was not tried: it uses torch.distributed, which a dry run lacks with this version of torch")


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

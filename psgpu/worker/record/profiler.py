"""The trace that `--profile` writes for each worker process."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

import torch

from psgpu.system.private_apis import profiler_options_for_all_threads
from psgpu.system.storage import writing
from psgpu.system.timers import StageTimers
from psgpu.worker.job_plan import JobPlan, Rank


@contextlib.contextmanager
def profiling(plan: JobPlan, rank: Rank, timers: StageTimers) -> Iterator[None]:
    """Trace the block if the plan asks for it. The timers' stages become labels in the trace."""
    if not plan.profile:
        yield
        return
    with torch.profiler.profile(**profiler_options_for_all_threads()) as profile:
        timers.label = torch.profiler.record_function
        yield
    path = plan.output / "profile" / f"worker-{rank.process}.json"
    with writing(path), tempfile.TemporaryDirectory() as directory:  # torch writes only to this machine's files
        profile.export_chrome_trace(f"{directory}/trace.json")
        path.parent.make_directory()
        with open(f"{directory}/trace.json", "rb") as trace, path.create() as file:
            shutil.copyfileobj(trace, file)

"""The trace that `--profile` writes for each worker process."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

import torch

from psgpu.errors import warn
from psgpu.system.private_apis import profiler_options_for_all_threads
from psgpu.system.storage import Location
from psgpu.system.timers import StageTimers
from psgpu.worker.job_plan import JobPlan, Rank


@contextlib.contextmanager
def profiling(plan: JobPlan, rank: Rank, timers: StageTimers) -> Iterator[None]:
    """Trace the block if the plan asks for it. The timers' stages become labels in the trace."""
    if not plan.profile:
        yield
        return
    profile = torch.profiler.profile(**profiler_options_for_all_threads())
    timers.label = torch.profiler.record_function
    path = plan.output / "profile" / f"worker-{rank.process}.json"
    with contextlib.ExitStack() as tracing:
        tracing.enter_context(profile)
        yield
        try:
            tracing.close()
            _write_trace(profile, path)
        except Exception as error:  # the job has done its work, and must end well
            warn(f"{path}: cannot write the trace: {getattr(error, 'strerror', None) or error}")


def _write_trace(profile: torch.profiler.profile, path: Location) -> None:
    with tempfile.TemporaryDirectory() as directory:  # torch writes only to this machine's files
        profile.export_chrome_trace(f"{directory}/trace.json")
        path.parent.make_directory()
        try:
            with open(f"{directory}/trace.json", "rb") as trace, path.create() as file:
                shutil.copyfileobj(trace, file)
        except OSError:
            path.remove()  # if it has filled the disk, the summary needs the room
            raise

"""A worker process, from its start to its report."""

import contextlib
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from psgpu.client.connection import Shards
from psgpu.distributed.device import CopyingDevice, Device
from psgpu.errors import warn
from psgpu.process.channel import Channel, Line
from psgpu.system.storage import writing
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.dense_model import Tower
from psgpu.worker.groups import Meeting, join
from psgpu.worker.job_plan import Done, Gather, Ready, Seat, Start, Task
from psgpu.worker.loop import Worker


class Process:
    def __init__(self, task: Task, seat: Seat, line: Line) -> None:
        """Builds the model and refuses what is wrong with it. Touches neither servers nor output."""
        self._task, self._seat, self._line = task, seat, line
        torch.set_num_threads(task.config.threads_per_worker or seat.cpus)
        kind = CopyingDevice if task.config.kernels == "triton" else Device
        self._device = kind(torch.device("cpu" if seat.gpu is None else f"cuda:{seat.gpu}"))
        line.doing = "looking for the other workers"
        self._groups = join(task, seat, line.directory)
        line.doing = "building the model"
        self._tower = Tower(task, self._device, self._groups)
        torch.set_num_threads(task.config.threads_per_worker or _compute_threads(task, self._tower.size, seat.cpus))
        if task.config.prefetch is None:
            self._task = replace(task, config=replace(task.config, prefetch=_prefetches(task, seat.cpus)))
        if seat.process == 0 and self._tower.capture.skipped:
            warn(
                f"{task.config.trainer_desc}: not dumped, as the model and the data lack them: "
                f"{', '.join(self._tower.capture.skipped)}"
            )

    def run(self, start: Start) -> Done:
        task, stages, state, scope = self._task, StageTimers(), None, None
        with _profiler(task, self._seat.process, stages):
            cpu_seconds, step_seconds = time.process_time(), time.thread_time()
            if self._groups.pipe.rank:
                self._line.doing = "following its first stage"
                self._tower.follow()
            else:
                worker = Worker(task, self._seat, self._tower, self._device, self._groups, self._line, stages)
                with Shards(start.servers, task.config.timeout, start.credentials) as shards:
                    variables = worker.run(shards, start)
                self._tower.dismiss()
                state = worker.state
                if self._seat.process == 0:
                    scope = {
                        name: (v.float() if v.dtype == torch.bfloat16 else v).numpy() for name, v in variables.items()
                    }
            spent = {
                "cpu_seconds": time.process_time() - cpu_seconds,
                "step_cpu_seconds": time.thread_time() - step_seconds,
            }
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Done({"seconds": stages.seconds, **spent, "peak_bytes": peak, **stages.counts}, state, scope)


def _compute_threads(task: Task, weights: int, cpus: int) -> int:
    """The model's share of the work; the feed needs the other CPUs, and torch's threads spin while they wait.

    A slot costs the feed about as much as 1,500 weights cost the model. This is no measurement at run time,
    because the number of threads decides the rounding.
    """
    if cpus <= 2:  # the two then do better to take turns
        return cpus
    return max(1, round(cpus * weights / (weights + 1500 * len(task.schema.sparse))))


def _prefetches(task: Task, cpus: int) -> bool:
    """Not if torch has every CPU and nothing waits for a network: one of its threads, pushed aside, stalls them all."""
    remote = task.config.servers or any("://" in path for path in task.config.train)
    return bool(remote or task.workers > 1 or torch.get_num_threads() < max(2, cpus))


def main(channel: Channel) -> None:
    timeout, meeting = channel.receive(), None
    while True:
        message = channel.receive()
        if isinstance(message, Gather):
            channel.doing = "waiting for the other machines"
            meeting = meeting or Meeting(timeout)
            channel.send(Gather((meeting.prefix, meeting.gather(message.value))))
        elif isinstance(message, Task):
            process = Process(message, channel.receive(), channel)
            channel.send(Ready())
        elif isinstance(message, Start):
            channel.send(process.run(message))


@contextlib.contextmanager
def _profiler(task: Task, rank: int, stages: StageTimers) -> Iterator[None]:
    if not task.config.profile:
        yield
        return
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        stages.label = torch.profiler.record_function
        yield
    path = task.output / "profile" / f"worker-{rank}.json"
    with writing(path), tempfile.TemporaryDirectory() as directory:
        profile.export_chrome_trace(f"{directory}/trace.json")
        path.parent.make_directory()
        with open(f"{directory}/trace.json", "rb") as trace, path.create() as file:
            shutil.copyfileobj(trace, file)

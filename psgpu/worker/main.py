"""A worker process, from its start to its report."""

import contextlib
import datetime
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from psgpu.checkpoint.files import writing
from psgpu.embedding.group import Group
from psgpu.protos.service_pb2 import Lease
from psgpu.service.connection import Shards
from psgpu.stages import Stages
from psgpu.worker.channel import Channel
from psgpu.worker.device import CopyingDevice, Device
from psgpu.worker.loop import Worker
from psgpu.worker.task import Done, Ready, Start, Task


def main(channel: Channel) -> None:
    rank, gpu = channel.receive()
    task: Task = channel.receive()
    torch.set_num_threads(task.config.threads_per_worker or 1)
    kind = CopyingDevice if task.config.kernels == "triton" else Device
    device, stages = kind(torch.device("cpu" if gpu is None else f"cuda:{gpu}")), Stages()
    steps, background = _join(task, rank, channel.directory)
    worker = Worker(task, device, steps, channel, stages)
    channel.send(Ready())

    start: Start = channel.receive()
    with Shards(start.servers, task.config.timeout) as shards, _profiler(task, rank, stages):
        cpu_seconds = time.process_time()
        worker.run(shards, Lease(job=start.job, generation=start.generation), background)
        cpu_seconds = time.process_time() - cpu_seconds
    variables = worker.root_scope.variables() if rank == 0 else {}
    arrays = {
        name: (value.float() if value.dtype == torch.bfloat16 else value).numpy() for name, value in variables.items()
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    channel.send(
        Done(
            arrays,
            {"seconds": stages.seconds, "cpu_seconds": cpu_seconds, "peak_bytes": peak, **stages.counts},
        )
    )


def _join(task: Task, rank: int, directory: str) -> tuple[Group, Group]:
    """One group for the steps, and one for the thread that prepares passes.

    The second is always gloo: two NCCL groups in flight at once can deadlock.
    """
    if task.workers == 1:
        return Group(), Group()
    timeout = datetime.timedelta(seconds=task.config.timeout)
    store = dist.FileStore(os.path.join(directory, "workers"), task.workers)
    own_gpu = task.config.device == "cuda" and (task.config.gpus_per_worker or 1) > 0.5  # as NCCL demands
    backend = "cpu:gloo,cuda:nccl" if own_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=task.workers, timeout=timeout)
    return Group(dist.group.WORLD), Group(dist.new_group(backend="gloo", timeout=timeout))


@contextlib.contextmanager
def _profiler(task: Task, rank: int, stages: Stages) -> Iterator[None]:
    if not task.config.profile:
        yield
        return
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        stages.label = torch.profiler.record_function
        yield
    path = Path(task.config.output, "profile", f"worker-{rank}.json")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))

"""A worker process, from its start to its report."""

import contextlib
import os
import resource
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from psgpu.client.shards import Shards
from psgpu.distributed.cuda_device import open_device
from psgpu.distributed.process_groups import Groups, join_groups
from psgpu.distributed.rendezvous import Rendezvous, torchrun_store
from psgpu.process.channel import Failed, LauncherChannel, SocketChannel
from psgpu.system.storage import store_timeout
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.dense.dense_step import cuda_matmul_precision
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.loop import WorkerLoop
from psgpu.worker.messages import Done, Gather, Gathered, Pause, Prepare, Ready, Start
from psgpu.worker.pass_runner import PassRunner
from psgpu.worker.record.profiler import profiling
from psgpu.worker.root_scope_arrays import as_arrays
from psgpu.worker.watch_loop import WatchLoop

_WEIGHTS_PER_SLOT = 1500  # a slot costs the feed about as much time as this many weights cost the model


def main(channel: SocketChannel) -> None:
    """Answer the launcher's commands until it ends this process."""
    rendezvous = None
    while True:
        match channel.receive(object):
            case Gather(value, timeout):
                channel.doing = "waiting for the other machines"
                rendezvous = rendezvous or Rendezvous(timeout)
                channel.send(Gathered(rendezvous.gather(value), rendezvous.prefix))
            case Prepare(plan, rank):
                worker = Worker(plan, rank, channel)
                channel.send(Ready())
            case Start() as start:
                channel.send(worker.run(start))
            case Pause():
                pass  # the loop has seen it already, or had finished
            case other:
                raise AssertionError(f"{other} is not a command")


class Worker:
    """One worker, or one stage of a pipelined worker."""

    def __init__(self, plan: JobPlan, rank: Rank, launcher: LauncherChannel) -> None:
        """Build the model, and raise if something is wrong with it. This touches neither servers nor output."""
        self._plan = plan
        self._rank = rank
        self._launcher = launcher
        torch.set_num_threads(rank.compute_threads or rank.cpus)
        self._device = open_device(rank.device)

        with self._computing():
            launcher.doing = "looking for the other workers"
            self._groups = _join(plan, rank, launcher, self._device.torch)

            launcher.doing = "building the model"
            self._model = DenseModel(plan, self._device, self._groups)
        if not rank.compute_threads:
            torch.set_num_threads(_compute_threads(self._model.local.weights, len(plan.schema.features), rank.cpus))
        if rank.process == 0:
            self._model.local.warn_of_skipped_dumps()

    def run(self, start: Start) -> Done:
        with self._computing():
            return self._run(start)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """With `--workers 0` the process is the caller's, who gets torch's settings back."""
        with contextlib.ExitStack() as settings:
            settings.enter_context(store_timeout(self._plan.timeout))
            settings.enter_context(self._device.on("compute"))
            if self._plan.topology.device == "cuda":
                settings.enter_context(cuda_matmul_precision(tf32=self._plan.model.tf32))
            yield

    def _run(self, start: Start) -> Done:
        timers = StageTimers()
        state = None
        root_scope: dict[str, Tensor] = {}
        with profiling(self._plan, self._rank, timers):
            process_began = time.process_time()
            thread_began = time.thread_time()
            if self._groups.stages.rank == 0:
                with Shards(start.servers, self._plan.timeout, start.credentials, were_reached=True) as shards:
                    runner = self._runner(shards, start, timers)
                    loop = WatchLoop(runner) if self._plan.watch else WorkerLoop(runner)
                    root_scope = loop.run()
                self._model.dismiss_later_stages()
                state = runner.state
            else:
                self._launcher.doing = "following its first stage"
                self._model.follow_first_stage()
            profile = {
                "seconds": timers.seconds,
                "cpu_seconds": time.process_time() - process_began,
                "step_cpu_seconds": time.thread_time() - thread_began,
            }
        return Done(
            profile=profile | {"peak_bytes": _peak_bytes(), **timers.counts},
            state=state,
            root_scope=as_arrays(root_scope) if self._rank.process == 0 else {},
        )

    def _runner(self, shards: Shards, start: Start, timers: StageTimers) -> PassRunner:
        return PassRunner(
            plan=self._plan,
            rank=self._rank,
            start=start,
            model=self._model,
            shards=shards,
            device=self._device,
            groups=self._groups,
            launcher=self._launcher,
            timers=timers,
            prefetch=self._prefetches(),
        )

    def _prefetches(self) -> bool:
        if self._plan.prefetch != "if a CPU is free":
            return self._plan.prefetch == "on"
        # If torch has every CPU, the feed would push one of its threads aside, and that stalls them all.
        return torch.get_num_threads() == 1 or torch.get_num_threads() < self._rank.cpus


def _join(plan: JobPlan, rank: Rank, launcher: LauncherChannel, device: torch.device) -> Groups:
    topology = plan.topology
    directory = launcher.directory
    processes = topology.workers * topology.stages
    if processes == 1:
        return Groups()
    store: dist.Store
    if rank.rendezvous_prefix:
        store = dist.PrefixStore(f"{rank.rendezvous_prefix}/groups", torchrun_store(plan.timeout))
    else:
        store = dist.FileStore(os.path.join(directory, "workers"), processes)
    has_own_gpu = topology.device == "cuda" and topology.gpu_share > 0.5  # NCCL refuses two processes on one GPU
    groups = join_groups(
        store,
        process=rank.process,
        workers=topology.workers,
        stages=topology.stages,
        nccl=has_own_gpu,
        timeout=plan.timeout,
    )
    groups.watch_nccl(lambda error: launcher.send(Failed(error)), plan.timeout)
    groups.connect(device)
    if groups.stages.rank == 0:  # later stages have neither samples nor rows to exchange
        for name, group in (("steps", groups.workers), ("feed", groups.feed), ("plans", groups.planning)):
            group.link_locally(os.path.join(directory, name), plan.timeout)
    return groups


def _compute_threads(weights: int, slots: int, cpus: int) -> int:
    """Return the model's share of the CPUs. The feed needs the others, and torch's threads spin while they wait.

    It is an estimate and no measurement, because the number of threads decides the rounding.
    """
    if cpus <= 2:  # the model and the feed then do better to take turns
        return cpus
    return max(1, round(cpus * weights / (weights + _WEIGHTS_PER_SLOT * slots)))


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

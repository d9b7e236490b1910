"""A launcher's workers: processes of their own or, with `--workers 0`, the launcher itself."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from psgpu.job import programs
from psgpu.job.cluster import Cluster
from psgpu.job.interfaces import cluster_interface
from psgpu.job.resolve.placement import Placement
from psgpu.process.children import Children
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.messages import Done, Event, Gather, Gathered, Pause, Prepare, Ready, Start

Value = TypeVar("Value")


class Workers(Protocol):
    rendezvous_prefix: str  # known after the first `gather`

    def gather(self, own: Value) -> list[Value]:
        """Return every launcher's value. All launchers make the same calls."""

    def prepare(self, plan: JobPlan, ranks: Sequence[Rank]) -> None:
        """Have the workers build and check the model."""

    def run(self, start: Start, on_event: Callable[[Event], None], check: Callable[[], None]) -> list[Done]:
        """Wait for the workers to finish. `check` may be called meanwhile, and ends the job by raising."""

    def pause(self) -> None:
        """Ask for a checkpoint and a pause. A signal handler may call it."""


class WorkerProcesses:
    def __init__(self, children: Children, placement: Placement, cluster: Cluster, timeout: float) -> None:
        """Start the processes, which then take seconds to import torch."""
        self.rendezvous_prefix = ""
        self._children = children
        self._cluster = cluster
        self._timeout = timeout
        environment = _environment(placement, cluster)
        self._processes = [
            children.start(placement.process_name(process), programs.WORKER, environment)
            for process in range(len(placement.process_devices))
        ]

    def gather(self, own: Value) -> list[Value]:
        if self._cluster.size == 1:
            return [own]
        first = self._processes[0]
        first.send(Gather(own, self._timeout))
        (gathered,) = self._children.one_from_each([first], Gathered)
        self.rendezvous_prefix = gathered.rendezvous_prefix
        return gathered.values

    def prepare(self, plan: JobPlan, ranks: Sequence[Rank]) -> None:
        for process, rank in zip(self._processes, ranks, strict=True):
            process.send(Prepare(plan, rank))
        self._children.one_from_each(self._processes, Ready)

    def run(self, start: Start, on_event: Callable[[Event], None], check: Callable[[], None]) -> list[Done]:
        for process in self._processes:
            process.send(start)
        reports: dict[str, Done] = {}
        messages = self._children.messages(check)
        while len(reports) < len(self._processes):
            child, message = next(messages)
            if isinstance(message, Done):
                reports[child.name] = message
            else:
                assert isinstance(message, Event)
                on_event(message)
        return [reports[process.name] for process in self._processes]

    def pause(self) -> None:
        for process in self._processes:
            process.send(Pause())


class WorkerInProcess:
    """It is also its worker's LauncherChannel. A model's exception reaches the caller, or a debugger, as it is."""

    def __init__(self, directory: str) -> None:
        self.rendezvous_prefix = ""
        self.directory = directory
        self.doing = "starting"
        self._pause_asked = False

    def gather(self, own: Value) -> list[Value]:
        return [own]

    def prepare(self, plan: JobPlan, ranks: Sequence[Rank]) -> None:
        from psgpu.worker.main import Worker  # only this kind of launcher imports torch

        (rank,) = ranks
        self._worker = Worker(plan, rank, launcher=self)

    def run(self, start: Start, on_event: Callable[[Event], None], check: Callable[[], None]) -> list[Done]:
        self._on_event = on_event
        return [self._worker.run(start)]

    def pause(self) -> None:
        self._pause_asked = True

    def send(self, message: Any) -> None:
        self._on_event(message)

    def pause_asked(self) -> bool:
        return self._pause_asked


def _environment(placement: Placement, cluster: Cluster) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interface = loopback if cluster.one_machine else cluster_interface().name
    environment = {
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    if placement.kernels == "triton" and placement.device == "cpu":
        environment["TRITON_INTERPRET"] = "1"
    return environment

"""A launcher's workers: processes of their own, or with `--workers 0` the launcher itself."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from psgpu.config.job import JobConfig
from psgpu.job.cluster import Cluster
from psgpu.process.children import Children
from psgpu.worker.job_plan import Done, Gather, Seat, Start, Stop, Task


class Crew:
    def __init__(self, children: Children, config: JobConfig, cluster: Cluster) -> None:
        self._children, self._cluster = children, cluster
        self.meeting: str | None = None
        interface = ("lo0" if sys.platform == "darwin" else "lo") if cluster.one_machine else cluster.network()[0]
        environment = {
            "OPENBLAS_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        if config.kernels == "triton" and config.device == "cpu":
            environment["TRITON_INTERPRET"] = "1"
        stages = config.pipeline_stages or 1
        names = [
            f"worker {i // stages}" + f" stage {i % stages}" * (stages > 1)
            for i in range((config.workers or 0) * stages)
        ]
        self._workers = [children.start(name, "psgpu.worker.main", environment) for name in names]
        for worker in self._workers:
            worker.send(config.timeout)

    def gather(self, own: Any) -> list[Any]:
        """Every launcher's value."""
        if self._cluster.size == 1:
            return [own]
        self._workers[0].send(Gather(own))
        self.meeting, values = self._children.one_from_each(self._workers[:1])[0].value
        return list(values)

    def prepare(self, task: Task, seats: Sequence[Seat]) -> None:
        for worker, seat in zip(self._workers, seats, strict=True):
            worker.send(task)
            worker.send(seat)
        self._children.one_from_each(self._workers)

    def run(self, start: Start, hear: Callable[[Any], None], check: Callable[[], None]) -> list[Done]:
        reports: dict[str, Done] = {}
        self._tell(start)
        for child, message in self._children.messages(check):
            if not isinstance(message, Done):
                hear(message)
            elif len(reports := reports | {child.name: message}) == len(self._workers):
                break
        return [reports[worker.name] for worker in self._workers]

    def stop(self) -> None:
        self._tell(Stop())

    def _tell(self, message: Any) -> None:
        for worker in self._workers:
            worker.send(message)


class OwnProcess(Crew):
    """It is its worker's line too. An exception in the model reaches the caller, or the debugger, as it is."""

    doing, _stopping = "", False

    def prepare(self, task: Task, seats: Sequence[Seat]) -> None:
        from psgpu.worker.main import Process

        self.directory = self._children.directory
        self._process = Process(task, seats[0], self)

    def run(self, start: Start, hear: Callable[[Any], None], check: Callable[[], None]) -> list[Done]:
        self._hear = hear
        return [self._process.run(start)]

    def stop(self) -> None:
        self._stopping = True

    def send(self, message: Any) -> None:
        self._hear(message)

    def stop_asked(self) -> bool:
        return self._stopping

"""Finding the other worker processes, and the groups that they form."""

import contextlib
import datetime
import os
import pickle
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from psgpu.distributed.collectives import Group
from psgpu.errors import JobError
from psgpu.worker.job_plan import Seat, Task


class Groups(NamedTuple):
    steps: Group  # this stage of every worker
    background: (
        Group  # the same, for the thread that prepares passes. It is gloo: two NCCL groups in flight can deadlock
    )
    pipe: Group  # the stages of this worker
    control: Group  # the same, for the first stage's commands


def join(task: Task, seat: Seat, directory: str) -> Groups:
    stages = task.config.pipeline_stages or 1
    size, timeout = task.workers * stages, datetime.timedelta(seconds=task.config.timeout)
    if size == 1:
        return Groups(Group(), Group(), Group(), Group())
    store: dist.Store
    if seat.meeting:
        store = dist.PrefixStore(f"{seat.meeting}/groups", _connect(False, task.config.timeout))
    else:
        store = dist.FileStore(os.path.join(directory, "workers"), size)
    own_gpu = task.config.device == "cuda" and (task.config.gpus_per_worker or 1) > 0.5  # as NCCL demands
    backend = "cpu:gloo,cuda:nccl" if own_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=seat.process, world_size=size, timeout=timeout)

    def mine(members: list[range], backend: str, timeout: datetime.timedelta) -> Group:
        if len(members[0]) == 1:
            return Group()
        return Group(dist.new_subgroups_by_enumeration([list(ranks) for ranks in members], timeout, backend)[0])

    across = [range(stage, size, stages) for stage in range(stages)]
    within = [range(first, first + stages) for first in range(0, size, stages)]
    # A later stage waits for a command while the first saves or loads, and that one has deadlines of its own.
    patient = datetime.timedelta(days=7)
    return Groups(
        mine(across, backend, timeout),
        mine(across, "gloo", timeout),
        mine(within, backend, timeout),
        mine(within, "gloo", patient),
    )


def _connect(host: bool, timeout: float) -> dist.TCPStore:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, None, host, datetime.timedelta(seconds=timeout), wait_for_workers=False)


class Meeting:
    """The launchers of a job under torchrun, each through its first worker."""

    def __init__(self, timeout: float) -> None:
        self._rank, self._size, self._timeout = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), timeout
        self._round = 0
        with self._named("torchrun's store"):
            self._store = _connect(self._rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True", timeout)
        self.prefix = self._agree()

    def gather(self, own: Any) -> list[Any]:
        self._round += 1
        key, values = f"{self.prefix}/{self._round}", []
        with self._named("torchrun's store"):
            self._store.set(f"{key}/{self._rank}", pickle.dumps(own))  # type: ignore[arg-type]
        for rank in range(self._size):
            with self._named(f"the launcher of rank {rank}"):
                values.append(pickle.loads(self._store.get(f"{key}/{rank}")))
        with self._named("the other launchers"):
            self._store.set(f"{key}/read/{self._rank}", "")
            if self._rank == 0:  # it may host the store, so it leaves last
                self._store.wait([f"{key}/read/{rank}" for rank in range(self._size)])
        return values

    def _agree(self) -> str:
        """On a fresh prefix. After a restart the store may still hold an earlier attempt's keys."""
        store, own, deadline = self._store, uuid.uuid4().hex, time.monotonic() + self._timeout
        if self._rank:
            with self._named("the launcher of rank 0"):
                store.set(f"psgpu/hello/{self._rank}", own)
                prefix = store.get(f"psgpu/answer/{own}").decode()
                store.set(f"{prefix}/joined/{self._rank}", "")
                return prefix
        for rank in range(1, self._size):
            with self._named(f"the launcher of rank {rank}"):
                while not store.check([f"{own}/joined/{rank}"]):
                    store.set(f"psgpu/answer/{store.get(f'psgpu/hello/{rank}').decode()}", own)
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    time.sleep(0.02)
        return own

    @contextlib.contextmanager
    def _named(self, peer: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TimeoutError):
            place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise JobError(
                f"lost touch with {peer}, or heard nothing in {self._timeout:g} s, through {place}"
            ) from None

"""The groups that a job's worker processes form. Process i is stage `i % stages` of worker `i // stages`."""

import datetime
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from psgpu.distributed.collectives import Group, lost_peer, reaching_peers
from psgpu.errors import PeerError
from psgpu.system.private_apis import nccl_error_reader

# A later stage waits for a command while the first one saves or loads, and that one has deadlines of its own.
_COMMAND_TIMEOUT = datetime.timedelta(days=7)
_WATCH_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Groups:
    """The defaults are those of a job with one process."""

    workers: Group = field(default_factory=Group)  # this stage of every worker
    # The same members, for the thread that prepares passes. It is gloo: two NCCL groups in flight can deadlock.
    feed: Group = field(default_factory=Group)
    planning: Group = field(default_factory=Group)  # likewise, for the thread that plans the steps
    saving: Group = field(default_factory=Group)  # and for the one that writes checkpoints
    stages: Group = field(default_factory=Group)  # the stages of this worker
    commands: Group = field(default_factory=Group)  # the same members, for the first stage's commands

    def connect(self, device: torch.device) -> None:
        """Use each way in which tensors on the device will travel. All processes call it, right after joining.

        NCCL connects at the first use, and waits for the others without a timeout while it does. In the middle of a
        pipeline's schedule, they may be waiting for this process.
        """
        token = torch.zeros(1, device=device)
        if self.workers.size > 1:
            self.workers.sum(token)
            sent = torch.zeros(self.workers.size, device=device)
            sizes = [1] * self.workers.size
            self.workers.exchange(torch.empty_like(sent), sent, sizes, sizes)
        if self.stages.size > 1:
            self.stages.sum(token)  # all members must take part in a group's first call
            _connect_neighbours(self.stages, token)

    def watch_nccl(self, report: Callable[[PeerError], None], timeout: float) -> None:
        """Have a thread call `report` once, if a collective of NCCL fails or runs out of time.

        Such a call only queues work, so it cannot raise, and the worker hangs when it next waits for its GPU. torch's
        watchdog notes the error, and aborts the process a minute later. By then the launcher has ended the job.
        """
        found = [nccl_error_reader(group.process_group) for group in (self.workers, self.stages) if group.size > 1]
        readers = [reader for reader in found if reader]
        if readers:
            threading.Thread(target=lambda: report(_first_error(readers, timeout)), name="nccl", daemon=True).start()


def _connect_neighbours(stages: Group, token: Tensor) -> None:
    """Transfers in a batch use the group's communicator, and single ones another for each pair of members."""
    neighbours = [stage for stage in (stages.rank - 1, stages.rank + 1) if 0 <= stage < stages.size]
    batch = []
    for neighbour in neighbours:
        batch.append(dist.P2POp(dist.isend, token, group=stages.process_group, group_peer=neighbour))
        batch.append(dist.P2POp(dist.irecv, torch.empty_like(token), group=stages.process_group, group_peer=neighbour))
    with reaching_peers():
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    for neighbour in neighbours:  # one pair after the other, from the first stage to the last
        if neighbour > stages.rank:
            stages.send(token, to=neighbour)
            stages.receive(token, source=neighbour)
        else:
            stages.receive(token, source=neighbour)
            stages.send(token, to=neighbour)


def _first_error(readers: Sequence[Callable[[], str]], timeout: float) -> PeerError:
    """Wait until one of the groups has an error."""
    while True:
        time.sleep(_WATCH_SECONDS)
        errors = {read() for read in readers} - {"SUCCESS"}
        if "TIMEOUT" in errors:
            return lost_peer(f"a collective of NCCL did not end in {timeout:g} s")
        if errors:
            return lost_peer("a collective of NCCL failed (NCCL_DEBUG=WARN shows why)")


def join_groups(store: dist.Store, *, process: int, workers: int, stages: int, nccl: bool, timeout: float) -> Groups:
    """Find the other processes through the store. With `nccl`, tensors on a GPU travel by NCCL; all else uses gloo."""
    processes = workers * stages
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    deadline = datetime.timedelta(seconds=timeout)
    by_stage = [list(range(stage, processes, stages)) for stage in range(stages)]
    by_worker = [list(range(first, first + stages)) for first in range(0, processes, stages)]
    with reaching_peers():
        dist.init_process_group(backend, store=store, rank=process, world_size=processes, timeout=deadline)
        return Groups(
            workers=_own_group(by_stage, backend, deadline),
            feed=_own_group(by_stage, "gloo", deadline),
            planning=_own_group(by_stage, "gloo", deadline),
            saving=_own_group(by_stage, "gloo", deadline),
            stages=_own_group(by_worker, backend, deadline),
            commands=_own_group(by_worker, "gloo", _COMMAND_TIMEOUT),
        )


def _own_group(memberships: list[list[int]], backend: str, timeout: datetime.timedelta) -> Group:
    """Form a group for each list of processes, and return the one that this process is in."""
    if len(memberships[0]) == 1:
        return Group()
    own, _ = dist.new_subgroups_by_enumeration(memberships, timeout, backend)
    return Group(own)

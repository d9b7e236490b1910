"""The groups that a job's worker processes form. Process i is stage `i % stages` of worker `i // stages`."""

import datetime
from dataclasses import dataclass, field

import torch.distributed as dist

from psgpu.distributed.collectives import Group, reaching_peers

# A later stage waits for a command while the first one saves or loads, and that one has deadlines of its own.
_COMMAND_TIMEOUT = datetime.timedelta(days=7)


@dataclass(frozen=True, kw_only=True)
class Groups:
    """The defaults are those of a job with one process."""

    workers: Group = field(default_factory=Group)  # this stage of every worker
    # The same members, for the thread that prepares passes. It is gloo: two NCCL groups in flight can deadlock.
    feed: Group = field(default_factory=Group)
    planning: Group = field(default_factory=Group)  # likewise, for the thread that plans the steps
    stages: Group = field(default_factory=Group)  # the stages of this worker
    commands: Group = field(default_factory=Group)  # the same members, for the first stage's commands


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
            stages=_own_group(by_worker, backend, deadline),
            commands=_own_group(by_worker, "gloo", _COMMAND_TIMEOUT),
        )


def _own_group(memberships: list[list[int]], backend: str, timeout: datetime.timedelta) -> Group:
    """Form a group for each list of processes, and return the one that this process is in."""
    if len(memberships[0]) == 1:
        return Group()
    own, _ = dist.new_subgroups_by_enumeration(memberships, timeout, backend)
    return Group(own)

"""Several workers as threads of the test's process, joined by real gloo groups over loopback."""

import datetime
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist

from psgpu.distributed.collectives import Group


def on_workers(count, work, timeout=60):
    """Call `work(group)` on that many threads, and return their results by rank."""
    if count == 1:
        return [work(Group())]
    store = dist.HashStore()

    def run(rank):
        # `init_process_group` allows one rank in a process, so the group is put together by hand.
        backend = dist.ProcessGroupGloo(store, rank, count, datetime.timedelta(seconds=timeout))
        process_group = dist.ProcessGroup(store, rank, count)
        process_group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        process_group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        return work(Group(process_group)), process_group  # no connection closes before all have finished

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), ThreadPoolExecutor(count) as threads:
        return [result for result, _ in threads.map(run, range(count))]

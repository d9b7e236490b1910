"""Several workers as threads of the test's process, joined by real gloo groups over loopback."""

import contextlib
import datetime
import os
import threading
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


@contextlib.contextmanager
def one_launch_at_a_time():
    """Triton's interpreter is not thread-safe."""
    from triton.runtime.interpreter import InterpretedFunction

    lock = threading.Lock()
    run = InterpretedFunction.run

    def run_alone(*arguments, **options):
        with lock:
            return run(*arguments, **options)

    with mock.patch.object(InterpretedFunction, "run", run_alone):
        yield

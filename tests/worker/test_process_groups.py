"""What is done for NCCL's sake, as far as gloo can show it. This module is also the program of the tests' children."""

import os
import resource
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from psgpu.distributed.collectives import Group
from psgpu.distributed.process_groups import Groups
from psgpu.errors import JobError, PeerError
from psgpu.process.channel import Failed
from psgpu.process.children import Children
from psgpu.system.private_apis import nccl_error_reader
from tests.running import ROOT, wait_until
from tests.threaded_workers import on_workers

CPU = torch.device("cpu")
stand_in_backends = mock.patch.object(dist.ProcessGroup, "_get_backend", lambda group, device: group.backends[device])


def nccl_group(get_error):
    """Return a group whose backend for CUDA has NCCL's `get_error`. It works under `@stand_in_backends`."""
    backends = {torch.device("cuda"): SimpleNamespace(get_error=get_error)}
    return Group(SimpleNamespace(rank=lambda: 0, size=lambda: 2, backends=backends))


@stand_in_backends
def main(channel):
    """Hang like a worker that waits for its GPU, until told what happens next."""
    state = SimpleNamespace(error=ErrorType.SUCCESS)
    Groups(workers=nccl_group(lambda: state.error)).watch_nccl(lambda error: channel.send(Failed(error)), timeout=7)
    channel.doing = channel.receive(str)
    time.sleep(1)  # for a heartbeat, which carries that
    channel.send("hanging")
    if channel.receive(str) == "abort":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    state.error = ErrorType.TIMEOUT
    threading.Event().wait()


@pytest.mark.parametrize(
    ("event", "kind", "message"),
    [
        ("time out", PeerError, "^worker 0: lost touch with another worker: .*NCCL.* 7 s; worker 1 is saving$"),
        ("abort", JobError, r"^worker 0 \(process \d+\) was killed by SIGABRT.$"),
    ],
    ids=["timeout", "abort"],
)
def test_the_launcher_tells_a_timeout_from_an_abort(event, kind, message, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with Children(timeout=60) as children:
        workers = [children.start(f"worker {number}", "tests.worker.test_process_groups", {}) for number in range(2)]
        workers[0].send("training")
        workers[1].send("saving")
        children.one_from_each(workers, str)
        workers[0].send(event)
        deadline = time.monotonic() + 10

        def check():
            assert time.monotonic() < deadline

        with pytest.raises(JobError, match=message) as raised:
            next(children.messages(check))
    assert type(raised.value) is kind


@stand_in_backends
def test_a_failure_among_the_stages_is_reported_and_not_called_a_timeout():
    errors = iter([ErrorType.SUCCESS, ErrorType.SUCCESS, ErrorType.COMM_ERROR])
    reports = []
    groups = Groups(workers=nccl_group(lambda: ErrorType.SUCCESS), stages=nccl_group(lambda: next(errors)))
    groups.watch_nccl(reports.append, timeout=7)
    wait_until(lambda: reports, seconds=10)
    assert "NCCL_DEBUG=WARN" in str(reports[0]) and "7 s" not in str(reports[0])


def test_gloo_is_not_asked_for_errors():
    def reader_of_gloo_on_a_gpu(group):
        gloo = group.process_group._get_backend(CPU)
        group.process_group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.GLOO, gloo)
        return nccl_error_reader(group.process_group)

    assert on_workers(2, reader_of_gloo_on_a_gpu) == [None, None]


@stand_in_backends
def test_nccl_is_not_asked_without_the_private_names(monkeypatch):
    process_group = nccl_group(lambda: ErrorType.TIMEOUT).process_group
    assert nccl_error_reader(process_group)() == "TIMEOUT"
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", "0")
    assert nccl_error_reader(process_group) is None


def test_neighbouring_stages_have_talked_in_every_way_and_leave_no_message_behind(monkeypatch):
    used = []
    batched, single = dist.batch_isend_irecv, dist.send

    def note_batched(transfers):
        sends = [transfer for transfer in transfers if transfer.op is dist.isend]
        used.extend(("batched", send.group.rank(), send.group_peer) for send in sends)
        return batched(transfers)

    def note_single(tensor, group_dst, group):
        used.append(("single", group.rank(), group_dst))
        single(tensor, group_dst=group_dst, group=group)

    monkeypatch.setattr(dist, "batch_isend_irecv", note_batched)
    monkeypatch.setattr(dist, "send", note_single)
    monkeypatch.setattr(dist.distributed_c10d, "get_global_rank", lambda group, rank: rank)  # torch knows no such group

    def work(group):
        Groups(stages=group).connect(CPU)
        received = torch.ones(1)
        if group.rank == 0:
            single(torch.tensor([5.0]), group_dst=1, group=group.process_group)
        elif group.rank == 1:
            group.receive(received, source=0)
        return received.item()

    assert on_workers(3, work, timeout=10) == [1, 5, 1]
    pairs = [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert sorted(used) == [(way, *pair) for way in ("batched", "single") for pair in pairs]

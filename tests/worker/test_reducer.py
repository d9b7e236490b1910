"""Summing dense gradients over workers that are threads, against autograd on one."""

import copy
import datetime

import pytest
import torch
from torch import nn

from psgpu.distributed.device import Device
from psgpu.errors import PeerError
from psgpu.worker.dense import hooks
from psgpu.worker.dense.reducer import Reducer
from tests.threaded_workers import on_workers

WORKERS = 3
BUCKET_BYTES = 200  # about one layer
SHORT_WAIT = datetime.timedelta(seconds=0.2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(4)))
        self.rarely_used = nn.Linear(7, 7)
        self.never_used = nn.Linear(2, 2)

    def forward(self, inputs, rank):
        if rank == 1:
            inputs = self.rarely_used(inputs)
        return self.layers(inputs).sum()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model()


def inputs_of(rank, step):
    return torch.randn(5, 7, generator=torch.Generator().manual_seed(10 * step + rank))


def expected_sums(model, step):
    total = sum(model(inputs_of(rank, step), rank) for rank in range(WORKERS))
    return list(torch.autograd.grad(total, list(model.parameters()), allow_unused=True))


def reducer_for(model, hook, group):
    return Reducer(list(model.parameters()), hook, group, Device(torch.device("cpu")), BUCKET_BYTES)


def summed_steps(model, hook, steps=2):
    """Return, for each worker, the sums of each step."""

    def work(group):
        own = copy.deepcopy(model)
        reducer = reducer_for(own, hook, group)
        sums = []
        for step in range(steps):
            first, second = inputs_of(group.rank, step).split([2, 3])  # two micro-batches
            own(first, group.rank).backward()
            reducer.overlap_next_backward()
            own(second, group.rank).backward()
            sums.append([None if grad is None else grad.clone() for grad in reducer.finish(torch.zeros(()))])
        return sums

    return on_workers(WORKERS, work)


@pytest.mark.parametrize(("name", "least", "most"), [("allreduce", 0, 1e-5), ("fp16", 1e-4, 0.02), ("bf16", 2e-3, 0.2)])
def test_every_worker_gets_the_sum_of_all_gradients_in_the_hooks_precision(model, name, least, most):
    first, *others = summed_steps(model, hooks.load_hook(name))
    for step, sums in enumerate(first):
        expected = expected_sums(model, step)
        assert [grad is None for grad in sums] == [grad is None for grad in expected]
        error = max(
            (ours - theirs).abs().max() for ours, theirs in zip(sums, expected, strict=True) if ours is not None
        )
        assert least <= error <= most
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_users_hook_decides_the_sums_and_cannot_spoil_the_flags(model):
    def shifted(bucket, group):
        yield torch.distributed.all_reduce(bucket, group=group, async_op=True)
        bucket.add_(1)

    expected = [None if grad is None else grad + 1 for grad in expected_sums(model, step=0)]
    for (sums,) in summed_steps(model, shifted, steps=1):
        torch.testing.assert_close(sums, expected)


def test_buckets_start_while_backward_is_still_running(model):
    def work(group):
        events = []

        def noting(bucket, process_group):
            events.append("bucket")
            yield from hooks.allreduce(bucket, process_group)

        layers = copy.deepcopy(model.layers)
        reducer = reducer_for(layers, noting, group)
        layers[0][0].weight.register_hook(lambda _: events.append("first layer"))
        reducer.overlap_next_backward()
        layers(inputs_of(group.rank, 0)).sum().backward()
        reducer.finish(torch.zeros(()))
        return events

    assert on_workers(2, work) == [["bucket", "bucket", "bucket", "first layer", "bucket"]] * 2


def test_one_workers_bad_step_is_every_workers(model):
    def work(group):
        own = copy.deepcopy(model)
        reducer = reducer_for(own, hooks.allreduce, group)
        own(inputs_of(group.rank, 0), group.rank).backward()
        bad = torch.tensor(torch.nan if group.rank == 2 else 0.0)
        reducer.finish(bad)
        return bool(bad.isnan())

    assert on_workers(WORKERS, work) == [True] * WORKERS


@pytest.mark.parametrize("call", ["reducer", "sum", "gather_objects", "gather_integers"])
def test_a_worker_that_does_not_arrive_is_a_lost_peer(model, call):
    def work(group):
        calls = {
            "reducer": lambda: reducer_for(model, hooks.allreduce, group).finish(torch.zeros(())),
            "sum": lambda: group.sum(torch.ones(1)),
            "gather_objects": lambda: group.gather_objects("own"),
            "gather_integers": lambda: group.gather_integers([1]),
        }
        if group.rank == 0:
            group.process_group._get_backend(torch.device("cpu"))._set_default_timeout(SHORT_WAIT)
            with pytest.raises(PeerError, match="lost touch with another worker: "):
                calls[call]()

    on_workers(2, work)

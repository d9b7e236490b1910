import threading

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.bags import Bags
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.plan import Planner
from psgpu.native.threads import ONE_THREAD
from psgpu.table.sparse_table import Table
from tests.embedding.steps import batch_samples, device_batch, device_plan, samples_of
from tests.making import table_config
from tests.running import DEVICE
from tests.threaded_workers import on_workers

TritonKernels = pytest.importorskip("psgpu.embedding.cuda.triton_kernels").TritonKernels
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy computes masked lanes

CONFIG = table_config(dim=2, threshold=1)
SLOT_NUMBERS = [9, 4]
LIMIT = 12  # of the numbers
PADDING = None  # in place of a sample


class LockedKernels(TritonKernels):
    """Triton's interpreter is not thread-safe. Whatever is read before it is written is NaN."""

    lock = threading.Lock()

    def launch(self, *arguments, **constants):
        with self.lock:
            super().launch(*arguments, **constants)

    def buffer(self, name, *shape):
        return super().buffer(name, *shape).fill_(torch.nan)


class HostGroup(Group):
    """Exchanges through host memory. `Group` asks torch whether it must, which knows no group that is made by hand."""

    def exchange(self, received, sent, receive_sizes, send_sizes):
        on_host = torch.empty_like(received, device="cpu")
        super().exchange(on_host, sent.cpu(), receive_sizes, send_sizes)
        received.copy_(on_host)


def batches_with(bag):
    return st.lists(st.tuples(bag, bag) | st.just(PADDING), min_size=1, max_size=6)


number = st.integers(0, LIMIT - 1)
any_batch = batches_with(st.lists(number, max_size=3)) | batches_with(st.lists(number, min_size=1, max_size=1))


def host_batch(batch):
    """Return the bags and the samples of a batch that is given as lists of numbers."""
    real = [sample for sample in batch if sample is not PADDING]
    samples = samples_of(real, shows=np.arange(len(real)) % 3, clicks=np.arange(len(real)) % 2, slots=2)
    is_real = np.array([sample is not PADDING for sample in batch])
    bags = Bags(samples.keys.data.astype(np.int32), samples.sizes, samples.keys.offsets)
    return bags, batch_samples(samples, np.where(is_real, is_real.cumsum() - 1, -1))


def batch_on_device(batch):
    bags, own = host_batch(batch)
    numbers, offsets = bags.batch(own.order)
    if (bags.sizes == 1).all():
        numbers = [-1 if sample is PADDING else sample[slot][0] for sample in batch for slot in (0, 1)]
        offsets = []
    return device_batch(numbers, offsets, own.shows, own.clicks, DEVICE)


def plan_on_device(planner, batch, cache_rows, capacity, group):
    if group.size == 1:
        return planner.plan_alone(batch)
    return planner.plan_shared(batch, cache_rows, capacity, group)


def most_asked(batches, workers):
    asked = [{key for sample in batch if sample for bag in sample for key in bag} for batch in batches]
    return max(sum(key % workers == owner for key in keys) for keys in asked for owner in range(workers))


def rows_of_bags(plan, group):
    """For each bag, the owner and the cache row of each key, as the plan's routings and exchange deliver them."""
    rows = plan.targets.cpu()
    owners = [0] * len(rows)
    if exchange := plan.exchange:
        given = rows[exchange.routing.inverse.cpu()]
        rows = torch.empty(plan.routing.distinct, dtype=torch.int32)
        group.exchange(rows, given, exchange.asked, exchange.given)
        owners = np.repeat(range(group.size), exchange.asked).tolist()
    inverse = plan.routing.inverse.tolist()
    offsets = plan.routing.offsets.tolist() or range(len(inverse) + 1)
    bags = [inverse[offsets[bag] : offsets[bag + 1]] for bag in range(plan.routing.bags)]
    return [[(owners[row], int(rows[row])) for row in bag if row >= 0] for bag in bags]


def counts_of_targets(plan):
    return sorted(pair for pair in zip(plan.targets.tolist(), plan.counts.tolist(), strict=True) if pair[0] != -1)


def take_step(kernels, plan, samples, group):
    """Return the cache's rows after a step, and what they then pool to."""
    keys = np.arange(LIMIT, dtype=np.uint64) + 100 * group.rank
    rows = Table(CONFIG, 0).read(keys)
    cache = Cache(torch.tensor(keys.view(np.int64), device=kernels.device), torch.tensor(rows, device=kernels.device))
    grads = np.random.default_rng(group.rank).integers(-8, 9, (samples, 2, CONFIG.width)) / 8
    lookup = Lookup(kernels, 2, group)
    scale, bad = torch.tensor([2.0, 0.0], device=kernels.device)
    lookup.backward(cache, plan, torch.tensor(grads, dtype=torch.float32, device=kernels.device), scale, bad)
    return cache.rows.cpu(), lookup.forward(cache, plan, samples).cpu()


@pytest.mark.parametrize("workers", [1, 2, 3])
@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
@given(batches=st.lists(any_batch, min_size=3, max_size=3), spare=st.sampled_from([0, 2]))
@example(batches=[[PADDING], [([], [])], [PADDING]], spare=0)
@example(batches=[[([3], [1]), PADDING, ([0], [3])], [([1, 3, 1], []), PADDING, ([6], [3])], [([3], [11])]], spare=0)
def test_a_device_plan_equals_the_hosts_and_gives_the_same_step(workers, batches, spare):
    capacity = max(1, most_asked(batches[:workers], workers)) + spare

    def compare(threaded_group):
        group = HostGroup(threaded_group.process_group)
        batch = batches[group.rank]
        cache_rows = np.arange(LIMIT, dtype=np.int32)
        if workers > 1:
            np.random.default_rng(group.rank).shuffle(cache_rows)
        numba = NumbaKernels(CONFIG, 0, torch.device("cpu"))
        bags, own = host_batch(batch)
        (expected,) = Planner(SLOT_NUMBERS, LIMIT, cache_rows).plan(bags, [own], group, ONE_THREAD)
        kernels = LockedKernels(CONFIG, 0, torch.device(DEVICE))
        planner = device_plan().DevicePlanner(kernels, SLOT_NUMBERS)
        plan = plan_on_device(planner, batch_on_device(batch), torch.tensor(cache_rows, device=DEVICE), capacity, group)
        return [
            (rows_of_bags(each, group), counts_of_targets(each), take_step(its_kernels, each, len(batch), group))
            for each, its_kernels in [(plan, kernels), (expected, numba)]
        ]

    for (bags, counts, step), (expected_bags, expected_counts, expected_step) in on_workers(workers, compare):
        assert bags == expected_bags
        assert counts == expected_counts
        torch.testing.assert_close(step, expected_step)


class Echo:
    """A group in which every worker asks this one what this one asks it."""

    def __init__(self, size):
        self.size = size

    def exchange(self, received, sent, receive_sizes, send_sizes):
        received.copy_(sent)


@pytest.mark.parametrize("workers", [2, 5, 8])
def test_the_largest_shared_numbers_reach_their_owners(workers):
    numbers = np.array([*range(workers), -1, *range(2**31 - 2 - workers, 2**31 - 2)])
    planner = device_plan().DevicePlanner(LockedKernels(CONFIG, 0, torch.device(DEVICE)), [1])
    batch = device_batch(numbers, [], np.ones(len(numbers)), np.ones(len(numbers)), DEVICE)
    cache_rows = torch.zeros(1, dtype=torch.int32, device=DEVICE).expand(2**31 // workers + 1)
    plan = planner.plan_shared(batch, cache_rows, 2, Echo(workers))
    expected = np.where(numbers < 0, -1, 2 * (numbers % workers) + (numbers >= workers))
    assert plan.routing.inverse.tolist() == expected.tolist()


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion on a GPU ends its context")
def test_too_small_a_capacity_is_noticed():
    planner = device_plan().DevicePlanner(LockedKernels(CONFIG, 0, torch.device(DEVICE)), SLOT_NUMBERS)
    with pytest.raises(RuntimeError, match="capacity"):
        planner.plan_shared(batch_on_device([([0], [2])]), torch.zeros(2, dtype=torch.int32), 1, Echo(2))


class HostTensors(TorchDispatchMode):
    """Notes the operators that take a tensor in host memory."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if any(isinstance(value, torch.Tensor) and value.is_cpu for value in tree_leaves((arguments, options))):
            self.operators.append(operator)
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("offsets", [0, 81], ids=["one key each", "ragged"])
def test_a_step_needs_no_value_on_the_host(workers, offsets):
    """Tensors on the meta device have shapes alone, so whatever depends on a value raises."""
    meta = torch.device("meta")
    kernels = TritonKernels(CONFIG, 0, meta)
    planner = device_plan().DevicePlanner(kernels, SLOT_NUMBERS)
    with meta:
        integers = [torch.empty(length, dtype=torch.int32) for length in (80, offsets)]
        batch = device_plan().DeviceBatch(*integers, shows=torch.empty(40), clicks=torch.empty(40))
        cache = Cache(torch.empty(5, dtype=torch.int64), torch.empty(5, kernels.layout.words))
        cache_rows = torch.empty(5, dtype=torch.int32)
        scalar = torch.empty(())
    group = Echo(workers)
    lookup = Lookup(kernels, 2, group)
    kernels.launch = lambda *arguments, **constants: None
    with HostTensors() as host_tensors:
        plan = plan_on_device(planner, batch, cache_rows, 4, group)
        lookup.backward(cache, plan, lookup.forward(cache, plan, 40), scalar, scalar)
    assert host_tensors.operators == []

"""The workers' embedding step on given bags, and the checks that every back end must pass."""

import itertools

import numpy as np
import pytest
import torch

from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.numbering import HostNumbering
from psgpu.embedding.plan import BatchSamples, Planner
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import ONE_THREAD
from psgpu.table.sparse_table import Table
from tests.making import EDGE_KEYS, paddle_lines, read_trace
from tests.reference import ReferenceTable, assert_same_lines, lines_of

SEED = 3
SPARE_KEY = 987654321  # a cache on the device has a row even if its pass has no key
GLOBAL_SAMPLES = 4  # the lookup takes the gradient of a mean over this many, and scales it back


def samples_of(bags, shows, clicks, slots):
    """`bags[sample][slot]` is a list of keys."""
    sizes = np.array([[len(bag) for bag in sample] for sample in bags], np.uint16).reshape(-1, slots)
    keys = np.array([key for sample in bags for bag in sample for key in bag], np.uint64)
    weights = np.ones(len(bags))
    values = np.column_stack([clicks, shows, weights]).astype(np.float32)
    return Samples(values, origin=np.arange(len(bags)), sizes=sizes, keys=Ragged(keys, offsets_of(sizes.sum(axis=1))))


def number_keys(samples, slots, threads=ONE_THREAD):
    """Return the key of each number, and the bags. The samples are numbered in two pieces."""
    numbering = HostNumbering(TableFeatures(range(slots)))
    numbering.add([samples[:1], samples[1:]], threads)
    numbered = numbering.finish()
    return numbered.keys.numpy().view(np.uint64), numbered.bags()


def batch_samples(samples, order):
    values = np.concatenate([samples.values, np.zeros((1, 3), np.float32)])  # the last row is for padding
    order = np.array(order, np.int64)
    return BatchSamples(order, shows=values[order, 1], clicks=values[order, 0])


def plan_batches(samples, order, slot_numbers, threads=ONE_THREAD):
    """Return the key of each row, and the host's plan for each batch of `order`."""
    keys, bags = number_keys(samples, len(slot_numbers), threads)
    batches = [batch_samples(samples, own) for own in order]
    planner = Planner(slot_numbers, len(keys), cache_rows=np.arange(len(keys), dtype=np.int32))
    return keys, planner.plan(bags, batches, Group(), threads)


def device_batch(numbers, offsets, shows, clicks, device):
    """If there are offsets, unused numbers are added at the end. The counts are strided."""
    if len(offsets):
        numbers = np.append(numbers, [-1, -1])
    counts = torch.tensor(np.column_stack([shows, clicks]), dtype=torch.float32, device=device)
    integers = [torch.tensor(array, dtype=torch.int32, device=device) for array in (numbers, offsets)]
    return device_plan().DeviceBatch(*integers, shows=counts[:, 0], clicks=counts[:, 1])


def device_plan():
    return pytest.importorskip("psgpu.embedding.cuda.device_plan")  # Triton may not be installed


def plan_batch(kernels, samples, order, slot_numbers):
    """Return the key of each row, and the batch's plan from the planner that serves these kernels."""
    if isinstance(kernels, NumbaKernels):
        keys, (plan,) = plan_batches(samples, [order], slot_numbers)
        return keys, plan
    keys, bags = number_keys(samples, len(slot_numbers))
    own = batch_samples(samples, order)
    batch = device_batch(*bags.batch(own.order), own.shows, own.clicks, kernels.device)
    if len(keys) == 0:
        keys = np.array([SPARE_KEY], np.uint64)
    return keys, device_plan().DevicePlanner(kernels, slot_numbers).plan_alone(batch)


class Stepper:
    """A table that is trained by passes of one batch. `slots` holds the slots' numbers."""

    def __init__(self, make_kernels, config, slots, seed=SEED, cvm=False):
        self.kernels = make_kernels(config, seed)
        self.table = Table(config, seed)
        self.slots = slots
        self.cvm = cvm
        self.bad = torch.zeros((), device=self.kernels.device)

    def step(self, bags, shows, clicks, grads, padded=False):
        """Pool the bags and push `grads` [samples, slots, width]. With `padded`, a padding sample ends the batch."""
        order = list(range(len(bags)))
        if padded:
            order.append(-1)
            grads = np.concatenate([grads, np.ones((1, *grads.shape[1:]))])
        samples = samples_of(bags, shows, clicks, len(self.slots))
        keys, plan = plan_batch(self.kernels, samples, order, self.slots)

        device = self.kernels.device
        cache = Cache(
            keys=torch.from_numpy(keys.view(np.int64)).to(device),
            rows=torch.from_numpy(self.table.read(keys)).to(device),
        )
        lookup = Lookup(self.kernels, len(self.slots), Group(), self.cvm)
        pooled = lookup.forward(cache, plan, len(order)).cpu().numpy().copy()
        mean_grads = torch.tensor(grads / GLOBAL_SAMPLES, dtype=torch.float32, device=device)
        lookup.backward(cache, plan, mean_grads, torch.tensor(float(GLOBAL_SAMPLES), device=device), self.bad)
        rows = cache.rows.cpu().numpy()
        is_spare = keys == SPARE_KEY
        assert (rows[is_spare] == self.table.read(keys[is_spare])).all()
        self.table.write(keys[~is_spare], rows[~is_spare], self.table.config)
        assert not pooled[len(bags) :].any()
        return pooled[: len(bags)]

    def lines(self):
        stored = self.table.scan(0, len(self.table)).rows
        return lines_of(self.table.layout, stored.keys, stored.rows)


def push_bags(reference, bags, shows, clicks, grads, slot_numbers):
    """Push every occurrence of a key, with its sample's counts and its bag's gradient."""
    keys = []
    samples = []
    slots = []
    for sample, sample_bags in enumerate(bags):
        for slot, bag in enumerate(sample_bags):
            keys += bag
            samples += [sample] * len(bag)
            slots += [slot] * len(bag)
    reference.push(keys, grads[samples, slots], shows[samples], clicks[samples], np.array(slot_numbers)[slots])


def check_against_reference(make_kernels, config, hot=300):
    """Take steps on batches of several shapes. In one of them, a key occurs `hot` times."""
    rng = np.random.default_rng(0)
    slots = [9, 4, 6]
    stepper = Stepper(make_kernels, config, slots)
    reference = ReferenceTable(config, SEED)
    pool = [*EDGE_KEYS, *range(20)]

    def draw(count):
        return [pool[i] for i in rng.integers(0, len(pool), count)]

    ragged = [[[draw(rng.integers(0, 4)) for _ in slots] for _ in range(7)] for _ in range(3)]
    one_key_each = [[draw(1) for _ in slots] for _ in range(9)]
    with_hot_key = [[[5] * (hot // 20), [], draw(1)]] * 20
    for bags in (ragged[0], [], one_key_each, with_hot_key, ragged[1], ragged[2]):
        shows = rng.integers(0, 3, len(bags))
        clicks = rng.integers(0, 2, len(bags))
        grads = rng.integers(-16, 17, (len(bags), 3, config.width)) / 16  # sums are exact in any order
        # Padding has empty bags, which would take the batch off the path for one key each.
        pooled = stepper.step(bags, shows, clicks, grads, padded=bags is not one_key_each)
        expected = [[reference.pull(bag).sum(0, dtype=float) for bag in sample] for sample in bags]
        np.testing.assert_allclose(pooled, np.reshape(expected, pooled.shape), rtol=1e-5, atol=2e-6)
        push_bags(reference, bags, shows, clicks, grads, slots)
        assert_same_lines(stepper.lines(), reference.lines())


def check_against_paddle(make_kernels, shared, name):
    """Replay the pushes with which one of Paddle's traces begins. There, the key 0 pads a bag."""
    text, operations = read_trace(shared, name)
    config = parse_descriptor(text, name).tables[0]
    stepper = Stepper(make_kernels, config, [101, 102])
    pushes = list(itertools.takewhile(lambda operation: operation["op"] == "push", operations))
    assert len(pushes) >= 2
    for push in pushes:
        samples = [sample for batch in push["batches"] for sample in batch]
        pooled = stepper.step(
            bags=[[[int(key) for key in bag if int(key) != 0] for bag in sample["keys"]] for sample in samples],
            shows=np.array([sample["show"] for sample in samples]),
            clicks=np.array([sample["click"] for sample in samples]),
            grads=np.array([sample["coef"] for sample in samples]),
        )
        pulled = np.array([sample["pulled_sum"] for sample in samples])
        np.testing.assert_allclose(pooled, pulled[:, :, -config.width :], rtol=2e-5, atol=1e-6)
        assert_same_lines(stepper.lines(), paddle_lines(push["table_after"]))


def check_bad_steps(make_kernels, config):
    """One infinite gradient changes no row, and neither do good ones after it."""
    stepper = Stepper(make_kernels, config, [1, 2])
    bags = [[[5], [6]]]
    good = np.ones((1, 2, config.width))
    stepper.step(bags, shows=[1], clicks=[1], grads=good)
    before = stepper.lines()
    infinite = good.copy()
    infinite[0, 1, -1] = np.inf
    for grads in (infinite, good):
        stepper.step(bags, shows=[1], clicks=[1], grads=grads)
        assert stepper.bad.isnan()
        assert stepper.lines() == before


def check_counts(make_kernels, config):
    """With CVM, the pooled counts come first as logarithms, and their gradients go nowhere."""
    plain = Stepper(make_kernels, config, [1])
    cvm = Stepper(make_kernels, config, [1], cvm=True)
    bags = [[[5, 6]], [[5]], [[]]]
    shows = [2, 3, 1]
    clicks = [1, 0, 1]
    grads = np.random.default_rng(0).normal(size=(3, 1, 2 + config.width))
    for _ in range(2):
        with_counts = cvm.step(bags, shows, clicks, grads)
        weights = plain.step(bags, shows, clicks, grads[..., 2:])
    # The first step leaves key 5 with 5 shows and key 6 with 2, and each with a click.
    np.testing.assert_allclose(with_counts[:, 0, :2], np.log([[8, 3 / 8], [6, 2 / 6], [1, 1]]), atol=1e-6)
    assert (with_counts[..., 2:] == weights).all()
    assert cvm.lines() == plain.lines()

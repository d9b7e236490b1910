"""The workers' embedding step on given bags, and the checks that every back end must pass."""

import itertools

import numpy as np
import torch

from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.plan import Planner
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.system.timers import StageTimers
from psgpu.table.store.memory_table import Table
from tests.making import EDGE_KEYS, paddle_lines, read_trace
from tests.reference import ReferenceTable, assert_same_lines, lines_of


class Stepper:
    """Each step is a pass of one batch, with a padding sample at its end if `padded`."""

    def __init__(self, make_kernels, config, slots, seed=3, cvm=False):
        self.kernels, self.table, self.slots = make_kernels(config, seed), Table(config, seed), slots
        self.cvm, self.bad = cvm, torch.zeros((), device=self.kernels.device)

    def step(self, bags, shows, clicks, grads, padded=False):
        sizes = np.array([[len(bag) for bag in sample] for sample in bags], np.uint16).reshape(-1, len(self.slots))
        keys = np.array([key for sample in bags for bag in sample for key in bag], np.uint64)
        values = np.ascontiguousarray(np.float32([clicks, shows, np.ones(len(bags))]).T)
        samples = Samples(values, np.arange(len(bags)), sizes, Ragged(keys, offsets_of(sizes.sum(1))))
        planner = Planner(self.kernels, range(len(self.slots)), self.slots, 1, StageTimers())
        planner.add(samples)
        index, (plan,) = planner.finish(samples, np.array([[*range(len(bags)), *[-1] * padded]]), Group())

        device, lookup = self.kernels.device, Lookup(self.kernels, len(self.slots), Group(), self.cvm)
        plan = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), plan)
        cache = Cache(
            *(torch.from_numpy(a).to(device) for a in (index.keys.view(np.int64), self.table.read(index.keys)))
        )
        pooled = lookup.forward(cache, plan, len(bags) + padded).cpu().numpy().copy()
        grads = np.concatenate([grads, np.ones((int(padded), *grads.shape[1:]))]) / 4
        lookup.backward(cache, plan, torch.tensor(grads, dtype=torch.float32, device=device), 4, self.bad)
        self.table.write(index.keys, cache.rows.cpu().numpy(), self.table.config)
        assert not pooled[len(bags) :].any()
        return pooled[: len(bags)]

    def lines(self):
        return lines_of(self.table.layout, *self.table.scan(0, 10**6)[:2])


def check_against_reference(make_kernels, config, hot=300):
    rng, slots = np.random.default_rng(0), [9, 4, 6]
    stepper, reference = Stepper(make_kernels, config, slots), ReferenceTable(config, 3)
    pool = [*EDGE_KEYS, *range(20)]

    def draw(count):
        return [pool[i] for i in rng.integers(0, len(pool), count)]

    ragged = [[[draw(rng.integers(0, 4)) for _ in slots] for _ in range(7)] for _ in range(3)]
    one_each, very_hot = [[draw(1) for _ in slots] for _ in range(9)], [[[5] * (hot // 20), [], draw(1)]] * 20
    for number, bags in enumerate([ragged[0], [], one_each, very_hot, *ragged[1:]]):
        shows, clicks = rng.integers(0, 3, len(bags)), rng.integers(0, 2, len(bags))
        grads = rng.integers(-16, 17, (len(bags), 3, config.width)) / 16  # sums are exact in any order
        pooled = stepper.step(bags, shows, clicks, grads, padded=number != 2)
        expected = [[reference.pull(bag).sum(0, dtype=float) for bag in sample] for sample in bags]
        np.testing.assert_allclose(pooled, np.reshape(expected, pooled.shape), rtol=1e-5, atol=2e-6)
        found = [(i, j, key) for i, sample in enumerate(bags) for j, bag in enumerate(sample) for key in bag]
        sample, slot = (np.array([entry[column] for entry in found], int) for column in (0, 1))
        reference.push(
            [key for *_, key in found], grads[sample, slot], shows[sample], clicks[sample], np.take(slots, slot)
        )
        assert_same_lines(stepper.lines(), reference.lines())


def check_against_paddle(make_kernels, shared, name):
    text, operations = read_trace(shared, name)
    stepper = Stepper(make_kernels, parse_descriptor(text, name).tables[0], [101, 102])
    pushes = list(itertools.takewhile(lambda operation: operation["op"] == "push", operations))
    assert len(pushes) >= 2
    for push in pushes:
        samples = [sample for batch in push["batches"] for sample in batch]
        bags = [[[int(key) for key in bag if int(key)] for bag in sample["keys"]] for sample in samples]
        shows, clicks, grads, pulled = (
            np.array([s[k] for s in samples]) for k in ("show", "click", "coef", "pulled_sum")
        )
        np.testing.assert_allclose(stepper.step(bags, shows, clicks, grads), pulled[:, :, -9:], rtol=2e-5, atol=1e-6)
        assert_same_lines(stepper.lines(), paddle_lines(push["table_after"]))


def check_bad_steps(make_kernels, config):
    stepper, grads = Stepper(make_kernels, config, [1]), np.ones((1, 1, config.width))
    stepper.step([[[5]]], [1], [1], grads)
    before = stepper.lines()
    for gradient in (grads * np.inf, grads):
        stepper.step([[[5]]], [1], [1], gradient)
        assert stepper.bad.isnan() and stepper.lines() == before


def check_counts(make_kernels, config):
    """With CVM, the pooled counts come first as logarithms, and their gradients go nowhere."""
    plain, cvm = Stepper(make_kernels, config, [1]), Stepper(make_kernels, config, [1], cvm=True)
    bags, grads = [[[5, 6]], [[5]], [[]]], np.random.default_rng(0).normal(size=(3, 1, 2 + config.width))
    for _ in range(2):
        ours, weights = (
            cvm.step(bags, [2, 3, 1], [1, 0, 1], grads),
            plain.step(bags, [2, 3, 1], [1, 0, 1], grads[..., 2:]),
        )
    np.testing.assert_allclose(ours[:, 0, :2], np.log([[8, 3 / 8], [6, 2 / 6], [1, 1]]), atol=1e-6)
    assert (ours[..., 2:] == weights).all() and cvm.lines() == plain.lines()

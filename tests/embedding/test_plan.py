import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.distributed.collectives import Group
from psgpu.embedding.plan import BatchSamples, Planner
from psgpu.native.threads import Pool
from tests.embedding.steps import number_keys, plan_batches, samples_of
from tests.making import EDGE_KEYS

SLOT_NUMBERS = [9, 4]

one_key = st.sampled_from([*EDGE_KEYS, *range(8)])


def samples_with(bag):
    return st.lists(st.tuples(bag, bag), min_size=1, max_size=10)


any_samples = samples_with(st.lists(one_key, max_size=3)) | samples_with(st.lists(one_key, min_size=1, max_size=1))


def plan_pass(samples, order, threads):
    with contextlib.closing(Pool(threads, "plan")) as pool:
        return plan_batches(samples, order, SLOT_NUMBERS, pool)


def bags_of(plan, row_keys):
    """The keys in each bag of the batch."""
    keys = row_keys[plan.targets.numpy()[plan.routing.inverse.numpy()]].tolist()
    offsets = plan.routing.offsets.tolist() or range(len(keys) + 1)
    return [keys[offsets[bag] : offsets[bag + 1]] for bag in range(plan.routing.bags)]


@settings(max_examples=80)
@given(bags=any_samples, threads=st.integers(1, 3), data=st.data())
def test_a_plan_holds_its_batchs_bags_and_merged_counts(bags, threads, data):
    shows = np.arange(len(bags)) + 1
    clicks = np.arange(len(bags)) % 2
    size = data.draw(st.sampled_from([1, 3, 40]))
    batches = st.lists(st.integers(-1, len(bags) - 1), min_size=size, max_size=size)
    order = data.draw(st.lists(batches, min_size=1, max_size=4))
    row_keys, plans = plan_pass(samples_of(bags, shows, clicks, len(SLOT_NUMBERS)), order, threads)

    for batch, plan in zip(order, plans, strict=True):
        expected_bags = []
        expected_counts = {}
        for sample in batch:
            for slot, number in enumerate(SLOT_NUMBERS):
                bag = bags[sample][slot] if sample >= 0 else []
                expected_bags.append(bag)
                for key in bag:
                    show, click, smallest = expected_counts.get(key, [0, 0, number])
                    expected_counts[key] = [show + shows[sample], click + clicks[sample], min(smallest, number)]
        assert bags_of(plan, row_keys) == expected_bags
        assert row_keys[plan.targets.numpy()].tolist() == list(expected_counts)
        assert plan.counts.tolist() == list(expected_counts.values())


@pytest.mark.parametrize(("threads", "batches", "starts_threads"), [(4, 1, False), (1, 3, False), (2, 2, True)])
def test_threads_are_started_only_to_share_batches(threads, batches, starts_threads):
    keys, bags = number_keys(samples_of([[[1], [2]]], shows=[1], clicks=[0], slots=2), slots=2)
    planner = Planner(SLOT_NUMBERS, len(keys), np.arange(len(keys), dtype=np.int32))
    batch = BatchSamples(np.array([0]), shows=np.ones(1, np.float32), clicks=np.zeros(1, np.float32))
    events_in_new_threads = []
    threading.setprofile(lambda frame, event, argument: events_in_new_threads.append(event))
    try:
        with contextlib.closing(Pool(threads, "plan")) as pool:
            planner.plan(bags, [batch] * batches, Group(), pool)
    finally:
        threading.setprofile(None)
    assert bool(events_in_new_threads) == starts_threads

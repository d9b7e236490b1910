"""Dealing a pass's samples to the workers, which are threads."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.data.samples import Samples
from psgpu.distributed.device import Device
from psgpu.embedding.numbering import HostNumbering
from psgpu.embedding.ownership import assign_owners
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import ONE_THREAD
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing import deal
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Piece
from tests.threaded_workers import on_workers
from tools.bench.step_rig import value_columns

CPU = Device(torch.device("cpu"))


def keys_of(sample, ragged_from):
    """Samples have one key each up to a point, so that workers may differ in the form of their bags."""
    return [100 + sample % 7] * (1 if sample < ragged_from else sample % 3)


def numbered_samples(count, ragged_from):
    """Sample i has the origin i, and the dense value i."""
    numbers = np.arange(count)
    bags = [keys_of(sample, ragged_from) for sample in numbers]
    sizes = np.array([len(bag) for bag in bags])
    keys = Ragged(np.array([key for bag in bags for key in bag], np.uint64), offsets_of(sizes))
    return Samples(value_columns(numbers % 2, numbers[:, None]), numbers, sizes.astype(np.uint16)[:, None], keys)


@settings(max_examples=40)
@given(
    count=st.integers(1, 60),
    batch_size=st.integers(1, 20),
    workers=st.integers(1, 4),
    window_batches=st.sampled_from([2, 5, 100]),
    ragged_from=st.sampled_from([0, 58, 60]),
    seed=st.integers(0, 9),
)
def test_the_workers_slices_make_up_the_batches_of_the_permutation(
    count, batch_size, workers, window_batches, ragged_from, seed
):
    samples = numbered_samples(count, ragged_from)
    places = deal.shuffled(count, [seed])
    batching = deal.Batching(count, batch_size, max(deal.slice_sizes(batch_size, workers)), window_batches)

    def slices(group):
        pieces = [Piece(start, samples[start : start + 4]) for start in range(4 * group.rank, count, 4 * group.size)]
        share = Collector(samples[:0], [HostNumbering(TableFeatures([0]))], [0], ONE_THREAD, StageTimers()).collect(
            pieces
        )
        ownership = assign_owners(share.tables[0].keys, group, CPU)
        owned = group.gather_objects(ownership.owned.tolist())
        dealer = deal.make_dealer(share, places, batching, [ownership], group)

        own = []
        for window in range(batching.windows):
            dealt = dealer.deal(window, group, ONE_THREAD)
            for order in dealt.order:
                taken = dealt.samples[order[order >= 0]]
                expected_keys = [key for sample in taken.origin for key in keys_of(sample, ragged_from)]
                numbers, _ = dealt.bags[0].batch(order)
                assert [owned[number % workers][number // workers] for number in numbers] == expected_keys
                assert taken.keys.data.tolist() == expected_keys
                assert taken.values[:, -1].tolist() == taken.origin.tolist()
                own.append(taken.origin.tolist())
        return own

    batches = [[sample for own in parts for sample in own] for parts in zip(*on_workers(workers, slices), strict=True)]
    in_order = np.argsort(places).tolist()
    assert batches == [in_order[start : start + batch_size] for start in range(0, count, batch_size)]

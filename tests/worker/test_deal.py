"""Dealing a pass's samples to the workers, which are threads."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.data.samples import Samples, value_columns
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.worker.feed import deal
from tests.threaded_workers import on_workers


def numbered_samples(count):
    """Sample i has the origin i, and i % 3 keys that are all i."""
    numbers = np.arange(count)
    sizes = numbers % 3
    keys = Ragged(np.repeat(numbers, sizes).astype(np.uint64), offsets_of(sizes))
    return Samples(value_columns(numbers % 2, numbers[:, None]), numbers, sizes.astype(np.uint16)[:, None], keys)


@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(2, 4), st.integers(0, 9))
def test_the_workers_slices_make_up_the_batches_of_the_permutation(count, batch_size, workers, seed):
    samples = numbered_samples(count)
    places = deal.shuffled(count, [seed])
    local_size = max(deal.slice_sizes(batch_size, workers))

    def slices(group):
        read = np.arange(group.rank, count, group.size)
        own, own_places = deal.exchange(samples[read], places[read], batch_size, group)
        assert own.keys.data.tolist() == np.repeat(own.origin, own.origin % 3).tolist()
        order = deal.arrange(own_places, count, batch_size, local_size, group)
        return [own.origin[row[row >= 0]].tolist() for row in order]

    batches = [[sample for own in parts for sample in own] for parts in zip(*on_workers(workers, slices), strict=True)]
    in_order = np.argsort(places).tolist()
    assert batches == [in_order[start : start + batch_size] for start in range(0, count, batch_size)]

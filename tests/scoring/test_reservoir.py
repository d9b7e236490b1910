"""The samples on which importance is measured are a fair choice, however the data is cut into blocks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from psgpu.data.samples import Samples
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.scoring.importance.reservoir import Reservoir


def drawn(bag_sizes, block_size, *limits):
    """A sample's origin, its one number and all its keys are its position."""
    positions = np.arange(len(bag_sizes))
    keys = Ragged(np.repeat(positions, bag_sizes).astype(np.uint64), offsets_of(bag_sizes))
    samples = Samples(positions[:, None].astype(np.float32), positions, np.array(bag_sizes, np.uint16)[:, None], keys)
    reservoir = Reservoir(*limits)
    for start in range(0, len(samples), block_size):
        block = samples[start : start + block_size]
        reservoir.offer(block, np.arange(len(block)))
    assert reservoir.offered == len(samples)
    return reservoir.drawn()


@given(
    bag_sizes=st.lists(st.integers(0, 30), min_size=2, max_size=200),
    block_size=st.integers(1, 20),
    most_samples=st.integers(2, 50),
    most_items=st.integers(1, 1000),
)
def test_the_choice_keeps_its_limits_and_does_not_depend_on_the_blocks(bag_sizes, block_size, most_samples, most_items):
    chosen = drawn(bag_sizes, block_size, most_samples, most_items)
    assert chosen.origin.tolist() == drawn(bag_sizes, len(bag_sizes), most_samples, most_items).origin.tolist()
    assert 2 <= len(set(chosen.origin)) == len(chosen) <= most_samples
    assert len(chosen) == 2 or len(chosen.keys.data) + 2 * len(chosen) <= most_items
    assert chosen.keys.data.tolist() == [row for row in chosen.origin for _ in range(bag_sizes[row])]


def test_all_parts_of_the_data_have_their_share_and_the_order_is_random():
    chosen = drawn([1] * 100_000, 700, 5000).origin
    assert len(chosen) == 5000
    assert np.abs(np.bincount(chosen // 10_000) - 500).max() < 80  # about four standard deviations
    assert abs(np.corrcoef(chosen[:-1], chosen[1:])[0, 1]) < 0.05

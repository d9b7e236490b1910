import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from psgpu.native.bits import Bits
from psgpu.native.key_index import KeyIndex

numbers = st.lists(st.integers(-1, 400), max_size=60).map(np.int64)


@given(st.integers(0, 200), st.lists(st.tuples(numbers, numbers), max_size=5), st.integers(0, 450), st.integers(0, 90))
def test_bits_hold_what_a_set_holds(count, rounds, start, limit):
    bits = Bits.below(count)
    expected = set(range(count))
    for added, discarded in rounds:
        bits.add(added)
        bits.discard(discarded)
        expected = (expected | set(added.tolist())) - {-1, *discarded.tolist()}
    bits.forget_below(min(expected, default=0))
    assert len(bits) == len(expected)
    assert (np.flatnonzero(bits.copy().has(np.arange(-1, 900))) - 1).tolist() == sorted(expected)
    assert bits.members(start, limit).tolist() == sorted(number for number in expected if number >= start)[:limit]


@given(numbers, numbers)
def test_bits_follow_the_rows_of_an_index(marked, removed):
    index = KeyIndex()
    index.insert(np.arange(401, dtype=np.uint64))
    bits = Bits()
    bits.add(marked)
    bits.follow_removals(401, index.remove(removed.view(np.uint64)))
    assert set(index.keys[bits.members(0, 500)].tolist()) == set(marked.tolist()) - {-1, *removed.tolist()}

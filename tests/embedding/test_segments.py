from itertools import pairwise

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.embedding.cuda.segments import FAN_IN, make_segments

# How often a row occurs. Each power of FAN_IN that it passes takes one more round.
occurrences = st.integers(0, 3 * FAN_IN) | st.sampled_from([FAN_IN, FAN_IN + 1, FAN_IN**2, FAN_IN**2 + 1])


@settings(max_examples=50)
@given(counts=st.lists(occurrences, min_size=1, max_size=10), one_key_each=st.booleans(), seed=st.integers(0, 99))
@example(counts=[0, FAN_IN**3 + 1, *(6000 // row**2 for row in range(1, 60)), 0], one_key_each=False, seed=0)
def test_segments_are_short_and_sum_every_occurrence_once(counts, one_key_each, seed):
    rng = np.random.default_rng(seed)
    distinct = len(counts)
    inverse = rng.permutation(np.repeat(np.arange(distinct, dtype=np.int32), counts))
    bag_values = rng.integers(0, 1000, len(inverse))
    if one_key_each:
        bag_of_occurrence = np.arange(len(inverse))
        offsets = np.empty(0, np.int32)
    else:
        bag_of_occurrence = np.sort(rng.choice(len(bag_values), len(inverse)))
        offsets = np.searchsorted(bag_of_occurrence, np.arange(len(bag_values) + 1)).astype(np.int32)

    sums = []
    for terms, starts in make_segments(distinct, inverse, offsets):
        assert starts.diff().max() <= FAN_IN
        values = [bag_values[term] if term >= 0 else sums[~term] for term in terms.tolist()]
        sums += [sum(values[start:stop]) for start, stop in pairwise(starts.tolist())]
    assert sums[-distinct:] == np.bincount(inverse, bag_values[bag_of_occurrence], minlength=distinct).tolist()

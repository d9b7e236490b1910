import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from psgpu.native.permutation import permutation


@given(size=st.integers(0, 70) | st.integers(0, 100_000), seed=st.lists(st.integers(0, 2**63 - 1), max_size=3))
@example(size=2**20 + 1, seed=[0, 1, 0])
def test_it_is_numpys_permutation(size, seed):
    np.testing.assert_array_equal(permutation(size, seed), np.random.default_rng(seed).permutation(size))

"""Hypothesis strategies for what dumps hold."""

import numpy as np
from hypothesis import strategies as st

from tests.making import EDGE_KEYS

KEYS = st.sampled_from(EDGE_KEYS) | st.integers(0, 2**64 - 1) | st.integers(0, 19).map(lambda power: 10**power)
_ANY_BITS = st.integers(0, 2**32 - 1).map(lambda bits: np.uint32(bits).view(np.float32))
FLOATS = st.floats(width=32) | st.floats(-10, 10, width=32) | _ANY_BITS


@st.composite
def float_matrices(draw, rows=None, least_width=0):
    """Float32 [rows, width], with NaN, infinities and subnormal numbers."""
    if rows is None:
        rows = draw(st.integers(0, 3))
    width = draw(st.integers(least_width, 4))
    values = draw(st.lists(FLOATS, min_size=rows * width, max_size=rows * width))
    return np.array(values, np.float32).reshape(rows, width)


@st.composite
def mutated(draw, originals, insertions):
    """One of the byte strings or texts, with up to four short stretches replaced by one of the insertions."""
    data = draw(originals)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.sampled_from(range(len(data) + 1)))  # st.integers would favour the first positions
        stop = start + draw(st.integers(0, 3))
        data = data[:start] + draw(insertions) + data[stop:]
    return data

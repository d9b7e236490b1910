"""Hypothesis strategies for stored rows, and for damage to valid bytes."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from psgpu.table.layout import StoredRows

KEYS = st.integers(0, 2**64 - 1) | st.sampled_from([0, 2**53 + 1, 2**63, 2**64 - 1])
FLOAT32 = st.floats(width=32, allow_nan=False, allow_infinity=False)


@st.composite
def stored_rows(draw, layout, min_size=0):
    """Rows of distinct keys with any finite numbers, some with embedx and some without."""
    keys = draw(st.lists(KEYS, min_size=min_size, max_size=6, unique=True))
    rows = draw(arrays(np.float32, (len(keys), layout.words), elements=FLOAT32))
    layout.counts(rows)[:] = draw(arrays(np.float32, (len(keys), 2), elements=FLOAT32))
    has_embedx = draw(arrays(bool, len(keys)))
    if layout.embedx_dim == 0:
        has_embedx[:] = False
    elif layout.embed_dim == 0:  # a plain vector exists from the start
        has_embedx[:] = True
    rows[:, layout.has_embedx] = has_embedx
    rows[~has_embedx, layout.embedx : layout.embed_state] = 0
    rows[~has_embedx, layout.embedx_state : layout.end] = 0
    rows[:, layout.end :] = 0
    history = draw(arrays(np.float32, (len(keys), 2), elements=FLOAT32))
    return StoredRows(np.array(keys, np.uint64), rows, history)


@st.composite
def mutated(draw, data, insertions=()):
    """The bytes after one to three edits. Beside arbitrary bytes, an edit may put in one of `insertions`."""
    pieces = st.binary(min_size=1, max_size=4)
    if insertions:
        pieces |= st.sampled_from(insertions)
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.sampled_from(range(len(data) + 1)))  # st.integers would favour the first bytes
        before, after = data[:place], data[place:]
        edit = draw(st.sampled_from(["flip", "overwrite", "insert", "delete", "cut"]))
        if edit == "flip" and after:
            bit = 1 << draw(st.integers(0, 7))
            data = before + bytes([after[0] ^ bit]) + after[1:]
        elif edit == "overwrite":
            piece = draw(pieces)
            data = before + piece + after[len(piece) :]
        elif edit == "insert":
            data = before + draw(pieces) + after
        elif edit == "delete":
            data = before + after[draw(st.integers(1, 8)) :]
        elif edit == "cut":
            data = before
    return data

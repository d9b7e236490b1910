"""fp16 and int8 embedx against NumPy, and a table that holds them against a dict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from psgpu.table.layout import FP16, INT8, Layout, StoredRows
from psgpu.table.quantization import codes_of, decode_rows, encode_rows, scales_of
from psgpu.table.sparse_table import Table
from psgpu.table.store.memory_store import MemoryStore
from tests.making import table_config

LARGEST = np.finfo(np.float32).max
ANY_ROWS = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=70),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
)


def rounded(precision, weights):
    return decode_rows(precision, encode_rows(precision, weights), weights.shape[1])


@pytest.mark.parametrize("dim", [3, 11])
def test_fp16_rounds_as_numpy_does_at_every_half_float_and_between_any_two(dim):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    sizes = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, LARGEST), np.float32([1e-45])])
    weights = np.stack([np.roll(sizes, i) * (-1) ** i for i in range(dim)], axis=1)
    expected = weights.astype(np.float16)
    assert codes_of(FP16, encode_rows(FP16, weights), dim).tobytes() == expected.tobytes()
    assert rounded(FP16, weights).tobytes() == expected.astype(np.float32).tobytes()


@given(ANY_ROWS)
def test_int8_is_within_half_a_step_of_any_weights(weights):
    steps = np.abs(weights).max(axis=1, keepdims=True).astype(np.float64) / 127
    errors = np.abs(rounded(INT8, weights).astype(np.float64) - weights)
    assert (errors <= 0.5001 * steps + 1.5e-36).all()


def test_int8_gives_the_largest_weight_the_largest_code():
    weights = np.float32([[0.5, -127, 1.5, 2.6, 0], [0, 0, 0, 0, 0], [1e-37, 0, -1e-45, 0, 0], [LARGEST, 1, 0, 0, 0]])
    words = encode_rows(INT8, weights)
    assert codes_of(INT8, words, 5).tolist() == [[0, -127, 2, 3, 0], [0] * 5, [0] * 5, [127, 0, 0, 0, 0]]
    assert scales_of(words)[:3].tolist() == [1, 0, 0]
    assert np.isfinite(decode_rows(INT8, words, 5)).all()


@pytest.mark.parametrize("precision", [FP16, INT8])
@given(weights=ANY_ROWS)
def test_rounding_again_changes_nothing(precision, weights):
    assert encode_rows(precision, rounded(precision, weights)).tobytes() == encode_rows(precision, weights).tobytes()


def test_int8_keeps_its_scale_when_rounded_again_whatever_the_largest_weight():
    bits = np.random.default_rng(0).integers(0, 0x7F800000, (1_000_000, 1), dtype=np.uint32)
    weights = bits.view(np.float32) * np.float32([1, -0.3])
    assert encode_rows(INT8, rounded(INT8, weights)).tobytes() == encode_rows(INT8, weights).tobytes()


@pytest.mark.parametrize(("precision", "dim"), [("fp16", 1), ("int8", 7)])
@settings(max_examples=30)
@given(steps=st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 20), unique=True)), max_size=12))
def test_a_serving_table_keeps_the_rows_that_were_restored_and_not_removed(precision, dim, steps):
    config = table_config(dim=dim)
    layout = Layout.of(config, precision)
    table = Table(config, seed=0, store=MemoryStore(layout))
    rng = np.random.default_rng(0)
    expected = {}
    for is_removal, numbers in steps:
        keys = np.array(numbers, np.uint64)
        if is_removal:
            table.store.remove(keys)
            expected = {key: row for key, row in expected.items() if key not in numbers}
            continue
        rows = np.zeros((len(keys), layout.words), np.float32)
        rows[:, : layout.embed_state] = rng.normal(size=(len(keys), layout.embed_state))
        rows[:, layout.has_embedx] = rng.integers(2, size=len(keys))
        embedx = rows[:, layout.embedx : layout.embed_state]
        embedx[:] = rounded(layout.precision, embedx * rows[:, [layout.has_embedx]])
        table.restore(StoredRows(keys, rows, np.zeros((len(keys), 2), np.float32)))
        expected |= dict(zip(numbers, rows.tolist(), strict=True))
    held = {key: row for own in table.batches() for key, row in zip(own.keys.tolist(), own.rows.tolist(), strict=True)}
    assert held == expected
    assert table.store.keys_with_embedx == sum(row[layout.has_embedx] for row in expected.values())

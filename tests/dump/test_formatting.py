"""The text that dumps are written in, against Python's formatting."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.dump.dump_writer import file_count
from psgpu.dump.lines import field_lines
from psgpu.dump.number_format import format_floats, format_keys
from psgpu.native.ragged import Ragged, offsets_of
from tests.dump.strategies import KEYS, float_matrices
from tests.guard_page import guarded_allocations

PREFIXES = st.binary(max_size=12)


@pytest.fixture(scope="module")
def compiled():
    format_floats(b"", np.float32([[1]]))
    format_keys(b"", Ragged(np.uint64([1]), np.array([0, 1])), counted=True)


def texts_of(rows):
    return [rows[i : i + 1].data.tobytes() for i in range(len(rows))]


def python_text(value, decimals):
    if decimals is None or not math.isfinite(value) or abs(value) >= 1e19:
        return f"{value:g}"
    if abs(value) < 1e-8:
        return "0"
    return f"{value:.{decimals}f}"


@settings(max_examples=150)
@given(PREFIXES, float_matrices(), st.none() | st.integers(0, 12))
@example(b"", np.full((3, 40), -1.23457e-38, np.float32), None)  # the longest texts
@example(b"", np.full((3, 40), -9.9e18, np.float32), 12)
@example(b"", np.float32([[0.99999994, -9.9996, 0.5, 1.5, 2.5, 0.0625]]), 3)  # carries and ties
@example(b"", np.float32([[0.5, 1.5, 2.5, -0.25]]), 0)
def test_any_floats_print_like_pythons_within_their_buffer(compiled, prefix, values, decimals):
    with guarded_allocations():
        rows = format_floats(prefix, values, decimals)
    expected = [",".join(python_text(value, decimals) for value in row) for row in values.tolist()]
    assert texts_of(rows) == [prefix + text.encode() for text in expected]


@given(PREFIXES, st.lists(st.lists(KEYS, max_size=12), max_size=5), st.booleans())
@example(b"", [[2**64 - 1] * 100], True)  # the longest texts
@example(b"", [[]] * 100, True)
def test_any_keys_print_like_pythons_within_their_buffer(compiled, prefix, bags, counted):
    keys = Ragged(np.array([key for bag in bags for key in bag], np.uint64), offsets_of([len(bag) for bag in bags]))
    with guarded_allocations():
        rows = format_keys(prefix, keys, counted)
    expected = []
    for bag in bags:
        written = bag or [0]
        count = f"{len(written)}:" if counted else ""
        expected.append(prefix + (count + ",".join(map(str, written))).encode())
    assert texts_of(rows) == expected


def test_a_sweep_of_floats_prints_like_c():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    tens = np.float32([10.0**power * x for power in range(-44, 38) for x in (1, 0.9999995, 0.9999994, 1.000005)])
    ties = np.float32([0, -0.0, np.inf, -np.inf, 1234565, 1234575, 999999.5, 100000.5, 0.5, 12, 1e5])
    values = np.concatenate([bits, tens, ties, rng.random(20_000, np.float32)])
    printed = format_floats(b"", values[None]).data.tobytes().decode().split(",")
    assert printed == [f"{value:g}" for value in values.tolist()]


def test_lines_are_paddles():
    fields = {
        "label": np.float32([[1], [0]]),
        "s1": Ragged(np.uint64([5, 2**64 - 1]), np.array([0, 2, 2])),
        "x": np.float32([[0.123456789, 0], [1e-5, 1234567.5]]),
    }
    text = field_lines(Ragged.of_texts([b"id0", b"id1"]), Ragged.of_texts([b"c0", b"c1"]), fields).tobytes()
    assert text.decode().splitlines() == [
        "id0\tc0\tlabel:1:1\ts1:2:5,18446744073709551615\tx:2:0.123457,0",
        "id1\tc1\tlabel:1:0\ts1:1:0\tx:2:1e-05,1.23457e+06",
    ]


def test_file_counts_are_paddles():
    assert [file_count(16, machine, 3) for machine in range(3)] == [6, 5, 5]
    assert file_count(2, 2, 3) == 1

"""Ragged arrays against lists of lists."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.native.ragged import Ragged, offsets_of
from tests.guard_page import guarded_allocations, guarded_zeros

dtypes = st.sampled_from([np.uint8, np.int32, np.uint64])
one_row = st.lists(st.integers(0, 255), max_size=5)
many_rows = st.lists(one_row, max_size=20)


@pytest.fixture(scope="module", autouse=True)
def compiled():
    ragged_of([[1]], np.uint8)[np.array([0])]


def ragged_of(rows, dtype):
    values = [value for row in rows for value in row]
    data = guarded_zeros(len(values), dtype)
    data[:] = values
    return Ragged(data, offsets_of([len(row) for row in rows]))


def rows_of(ragged):
    assert ragged.offsets[0] == 0
    assert ragged.offsets[-1] == len(ragged.data)
    return [ragged.data[start:stop].tolist() for start, stop in pairwise(ragged.offsets)]


@given(st.lists(one_row, min_size=1, max_size=20), dtypes, st.data())
def test_rows_are_picked_by_number(rows, dtype, data):
    numbers = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=30))
    with guarded_allocations():
        picked = ragged_of(rows, dtype)[np.array(numbers, np.int64)]
    assert picked.data.dtype == dtype
    assert rows_of(picked) == [rows[number] for number in numbers]


@given(many_rows, st.integers(0, 22), st.integers(0, 22))
def test_a_slice_is_that_of_a_list(rows, start, length):
    assert rows_of(ragged_of(rows, np.int32)[start : start + length]) == rows[start : start + length]


@settings(max_examples=50)
@given(st.lists(many_rows, min_size=1, max_size=4), dtypes)
def test_concatenating_puts_the_rows_one_after_another(parts, dtype):
    whole = Ragged.concatenate([ragged_of(rows, dtype) for rows in parts])
    assert rows_of(whole) == [row for rows in parts for row in rows]


@settings(max_examples=50)
@given(st.lists(st.tuples(one_row, one_row, one_row), max_size=20), dtypes)
def test_joining_puts_the_columns_side_by_side(rows, dtype):
    columns = [ragged_of([row[column] for row in rows], dtype) for column in range(3)]
    with guarded_allocations():
        joined = Ragged.join(columns)
    assert rows_of(joined) == [first + second + third for first, second, third in rows]


@given(st.lists(st.binary(max_size=5), max_size=5), st.binary(max_size=5), st.integers(0, 5))
def test_texts_become_rows_of_bytes(texts, text, count):
    assert rows_of(Ragged.of_texts(texts)) == [list(each) for each in texts]
    assert rows_of(Ragged.repeated(text, count)) == [list(text)] * count

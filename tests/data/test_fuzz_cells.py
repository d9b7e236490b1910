"""The hash and the converters of a table's cells against a plain reading, with guard pages behind input and output."""

import math

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.data.formats.cells.cell_arrays import keys_of, numbers_of
from psgpu.data.formats.cells.cell_kernels import BAD, GOOD, MISSING
from psgpu.data.key_hash import hash_texts
from psgpu.native.ragged import Ragged, offsets_of
from tests.data import plain_reading
from tests.data.fuzzing import categories, damaged, guarded, key_texts, noise, number_texts
from tests.guard_page import guarded_text

_WORDS = st.sampled_from([b"", b" ", b"NA", b"n/a", b"#N/A", b"NaN", b"null", b"None", b"\\N", b"TRUE", b"false"])
_AROUND_THE_LONGEST = st.integers(395, 420).map(lambda length: b"7".zfill(length))


def columns_of_cells(valid):
    return st.lists(st.none() | valid | damaged(valid) | noise | _AROUND_THE_LONGEST, min_size=1, max_size=6)


def guarded_column(cells):
    """A binary array whose data ends at a guard page. It is a slice, so it does not begin where its buffers do."""
    whole = pa.array([b"before", *cells], pa.binary())
    validity, offsets, _ = whole.buffers()
    data = guarded_text(b"before" + b"".join(cell or b"" for cell in cells))
    return pa.Array.from_buffers(pa.binary(), len(whole), [validity, offsets, pa.py_buffer(data)]).slice(1)


def listed(cells):
    """Each value, with None for a missing one and "bad" for a bad one."""
    found = []
    for value, state in zip(cells.values.tolist(), cells.states.tolist(), strict=True):
        assert state in (MISSING, GOOD, BAD)
        if state == BAD:
            found.append("bad")
        elif state == MISSING or math.isnan(value):
            found.append(None)
        else:
            found.append(value)
    return found


def plainly(read_cell, cell):
    try:
        value = read_cell(cell or b"")
    except ValueError:
        return "bad"
    return None if value is None or math.isnan(value) else value


@settings(max_examples=50)
@given(st.lists(st.binary(max_size=200), max_size=4))
@example([bytes(range(200, 200 - length, -1)) for length in range(130)])
def test_xxh64_matches_the_library_and_reads_no_byte_too_many(texts):
    for text in texts:
        alone = Ragged(guarded_text(text), offsets_of([len(text)]))
        assert guarded(hash_texts, alone).tolist() == [xxhash.xxh64_intdigest(text)]
    assert hash_texts(Ragged.of_texts(texts)).tolist() == [xxhash.xxh64_intdigest(text) for text in texts]


@settings(max_examples=50)
@given(columns_of_cells(number_texts | _WORDS))
def test_a_cell_is_its_number_or_missing_or_bad(cells):
    found = guarded(numbers_of, guarded_column(cells))
    assert listed(found) == [plainly(plain_reading.cell_number, cell) for cell in cells]
    assert np.isnan(found.values[found.states == MISSING]).all()


@settings(max_examples=50)
@given(columns_of_cells(st.tuples(key_texts, st.sampled_from([b"", b".", b".00", b".01"])).map(b"".join)))
def test_a_raw_cell_is_its_key_or_missing_or_bad(cells):
    found = guarded(lambda: keys_of(guarded_column(cells), "c", raw=True))
    assert listed(found) == [plainly(lambda cell: plain_reading.cell_key("c", cell, raw=True), cell) for cell in cells]


@settings(max_examples=50)
@given(columns_of_cells(categories))
def test_a_cell_is_hashed_in_its_standard_spelling(cells):
    for cell in cells:  # one at a time, so that each ends at the guard page
        found = guarded(keys_of, guarded_column([cell]), "c")
        assert listed(found) == [plain_reading.cell_key("c", cell or b"", raw=False)]


@settings(max_examples=50)
@given(st.sampled_from([np.int8, np.uint32, np.int64, np.uint64]), st.data())
def test_an_integer_is_hashed_as_its_decimal_text(dtype, data):
    limits = np.iinfo(dtype)
    integers = st.integers(limits.min, limits.max) | st.sampled_from([limits.min, limits.max])
    values = data.draw(st.lists(integers, min_size=1, max_size=20)) * 3  # the kernel takes 16 at a time
    buffer = pa.py_buffer(guarded_text(np.array(values, dtype).tobytes()))
    column = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(values), [None, buffer])
    assert listed(guarded(keys_of, column, "c")) == [plain_reading.hashed_key("c", b"%d" % value) for value in values]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "bool"])
def test_a_typed_number_is_rounded_as_arrow_rounds_it(dtype):
    rng = np.random.default_rng(0)
    values = rng.random(2000) < 0.5 if dtype == "bool" else np.frombuffer(rng.bytes(16_000), dtype)
    column = pa.array(values, mask=rng.random(len(values)) < 0.2).slice(3)
    rounded = column.cast(pa.float32(), safe=False).to_pylist()
    expected = [None if x is None or math.isnan(x) else "bad" if math.isinf(x) else x for x in rounded]
    assert listed(guarded(numbers_of, column)) == expected

"""Fuzzing the parser of dumps, with a guard page behind its input and its output."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError, read_dump
from psgpu.data.text_blocks import BadLine
from psgpu.dump.block_parser import parse_block
from psgpu.dump.dump_block import ABSENT
from psgpu.native.number_text import PADDING
from tests.dump.plain_reading import read_plainly
from tests.dump.strategies import mutated
from tests.guard_page import guarded_allocations, guarded_text

NAMED_LINES = [
    b"id\tc\tk:2:5,77\tp:1:0.5\n",
    b"id\t\tp:3:-1.5e-07,nan,-inf\tk:2:18446744073709551615,12345678\r\n",
    b"(\tc:1:2\tk:0:\ta.b:c:1:unsupported type\n",
    b"id\tc\tk:25,77\tp:2:1:2\t\n",
    b"id\tk:10:0,1,2,3,4,5,6,7,8,9\n",
    b"(0,1,w)1,2.5\n",
    b"(3,w):1:2\r\n",
    b"\n",
]
VALUE_LINES = [b"1 2.5\t7\n", b"\t18446744073709551615 0\r\n", b"nan -1e-05\t\n", b"(0,1,w)1,2\n", b"\r\n"]
INSERTIONS = st.sampled_from([b"", b"9" * 20, *(bytes([byte]) for byte in b"\n\r\t :,()019-+.eu\xff\x01")])


def dumps_of(lines):
    """Valid dumps, mutated ones, soups of the bytes that matter, and arbitrary bytes."""
    valid = st.lists(st.sampled_from(lines), min_size=1, max_size=4).map(b"".join)
    soups = st.lists(INSERTIONS, max_size=20).map(b"".join)
    return st.one_of(valid, mutated(valid, INSERTIONS), mutated(valid, INSERTIONS | st.binary()), soups, st.binary())


def values_of(column, row):
    span = slice(column.offsets[row], column.offsets[row + 1])
    return zip(column.values[span].tolist(), column.exact[span].tolist(), strict=True)


def bytes_of(texts, row):
    return None if texts is None else texts[row : row + 1].data.tobytes()


def close_to(numbers):
    return pytest.approx(numbers, rel=1e-15, abs=0, nan_ok=True)


def assert_block_holds(block, reading):
    assert block.lines.tolist() == [line for line, *_ in reading.instances]
    for row, (_, id_, content, fields) in enumerate(reading.instances):
        assert (bytes_of(block.ids, row), bytes_of(block.content, row)) == (id_, content)
        assert {name for name, column in block.fields.items() if column.counts[row] != ABSENT} == fields.keys()
        for name, numbers in fields.items():
            for number, (value, exact) in zip(numbers, values_of(block.fields[name], row), strict=True):
                assert value == close_to(float(number))
                assert exact == number or isinstance(number, float)
    for name, column in block.fields.items():
        numbers = [number for *_, fields in reading.instances for number in fields.get(name, [])]
        assert column.whole == all(isinstance(number, int) for number in numbers)
    parameters = [(name, batch, values.tolist()) for name, batch, values in block.parameters]
    assert parameters == [(name, batch, close_to(values)) for name, batch, values in reading.parameters]


def assert_parses_as_plain_reading(data, content, value_names=()):
    text = data if data.endswith(b"\n") else data + b"\n"
    reading = read_plainly(text, content, value_names)
    try:
        with guarded_allocations():
            block = parse_block(guarded_text(text, PADDING), content, None, value_names)
    except BadLine as bad:
        assert 1 <= bad.line <= text.count(b"\n")
        assert reading.ambiguous or bad.line in reading.bad_lines
        return
    if not reading.ambiguous:
        assert not reading.bad_lines
        assert_block_holds(block, reading)


@pytest.fixture(scope="module")
def compiled():
    parse_block(guarded_text(NAMED_LINES[0], PADDING), True, None)


@settings(max_examples=500)
@given(dumps_of(NAMED_LINES), st.booleans())
@example(b"id\tk:99999999999999:1\n", False)  # a count must not size an array unchecked
@example(b"id\tk:1:1844u744073709551615\n", False)  # the "u" is where that of "unsupported type" would be
def test_any_text_gives_its_plain_reading_or_names_a_bad_line(compiled, data, content):
    assert_parses_as_plain_reading(data, content)


@settings(max_examples=150)
@given(dumps_of(VALUE_LINES), st.sampled_from([["a", "b"], ["a"]]))
def test_any_text_of_values_gives_its_plain_reading_or_names_a_bad_line(compiled, data, names):
    assert_parses_as_plain_reading(data, content=False, value_names=names)


@settings(max_examples=300)
@given(dumps_of(NAMED_LINES))
def test_any_file_gives_a_sound_table_or_an_error_that_names_it(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged-dump"
    path.write_bytes(data)
    try:
        table = read_dump(path)
    except InputError as error:
        assert re.match(rf"{re.escape(str(path))}(:\d+)?: ", str(error))
        return
    table.validate(full=True)
    if data.isascii() and b"\n" in data:  # other files may be taken for UTF-16, or for lines that end in a return
        whole_lines = data.split(b"\n")[:-1]
        ids = [line.split(b"\t")[0].decode() for line in whole_lines if b"\t" in line]
        assert table.to_pydict().get("ins_id", []) == ids

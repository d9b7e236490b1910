"""CSV and TSV against the csv module, and columns of lists, with guard pages behind the text and the buffers."""

import csv
import io
import re

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.config.slot import Slot
from psgpu.data.dialect import Dialect, Mark
from psgpu.data.formats.cells.number_forms import read_number
from psgpu.data.formats.tables.delimited import parse_rows
from psgpu.data.formats.tables.table_block import TableBlock
from psgpu.data.formats.tables.tabular import Tabular
from psgpu.data.text_blocks import BadLine
from psgpu.native.number_text import PADDING
from psgpu.system.decoding import is_utf8
from tests.data import plain_reading
from tests.data.fuzzing import (
    by_line,
    categories,
    columns_of,
    damaged,
    ending_in_newline,
    guarded,
    key_texts,
    label_texts,
    noise,
    number_texts,
)
from tests.guard_page import guarded_text

NAMES = ("label", "x", "c", "k")
FORMAT = Tabular("csv", tuple(Slot(name, holds_keys=name in "ck", width=1) for name in NAMES))
COLUMNS = columns_of(FORMAT, raw_keys="k", dense_transform="none", coerce=())
ANY_NUMBER_OF_BAD_LINES = 10**6

delimiters = st.sampled_from(",\t;")
_awkward_texts = st.text('ab ,"\n;\té', max_size=8).map(str.encode)
_nothing = st.just(b"")
_rows = st.tuples(label_texts, number_texts | _nothing, categories | _awkward_texts, key_texts | _nothing)


@st.composite
def valid_texts(draw, delimiter):
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=delimiter,
        lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    for row in draw(st.lists(_rows, min_size=1, max_size=4)):
        writer.writerow(cell.decode() for cell in row)
        text.write(draw(st.sampled_from(["", "", "", "\n", delimiter * 3 + "\n"])))
    return text.getvalue().encode()


def records_of(text, delimiter):
    """The cells of each record that is not blank, under the number of its first line."""
    # The csv module would end a record at a stray carriage return, so a character that no byte gives stands in for it.
    decoded = re.sub(r"\r(?!\n)", "\u0100", text.decode("latin-1"))
    lines = [line + "\n" for line in decoded.split("\n")[:-1]]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = {}
    first = 0
    for cells in reader:
        if lines[first].strip(plain_reading.WHITE_SPACE.decode() + "\u0100" + delimiter):
            records[first + 1] = [cell.replace("\u0100", "\r").encode("latin-1") for cell in cells]
        first = reader.line_num
    return records


def plainly(cells):
    """Damage may make a number such as 5- or a label such as n. test_written_numbers.py tests those by themselves."""

    def number(cell):
        value = read_number(cell.strip(plain_reading.WHITE_SPACE).decode(errors="replace"), Mark.UNKNOWN)
        return cell if value is None else repr(value).encode()

    words = {b"y": b"1", b"t": b"1", b"n": b"0", b"f": b"0"}
    label, *others = cells
    return [number(words.get(label.strip().lower(), label)), *map(number, others[:1]), *others[1:]]


def parse(text, delimiter):
    dialect = Dialect(names=NAMES, delimiter=delimiter, trusts_quotes=True)
    rows = parse_rows(guarded_text(text, PADDING), dialect, places=range(len(NAMES)), may_continue=False)
    return FORMAT.parser(COLUMNS, ANY_NUMBER_OF_BAD_LINES).convert(rows, "test")


def check(text, delimiter):
    """Assert that the parser and the plain reading agree, and return the numbers of the bad lines."""
    try:
        parsed = guarded(parse, text, delimiter)
    except BadLine as fault:  # after this one, nothing can be read
        line = text.split(b"\n")[fault.line - 1]
        if "quote" in str(fault):
            assert b'"' in line
        elif "UTF-8" in str(fault):
            assert not is_utf8(line)
        else:
            assert b"\r" in line
        return [fault.line]

    samples = {}
    bad = []
    for number, cells in records_of(text, delimiter).items():
        try:
            samples[number] = plain_reading.finished(plain_reading.table_row(NAMES, COLUMNS, plainly(cells)), COLUMNS)
        except ValueError:
            bad.append(number)
    assert by_line(parsed.samples) == samples
    assert [fault.line for fault in parsed.bad] == bad
    assert parsed.lines == text.count(b"\n")
    return bad


@settings(max_examples=60)
@given(delimiters, st.data())
def test_valid_records_give_what_was_written(delimiter, data):
    assert check(data.draw(valid_texts(delimiter)), delimiter) == []


@settings(max_examples=200)
@given(delimiters, st.data())
def test_damaged_or_arbitrary_text_is_read_plainly_or_named_as_bad(delimiter, data):
    check(ending_in_newline(data.draw(damaged(valid_texts(delimiter)) | noise)), delimiter)


def test_an_empty_row_may_have_spaces():
    assert check(b"1,2,a,3\n , , , \n", ",") == []


def test_a_blank_line_does_not_hide_a_stray_carriage_return():
    assert check(b"1,2,a,3\r0,4,b,5\n\n", ",") == [1]


_lists = st.none() | st.lists(st.none() | st.sampled_from([b"", b"5", b"-1", b"a"]), max_size=4)


@settings(max_examples=60)
@given(st.lists(st.tuples(_lists, _lists), min_size=1, max_size=6))
def test_each_item_of_a_list_is_a_key_of_its_own_row(rows):
    samples = {}
    for number, (hashed, raw) in enumerate(rows, 1):
        if b"a" not in (raw or []):
            hashed_keys = [plain_reading.hashed_key("c", item) for item in hashed or [] if item]
            samples[number] = [hashed_keys, [plain_reading.raw_key(item) for item in raw or [] if item]]

    hashed, raw = (pa.array(column, pa.list_(pa.binary())) for column in zip(*rows, strict=True))
    table = pa.table({"label": [1] * len(rows), "x": [0] * len(rows), "c": hashed, "k": raw})
    block = TableBlock(table, origin=np.arange(1, len(rows) + 1), lines=len(rows), bad=[], size=0)
    parsed = guarded(FORMAT.parser(COLUMNS, ANY_NUMBER_OF_BAD_LINES).convert, block, "test")
    assert {number: sample["keys"] for number, sample in by_line(parsed.samples).items()} == samples
    assert [fault.line for fault in parsed.bad] == [line for line in range(1, len(rows) + 1) if line not in samples]

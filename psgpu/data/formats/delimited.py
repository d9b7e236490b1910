"""CSV and TSV as people save them, to Arrow tables of text.

Arrow splits the cells, but does not say from which line a row came. Where each line of a block is one row, that is
plain. Otherwise a kernel first finds the records, and Arrow gets those with the right number of cells.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from psgpu.data.formats.delimited_header import DECIMAL_COMMA_NUMBER, Header, is_utf8, not_utf8
from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import MAX_LINE_BYTES, BadLine, Text, after_lines, count_lines, read_blocks
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import NEWLINE, RETURN, SPACE
from psgpu.native.ragged import Ragged

_QUOTE = ord('"')
_RECORD_FIELDS = 4
_START, _LENGTH, _LINE, _CELLS = range(_RECORD_FIELDS)  # what _find_records notes of a record


class TableBlock(NamedTuple):
    """One block of a table, with its cells not yet converted. Lines count from 1 within the block."""

    table: pa.Table
    origin: NDArray[np.int64]  # [rows]: the line on which each row begins
    lines: int  # with the blank and the bad ones
    bad: list[BadLine]  # the lines left out, in order
    size: int  # in bytes
    decimal_comma: bool = False


def read_delimited(
    file: DataFile, header: Header, places: Collection[int], start: int, stop: int | None
) -> Iterator[TableBlock]:
    """Read a byte range as one block, or without `stop` the whole file.

    The tables have the columns at the positions `places`, as strings, named by their position.
    """
    header_lines = header.lines if start == 0 else 0
    unfinished = np.empty(0, np.uint8)  # a record whose quoted cell goes on in the next block
    for block in read_blocks(file, start, stop):
        text = np.concatenate([unfinished, block]) if len(unfinished) else block[after_lines(block, header_lines) :]
        may_continue = stop is None and len(text) < MAX_LINE_BYTES
        try:
            rows = parse_rows(text, header, places, may_continue)
        except BadLine as fault:
            raise _moved_down(fault, header_lines) from None
        unfinished = text[rows.size :].copy()
        yield rows._replace(
            origin=rows.origin + header_lines,
            lines=rows.lines + header_lines,
            bad=[_moved_down(fault, header_lines) for fault in rows.bad],
            size=len(block),
        )
        header_lines = 0
    if len(unfinished):
        yield parse_rows(unfinished, header, places, may_continue=False)


def parse_rows(text: Text, header: Header, places: Collection[int], may_continue: bool) -> TableBlock:
    """Parse whole lines. If the text `may_continue`, a last record with an open quote is left out of the size."""
    lines = count_lines(text)
    if _each_line_is_a_row(text, ord(header.delimiter)):
        table = _split_cells(text, header, places)
        if table is not None and len(table) == lines:
            origin = np.arange(1, lines + 1)
            return TableBlock(table, origin, lines=lines, bad=[], size=len(text), decimal_comma=header.decimal_comma)

    records = np.empty((lines + 1, _RECORD_FIELDS), np.int64)
    cleaned = np.empty(len(text), np.uint8)
    count, whole_bytes, whole_lines = _find_records(text, ord(header.delimiter), records, cleaned)
    if whole_bytes < len(text) and not may_continue:
        raise BadLine(
            whole_lines + 1,
            "a quote opens here and does not close. If cells hold line breaks, quote the header too, "
            "or compress the file, so that it is read in one piece.",
        )
    records = records[:count]
    fits = records[:, _CELLS] == len(header.names)
    bad = [
        BadLine(record[_LINE], f"the line has {record[_CELLS]} cells, and the header has {len(header.names)}")
        for record in records[~fits].tolist()
    ]
    starts = records[fits, _START]
    fitting = Ragged(cleaned, np.array([0, len(cleaned)])).spans(starts, records[fits, _LENGTH])
    table = _split_cells(fitting.data, header, places)
    if table is None or len(table) != len(starts):
        raise _find_what_arrow_refused(text.tobytes())
    origin = records[fits, _LINE]
    return TableBlock(table, origin, lines=whole_lines, bad=bad, size=whole_bytes, decimal_comma=header.decimal_comma)


def with_decimal_points(column: pa.Array, numeric: bool) -> pa.Array:
    """Return a column of a file that has decimal commas, with points in their place.

    A point that a `numeric` column has already might group thousands. It becomes "?", so that its cell is refused.
    """
    import pyarrow.compute as pc  # slow to import

    if numeric:
        column = pc.replace_substring(column, ".", "?")
    return pc.replace_substring_regex(column, DECIMAL_COMMA_NUMBER, r"\1.\2")


def _moved_down(fault: BadLine, lines: int) -> BadLine:
    return BadLine(fault.line + lines, str(fault))


def _split_cells(text: Text, header: Header, places: Collection[int]) -> pa.Table | None:
    """Have Arrow read the text. Return None if it refuses."""
    types = {str(place): pa.string() for place in places}
    if not len(text):
        return pa.table({name: pa.nulls(0, kind) for name, kind in types.items()})
    names = [str(place) for place in range(len(header.names))]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
        )
    except pa.ArrowInvalid:
        return None


def _find_what_arrow_refused(data: bytes) -> BadLine:
    """Return the fault in a text whose records all have the right number of cells."""
    for number, line in enumerate(data.split(b"\n"), 1):
        if not is_utf8(line):
            return not_utf8(number)
    # To Arrow a carriage return ends a row.
    stray = re.search(rb"\r[^\r\n]", data)
    position = stray.start() if stray else 0
    return BadLine(data.count(b"\n", 0, position) + 1, "the line has a stray carriage return")


@kernel
def _each_line_is_a_row(block: Text, delimiter: int) -> bool:
    """Whether the block has no quote, no carriage return within a line, and no line of only spaces and delimiters.

    The first loop combines its comparisons as bits, without a branch, so it vectorises. The second is slower, and is
    needed only if some line begins as a blank one would.
    """
    if len(block) == 0:
        return True
    text = at(block, 0)
    separator = np.uint8(delimiter)  # as a byte, so that the vectors are not widened
    has_quote_or_return = False
    may_have_blank = (text[0] <= SPACE) | (text[0] == separator)
    for i in range(len(block) - 1):  # the last byte is a newline
        byte = text[i]
        following = text[i + 1]
        has_quote_or_return |= (byte == _QUOTE) | ((byte == RETURN) & (following != NEWLINE))
        may_have_blank |= (byte == NEWLINE) & ((following <= SPACE) | (following == separator))
    if has_quote_or_return:
        return False
    if may_have_blank:
        for i in range(len(block)):
            if i == 0 or text[i - 1] == NEWLINE:
                end = i
                while text[end] != NEWLINE and (text[end] <= SPACE or text[end] == separator):
                    end += 1
                if text[end] == NEWLINE:
                    return False
    return True


@kernel
def _find_records(text: Text, delimiter: int, records: NDArray[np.int64], cleaned: Text) -> tuple[int, int, int]:
    """Copy the text to `cleaned` without the spaces before its cells, which would hide a quote from Arrow.

    Each record that is not blank gets a row of `records`: its start and length in `cleaned`, its first line, and its
    number of cells. Returns the number of those rows, and the bytes and the lines of `text` that whole records take.

    Delimiters come too irregularly for a branch to be predicted, so comparisons are added and combined as bits.
    """
    count = whole_bytes = whole_lines = 0
    lines = written = record_start = 0
    cells = 1
    is_blank = True  # the record so far
    at_cell_start = True
    in_quotes = False
    after_closing_quote = False  # a quote here is the second of a doubled one, and the quoted text goes on
    for i in range(len(text)):
        byte = text[i]
        lines += byte == NEWLINE
        if at_cell_start and byte == SPACE:
            continue
        cleaned[written] = byte
        written += 1
        if in_quotes:
            in_quotes = byte != _QUOTE
            after_closing_quote = byte == _QUOTE
            continue
        in_quotes = byte == _QUOTE and (at_cell_start or after_closing_quote)
        after_closing_quote = False
        at_cell_start = (byte == delimiter) | (byte == NEWLINE)
        cells += byte == delimiter
        is_blank &= byte <= SPACE or byte == delimiter
        if byte == NEWLINE:
            if not is_blank:
                records[count, _START] = record_start
                records[count, _LENGTH] = written - record_start
                records[count, _LINE] = whole_lines + 1
                records[count, _CELLS] = cells
                count += 1
            record_start = written
            whole_bytes = i + 1
            whole_lines = lines
            cells = 1
            is_blank = True
    return count, whole_bytes, whole_lines

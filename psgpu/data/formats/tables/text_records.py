"""Where the records of CSV or TSV text begin and end under one reading of its quotes."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.dialect import Quoting
from psgpu.data.text_blocks import Text, count_lines
from psgpu.native.jit import at, inline, kernel
from psgpu.native.number_text import NEWLINE, RETURN, SPACE

START, LENGTH, LINE, LINES, CELLS, QUOTED_DELIMITERS = _FIELDS = range(6)  # what is noted of a record
USUAL_QUOTINGS = (Quoting('"', ""), Quoting('"', "\\"), Quoting("", ""))  # the standard's, Spark's and Hive's
LONG_DELIMITER = "\x1f"  # ASCII's unit separator stands in for a delimiter of several bytes

_NO_BYTE = -1
_BACKSLASH = ord("\\")
_NUMBER = re.compile(r"\s*([-+]?\d[\d.,]*|true|false|yes|no)\s*", re.IGNORECASE)
_MAX_COMPARED_LINES = 100


class Records(NamedTuple):
    cleaned: Text  # the text as Arrow must get it
    found: NDArray[np.int64]  # [records, fields], without the blank ones. START and LENGTH are in `cleaned`
    whole_bytes: int  # of the text, up to a last record that does not end
    whole_lines: int
    quoted_cells: int
    odd_quotes: int  # that no writer of this quoting leaves: with text right after a closing one, or after a backslash


class Join(NamedTuple):
    """Lines that one reading makes one record of, and another several rows."""

    first_line: int
    last_line: int
    rival: Quoting


def single_byte(delimiter: str) -> str:
    """Return what stands for the delimiter in the text that `with_single_byte` gives."""
    return delimiter if len(delimiter.encode()) == 1 else LONG_DELIMITER


def with_single_byte(text: Text, delimiter: str) -> Text:
    if single_byte(delimiter) == delimiter:
        return text
    return np.frombuffer(bytearray(text).replace(delimiter.encode(), LONG_DELIMITER.encode()), np.uint8)


def find_records(text: Text, delimiter: str, quoting: Quoting) -> Records:
    """`text` is whole lines, and the delimiter one byte."""
    found = np.empty((count_lines(text) + 1, len(_FIELDS)), np.int64)
    cleaned = np.empty(len(text) * (2 if quoting.escape else 1), np.uint8)
    quote, escape = map(_byte_of, quoting)
    count, *totals = _find_records(text, ord(delimiter), quote, escape, found, cleaned)
    return Records(cleaned, found[:count], *totals)


def each_line_is_a_row(text: Text, delimiter: str, quoting: Quoting) -> bool:
    """Whether Arrow can be given the text as it is, and then makes a row of each line."""
    quote = ord(quoting.quote or quoting.escape or "\0")
    return _each_line_is_a_row(text, ord(delimiter), quote, ord(quoting.escape or chr(quote)))


def doubtful_joins(
    text: Text, records: Records, delimiter: str, quoting: Quoting, width: int, with_unfinished: bool
) -> list[Join]:
    """Find the records of several lines whose lines another quoting reads as `width` cells."""
    found = records.found
    has_room_for_two_rows = found[:, CELLS] - 1 + found[:, QUOTED_DELIMITERS] >= 2 * (width - 1)
    spans = found[(found[:, LINES] > 1) & has_room_for_two_rows][:, [LINE, LINES]]
    if with_unfinished and records.whole_bytes < len(text):
        spans = np.vstack([spans, [records.whole_lines + 1, count_lines(text) - records.whole_lines]])
    if not len(spans):
        return []
    line_ends = np.zeros(count_lines(text) + 1, np.int64)
    full_lines_before = np.zeros(len(line_ends), np.int64)
    _survey_lines(text, ord(delimiter), width, line_ends, full_lines_before)
    starts = spans[:, 0] - 1
    stops = starts + spans[:, 1]
    may_be_rows = full_lines_before[stops] - full_lines_before[starts] > 1

    joins = []
    for start, stop in zip(starts[may_be_rows].tolist(), stops[may_be_rows].tolist(), strict=True):
        compared = text[line_ends[start] : line_ends[min(stop, start + _MAX_COMPARED_LINES)]].tobytes()
        lines = [line for line in compared.decode(errors="replace").split("\n") if line.strip()]
        joined = _cells(compared.decode(errors="replace"), delimiter, quoting)
        has_escaped_quote = any('\\"' in line for line in lines)
        for rival in USUAL_QUOTINGS if has_escaped_quote else reversed(USUAL_QUOTINGS):
            if rival != quoting and _are_rows([_cells(line, delimiter, rival) for line in lines], joined, width):
                joins.append(Join(start + 1, stop, rival))
                break
    return joins


def flags_for(quoting: Quoting) -> str:
    """Return the options that ask for a quoting, as one types them in a shell."""
    quote = f"--quote '{quoting.quote}'" if quoting.quote else "--quote none"
    return f"{quote} --escape '{quoting.escape}'" if quoting.escape else quote


def _are_rows(of_lines: Sequence[list[str]], joined: Sequence[str], width: int) -> bool:
    """Whether most lines have the right number of cells, and numbers where the `joined` row has some.

    Lines of prose may have as many commas by chance. They lack those numbers, of which a table's label is one.
    """
    rows = [cells for cells in of_lines if len(cells) == width]
    if len(rows) < 2 or 2 * len(rows) <= len(of_lines):
        return False
    is_numeric = 2 * np.sum([_are_numbers(row) for row in rows], axis=0) > len(rows)
    if len(joined) == width and any(_are_numbers(joined)):
        return bool((is_numeric & _are_numbers(joined)).any())
    is_table_of_text = len(of_lines[0]) == width and not any(_are_numbers(of_lines[0]))
    return bool(is_table_of_text or is_numeric.any())


def _are_numbers(cells: Sequence[str]) -> list[bool]:
    return [_NUMBER.fullmatch(cell) is not None for cell in cells]


def _cells(line: str, delimiter: str, quoting: Quoting) -> list[str]:
    """Return none if the text is no whole record."""
    if not quoting.quote:
        return line.split(delimiter)
    try:
        quote, escape = quoting
        return next(csv.reader([line], delimiter=delimiter, quotechar=quote, escapechar=escape or None, strict=True))
    except csv.Error:
        return []


def _byte_of(character: str) -> int:
    return ord(character) if character else _NO_BYTE


@kernel
def _survey_lines(
    text: Text, delimiter: int, width: int, line_ends: NDArray[np.int64], full_lines_before: NDArray[np.int64]
) -> None:
    """From place 1 on, note where each line ends, and how many so far have enough delimiters for `width` cells."""
    line = delimiters = 0
    for i in range(len(text)):
        delimiters += text[i] == delimiter
        if text[i] == NEWLINE:
            line += 1
            line_ends[line] = i + 1
            full_lines_before[line] = full_lines_before[line - 1] + (delimiters + 1 >= width)
            delimiters = 0


@kernel
def _each_line_is_a_row(block: Text, delimiter: int, quote: int, escape: int) -> bool:
    """Whether the block has no quote, escape, carriage return within a line, or line of only spaces and delimiters.

    The first loop combines its comparisons as bits, without a branch, so it vectorises. The second is slower, and is
    needed only if some line begins as a blank one would.
    """
    if len(block) == 0:
        return True
    text = at(block, 0)
    separator = np.uint8(delimiter)  # as bytes, so that the vectors are not widened
    quote_byte = np.uint8(quote)
    escape_byte = np.uint8(escape)
    has_special = False
    may_have_blank = (text[0] <= SPACE) | (text[0] == separator)
    for i in range(len(block) - 1):  # the last byte is a newline
        byte = text[i]
        following = text[i + 1]
        has_special |= (byte == quote_byte) | (byte == escape_byte) | ((byte == RETURN) & (following != NEWLINE))
        may_have_blank |= (byte == NEWLINE) & ((following <= SPACE) | (following == separator))
    if has_special:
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
def _find_records(
    block: Text, delimiter: int, quote: int, escape: int, records: NDArray[np.int64], out: Text
) -> tuple[int, int, int, int, int]:
    """Fill `records`, and return their number and the last four fields of `Records`.

    The text is copied to `out` without the spaces before its cells, which would hide a quote from Arrow. To Arrow an
    escape is one before any byte, so one that is plain text, as in \\N, is doubled.
    Delimiters come too irregularly for a branch to be predicted, so comparisons are added and combined as bits.
    """
    text = at(block, 0)
    cleaned = at(out, 0)
    skipped = _NO_BYTE if delimiter == SPACE else SPACE
    count = whole_bytes = whole_lines = quoted_cells = odd_quotes = 0
    i = lines = written = record_start = quoted_delimiters = 0
    cells = 1
    is_blank = True  # the record so far
    at_cell_start = True
    while i < len(block):
        byte = text[i]
        i += 1
        if at_cell_start and byte == skipped:
            continue
        cleaned[written] = byte
        written += 1
        if byte == quote and at_cell_start:
            is_open = True
            while is_open and i < len(block):
                byte = text[i]
                cleaned[written] = byte
                i += 1
                written += 1
                lines += byte == NEWLINE
                quoted_delimiters += byte == delimiter
                if (byte == quote) | (byte == escape):  # neither is the last byte, which is a newline
                    is_pair = text[i] == quote or (byte == escape and _is_escaped(text[i], delimiter, escape))
                    is_open = is_pair or byte == escape
                    cleaned[written] = text[i] if is_pair else byte
                    lines += is_pair and text[i] == NEWLINE
                    written += is_open
                    i += is_pair
            is_regular = is_open or text[i] == delimiter or text[i] <= SPACE
            quoted_cells += is_regular
            odd_quotes += not is_regular
            at_cell_start = is_blank = False
        elif byte == escape:
            is_pair = text[i] == quote or _is_escaped(text[i], delimiter, escape)
            cleaned[written] = text[i] if is_pair else byte
            lines += is_pair and text[i] == NEWLINE
            written += 1
            i += is_pair
            at_cell_start = is_blank = False
        elif byte == NEWLINE:
            lines += 1
            if not is_blank:
                records[count, START] = record_start
                records[count, LENGTH] = written - record_start
                records[count, LINE] = whole_lines + 1
                records[count, LINES] = lines - whole_lines
                records[count, CELLS] = cells
                records[count, QUOTED_DELIMITERS] = quoted_delimiters
                count += 1
            record_start = written
            whole_bytes = i
            whole_lines = lines
            cells = 1
            quoted_delimiters = 0
            at_cell_start = is_blank = True
        else:
            if byte == quote:  # it is plain text within a cell, which therefore has a byte before it
                odd_quotes += text[i - 2] == _BACKSLASH
            at_cell_start = byte == delimiter
            cells += at_cell_start
            is_blank &= (byte <= SPACE) | at_cell_start
    return count, whole_bytes, whole_lines, quoted_cells, odd_quotes


@inline
def _is_escaped(byte: int, delimiter: int, escape: int) -> bool:
    """Whether a byte other than the quote is one that an escape before it makes plain text."""
    return byte in (delimiter, escape, NEWLINE)

"""CSV and TSV as people save them, to Arrow tables of text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import MAX_LINE_BYTES, BadLine, Text, after_lines, count_lines, first_text, read_blocks
from psgpu.errors import InputError, listing, nearest
from psgpu.native.jit import kernel
from psgpu.native.number_text import NEWLINE, SPACE
from psgpu.native.ragged import Ragged
from psgpu.schema import plain

_DELIMITERS = ",\t;|"
_TITLE_BYTES = 16_000  # a header begins within a file's first range
_QUOTE = ord('"')
_COMMA_NUMBER = r"^\s*([-+]?\d*),(\d+([eE][-+]?\d+)?)\s*$"


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    lines: int  # up to and with the header
    decimal_comma: bool


class Rows(NamedTuple):
    table: pa.Table
    origin: NDArray[np.int64]  # each row's line in its block, from 1
    lines: int
    bad: list[BadLine]
    size: int
    decimal_comma: bool = False


def read_header(file: DataFile, wanted: Sequence[str]) -> Header:
    """The first line that has one of the wanted columns, and as many cells as the lines after it."""
    lines = first_text(file, 1 << 18).split(b"\n")
    texts, start, named = [line.decode(errors="replace").strip("\r") for line in lines[:1100]], 0, []
    for number, text in enumerate(texts[:100]):
        for delimiter in _DELIMITERS if start < _TITLE_BYTES else "":
            names = tuple(name.strip() for name in next(_split([text], delimiter), []))
            if {*map(plain, names)} & {*map(plain, wanted)}:
                rows = [row for row in _split(texts[number + 1 :], delimiter) if any(row)]
                fits = not rows or Counter(map(len, rows)).most_common(1)[0][0] == len(names)
                named.append((not (fits and len(names) > 1), number, -len(names), names, delimiter, rows))
        start += len(lines[number]) + 1
        if named and not min(named)[0]:
            break
    if not named:
        cells = max((re.split("[,\t;|]", text) for text in texts[:5]), key=len)
        raise InputError(
            f'{file.path}: no header line has the column "{wanted[0]}".{nearest(wanted[0], cells)} '
            "A table needs a header and --label, and MultiSlot text needs --data-feed. It begins: "
            f"{listing(cells, 12)[:200]}"
        )
    _, number, _, names, delimiter, rows = min(named)
    if not _is_utf8(lines[number]):
        raise _not_utf8(number + 1).at(file, 0)
    commas = {match[2] for row in rows for cell in row if "," in cell and (match := re.match(_COMMA_NUMBER, cell))}
    decimal_comma = (
        bool(commas) if delimiter == ";" else delimiter != "," and any(len(digits) != 3 for digits in commas)
    )
    return Header(names, delimiter, number + 1, decimal_comma)


def _split(texts: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    try:
        yield from csv.reader(io.StringIO("\n".join(texts)), delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def _not_utf8(line: int) -> BadLine:
    return BadLine(line, "the text is not UTF-8. Give its --encoding, such as cp1252.")


def with_points(column: pa.Array, numeric: bool) -> pa.Array:
    """Decimal commas become points. In a column of numbers, a point might group thousands, and spoils its cell."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(
        pc.replace_substring(column, ".", "?") if numeric else column, _COMMA_NUMBER, r"\1.\2"
    )


def read_rows(file: DataFile, header: Header, places: Collection[int], start: int, stop: int | None) -> Iterator[Rows]:
    """The columns at `places`, named by their number."""
    skip, carried = 0 if start else header.lines, np.empty(0, np.uint8)
    for block in read_blocks(file, start, stop):
        text = np.concatenate([carried, block]) if len(carried) else block[after_lines(block, skip) :]
        try:
            rows, carried = _parse(text, header, places, more=stop is None and len(text) < MAX_LINE_BYTES)
        except BadLine as fault:
            raise BadLine(fault.line + skip, str(fault)) from None
        bad = [BadLine(fault.line + skip, str(fault)) for fault in rows.bad]
        yield rows._replace(origin=rows.origin + skip, lines=rows.lines + skip, bad=bad, size=len(block))
        skip = 0
    if len(carried):
        yield _parse(carried, header, places, more=False)[0]


def _parse(text: Text, header: Header, places: Collection[int], more: bool) -> tuple[Rows, Text]:
    """Also returns an unfinished last record, if `more` text follows."""
    lines, data = count_lines(text), text.tobytes()
    if (
        b'"' not in data
        and (table := _read(text, header, places))
        and len(table) == lines
        and not _has_blank(data, header)
    ):
        return Rows(table, np.arange(1, lines + 1), lines, [], len(text), header.decimal_comma), text[:0]

    records, copy = np.empty((lines + 1, 4), np.int64), np.empty(len(text), np.uint8)
    count, end, done = _scan(text, ord(header.delimiter), records, copy)
    starts, lengths, origin, cells = records[:count].T.copy()
    good, kept = cells == len(header.names), Ragged(copy, starts[:1])
    bad = [
        BadLine(line, f"the line has {found} cells, and the header has {len(header.names)}")
        for line, found in zip(origin[~good].tolist(), cells[~good].tolist(), strict=True)
    ]
    if end < len(text) and not more:
        raise BadLine(
            done + 1,
            "a quote opens here and does not close. If cells hold line breaks, quote the header too, "
            "or compress the file, so that it is read in one piece.",
        )
    table = _read(kept.spans(starts[good], lengths[good]).data, header, places)
    if table is None or len(table) != good.sum():
        wrong = next((i for i, line in enumerate(data.split(b"\n"), 1) if not _is_utf8(line)), None)
        stray = re.search(rb"\r[^\r\n]", data)
        raise (
            _not_utf8(wrong)
            if wrong
            else BadLine(
                data.count(b"\n", 0, stray.start() if stray else 0) + 1, "the line has a stray carriage return"
            )
        )
    return Rows(table, origin[good], done, bad, end, header.decimal_comma), text[end:].copy()


def _has_blank(data: bytes, header: Header) -> bool:
    """Whether a line may have nothing but delimiters, as spreadsheets write for an empty row."""
    return header.delimiter.encode() * (len(header.names) - 1) in data


def _read(text: Text, header: Header, places: Collection[int]) -> pa.Table | None:
    types = {str(place): pa.string() for place in places}
    if not len(text):
        return pa.table({name: pa.nulls(0, kind) for name, kind in types.items()})
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=[*map(str, range(len(header.names)))]
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
        )
    except pa.ArrowInvalid:
        return None


@kernel
def _scan(text: Text, delimiter: int, records: NDArray[np.int64], out: Text) -> tuple[int, int, int]:
    """Copy the records without the spaces before their cells, and note each one's start, length, line and cells.

    Blank records are left out. Returns the number of records, and the bytes and lines that whole ones take.
    """
    count = end = done = lines = written = start = 0
    cells, blank, fresh, quoted, may_reopen = 1, True, True, False, False
    for i in range(len(text)):
        byte = text[i]
        lines += byte == NEWLINE
        if fresh and byte == SPACE:
            continue
        out[written] = byte
        written += 1
        if quoted:
            quoted, may_reopen = byte != _QUOTE, byte == _QUOTE
            continue
        quoted, may_reopen = byte == _QUOTE and (fresh or may_reopen), False
        fresh = (byte == delimiter) | (byte == NEWLINE)
        cells += byte == delimiter
        blank &= byte <= SPACE or byte == delimiter
        if byte == NEWLINE:
            records[count, 0], records[count, 1], records[count, 2], records[count, 3] = (
                start,
                written - start,
                done + 1,
                cells,
            )
            count += not blank
            start, end, done, cells, blank = written, i + 1, lines, 1, True
    return count, end, done

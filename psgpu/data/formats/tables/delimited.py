"""CSV and TSV as people save them, to Arrow tables of text.

Arrow splits the cells, but does not say from which line a row came. Where each line of a block is one row, that is
plain. Otherwise a kernel first finds the records, and Arrow gets those with the right number of cells.
"""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from psgpu.data.dialect import Dialect
from psgpu.data.formats.tables.table_block import TableBlock
from psgpu.data.formats.tables.text_records import (
    CELLS,
    LENGTH,
    LINE,
    LINES,
    LONG_DELIMITER,
    START,
    Records,
    doubtful_joins,
    each_line_is_a_row,
    find_records,
    flags_for,
    single_byte,
    with_single_byte,
)
from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import MAX_LINE_BYTES, BadLine, Text, after_lines, count_lines, read_blocks
from psgpu.native.ragged import Ragged
from psgpu.system.decoding import is_utf8


def read_delimited(
    file: DataFile, dialect: Dialect, places: Collection[int], start: int, stop: int | None, block_bytes: int
) -> Iterator[TableBlock]:
    """Read a byte range as one block, or without `stop` the whole file in blocks of about `block_bytes`.

    The tables have the columns at the positions `places`, as strings, named by their position.
    """
    header_lines = dialect.header_lines if start == 0 else 0
    unfinished = np.empty(0, np.uint8)  # a record whose quoted cell goes on in the next block
    for block in read_blocks(file, start, stop, block_bytes):
        text = np.concatenate([unfinished, block]) if len(unfinished) else block[after_lines(block, header_lines) :]
        may_continue = stop is None and len(unfinished) < MAX_LINE_BYTES
        try:
            rows = parse_rows(text, dialect, places, may_continue)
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
        yield parse_rows(unfinished, dialect, places, may_continue=False)


def parse_rows(text: Text, dialect: Dialect, places: Collection[int], may_continue: bool) -> TableBlock:
    """Parse whole lines. If the text `may_continue`, a last record with an open quote is left out of the size."""
    lines = count_lines(text)
    delimiter = single_byte(dialect.delimiter)
    converted = with_single_byte(text, dialect.delimiter)
    if each_line_is_a_row(converted, delimiter, dialect.quoting):
        table = _split_cells(converted, dialect, places)
        if table is not None and len(table) == lines:
            return TableBlock(table, origin=np.arange(1, lines + 1), lines=lines, bad=[], size=len(text))

    records = find_records(converted, delimiter, dialect.quoting)
    _check_quotes(converted, records, dialect, may_continue)
    fits = records.found[:, CELLS] == len(dialect.names)
    fitting = records.found[fits]
    whole = Ragged(records.cleaned, np.array([0, len(records.cleaned)]))
    table = _split_cells(whole.spans(fitting[:, START].copy(), fitting[:, LENGTH].copy()).data, dialect, places)
    if table is None or len(table) != len(fitting):
        raise _find_what_arrow_refused(text.tobytes())
    return TableBlock(
        table,
        origin=fitting[:, LINE].copy(),
        lines=records.whole_lines,
        bad=[_wrong_width(record, dialect) for record in records.found[~fits]],
        size=len(text) if records.whole_lines == lines else after_lines(text, records.whole_lines),
        has_odd_quotes=records.odd_quotes > 0 and not dialect.trusts_quotes,
    )


def not_utf8(line: int) -> BadLine:
    return BadLine(line, "the text is not UTF-8. Give its --encoding, such as cp1252.")


def _check_quotes(text: Text, records: Records, dialect: Dialect, may_continue: bool) -> None:
    """Raise where rows would be lost within a cell. That is no line to skip, as it may stand for any number of them."""
    if not dialect.trusts_quotes:
        delimiter = single_byte(dialect.delimiter)
        # The rest of an unfinished record may still show that its lines are no rows.
        if joins := doubtful_joins(text, records, delimiter, dialect.quoting, len(dialect.names), not may_continue):
            raise BadLine(
                joins[0].first_line,
                f"a cell that begins here makes one row of {joins[0].last_line - joins[0].first_line + 1} lines that "
                f"look like rows. Give {flags_for(joins[0].rival)} if they are, and else {flags_for(dialect.quoting)}.",
            )
    if records.whole_bytes < len(text) and not may_continue:
        raise BadLine(
            records.whole_lines + 1,
            "a quote opens here and does not close. If quotes are plain text, give --quote none. If cells hold line "
            "breaks, quote the header too, or compress the file, so that it is read in one piece.",
        )


def _wrong_width(record: NDArray[np.int64], dialect: Dialect) -> BadLine:
    source = "the header" if dialect.header_lines else "--columns"
    reason = f"the line has {record[CELLS]} cells, and {source} has {len(dialect.names)}"
    if record[LINES] > 1:
        reason += f". A quote joins it with the {record[LINES] - 1} after it; see --quote and --escape"
    return BadLine(int(record[LINE]), reason)


def _moved_down(fault: BadLine, lines: int) -> BadLine:
    return BadLine(fault.line + lines, str(fault))


def _split_cells(text: Text, dialect: Dialect, places: Collection[int]) -> pa.Table | None:
    """Have Arrow read the text. Return None if it refuses."""
    types = {str(place): pa.string() for place in places}
    if not len(text):
        return pa.table([pa.nulls(0, pa.string())] * len(types), names=list(types))
    names = [str(place) for place in range(len(dialect.names))]
    delimiter = single_byte(dialect.delimiter)
    quote, escape = dialect.quoting
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quote or False, escape_char=escape or False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
        )
    except pa.ArrowInvalid:
        return None
    if delimiter == dialect.delimiter:
        return table
    import pyarrow.compute as pc  # slow to import

    restored = [pc.replace_substring(column, LONG_DELIMITER, dialect.delimiter) for column in table.columns]
    return pa.table(restored, names=table.column_names)  # a quoted cell may have held the delimiter


def _find_what_arrow_refused(data: bytes) -> BadLine:
    """Return the fault in a text whose records all have the right number of cells."""
    for number, line in enumerate(data.split(b"\n"), 1):
        if not is_utf8(line):
            return not_utf8(number)
    # To Arrow a carriage return ends a row.
    stray = re.search(rb"\r[^\r\n]", data)
    position = stray.start() if stray else 0
    return BadLine(data.count(b"\n", 0, position) + 1, "the line has a stray carriage return")

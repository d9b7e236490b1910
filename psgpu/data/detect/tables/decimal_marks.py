"""Whether a text table's columns have decimal points or decimal commas."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import to_array, to_numbers
from psgpu.data.dialect import Dialect, Mark, Marks
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.formats.cells.number_forms import DECIMAL_COMMA_NUMBER
from psgpu.data.formats.tables.delimited import parse_rows
from psgpu.data.text_blocks import BadLine, Text, count_lines
from psgpu.schema import plain

_ROWS_FOR_WHOLE_FILE = 1100  # that decide `Marks.has_decimal_commas`. Keys depend on it, so it must not change
_SEARCHED_BYTES = 1 << 16
_POINT_NUMBER = re.compile(rb"(?<![\w.])(\d+\.(\d\d?|\d{4,})|0\.\d+)(?![\w.])")
_OTHER_SEPARATORS = "' \u00a0\u202f"  # of thousands
_MAY_GROUP_THOUSANDS = r"^\s*[-+]?\d*,\d{3}\s*$"


def _proof_of(mark: str, other: str) -> str:
    """Return a pattern for the numbers that can only be read with this decimal mark, perhaps between some symbols."""
    forms = [
        rf"\d*{mark}(\d\d?|\d{{4,}})",
        rf"(0|\d{{4,}}){mark}\d+",
        rf"\d{{1,3}}(({other}|[{_OTHER_SEPARATORS}])\d{{3}})+{mark}\d+",
        rf"\d{{1,3}}({other}\d{{3}}){{2,}}",
    ]
    return rf"^[^\dA-Za-z.,\[]*({'|'.join(forms)})([eE][-+]?\d+)?[^\dA-Za-z.,]*$"


_PROOF_OF_POINT = _proof_of(r"\.", ",")
_PROOF_OF_COMMA = _proof_of(",", r"\.")


def find_marks(rows: Text, dialect: Dialect, lists: Collection[str]) -> Marks:
    """Judge from a file's first rows. The columns that are `lists` are split at commas, so theirs prove nothing."""
    delimiting_commas = count_lines(rows) * (len(dialect.names) - 1) if dialect.delimiter == "," else 0
    if np.count_nonzero(rows == ord(",")) == delimiting_commas:
        return Marks(usual=Mark.POINT if _POINT_NUMBER.search(rows[:_SEARCHED_BYTES].tobytes()) else Mark.UNKNOWN)
    try:
        table = parse_rows(rows, dialect, range(len(dialect.names)), may_continue=True).table
    except BadLine:  # the parser will name it
        return Marks()

    cells = _MarkedCells(table)
    is_list = np.array([name in lists for name in dialect.names])
    points = cells.count(_PROOF_OF_POINT)
    commas = cells.count(_PROOF_OF_COMMA) * ~is_list
    # Lists such as 3,17 look like decimals now and then, and addresses such as 192.168.100.200 like thousands.
    is_comma_column = (2 * commas >= cells.count("")) & (commas > 0) & (cells.count(",") > 0)
    comma_numbers = _comma_numbers(cells, dialect.delimiter)
    usual = Mark.UNKNOWN
    if is_comma_column.any() or comma_numbers[~is_list].any():
        usual = Mark.LIKELY_COMMA
    elif points.any():
        usual = Mark.POINT
    has_comma = commas >= points if usual.is_comma else commas > points
    own = {
        plain(name): Mark.COMMA if has_comma[place] else Mark.POINT
        for place, name in enumerate(dialect.names)
        if points[place] or commas[place]
    }
    return Marks(usual=usual, others=own, has_decimal_commas=bool(comma_numbers.any()))


class _MarkedCells:
    """Those cells of a table of text that have a point or a comma. All its columns are searched at once."""

    def __init__(self, table: pa.Table) -> None:
        cells = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
        places = np.flatnonzero(_matches(cells, "[.,]"))
        self._cells = cells.take(to_array(places))
        self._columns, self._rows = np.divmod(places, max(len(table), 1))
        self._width = table.num_columns

    def count(self, pattern: str, first_rows: int = SAMPLED_ROWS) -> NDArray[np.int64]:
        """Return for each column how many of them match."""
        chosen = _matches(self._cells, pattern) & (self._rows < first_rows)
        return np.bincount(self._columns[chosen], minlength=self._width)


def _matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return to_numbers(pc.match_substring_regex(cells, pattern).cast(pa.uint8()), np.bool_)


def _comma_numbers(cells: _MarkedCells, delimiter: str) -> NDArray[np.int64]:
    """Count each column's plain numbers that the delimiter lets pass for ones with a decimal comma."""
    counts = cells.count(DECIMAL_COMMA_NUMBER, _ROWS_FOR_WHOLE_FILE)
    if delimiter == ";":  # spreadsheets choose it where the comma is the decimal mark
        return counts
    if delimiter == ",":
        return np.zeros_like(counts)
    return counts - cells.count(_MAY_GROUP_THOUSANDS, _ROWS_FOR_WHOLE_FILE)


def with_other_files(marks: Marks, of_others: Marks) -> Marks:
    """Where a file's own rows prove no mark at all, go by the files that have its delimiter."""
    if marks.usual is not Mark.UNKNOWN or marks.others:
        return marks
    return replace(of_others, has_decimal_commas=marks.has_decimal_commas)


def agreed(all_marks: Collection[Marks]) -> Marks:
    """Return what some files show, and none contradicts."""
    usual = {marks.usual for marks in all_marks} - {Mark.UNKNOWN}
    by_column: dict[str, set[Mark]] = {}
    for marks in all_marks:
        for name, mark in marks.others.items():
            by_column.setdefault(name, set()).add(mark)
    others = {name: own.pop() for name, own in by_column.items() if len(own) == 1}
    return Marks(usual=usual.pop() if len(usual) == 1 else Mark.UNKNOWN, others=others)

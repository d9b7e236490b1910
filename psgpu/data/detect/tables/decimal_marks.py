"""Whether a text table's columns have decimal points or decimal commas."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psgpu.data.arrow_arrays import to_numbers
from psgpu.data.dialect import Dialect, Mark, Marks
from psgpu.data.formats.cells.number_forms import DECIMAL_COMMA_NUMBER
from psgpu.data.formats.tables.delimited import parse_rows
from psgpu.data.text_blocks import BadLine, Text, count_lines
from psgpu.schema import plain

_ROWS_FOR_WHOLE_FILE = 1100  # that decide `Marks.has_decimal_commas`. Keys depend on it, so it must not change
_SEARCHED_BYTES = 1 << 16
_POINT_NUMBER = re.compile(rb"(?<![\w.])(\d+\.(\d\d?|\d{4,})|0\.\d+)(?![\w.])")
_MAY_GROUP_THOUSANDS = r"^\s*[-+]?\d*,\d{3}\s*$"


def _proof_of(mark: str, other: str) -> str:
    """Return a pattern for the numbers that can only be read with this decimal mark, perhaps between some symbols."""
    forms = [
        rf"\d*{mark}(\d\d?|\d{{4,}})",
        rf"(0|\d{{4,}}){mark}\d+",
        rf"\d{{1,3}}(({other}|'|\pZ)\d{{3}})+{mark}\d+",
        rf"\d{{1,3}}({other}\d{{3}}){{2,}}",
    ]
    return rf"^[^\d\pL.,\[]*({'|'.join(forms)})([eE][-+]?\d+)?[^\d\pL.,]*$"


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

    cells = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    places = np.flatnonzero(to_numbers(pc.match_substring_regex(cells, "[.,]").cast(pa.uint8()), np.uint8))
    marked = cells.take(places)
    column_of, row_of = np.divmod(places, max(len(table), 1))

    def counts(pattern: str, first_rows: int = len(table)) -> np.ndarray:
        matches = to_numbers(pc.match_substring_regex(marked, pattern).cast(pa.uint8()), np.uint8) > 0
        return np.bincount(column_of[matches & (row_of < first_rows)], minlength=len(dialect.names))

    points = counts(_PROOF_OF_POINT)
    commas = counts(_PROOF_OF_COMMA)
    is_list = np.array([plain(name) in lists for name in dialect.names])
    comma_numbers = np.zeros(len(dialect.names), np.int64)
    if dialect.delimiter != ",":
        comma_numbers += counts(DECIMAL_COMMA_NUMBER, _ROWS_FOR_WHOLE_FILE)
    if dialect.delimiter not in (",", ";"):  # spreadsheets choose the semicolon where the comma is the decimal mark
        comma_numbers -= counts(_MAY_GROUP_THOUSANDS, _ROWS_FOR_WHOLE_FILE)

    usual = Mark.UNKNOWN
    if comma_numbers[~is_list].any():
        usual = Mark.LIKELY_COMMA
    elif points.any() and not commas[~is_list].any():
        usual = Mark.POINT
    commas[is_list] = 0
    is_comma = commas >= points if usual.is_comma else commas > points
    own = {
        plain(name): Mark.COMMA if is_comma[place] else Mark.POINT
        for place, name in enumerate(dialect.names)
        if points[place] or commas[place]
    }
    return Marks(usual=usual, others=own, has_decimal_commas=bool(comma_numbers.any()))


def with_other_files(marks: Marks, of_others: Marks) -> Marks:
    """Where a file's own rows say nothing of a mark, go by the files that have its delimiter."""
    if marks.usual is not Mark.UNKNOWN:
        return marks
    usual = Mark.POINT if of_others.usual is Mark.POINT and not marks.others else Mark.UNKNOWN
    return replace(
        marks, usual=usual, others={**of_others.others, **marks.others} if marks.others else of_others.others
    )


def agreed(all_marks: Collection[Marks]) -> Marks:
    """Return what some files show, and none contradicts."""
    usual = {marks.usual for marks in all_marks} - {Mark.UNKNOWN}
    by_column: dict[str, set[Mark]] = {}
    for marks in all_marks:
        for name, mark in marks.others.items():
            by_column.setdefault(name, set()).add(mark)
    others = {name: own.pop() for name, own in by_column.items() if len(own) == 1}
    return Marks(usual=usual.pop() if len(usual) == 1 else Mark.UNKNOWN, others=others)

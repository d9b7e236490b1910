"""The first rows of a job's tables, across files and column by column."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from psgpu.data.dialect import Mark
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.formats.tables.tabular import read_table
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError
from psgpu.schema import plain

_MAX_BYTES = 1 << 26
_MAX_FILES = 2000


class ColumnPart(NamedTuple):
    """A column's cells from some files that are alike."""

    cells: pa.ChunkedArray
    field: pa.Field
    mark: Mark
    delimiter: str | None


class _Rows(NamedTuple):
    file: DataFile
    names: Sequence[str]
    table: pa.Table


def sample_columns(files: Sequence[DataFile], binary_mark: Mark) -> dict[str, list[ColumnPart]]:
    """Return the columns by plain name. Raise if there are no rows."""
    columns: dict[str, list[ColumnPart]] = {}
    for _, alike in itertools.groupby(_first_rows(files), key=_how_written):
        first, *others = alike
        dialect = first.file.dialect
        table = pa.concat_tables([first.table, *(rows.table for rows in others)])
        for name, cells, field in zip(first.names, table.columns, table.schema, strict=True):
            mark = dialect.marks.of(name) if dialect else binary_mark
            part = ColumnPart(cells, field, mark, dialect.delimiter if dialect else None)
            columns.setdefault(plain(name), []).append(part)
    return columns


def distinct_names(file: DataFile) -> list[str]:
    """Return the names of the file's columns that no other of them has."""
    counts = Counter(map(plain, file.all_columns))
    return [name for name in file.all_columns if plain(name) and counts[plain(name)] == 1]


def _how_written(rows: _Rows) -> tuple[object, ...]:
    return rows.names, rows.table.schema, rows.file.dialect


def _first_rows(files: Sequence[DataFile]) -> Iterator[_Rows]:
    """If all lines are bad, raise for the first."""
    row_count = size = 0
    first_error: InputError | None = None
    for number, file in enumerate(files):
        names = distinct_names(file)
        lines = 0
        try:
            for rows in read_table(file, names, 0, None) if names and file.own_columns else ():
                if rows.bad and first_error is None:
                    first_error = rows.bad[0].at(file, lines)
                table = _without_headers(rows.table, names) if file.dialect else pa.table(rows.table)
                if len(table):
                    yield _Rows(file, names, table.slice(0, SAMPLED_ROWS - row_count))
                row_count += len(table)
                size += rows.size
                lines += rows.lines
                if row_count >= SAMPLED_ROWS or (row_count and (size > _MAX_BYTES or number >= _MAX_FILES)):
                    return
        except BadLine as bad:
            raise bad.at(file, lines) from None
    if not row_count:
        raise first_error or no_samples(files)


def _without_headers(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Files that were joined repeat their header. That is a bad line, and must not make text of every column."""
    is_header = pc.and_(*(pc.equal(pc.utf8_trim_whitespace(table[place]), names[place]) for place in (0, -1)))
    return table.filter(pc.invert(is_header)) if pc.any(is_header).as_py() else table

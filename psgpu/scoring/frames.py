"""A caller's Arrow table, data frame or dict of columns, to samples."""

from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from psgpu.config.paddle.data_feed import Slot
from psgpu.data.columns import choose_columns
from psgpu.data.formats.delimited import TableBlock
from psgpu.data.formats.tabular import BATCH_ROWS, TableParser, places_of
from psgpu.data.samples import Samples
from psgpu.errors import InputError
from psgpu.schema import Schema


class FrameParser:
    """Reads the schema's features with the parser that training uses for tables. Safe from any thread."""

    def __init__(self, schema: Schema) -> None:
        names = dict.fromkeys([*schema.dense, *schema.with_mode("raw", "hashed")])
        self.columns = choose_columns(schema, [Slot(name, holds_keys=True) for name in names], ins_id=None)
        self._parser = TableParser(self.columns, most_bad=0)

    def parse(self, frame: Any) -> Iterator[Samples]:
        """Yield the rows in order, a bounded number at a time. A bad row is raised by its number, from 0."""
        table = _wanted_columns(frame, self._parser.wanted)
        for start in range(0, len(table), BATCH_ROWS):
            part = table.slice(start, BATCH_ROWS)
            row_numbers = np.arange(start, start + len(part))
            parsed = self._parser.convert(TableBlock(part, row_numbers, lines=len(part), bad=[], size=0), "the table")
            if parsed.bad:
                raise InputError(f"row {parsed.bad[0].line}: {parsed.bad[0]}")
            yield parsed.samples


def _wanted_columns(frame: Any, wanted: Sequence[str]) -> pa.Table:
    labels = _column_labels(frame)
    places = places_of(wanted, [str(label) for label in labels], "the table")
    try:
        arrays = [_as_array(name, frame[labels[place]]) for name, place in zip(wanted, places, strict=True)]
        return pa.Table.from_arrays(arrays, list(wanted))
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"the table has a column of mixed or unknown types: {error}") from None


def _as_array(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        return column
    if isinstance(column, (str, bytes, Mapping, Set)) or not isinstance(column, Sized):
        raise InputError(f'column "{name}" is a {type(column).__name__}; it must be a list or an array of values')
    return pa.array(column)


def _column_labels(frame: Any) -> list[Any]:
    """Return what the frame's columns are looked up by. In pandas, these need not be texts."""
    if hasattr(frame, "column_names"):  # Arrow's `columns` are the arrays themselves
        return list(frame.column_names)
    if hasattr(frame, "columns"):
        return list(frame.columns)
    if isinstance(frame, Mapping):
        return list(frame)
    raise InputError(f"predict takes an Arrow table, a data frame or a dict of columns, not a {type(frame).__name__}")

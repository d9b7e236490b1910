"""A caller's Arrow table, data frame or dict of columns, to samples."""

import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from psgpu.data.formats.cells.cell_arrays import spelled
from psgpu.data.formats.cells.number_forms import MAX_EXACT_FLOAT64
from psgpu.data.formats.tables.binary_tables import BATCH_ROWS
from psgpu.data.formats.tables.table_block import places_of
from psgpu.data.samples import Samples
from psgpu.errors import InputError
from psgpu.schema import Schema
from psgpu.scoring.inputs.caller_parser import CallerParser
from psgpu.scoring.inputs.few_rows import MOST_ROWS, FewRows
from psgpu.scoring.inputs.request_parser import RequestParser


class FrameParser:
    """Reads the schema's features with the parser that training uses for tables. Safe from any thread."""

    def __init__(self, schema: Schema) -> None:
        self._parser = CallerParser(schema)
        self.columns = self._parser.columns
        self._few_rows = FewRows(self.columns, self._parser.wanted)
        self._request_parser = RequestParser(schema, MOST_ROWS)

    def parse(self, frame: Any) -> Iterator[Samples]:
        """Yield the rows in order, a bounded number at a time. A bad row is raised by its number, from 0."""
        samples = self.parse_if_few(frame)
        return self.parse_as_table(frame) if samples is None else iter([samples])

    def parse_if_few(self, frame: Any) -> Samples | None:
        """Return None for many rows, and for anything unusual or wrong, which `parse_as_table` then names."""
        try:
            tensors = self._few_rows.tensors_of(frame)
            return None if tensors is None else self._request_parser.parse_if_usual(tensors)
        except (ValueError, OverflowError, struct.error, pa.ArrowException):
            return None

    def parse_as_table(self, frame: Any) -> Iterator[Samples]:
        table = _wanted_columns(frame, self._parser.wanted)
        for start in range(0, len(table), BATCH_ROWS):
            yield self._parser.parse_table(table.slice(start, BATCH_ROWS), "the table", first_row=start)


def _wanted_columns(frame: Any, wanted: Sequence[str]) -> pa.Table:
    labels = _column_labels(frame)
    places = places_of(wanted, [str(label) for label in labels], "the table")
    arrays = [_as_array(name, frame[labels[place]]) for name, place in zip(wanted, places, strict=True)]
    for name, array in zip(wanted, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise InputError(f'column "{name}" has {len(array)} rows, and "{wanted[0]}" has {len(arrays[0])}')
    return pa.Table.from_arrays(arrays, list(wanted))


def _as_array(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        return column
    if isinstance(column, (str, bytes, Mapping, Set)) or not isinstance(column, Sized):
        raise InputError(f'column "{name}" is a {type(column).__name__}; it must be a list or an array of values')
    try:
        if isinstance(column, torch.Tensor):
            column = (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
        if isinstance(column, np.ndarray) and column.dtype.kind == "U":
            column = column.astype(object)  # Arrow would end each text at its first NUL
        if isinstance(column, np.ndarray) and column.ndim == 2 and column.shape[1]:
            return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
        try:
            return pa.array(column)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # its values have no one type of Arrow's
            return pa.array(list(map(_as_text, cast(Iterable[Any], column))))
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f'column "{name}" cannot be read: {error}') from None


def _as_text(cell: Any) -> Any:
    """Return a value, or a list of them, as a CSV file would have it."""
    if isinstance(cell, np.ndarray | torch.Tensor):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return list(map(_as_text, cell))
    if cell is not None and not isinstance(cell, str | bytes | numbers.Number | np.generic):
        raise TypeError(f"it holds a {type(cell).__name__} among values of other types")
    if isinstance(cell, float) and abs(cell) > MAX_EXACT_FLOAT64:  # it has no key, and is still an amount
        return repr(float(cell))
    return spelled(cell)


def _column_labels(frame: Any) -> list[Any]:
    """Return what the frame's columns are looked up by. In pandas, these need not be texts."""
    if hasattr(frame, "column_names"):  # Arrow's `columns` are the arrays themselves
        return list(frame.column_names)
    if hasattr(frame, "columns"):
        return list(frame.columns)
    if isinstance(frame, Mapping):
        return list(frame)
    raise InputError(f"predict takes an Arrow table, a data frame or a dict of columns, not a {type(frame).__name__}")

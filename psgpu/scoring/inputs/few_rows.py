"""A caller's few rows as the tensors of a request, which are quicker to read than Arrow's columns one by one."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from psgpu.data.columns import Columns
from psgpu.data.formats.tables.table_block import places_of
from psgpu.scoring.inputs.tensors import LENGTHS, NUMBER_TYPES, TEXT, TEXT_LENGTH, Header, Tensors, packed_texts

MOST_ROWS = 32  # with more, going through Python's objects takes longer than it saves

_NONE = type(None)
_NUMPY_NUMBERS = {dtype.type for dtype in NUMBER_TYPES.values()}
_INT64 = struct.Struct("<q")
_FP64 = struct.Struct("<d")
_REMEMBERED_HEADERS = 1 << 14


class FewRows:
    """It takes only plain texts, integers and floats, and lists of them. Safe from any thread."""

    def __init__(self, columns: Columns, names: Sequence[str]) -> None:
        """`names` are those of the columns that are read."""
        self._names = names
        self._holds_keys = [name in columns.parsed for name in names]
        self._places_among = lru_cache(16)(self._find_places)

    def tensors_of(self, frame: Any) -> Tensors | None:
        """Return None if the frame has many rows, or anything unusual. For a fault it may also raise."""
        columns = self._python_columns(frame)
        if columns is None or len(set(map(len, columns))) != 1:
            return None
        headers = []
        contents = []
        for name, cells, holds_keys in zip(self._names, columns, self._holds_keys, strict=True):
            if len(cells) == 1 and (single := _packed_single(cells[0], holds_keys)):
                datatype, content = single
                headers.append(_header(name, datatype, 1))
                contents.append(content)
                continue
            kinds = set(map(type, cells))
            if list in kinds and kinds <= {list, _NONE}:
                lengths = [len(cell or ()) for cell in cells]
                headers.append(_header(name + LENGTHS, "INT64", len(lengths)))
                contents.append(struct.pack(f"<{len(lengths)}q", *lengths))
                cells = list(chain.from_iterable(filter(None, cells)))
                kinds = set(map(type, cells))
            packed = _packed(cells, kinds, holds_keys)
            if packed is None:
                return None
            datatype, content = packed
            headers.append(_header(name, datatype, len(cells)))
            contents.append(content)
        return Tensors(tuple(headers), contents)

    def _python_columns(self, frame: Any) -> list[list[Any]] | None:
        if isinstance(frame, pa.Table | pa.RecordBatch):
            if len(frame) > MOST_ROWS:
                return None
            given = _arrow_columns(frame)
            return [given[place].to_pylist() for place in self._places_among(tuple(frame.schema.names))]
        if isinstance(frame, Mapping):
            given = list(frame.values())
            columns = [_as_list(given[place]) for place in self._places_among(tuple(frame))]
            return None if None in columns else [column for column in columns if column is not None]
        if hasattr(frame, "iloc") and hasattr(frame, "columns") and len(frame) <= MOST_ROWS:  # of pandas
            given = _pandas_columns(frame)
            return [
                list(map(_from_pandas, given[place])) for place in self._places_among(tuple(frame.columns.tolist()))
            ]
        return None

    def _find_places(self, labels: tuple[Any, ...]) -> list[int]:
        return places_of(self._names, [str(label) for label in labels], "the table")


def _as_list(column: Any) -> list[Any] | None:
    if type(column) is list and len(column) <= MOST_ROWS:
        return column
    is_plain_array = type(column) is np.ndarray and column.ndim in (1, 2) and column.dtype.kind in "iufUO"
    if is_plain_array and len(column) <= MOST_ROWS:
        cells: list[Any] = column.tolist()
        return cells
    return None


def _arrow_columns(table: pa.Table | pa.RecordBatch) -> list[Any]:
    """Columns that are in one piece are quicker to take as plain arrays."""
    batches = table.to_batches() if isinstance(table, pa.Table) else [table]
    columns: list[Any] = batches[0].columns if len(batches) == 1 else table.columns
    return columns


def _pandas_columns(frame: Any) -> list[list[Any]]:
    """A single row is quicker to take. If that makes floats of its integers, they are unusual for keys."""
    if len(frame) == 1:
        return [[cell] for cell in frame.iloc[0].tolist()]
    columns: list[list[Any]] = frame.to_numpy(object).T.tolist()
    return columns


def _from_pandas(cell: Any) -> Any:
    """To pandas, NaN is a missing value of any type."""
    if type(cell) in _NUMPY_NUMBERS:
        cell = cell.item()
    return None if type(cell) is float and math.isnan(cell) else cell


@lru_cache(_REMEMBERED_HEADERS)
def _header(name: str, datatype: str, count: int) -> Header:
    return Header(name, datatype, (count,), nan_is_missing=True)


def _packed_single(cell: Any, holds_keys: bool) -> tuple[str, bytes] | None:
    """Like `_packed` and quicker, for the one value of a column if that is of the most usual kinds."""
    kind = type(cell)
    if kind is str:
        text = cell.encode()
        return TEXT, TEXT_LENGTH.pack(len(text)) + text
    if kind is int:
        return "INT64", _INT64.pack(cell)
    if kind is float and not holds_keys:
        return "FP64", _FP64.pack(cell)
    return None


def _packed(cells: list[Any], kinds: set[type], holds_keys: bool) -> tuple[str, bytes] | None:
    """Return the datatype and the content of a tensor of these values."""
    if kinds <= {str, _NONE}:
        return TEXT, packed_texts([(cell or "").encode() for cell in cells])
    if kinds == {int} and min(cells) >= -(2**63) and max(cells) < 2**63:
        return "INT64", struct.pack(f"<{len(cells)}q", *cells)
    if holds_keys and kinds <= {int, _NONE}:
        return TEXT, packed_texts([b"" if cell is None else b"%d" % cell for cell in cells])
    if not holds_keys and kinds <= {int, float, _NONE}:
        return "FP64", struct.pack(f"<{len(cells)}d", *[math.nan if cell is None else cell for cell in cells])
    return None

"""The columns of a caller's data frame, Arrow table or dict, as Arrow arrays."""

import numbers
import sys
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any, cast

import numpy as np
import pyarrow as pa

from psgpu.data.formats.cells.cell_arrays import spelled
from psgpu.data.formats.cells.number_forms import MAX_EXACT_FLOAT64
from psgpu.errors import InputError


def column_labels(frame: Any) -> list[Any]:
    """Return what the frame's columns are looked up by. In pandas, these need not be texts."""
    if hasattr(frame, "column_names"):  # Arrow's `columns` are the arrays themselves
        return list(frame.column_names)
    if hasattr(frame, "columns"):
        return list(frame.columns)
    if isinstance(frame, Mapping):
        return list(frame)
    raise InputError(f"predict takes an Arrow table, a data frame or a dict of columns, not a {type(frame).__name__}")


def as_array(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        return column
    if isinstance(column, (str, bytes, Mapping, Set)) or not isinstance(column, Sized):
        raise InputError(f'column "{name}" is a {type(column).__name__}; it must be a list or an array of values')
    try:
        if hasattr(column, "to_arrow"):  # Arrow would go through a Polars column value by value
            return column.to_arrow()
        column = _without_torch(column)
        if isinstance(column, np.ndarray) and column.dtype.kind == "U":
            column = column.astype(object)  # Arrow would end each text at its first NUL
        if isinstance(column, np.ndarray) and column.ndim == 2 and column.shape[1]:
            return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
        try:
            array = pa.array(column)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # its values have no one type of Arrow's
            return pa.array(list(map(_as_text, cast(Iterable[Any], column))))
        if _holds_intervals(array.type):  # such as pandas.cut gives. They become the texts that `to_csv` writes
            return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string())
        return array
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f'column "{name}" cannot be read: {error}') from None


def _holds_intervals(kind: pa.DataType) -> bool:
    of_values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(getattr(of_values, "extension_name", None) == "pandas.interval")


def _without_torch(values: Any) -> Any:
    """Return a tensor as a NumPy array, and anything else as it is."""
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _as_text(cell: Any) -> Any:
    """Return a value, or a list of them, as a CSV file would have it."""
    cell = _without_torch(cell)
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return list(map(_as_text, cell))
    pandas = sys.modules.get("pandas")
    if pandas and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if cell is not None and not isinstance(cell, str | bytes | numbers.Number | np.generic):
        raise TypeError(f"it holds a {type(cell).__name__} among values of other types")
    if isinstance(cell, float) and abs(cell) > MAX_EXACT_FLOAT64:  # it has no key, and is still an amount
        return repr(float(cell))
    return spelled(cell)

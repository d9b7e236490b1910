"""NumPy arrays to and from Arrow's. pyarrow's own conversions import pandas, which takes longer than a small job."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.native.ragged import Ragged


def to_array(values: NDArray[Any]) -> pa.Array:
    """Return the numbers as a flat Arrow array without nulls. It shares their memory if they are contiguous."""
    values = np.ascontiguousarray(values).reshape(-1)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def to_numbers(array: pa.Array, dtype: Any = np.float32) -> NDArray[Any]:
    """Return a view of the array's values as `dtype`, which must have their size. A null's value is undefined."""
    data = array.buffers()[1] or b""  # an empty array may have no buffer
    return np.frombuffer(data, dtype, count=array.offset + len(array))[array.offset :]


def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    """Return NumPy's type for one of Arrow's integers or floats."""
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(f"int{kind.bit_width}" if pa.types.is_signed_integer(kind) else f"uint{kind.bit_width}")


def to_lists(rows: Ragged) -> pa.Array:
    """Return an Arrow array with a list of numbers for each row."""
    return pa.ListArray.from_arrays(to_array(rows.offsets.astype(np.int32)), to_array(rows.data))


def to_strings(texts: Ragged) -> pa.Array:
    """Return an Arrow array with a string for each row of bytes. Bytes that are not UTF-8 become escapes."""
    offsets = pa.py_buffer(texts.offsets.astype(np.int32))
    data = pa.py_buffer(np.ascontiguousarray(texts.data))
    array = pa.Array.from_buffers(pa.string(), len(texts), [None, offsets, data])
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        rows = array.view(pa.binary()).to_pylist()
        escaped = [row.decode(errors="backslashreplace").encode() for row in rows]
        return to_strings(Ragged.of_texts(escaped))
    return array


def from_strings(array: pa.Array) -> Ragged:
    """Return a view of the bytes of a string or binary array that has 32-bit offsets."""
    _, offsets_buffer, data_buffer = array.buffers()
    # An empty array may have no buffers, and a slice has those of the whole array.
    offsets_data = offsets_buffer or bytes(4)
    all_offsets = np.frombuffer(offsets_data, np.int32, count=len(offsets_data) // 4)  # a file may pad it at will
    all_data = np.frombuffer(data_buffer or b"", np.uint8)
    offsets = all_offsets[array.offset : array.offset + len(array) + 1].astype(np.int64)
    start = int(offsets[0])
    return Ragged(all_data[start : int(offsets[-1])], offsets - start if start else offsets)

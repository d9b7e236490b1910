"""NumPy arrays to and from Arrow's. pyarrow's own conversions import pandas, which takes longer than a small job."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.native.ragged import Ragged


def to_array(values: NDArray[Any]) -> pa.Array:
    values = np.ascontiguousarray(values).reshape(-1)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def to_numbers(array: pa.Array, dtype: Any = np.float32) -> NDArray[Any]:
    """A view of the values. Under a null there may be any."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[array.offset :]


def to_lists(rows: Ragged) -> pa.Array:
    return pa.ListArray.from_arrays(to_array(rows.offsets.astype(np.int32)), to_array(rows.data))


def to_strings(texts: Ragged) -> pa.Array:
    """Bytes that are not UTF-8 become escapes."""
    buffers = [None, pa.py_buffer(texts.offsets.astype(np.int32)), pa.py_buffer(np.ascontiguousarray(texts.data))]
    array = pa.Array.from_buffers(pa.string(), len(texts), buffers)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        rows = array.view(pa.binary()).to_pylist()
        return to_strings(Ragged.of_texts([row.decode(errors="backslashreplace").encode() for row in rows]))
    return array


def from_strings(array: pa.Array) -> Ragged:
    """Of a string or binary array with 32-bit offsets."""
    _, offsets, data = array.buffers()
    starts = np.frombuffer(offsets or bytes(4), np.int32)[array.offset : array.offset + len(array) + 1].astype(np.int64)
    return Ragged(np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]], starts - starts[0])

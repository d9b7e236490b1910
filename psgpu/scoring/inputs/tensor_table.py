"""A request's tensors as an Arrow table, which the parser of training then reads. Every fault is named here."""

import contextlib
from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import to_array
from psgpu.errors import InputError
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.rpc import wire
from psgpu.scoring.inputs.model_inputs import Arrangement, Source
from psgpu.scoring.inputs.tensors import LENGTHS, TEXT, Header, Tensors, numbers_in, texts_in


def table_of(tensors: Tensors, arrangement: Arrangement, binary: Collection[str]) -> pa.Table:
    """Return all rows of each column. The BYTES of the `binary` columns are no text, even if they look like it."""
    rows = arrangement.rows
    sources = arrangement.sources
    size = sum(len(tensors.contents[own.position]) * (rows if own.rows == 1 else 1) for own in sources.values())
    if size > wire.MAX_MESSAGE_BYTES:
        raise wire.TooLarge(
            f"the request's rows take {size:,} bytes once each has its own copy of the columns of one row, "
            f"and the limit is {wire.MAX_MESSAGE_BYTES:,}"
        )
    columns = []
    for name, source in sources.items():
        values = _values(source.header, tensors.contents[source.position], is_binary=name in binary)
        column = _as_rows(values, source, tensors)
        columns.append(column if source.rows == rows else column.take(to_array(np.zeros(rows, np.int32))))
    return pa.Table.from_arrays(columns, list(sources))


def _values(header: Header, content: bytes, is_binary: bool) -> pa.Array:
    if header.datatype == TEXT:
        return _texts(texts_in(header, content), is_binary)
    numbers = numbers_in(header, content)
    if numbers.dtype == np.bool_:
        return to_array(numbers.view(np.uint8)).cast(pa.bool_())
    if numbers.dtype.kind != "f":
        return to_array(numbers)
    is_nan = np.isnan(numbers)
    if is_nan.any() and not header.nan_is_missing:
        raise InputError(
            f'input "{header.name}" has NaN as its value {is_nan.argmax()}. A missing value is left out, with 0 as its '
            f'row\'s length in "{header.name}{LENGTHS}", or is an empty text, or in JSON null'
        )
    return to_array(numbers.astype(np.float32) if numbers.dtype == np.float16 else numbers)


def _texts(texts: Ragged, is_binary: bool) -> pa.Array:
    buffers = [None, pa.py_buffer(texts.offsets.astype(np.int32)), pa.py_buffer(texts.data)]
    array = pa.Array.from_buffers(pa.binary(), len(texts), buffers)
    if not is_binary:
        with contextlib.suppress(pa.ArrowInvalid):  # bytes that are not UTF-8 have a key all the same
            return array.cast(pa.string())
    return array


def _as_rows(values: pa.Array, source: Source, tensors: Tensors) -> pa.Array:
    if source.lengths is not None:
        lengths = _lengths(tensors.headers[source.lengths], tensors.contents[source.lengths], source.header)
        return pa.ListArray.from_arrays(to_array(offsets_of(lengths).astype(np.int32)), values)
    if source.list_size is not None:
        return pa.ListArray.from_arrays(to_array(np.arange(source.rows + 1, dtype=np.int32) * source.list_size), values)
    return values


def _lengths(header: Header, content: bytes, of_values: Header) -> NDArray[np.int64]:
    lengths = numbers_in(header, content)
    if lengths.min(initial=0) < 0:
        raise InputError(f'input "{header.name}" has the negative length {lengths.min()} in row {lengths.argmin()}')
    total = sum(lengths.tolist())  # NumPy's sum could overflow
    if total != of_values.size:
        raise InputError(
            f'input "{header.name}" adds up to {total}, and "{of_values.name}" has {of_values.size} values'
        )
    return lengths.astype(np.int64)

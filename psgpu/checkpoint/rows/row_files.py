"""Table rows as Arrow IPC streams, a bounded batch at a time. The columns are in docs/checkpoints.md."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.checkpoint.files.checked_files import create_checked, open_checked
from psgpu.checkpoint.records import FileRecord
from psgpu.checkpoint.rows import embedx_columns
from psgpu.config.table_config import RowPrecision
from psgpu.data.arrow_arrays import to_array, to_numbers
from psgpu.errors import InputError
from psgpu.system.direct_reads import release_page_cache
from psgpu.system.storage import Local, Location
from psgpu.table.layout import Keys, Layout, Rows, StoredRows

_KEY_SCHEMA = pa.schema({"key": pa.uint64()})


class Written(NamedTuple):
    """A file that was written, and the number of keys in it."""

    file: FileRecord
    keys: int


def write_row_file(
    path: Location,
    layout: Layout,
    batches: Iterable[StoredRows],
    serving: bool = False,
    keep_cached: bool = True,
    precision: RowPrecision = "fp32",
) -> Written:
    """Write a row file. One for `serving` lacks what only training needs: the history and the optimizer state.

    Only such a file may have another `precision`. Without `keep_cached`, what has been written leaves the page cache
    as soon as it is on the disk.
    """
    arrow_batches = (to_arrow(layout, batch, serving, precision) for batch in batches)
    return _write(path, row_schema(layout, serving, precision), arrow_batches, keep_cached)


def write_key_file(path: Location, batches: Iterable[Keys]) -> Written:
    arrow_batches = (pa.RecordBatch.from_arrays([to_array(keys)], schema=_KEY_SCHEMA) for keys in batches)
    return _write(path, _KEY_SCHEMA, arrow_batches, keep_cached=True)


def _write(path: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch], keep_cached: bool) -> Written:
    """Write each batch on another thread, while this one makes the next."""
    keys = 0
    in_flight: Future[None] | None = None
    with create_checked(path) as file, pa.ipc.new_stream(file, schema) as writer, ThreadPoolExecutor(1, "save") as pool:

        def write(batch: pa.RecordBatch) -> None:
            writer.write_batch(batch)
            if not keep_cached and isinstance(path, Local):
                release_page_cache(file.fileno())

        for batch in batches:
            if len(batch) == 0:
                continue
            if in_flight:
                in_flight.result()
            in_flight = pool.submit(write, batch)
            keys += len(batch)
        if in_flight:
            in_flight.result()
    return Written(file.record(), keys)


def _read(directory: Location, file: FileRecord, expected: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield valid batches. They have keys, and any of the `expected` columns that they have is of its type."""
    with open_checked(directory, file) as source:
        try:
            stream = pa.ipc.open_stream(source)
            _check_columns(stream.schema, expected)
            for batch in stream:
                batch.validate(full=True)  # the checksum is known only at the end, and wrong offsets would crash before
                yield batch
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"{directory / file.name}: damaged: {error}") from None


def _check_columns(found: pa.Schema, expected: pa.Schema) -> None:
    """Raise ValueError for a column of another type, whose bytes would be taken for numbers that they are not."""
    if found.names.count("key") != 1:
        raise ValueError('it needs one column "key"')
    types = dict(zip(expected.names, expected.types, strict=True))
    for column in found:
        if column.name in types and column.type != types[column.name]:
            raise ValueError(f'column "{column.name}" is of type {column.type}, not {types[column.name]}')


def read_key_file(directory: Location, file: FileRecord) -> Iterator[Keys]:
    for batch in _read(directory, file, _KEY_SCHEMA):
        yield to_numbers(batch["key"], np.uint64)


def read_row_file(
    directory: Location, file: FileRecord, layout: Layout, precision: RowPrecision = "fp32"
) -> Iterator[StoredRows]:
    """Read a row file in batches. Damage may be raised as late as after the last one: discard what came before."""
    for batch in _read(directory, file, row_schema(layout, serving=False, precision=precision)):
        try:
            rows = _from_arrow(layout, batch, precision)
        except (ValueError, KeyError) as error:
            raise InputError(f"{directory / file.name}: damaged: {error}") from None
        yield rows


def row_schema(layout: Layout, serving: bool, precision: RowPrecision = "fp32") -> pa.Schema:
    return to_arrow(layout, StoredRows.empty(layout), serving, precision).schema


def to_arrow(
    layout: Layout, batch: StoredRows, serving: bool = False, precision: RowPrecision = "fp32"
) -> pa.RecordBatch:
    """Copy rows into the columns of a row file."""
    rows = batch.rows
    counts = layout.counts(rows)
    numbers = {"key": batch.keys, "show": counts[:, 0], "click": counts[:, 1], "slot": rows[:, layout.slot]}
    if not serving:
        numbers["delta_score"] = batch.history[:, 0]
        numbers["unseen_days"] = batch.history[:, 1]
    if layout.embed_dim:
        numbers["embed_w"] = rows[:, layout.weights]
    columns = {name: to_array(values) for name, values in numbers.items()}

    has_embedx = rows[:, layout.has_embedx] != 0
    rows_with_embedx = rows if has_embedx.all() else rows.compress(has_embedx, axis=0)
    for name, words in _list_columns(layout, serving).items():
        if name == "embed_state":
            columns[name] = _to_lists(rows, words, filled=np.ones(len(rows), bool))
        elif name == "embedx" and precision != "fp32":
            columns |= embedx_columns.to_columns(precision, batch.keys, has_embedx, rows_with_embedx[:, words])
        else:
            columns[name] = _to_lists(rows_with_embedx, words, filled=has_embedx)
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def _to_lists(rows: Rows, words: slice, filled: NDArray[np.bool_]) -> pa.Array:
    """Return a list for each key: its `words` where `filled`, and else none. `rows` holds only the filled rows."""
    width = words.stop - words.start
    offsets = np.zeros(len(filled) + 1, np.int32)
    np.cumsum(filled * np.int32(width), out=offsets[1:])
    values = _as_items(rows, words).copy().view(np.float32) if width else np.empty(0, np.float32)
    return pa.ListArray.from_arrays(to_array(offsets), to_array(values))


def _from_arrow(layout: Layout, batch: pa.RecordBatch, precision: RowPrecision) -> StoredRows:
    """The inverse of `to_arrow`. What a file for serving lacks is zero."""
    serving = "delta_score" not in batch.schema.names
    rows = np.zeros((len(batch), layout.words), np.float32)
    counts = layout.counts(rows)
    counts[:, 0] = _finite_numbers(batch["show"], counts.dtype)
    counts[:, 1] = _finite_numbers(batch["click"], counts.dtype)
    rows[:, layout.slot] = _finite_numbers(batch["slot"])
    if layout.embed_dim:
        rows[:, layout.weights] = _finite_numbers(batch["embed_w"])

    lengths = np.diff(to_numbers(batch["embedx"].offsets, np.int32))
    has_embedx = lengths > 0
    if (lengths != has_embedx * layout.embedx_dim).any():
        raise ValueError(f"a row's embedx does not have {layout.embedx_dim} weights")
    rows[:, layout.has_embedx] = has_embedx
    for name, words in _list_columns(layout, serving).items():
        if words.stop == words.start:
            continue
        items = _as_items(rows, words)
        if name == "embedx" and precision != "fp32":
            floats = embedx_columns.from_columns(precision, batch, has_embedx, layout.embedx_dim).reshape(-1)
        else:
            floats = _finite_numbers(batch[name].values)
        values = floats.view(items.dtype)
        if name == "embed_state" or has_embedx.all():
            items[:] = values
        else:
            items[has_embedx] = values

    history = np.zeros((len(batch), 2), np.float32)
    if not serving:
        history[:, 0] = to_numbers(batch["delta_score"])
        history[:, 1] = to_numbers(batch["unseen_days"])
    return StoredRows(to_numbers(batch["key"], np.uint64), rows, history)


def _finite_numbers(column: pa.Array, dtype: Any = np.float32) -> NDArray[Any]:
    """View a column of a row's floats, or raise ValueError. A kernel would cost a loading client numba's start."""
    numbers = to_numbers(column, dtype)
    if not np.isfinite(numbers).all():
        raise ValueError("a row holds NaN or Inf")
    return numbers


def _list_columns(layout: Layout, serving: bool) -> dict[str, slice]:
    """The words of a row that each column of lists holds. Every row has embed_state; the others come with embedx."""
    columns = {"embedx": slice(layout.embedx, layout.embed_state)}
    if not serving:
        columns["embed_state"] = slice(layout.embed_state, layout.embedx_state)
        columns["embedx_state"] = slice(layout.embedx_state, layout.end)
    return columns


def _as_items(rows: Rows, words: slice) -> NDArray[np.void]:
    """View those words of each row as one opaque item, which NumPy copies several times as fast as single floats."""
    item_bytes = rows.itemsize * (words.stop - words.start)
    return rows[:, words].view(f"V{item_bytes}")[:, 0]

"""Table rows as Arrow IPC streams, a bounded batch at a time. The columns are in docs/checkpoints.md."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.checkpoint.checked_files import create, open_checked
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import FileRecord, TableRecord
from psgpu.data.arrow_arrays import to_array, to_numbers
from psgpu.errors import InputError
from psgpu.system.storage import Location
from psgpu.table.layout import Keys, Layout, Rows, StoredRows
from psgpu.table.sharding import shard_of
from psgpu.table.store.packed_rows import all_finite


class Written(NamedTuple):
    file: FileRecord
    keys: int


def write_rows(path: Location, layout: Layout, batches: Iterable[StoredRows], serving: bool = False) -> Written:
    """For `serving`, without what only training needs."""
    schema = to_arrow(layout, StoredRows.empty(layout), serving).schema
    return _write(path, schema, (to_arrow(layout, batch, serving) for batch in batches))


def write_keys(path: Location, batches: Iterable[Keys]) -> Written:
    schema = pa.schema({"key": pa.uint64()})
    return _write(path, schema, (pa.RecordBatch.from_arrays([to_array(keys)], schema=schema) for keys in batches))


def _write(path: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Written:
    count = 0
    with create(path) as sink, pa.ipc.new_stream(sink, schema) as writer, ThreadPoolExecutor(1, "save") as pool:
        writing = pool.submit(lambda: None)
        for batch in filter(len, batches):
            writing.result()
            writing, count = pool.submit(writer.write_batch, batch), count + len(batch)
        writing.result()
    return Written(sink.stored(), count)


def _read(directory: Location, file: FileRecord) -> Iterator[pa.RecordBatch]:
    with open_checked(directory, file) as source:
        for batch in pa.ipc.open_stream(source):
            batch.validate(full=True)
            yield batch


def read_keys(directory: Location, file: FileRecord) -> Iterator[Keys]:
    return (to_numbers(batch["key"], np.uint64) for batch in _read(directory, file))


def read_rows(directory: Location, file: FileRecord, layout: Layout) -> Iterator[StoredRows]:
    """Damage is raised at the latest after the last batch: discard what came before."""
    for batch in _read(directory, file):
        try:
            rows = _from_arrow(layout, batch)
            if not all_finite(layout, rows.rows):
                raise ValueError("a row holds NaN or Inf")
        except (ValueError, KeyError, AttributeError) as error:
            raise InputError(f"{directory / file.name}: damaged: {error}") from None
        yield rows


def read_shard(
    checkpoint: Checkpoint, table: TableRecord, layout: Layout, shard: int, shards: int
) -> Iterator[StoredRows]:
    """The rows that one shard holds, whatever number of shards wrote them."""
    common = np.gcd(shards, len(table.shards))  # a key's two shard numbers agree modulo this
    for name in table.shards[shard % common :: common]:
        for batch in read_rows(checkpoint.directory, checkpoint.file(name), layout):
            yield (batch if shards == common else batch.take(np.flatnonzero(shard_of(batch.keys, shards) == shard)))


def to_arrow(layout: Layout, batch: StoredRows, serving: bool = False) -> pa.RecordBatch:
    rows, counts = batch.rows, layout.counts(batch.rows)
    columns = {"key": batch.keys, "show": counts[:, 0], "click": counts[:, 1], "slot": rows[:, layout.slot]}
    if not serving:
        columns |= {"delta_score": batch.history[:, 0], "unseen_days": batch.history[:, 1]}
    if layout.embed_dim:
        columns["embed_w"] = rows[:, layout.weights]
    arrays = {name: to_array(column) for name, column in columns.items()}
    everyone, present = np.ones(len(rows), bool), rows[:, layout.has_embedx] != 0
    with_embedx = rows if present.all() else rows.compress(present, axis=0)
    for name, words in _lists(layout, serving).items():
        held, source = (everyone, rows) if name == "embed_state" else (present, with_embedx)
        offsets = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(held * np.int32(words.stop - words.start), out=offsets[1:])
        arrays[name] = pa.ListArray.from_arrays(
            to_array(offsets),
            to_array(_records(source, words).copy().view(np.float32) if words.stop > words.start else source[:0, 0]),
        )
    return pa.RecordBatch.from_arrays(list(arrays.values()), names=list(arrays))


def _from_arrow(layout: Layout, batch: pa.RecordBatch) -> StoredRows:
    rows = np.zeros((len(batch), layout.words), np.float32)
    counts = layout.counts(rows)
    counts[:, 0], counts[:, 1] = to_numbers(batch["show"], counts.dtype), to_numbers(batch["click"], counts.dtype)
    rows[:, layout.slot] = to_numbers(batch["slot"])
    if layout.embed_dim:
        rows[:, layout.weights] = to_numbers(batch["embed_w"])
    present = np.diff(to_numbers(batch["embedx"].offsets, np.int32)) > 0
    rows[:, layout.has_embedx] = present
    serving = "delta_score" not in batch.schema.names
    for name, words in _lists(layout, serving).items():
        if words.stop > words.start:
            held = slice(None) if name == "embed_state" or present.all() else present
            records = _records(rows, words)
            records[held] = to_numbers(batch[name].values).view(records.dtype)
    history = np.zeros((len(batch), 2), np.float32)
    if not serving:
        history[:, 0], history[:, 1] = to_numbers(batch["delta_score"]), to_numbers(batch["unseen_days"])
    return StoredRows(to_numbers(batch["key"], np.uint64), rows, history)


def _lists(layout: Layout, serving: bool) -> dict[str, slice]:
    state = {
        "embed_state": slice(layout.embed_state, layout.embedx_state),
        "embedx_state": slice(layout.embedx_state, layout.end),
    }
    return {"embedx": slice(layout.embedx, layout.embed_state)} | ({} if serving else state)


def _records(rows: Rows, words: slice) -> NDArray[np.void]:
    """A view of some columns as one item for each row, which NumPy copies several times as fast."""
    return rows[:, words].view(f"V{4 * (words.stop - words.start)}")[:, 0]

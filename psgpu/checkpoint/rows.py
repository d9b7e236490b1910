"""Table rows as Arrow IPC streams, a bounded batch at a time. The columns are in docs/checkpoints.md."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.checkpoint.files import StoredFile, create, open_checked
from psgpu.checkpoint.manifest import Checkpoint, StoredTable
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.sharding import shard_of


def write_rows(path: Path, layout: Layout, batches: Iterable[StoredRows]) -> tuple[StoredFile, int]:
    """Returns the file and the number of keys in it."""
    count = 0
    with (
        create(path) as sink,
        pa.ipc.new_stream(sink, to_arrow(layout, StoredRows.empty(layout)).schema) as writer,
    ):
        for batch in batches:
            writer.write_batch(to_arrow(layout, batch))
            count += len(batch.keys)
    return sink.stored(), count


def read_rows(directory: Path, file: StoredFile, layout: Layout) -> Iterator[StoredRows]:
    """Damage is raised at the latest after the last batch: discard what came before."""
    with open_checked(directory, file) as source:
        for batch in pa.ipc.open_stream(source):
            batch.validate(full=True)
            yield _from_arrow(layout, batch)


def read_shard(
    checkpoint: Checkpoint, table: StoredTable, layout: Layout, shard: int, shards: int
) -> Iterator[StoredRows]:
    """The rows that one shard holds, whatever number of shards wrote them."""
    common = np.gcd(shards, len(table.shards))  # a key's two shard numbers agree modulo this
    for name in table.shards[shard % common :: common]:
        for batch in read_rows(checkpoint.directory, checkpoint.file(name), layout):
            yield (batch if shards == common else batch.take(np.flatnonzero(shard_of(batch.keys, shards) == shard)))


def to_arrow(layout: Layout, batch: StoredRows) -> pa.RecordBatch:
    rows, counts = batch.rows, layout.counts(batch.rows)
    columns = {"key": batch.keys, "show": counts[:, 0], "click": counts[:, 1], "slot": rows[:, layout.slot]}
    columns |= {"delta_score": batch.history[:, 0], "unseen_days": batch.history[:, 1]}
    if layout.embed_dim:
        columns["embed_w"] = rows[:, layout.weights]
    arrays = {name: _array(column) for name, column in columns.items()}
    everyone, present = np.ones(len(rows), bool), rows[:, layout.has_embedx] != 0
    with_embedx = rows if present.all() else rows.compress(present, axis=0)
    for name, words in _lists(layout).items():
        held, source = (everyone, rows) if name == "embed_state" else (present, with_embedx)
        offsets = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(held * np.int32(words.stop - words.start), out=offsets[1:])
        arrays[name] = pa.ListArray.from_arrays(_array(offsets), _array(source[:, words]))
    return pa.RecordBatch.from_arrays(list(arrays.values()), names=list(arrays))


def _from_arrow(layout: Layout, batch: pa.RecordBatch) -> StoredRows:
    rows = np.zeros((len(batch), layout.words), np.float32)
    counts = layout.counts(rows)
    counts[:, 0], counts[:, 1] = _numbers(batch["show"], counts.dtype), _numbers(batch["click"], counts.dtype)
    rows[:, layout.slot] = _numbers(batch["slot"])
    if layout.embed_dim:
        rows[:, layout.weights] = _numbers(batch["embed_w"])
    present = np.diff(_numbers(batch["embedx"].offsets, np.int32)) > 0
    rows[:, layout.has_embedx] = present
    for name, words in _lists(layout).items():
        if words.stop > words.start:
            held = slice(None) if name == "embed_state" or present.all() else present
            rows[held, words] = _numbers(batch[name].values).reshape(-1, words.stop - words.start)
    history = np.stack([_numbers(batch["delta_score"]), _numbers(batch["unseen_days"])], axis=1)
    return StoredRows(_numbers(batch["key"], np.uint64), rows, history)


def _lists(layout: Layout) -> dict[str, slice]:
    return {
        "embed_state": slice(layout.embed_state, layout.embedx_state),
        "embedx": slice(layout.embedx, layout.embed_state),
        "embedx_state": slice(layout.embedx_state, layout.end),
    }


# pyarrow's own conversions import pandas where it is installed, which takes longer than a small job.
def _array(values: NDArray[Any]) -> pa.Array:
    values = np.ascontiguousarray(values).reshape(-1)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _numbers(array: pa.Array, dtype: Any = np.float32) -> NDArray[Any]:
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))

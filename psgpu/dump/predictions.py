"""predictions.parquet. Each worker writes its own samples in input order, and the parts are merged."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import to_array, to_numbers, to_strings
from psgpu.native.ragged import Ragged
from psgpu.system.storage import Location, writing

PREDICTIONS = "predictions.parquet"
PARTS = ".predictions"  # a directory with one Arrow stream for each worker
_SCHEMA = pa.schema({"ins_id": pa.string(), "prediction": pa.float32()})
_PART_SCHEMA = _SCHEMA.append(pa.field("origin", pa.int64()))


class PredictionPart:
    """One worker's predictions."""

    def __init__(self, output: Location, worker: int) -> None:
        self._path = _part_path(output, worker)
        self._stack = contextlib.ExitStack()
        with writing(self._path):
            self._path.parent.make_directory()
            file = self._stack.enter_context(self._path.create())
            self._writer = self._stack.enter_context(pa.ipc.new_stream(file, _PART_SCHEMA))

    def write(self, ids: Ragged, predictions: NDArray[np.float32], origin: NDArray[np.int64]) -> None:
        """`origin` is each sample's place in the input. It must rise, also from one call to the next."""
        if not len(ids):
            return
        with writing(self._path):
            columns = [to_strings(ids), to_array(predictions), to_array(origin)]
            self._writer.write_batch(pa.record_batch(columns, schema=_PART_SCHEMA))

    def close(self) -> None:
        with writing(self._path):
            self._stack.close()


def merge_parts(output: Location, workers: int) -> None:
    """Replace the workers' parts by one file in input order, which appears only when it is complete."""
    path = output / PREDICTIONS
    with writing(path):
        with contextlib.ExitStack() as stack:
            part_files = [stack.enter_context(_part_path(output, worker).open()) for worker in range(workers)]
            parts = [iter(pa.ipc.open_stream(file)) for file in part_files]
            merged_file = stack.enter_context(path.staging().create())
            writer = stack.enter_context(pyarrow.parquet.ParquetWriter(merged_file, _SCHEMA))
            for table in _merged(parts):
                writer.write_table(table.select(_SCHEMA.names))
        path.commit_staging()
        (output / PARTS).remove()


def _part_path(output: Location, worker: int) -> Location:
    return output / PARTS / str(worker)


def _merged(parts: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.Table]:
    """The parts' rows by rising origin, with one batch of each part in memory."""
    heads = {worker: next(part, None) for worker, part in enumerate(parts)}
    while True:
        current = {worker: head for worker, head in heads.items() if head is not None}
        if not current:
            return
        origins = {worker: to_numbers(head["origin"], np.int64) for worker, head in current.items()}
        complete_up_to = min(origin[-1] for origin in origins.values())  # no later batch has a smaller origin
        taken = []
        for worker, head in current.items():
            count = int(np.searchsorted(origins[worker], complete_up_to, "right"))
            taken.append(head.slice(0, count))
            heads[worker] = head.slice(count) if count < len(head) else next(parts[worker], None)
        yield pa.Table.from_batches(taken).sort_by("origin")

"""predictions.parquet. Each worker writes its own samples in input order, and the parts are merged."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import to_array, to_numbers, to_strings
from psgpu.dump.output_directory import PREDICTIONS
from psgpu.native.ragged import Ragged
from psgpu.schema import Target
from psgpu.system.storage import Location, writing

PARTS = ".predictions"  # a directory with one Arrow stream for each worker


class PredictionPart:
    """One worker's predictions."""

    def __init__(self, output: Location, worker: int, targets: Sequence[Target]) -> None:
        self._target_numbers = list(_prediction_columns(targets).values())
        self._schema = _file_schema(targets).append(pa.field("origin", pa.int64()))
        self._path = _part_path(output, worker)
        self._stack = contextlib.ExitStack()
        with writing(self._path):
            self._path.parent.make_directory()
            file = self._stack.enter_context(self._path.create())
            self._writer = self._stack.enter_context(pa.ipc.new_stream(file, self._schema))

    def write(self, ids: Ragged, predictions: NDArray[np.float32], origin: NDArray[np.int64]) -> None:
        """`predictions` is [samples, targets].

        `origin` is each sample's place in the input. It must rise, also from one call to the next.
        """
        if not len(ids):
            return
        with writing(self._path):
            predicted = [to_array(predictions[:, number]) for number in self._target_numbers]
            columns = [to_strings(ids), *predicted, to_array(origin)]
            self._writer.write_batch(pa.record_batch(columns, schema=self._schema))

    def close(self) -> None:
        with writing(self._path):
            self._stack.close()


def merge_parts(output: Location, workers: int, targets: Sequence[Target]) -> None:
    """Replace the workers' parts by one file in input order, which appears only when it is complete."""
    path = output / PREDICTIONS
    schema = _file_schema(targets)
    with writing(path):
        with contextlib.ExitStack() as stack:
            part_files = [stack.enter_context(_part_path(output, worker).open()) for worker in range(workers)]
            parts = [iter(pa.ipc.open_stream(file)) for file in part_files]
            merged_file = stack.enter_context(path.staging().create())
            writer = stack.enter_context(pyarrow.parquet.ParquetWriter(merged_file, schema, write_page_checksum=True))
            for table in _merged(parts):
                writer.write_table(table.select(schema.names))
        path.commit_staging()
        (output / PARTS).remove()


def _prediction_columns(targets: Sequence[Target]) -> dict[str, int]:
    """The number of the target that each column predicts, by the column's name."""
    columns = {"prediction": 0}
    if len(targets) > 1:
        columns |= {f"prediction_{target.name}": number for number, target in enumerate(targets)}
    return columns


def _file_schema(targets: Sequence[Target]) -> pa.Schema:
    return pa.schema({"ins_id": pa.string(), **dict.fromkeys(_prediction_columns(targets), pa.float32())})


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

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

PREDICTIONS, PARTS = "predictions.parquet", ".predictions"
_SCHEMA = pa.schema({"ins_id": pa.string(), "prediction": pa.float32()})
_PART_SCHEMA = _SCHEMA.append(pa.field("origin", pa.int64()))


class PredictionPart:
    def __init__(self, output: Location, worker: int) -> None:
        self._path, self._stack = output / PARTS / str(worker), contextlib.ExitStack()
        with writing(self._path):
            self._path.parent.make_directory()
            file = self._stack.enter_context(self._path.create())
            self._writer = self._stack.enter_context(pa.ipc.new_stream(file, _PART_SCHEMA))

    def write(self, ids: Ragged, predictions: NDArray[np.float32], origin: NDArray[np.int64]) -> None:
        if len(ids):
            with writing(self._path):
                self._writer.write_batch(
                    pa.record_batch([to_strings(ids), to_array(predictions), to_array(origin)], schema=_PART_SCHEMA)
                )

    def close(self) -> None:
        with writing(self._path):
            self._stack.close()


def merge_parts(output: Location, workers: int) -> None:
    path = output / PREDICTIONS
    with writing(path):
        with contextlib.ExitStack() as stack:
            parts = [
                iter(pa.ipc.open_stream(stack.enter_context((output / PARTS / str(i)).open()))) for i in range(workers)
            ]
            writer = stack.enter_context(
                pyarrow.parquet.ParquetWriter(stack.enter_context(path.staging().create()), _SCHEMA)
            )
            for table in _merged(parts):
                writer.write_table(table.select(_SCHEMA.names))
        path.reveal()
        (output / PARTS).remove()


def _merged(parts: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.Table]:
    heads = [next(part, None) for part in parts]
    while any(head is not None for head in heads):
        origins = {i: to_numbers(head["origin"], np.int64) for i, head in enumerate(heads) if head is not None}
        limit, taken = min(origin[-1] for origin in origins.values()), []
        for i, origin in origins.items():
            head, count = heads[i], int(np.searchsorted(origin, limit, "right"))
            assert head is not None
            taken.append(head.slice(0, count))
            heads[i] = head.slice(count) if count < len(origin) else next(parts[i], None)
        yield pa.Table.from_batches(taken).sort_by("origin")

"""Turning the tensors of finished steps into a dump."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from psgpu.data.columns import LABEL
from psgpu.data.samples import Samples
from psgpu.dump import dump_writer, lines
from psgpu.errors import LeaseError
from psgpu.system.storage import Local, writing
from psgpu.worker.dense.capture import Capture
from psgpu.worker.job_plan import Place, Seat, Start, Task


class Dump:
    """One worker's part of the dump of one phase and epoch. Used off the step's path."""

    def __init__(
        self, task: Task, seat: Seat, start: Start, capture: Capture, place: Place, finished: Mapping[str, int]
    ) -> None:
        config, self._folder = task.config, place.phase + (f"/epoch-{place.epoch}" if task.config.epochs > 1 else "")
        directory, machine = task.output / "dump" / self._folder, f"{seat.machine[0]:03d}"
        name = "-".join(
            filter(None, [config.dump_name, machine if seat.machine[1] > 1 or not config.dump_name else ""])
        )
        share = name, dump_writer.file_count(config.dump_file_num, *seat.machine), *seat.on_machine
        self._task, self._stamp = task, start.stamp
        self._check_newest()
        self._files: dump_writer.AppendedFiles | dump_writer.WholeFiles
        if config.dump_format == "parquet":
            self._files = dump_writer.WholeFiles(directory, *share, dump_writer.parquet_sink, ".parquet")
        elif isinstance(directory, Local) and not config.dump_converter:
            self._files = dump_writer.AppendedFiles(directory, *share)
        else:
            self._files = dump_writer.WholeFiles(
                directory, *share, partial(dump_writer.text_sink, config.dump_converter), ""
            )
        self.go_on(finished)
        self._capture, self._names = capture, lines.file_names(task.files[place.phase])
        self._batches = place.number * (task.pass_size // task.batch_size)

    def finish(self) -> dict[str, int]:
        """The sizes of this worker's files, by their path under dump/."""
        return {f"{self._folder}/{name}": size for name, size in self._files.finish().items()}

    def _check_newest(self) -> None:
        """With --servers, a new run of the job may take over while this one is still alive."""
        with writing(path := self._task.output / "job.id"):
            if self._task.config.servers and path.read() != self._stamp:
                raise LeaseError("this job no longer holds the lease: a newer run has taken over its output")

    def _put(self, data: Any) -> None:
        self._check_newest()
        self._files.write(data)

    def go_on(self, finished: Mapping[str, int]) -> None:
        self._files.go_on({path.removeprefix(f"{self._folder}/"): size for path, size in finished.items()})

    def write(self, samples: Samples, order: np.ndarray, predictions: Tensor, captured: Sequence[Tensor]) -> None:
        """`order` is [batches, local size]; each captured tensor has a leading dimension of batches too."""
        outputs, parameters = captured[: len(self._capture.modules)], captured[len(self._capture.modules) :]
        if self._capture.fields:
            computed = dict(zip(["prediction", *self._capture.modules], [predictions, *outputs], strict=True))
            self._write_fields(samples, order.reshape(-1), computed)
        if parameters:
            named = [*zip(self._capture.parameters, parameters, strict=True)]
            batches = range(len(order))
            self._put(
                b"".join(
                    lines.parameter_line(self._batches + i, name, values.numpy()[i])
                    for i in batches
                    for name, values in named
                )
            )
        self._batches += len(order)

    def _write_fields(self, samples: Samples, order: np.ndarray, computed: dict[str, Tensor]) -> None:
        config, columns, slots = self._task.config, self._task.columns, self._task.dumped_slots
        places = np.flatnonzero(order >= 0)
        samples = samples[order[places]]
        ids = lines.instance_ids(samples, self._names)
        if config.dump_interval > 1:
            kept = lines.select(
                samples, ids, config.dump_interval, config.seed if config.dump_sampling == "random" else None
            )
            samples, ids, places = samples[kept], ids[kept], places[kept]

        def field(name: str) -> lines.Field:
            if name in computed:
                values: np.ndarray = computed[name].numpy()
                return values.reshape(len(order), -1).take(places, axis=0)
            if name in slots and name not in columns.values:
                return samples.with_slots([slots.index(name)]).keys
            place = range(LABEL, LABEL + 1) if name == "label" else columns.values[name]
            return samples.values[:, place.start : place.stop]

        fields = {name: field(name) for name in self._capture.fields}
        if config.dump_format == "values":
            self._put(lines.value_lines(len(ids), fields, config.dump_decimals))
        else:
            self._put(
                (lines.field_table if config.dump_format == "parquet" else lines.field_lines)(
                    ids, samples.content, fields
                )
            )

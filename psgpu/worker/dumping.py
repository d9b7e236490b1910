"""Turning the tensors of finished steps into a dump."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.data.schema import LABEL
from psgpu.dump import lines
from psgpu.dump.files import DumpFiles
from psgpu.worker.capture import Capture
from psgpu.worker.task import Task


class Dump:
    """One worker's part of the dump of one phase and epoch. Used off the step's path."""

    def __init__(self, task: Task, capture: Capture, phase: str, epoch: int, rank: int) -> None:
        config = task.config
        directory = Path(config.output, "dump", phase, f"epoch-{epoch}" if config.epochs > 1 else "")
        self._files = DumpFiles(directory, config.dump_name or "000", config.dump_file_num, rank, task.workers)
        self._task, self._capture, self._names = task, capture, lines.file_names(task.files[phase])
        self._batches = 0

    def write(self, samples: Samples, order: np.ndarray, predictions: Tensor, captured: Sequence[Tensor]) -> None:
        """`order` is [batches, local size]; each captured tensor has a leading dimension of batches too."""
        outputs, parameters = captured[: len(self._capture.modules)], captured[len(self._capture.modules) :]
        if self._task.config.dump_fields:
            computed = dict(zip(["prediction", *self._capture.modules], [predictions, *outputs], strict=True))
            self._write_fields(samples, order.reshape(-1), computed)
        if parameters:
            named = [*zip(self._capture.parameters, parameters, strict=True)]
            batches = range(len(order))
            self._files.write(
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

        self._files.write(lines.field_lines(ids, samples.content, {name: field(name) for name in config.dump_fields}))

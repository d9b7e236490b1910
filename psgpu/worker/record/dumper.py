"""Turning the tensors of finished steps into a dump."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import LABEL
from psgpu.data.samples import Samples
from psgpu.dump import lines
from psgpu.dump.dump_writer import AppendedFiles, WholeFiles, file_count, parquet_sink, text_sink
from psgpu.errors import LeaseError
from psgpu.system.storage import Local, Location, writing
from psgpu.worker.dense.capture import Capture
from psgpu.worker.job_plan import DumpPlan, JobPlan, Rank
from psgpu.worker.job_state import Place
from psgpu.worker.messages import Start


class Dumper:
    """One worker's part of the dump of one phase and epoch. It writes on the recorder's thread."""

    def __init__(
        self, plan: JobPlan, rank: Rank, start: Start, capture: Capture, place: Place, finished: Mapping[str, int]
    ) -> None:
        """`finished` has the sizes of the dump files that a checkpoint lists, by their path under dump/."""
        self._plan = plan
        self._job_file = start.job_file
        self._capture = capture
        self._file_names = lines.file_names(plan.data.files[place.phase])
        self._batches_before = place.number * (plan.data.pass_size // plan.data.batch_size)
        self._folder: str = place.phase.label
        if plan.schedule.epochs > 1:
            self._folder += f"/epoch-{place.epoch}"
        self._check_run_is_newest()
        self._files = _open_files(plan.dump, plan.output / "dump" / self._folder, rank)
        self.continue_after(finished)

    def write(self, samples: Samples, real: NDArray[np.bool_], predictions: Tensor, captured: Sequence[Tensor]) -> None:
        """Dump some batches. `real` [batches, local size] says where the samples stand in them; the rest is padding.

        Each captured tensor has the batches as its first dimension too.
        """
        modules = self._capture.modules
        if self._capture.fields:
            outputs = dict(zip(modules, captured[: len(modules)], strict=True))
            self._write_fields(samples, real.reshape(-1), {"prediction": predictions, **outputs})
        if self._capture.parameters:
            parameters = dict(zip(self._capture.parameters, captured[len(modules) :], strict=True))
            self._write_parameters(len(real), parameters)
        self._batches_before += len(real)

    def finish(self) -> dict[str, int]:
        """Make this worker's files durable. Returns their sizes by their path under dump/."""
        return {f"{self._folder}/{name}": size for name, size in self._files.finish().items()}

    def continue_after(self, finished: Mapping[str, int]) -> None:
        """Tell the writer of all workers' finished files, so that a new file gets a new name."""
        self._files.continue_after({path.removeprefix(f"{self._folder}/"): size for path, size in finished.items()})

    def _write_parameters(self, batches: int, parameters: Mapping[str, Tensor]) -> None:
        text = []
        for batch in range(batches):
            for name, values in parameters.items():
                text.append(lines.parameter_line(self._batches_before + batch, name, values.numpy()[batch]))
        self._put(b"".join(text))

    def _write_fields(self, samples: Samples, real: NDArray[np.bool_], computed: Mapping[str, Tensor]) -> None:
        dump = self._plan.dump
        rows = np.flatnonzero(real)  # of the computed tensors
        ids = lines.instance_ids(samples, self._file_names)
        if dump.interval > 1:
            kept = lines.select(samples, ids, dump.interval, self._plan.seed if dump.sampling == "random" else None)
            samples = samples[kept]
            ids = ids[kept]
            rows = rows[kept]

        fields: dict[str, lines.Field] = {}
        for name in self._capture.fields:
            if name in computed:
                fields[name] = computed[name].numpy().reshape(len(real), -1).take(rows, axis=0)
            else:
                fields[name] = self._input_field(samples, name)

        if dump.format == "values":
            self._put(lines.value_lines(len(ids), fields, dump.decimals))
        elif dump.format == "parquet":
            self._put(lines.field_table(ids, samples.content, fields))
        else:
            self._put(lines.field_lines(ids, samples.content, fields))

    def _input_field(self, samples: Samples, name: str) -> lines.Field:
        """Return a slot of the data: its numbers if it has been read as numbers, and else its keys."""
        value_columns = self._plan.data.columns.values
        key_slots = self._plan.dumped_slots
        if name in key_slots and name not in value_columns:
            return samples.with_slots([key_slots.index(name)]).keys
        columns = range(LABEL, LABEL + 1) if name == "label" else value_columns[name]
        return samples.values[:, columns.start : columns.stop]

    def _put(self, data: Any) -> None:
        self._check_run_is_newest()
        self._files.write(data)

    def _check_run_is_newest(self) -> None:
        """With --servers, a new run of the job may take over while this one is still alive."""
        if not self._plan.uses_running_servers:
            return
        path = self._plan.output / "job.id"
        with writing(path):
            if path.read() != self._job_file:
                raise LeaseError("this job no longer holds the lease: a newer run has taken over its output")


def _open_files(dump: DumpPlan, directory: Location, rank: Rank) -> AppendedFiles | WholeFiles:
    name = f"{rank.machine:03d}"
    if dump.name:
        name = dump.name if rank.machines == 1 else f"{dump.name}-{name}"
    count = file_count(dump.file_count, rank.machine, rank.machines)
    worker = rank.worker_on_machine
    workers = rank.workers_on_machine
    if dump.format == "parquet":
        return WholeFiles(directory, name, count, worker, workers, parquet_sink, ".parquet")
    if isinstance(directory, Local) and not dump.converter:
        return AppendedFiles(directory, name, count, worker, workers)
    return WholeFiles(directory, name, count, worker, workers, partial(text_sink, dump.converter), "")

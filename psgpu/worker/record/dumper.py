"""Turning the tensors of finished steps into a dump."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from psgpu.data.samples import Samples
from psgpu.data.seen_values import Values
from psgpu.dump import lines
from psgpu.dump.dump_writer import AppendedFiles, WholeFiles, file_count, parquet_sink, text_sink
from psgpu.dump.output_directory import DUMP, DUMP_VALUES, JOB_ID
from psgpu.errors import LeaseError
from psgpu.native.threads import Threads
from psgpu.system.storage import Local, Location, writing
from psgpu.worker.dense.capture import Capture
from psgpu.worker.job_plan import DumpPlan, JobPlan, Rank
from psgpu.worker.job_state import Place
from psgpu.worker.messages import Start
from psgpu.worker.record.chunk import Chunk
from psgpu.worker.record.sample_labels import labels_of
from psgpu.worker.record.values_writer import ValuesWriter


class Dumper:
    """One worker's part of the dump of one phase and epoch."""

    def __init__(
        self,
        plan: JobPlan,
        rank: Rank,
        start: Start,
        capture: Capture,
        place: Place,
        steps: int,
        finished: Mapping[str, int],
    ) -> None:
        """It begins after that many `steps` of the pass at `place`.

        `finished` has the sizes of the dump files that a checkpoint lists, by their path under dump/.
        """
        self._plan = plan
        self._job_file = start.job_file
        self._capture = capture
        self._file_names = lines.file_names(plan.data.files[place.phase])
        self._batches_before = place.number * (plan.data.pass_size // plan.data.batch_size) + steps
        self._folder: str = place.phase.label
        if plan.schedule.epochs > 1:
            self._folder += f"/epoch-{place.epoch}"
        self._check_run_is_newest()
        directory = plan.output / DUMP / self._folder
        self._files = _open_files(plan.dump, directory, rank, plan.timeout)
        self._values_writer = None
        if rank.worker == 0 and plan.slots_with_values:
            self._values_writer = ValuesWriter(plan.output / DUMP_VALUES / self._folder, plan.schema)
        self.continue_after(finished)

    def format(self, chunk: Chunk, threads: Threads) -> list[Any]:
        """Return what `write` takes. Chunks must be formatted and written in their order."""
        pieces = []
        if self._capture.fields and self._plan.dump.format == "parquet":
            pieces.append(self._format_fields(chunk))
        elif self._capture.fields:
            parts = [chunk.part(batches) for batches in threads.ranges(len(chunk.orders), least=1)]
            pieces.append(b"".join(threads.map(self._format_fields, parts)))
        if self._capture.parameters:
            pieces.append(self._format_parameters(chunk))
        self._batches_before += len(chunk.orders)
        return pieces

    def write(self, pieces: Sequence[Any], values: Values) -> None:
        """`values` are those of the pieces' pass."""
        if self._values_writer and self._values_writer.lacks(values):
            self._check_run_is_newest()
            self._values_writer.write(values)
        for piece in pieces:
            self._check_run_is_newest()
            self._files.write(piece)

    def finish(self) -> dict[str, int]:
        """Make this worker's files durable. Returns their sizes by their path under dump/."""
        return {f"{self._folder}/{name}": size for name, size in self._files.finish().items()}

    def continue_after(self, finished: Mapping[str, int]) -> None:
        """Tell the writer of all workers' finished files, so that a new file gets a new name."""
        by_name = {path.removeprefix(f"{self._folder}/"): size for path, size in finished.items()}
        self._files.continue_after(by_name)  # the files of other folders keep their paths

    def _format_parameters(self, chunk: Chunk) -> bytes:
        parameters = dict(zip(self._capture.parameters, chunk.captured[len(self._capture.modules) :], strict=True))
        text = []
        for batch in range(len(chunk.orders)):
            for name, values in parameters.items():
                text.append(lines.parameter_line(self._batches_before + batch, name, values[batch]))
        return b"".join(text)

    def _format_fields(self, chunk: Chunk) -> Any:
        dump = self._plan.dump
        modules = self._capture.modules
        outputs = dict(zip(modules, chunk.captured[: len(modules)], strict=True))
        samples, rows = chunk.real_samples()
        ids = lines.instance_ids(samples, self._file_names)
        if dump.interval > 1:
            kept = lines.select(samples, ids, dump.interval, self._plan.seed if dump.sampling == "random" else None)
            samples = samples[kept]
            ids = ids[kept]
            rows = rows[kept]

        predictions = chunk.predictions_at(rows)
        padded_rows = sum(map(len, chunk.orders))
        fields: dict[str, lines.Field] = {}
        for name in self._capture.fields:
            if name in outputs:
                fields[name] = outputs[name].reshape(padded_rows, -1).take(rows, axis=0)
            elif name in self._capture.target_fields:
                kind, target = self._capture.target_fields[name]
                if kind == "label":
                    fields[name] = labels_of(self._plan.data.columns, samples, target)[:, None]
                else:
                    fields[name] = predictions[:, target, None]
            else:
                fields[name] = self._input_field(samples, name)

        if dump.format == "values":
            return lines.value_lines(len(ids), fields, dump.decimals)
        if dump.format == "parquet":
            return lines.field_table(ids, samples.content, fields)
        return lines.field_lines(ids, samples.content, fields)

    def _input_field(self, samples: Samples, name: str) -> lines.Field:
        """Return a slot of the data: its numbers if it has been read as numbers, and else its keys."""
        value_columns = self._plan.data.columns.values
        key_slots = self._plan.dumped_slots
        if name in key_slots and name not in value_columns:
            return samples.with_slots([key_slots.index(name)]).keys
        columns = value_columns[name]
        return samples.values[:, columns.start : columns.stop]

    def _check_run_is_newest(self) -> None:
        """With --servers, a new run of the job may take over while this one is still alive."""
        if not self._plan.uses_running_servers:
            return
        path = self._plan.output / JOB_ID
        with writing(path):
            if path.read() != self._job_file:
                raise LeaseError("this job no longer holds the lease: a newer run has taken over its output")


def _open_files(dump: DumpPlan, directory: Location, rank: Rank, timeout: float) -> AppendedFiles | WholeFiles:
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
    return WholeFiles(directory, name, count, worker, workers, partial(text_sink, dump.converter, timeout), "")

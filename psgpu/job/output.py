"""A job's output directory."""

import fcntl
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from psgpu.checkpoint.checked_files import replace_file
from psgpu.checkpoint.manifest import DESCRIPTOR, complete_numbers
from psgpu.config.job import JobConfig
from psgpu.config.toml import format_options
from psgpu.dump.dump_writer import cut_back
from psgpu.errors import InputError
from psgpu.system.storage import Local, locate, reading, writing
from psgpu.worker.job_plan import Start, Task

SUMMARY = "summary.json"
_RESULTS = (SUMMARY, "checkpoint", "dump", "profile", "metrics.jsonl", "predictions.parquet", ".predictions")
_OWN = (*_RESULTS, "job.toml", "job.id")


class Output:
    """psgpu touches only its own entries there."""

    def __init__(self, config: JobConfig) -> None:
        self.path, self._config = locate(config.output), config
        self._lock: int | None = None
        self.entries = {(self.path / name).real() for name in (*_OWN, *[DESCRIPTOR] * (not config.fleet_desc))}

    def job(self) -> str:
        """The id of the job that is there, or a new one."""
        with reading(self.path):
            return (
                (self.path / "job.id").read().decode().partition("\n")[0]
                if (self.path / "job.id").kind
                else uuid.uuid4().hex
            )

    def summary(self) -> dict[str, Any] | None:
        path = self.path / SUMMARY
        try:
            return json.loads(path.read()) if path.kind else None
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: damaged or unreadable: {error}") from None

    def check(self, inputs: Iterable[str]) -> None:
        """Refuse to replace a result without leave, and an input at all."""
        if isinstance(self.path, Local):
            nearest = self.path.absolute()
            while not os.path.lexists(nearest.path):
                nearest = nearest.parent
            if nearest.kind != "directory" or not os.access(nearest.path, os.W_OK | os.X_OK):
                raise InputError(f"--output {self.path}: {nearest} is not a directory that can be written")
        for path in map(locate, inputs):
            for form in {path.real(), os.path.join(path.parent.real(), path.name)}:
                if any(form == entry or form.startswith(entry + os.sep) for entry in self.entries):
                    raise InputError(f"{path} is an input, and lies where this job writes. Choose another --output.")

    def check_free(self) -> None:
        with reading(self.path):
            present = set(self.path.names())
        checkpoints = complete_numbers(self.path / "checkpoint")
        foreign = (
            "job.id" not in present
            and present & {*_RESULTS, "job.toml", *[DESCRIPTOR] * (not self._config.fleet_desc)}
            and not (self._config.resume and checkpoints)
        )
        if not self._config.overwrite and (
            foreign or ((SUMMARY in present or checkpoints) and not self._config.resume)
        ):
            resume = "--resume or " * bool(checkpoints and self._config.checkpoint)
            raise InputError(
                f"{self.path} already holds a result. Choose another --output, or pass {resume}--overwrite."
            )

    def prepare(self, task: Task, start: Start) -> None:
        """Remove what an earlier job, or this one since its checkpoint, has left; and record this one."""
        text = format_options(vars(replace(task.config, resume=False)), JobConfig)
        with writing(self.path):
            self.path.make_directory()
            if not self._config.servers:  # with servers, the lease keeps two runs of one job apart
                self._take_lock()
            self.check_free()
            replace_file(self.path / "job.id", start.stamp)  # from now on an older run adds nothing to the dumps
            if "progress" in task.parts:
                assert task.checkpoint
                if complete_numbers(self.path / "checkpoint", after=task.checkpoint.manifest.sequence):
                    raise InputError(f"{self.path} has gained a checkpoint while this job started. Run it again.")
                cut_back(self.path / "dump", task.state.dumps)
            else:
                for name in _RESULTS:  # the mark of success goes first
                    (self.path / name).remove()
        if not task.predicting:
            replace_file(self.path / "job.toml", text.encode())
        if not (task.config.fleet_desc or task.predicting or "progress" in task.parts):
            replace_file(self.path / DESCRIPTOR, task.descriptor.text.encode())

    def _take_lock(self) -> None:
        if not isinstance(self.path, Local):
            return
        self._lock = os.open(self.path.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path} is in use by a job that is still running") from None
        except OSError:
            pass  # some network file systems have no locks

    def finish(self, summary: dict[str, Any]) -> None:
        replace_file(self.path / SUMMARY, (json.dumps(summary, indent=1) + "\n").encode())

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

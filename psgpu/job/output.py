"""A job's output directory, and its locks on that and on the directory that it publishes to."""

import json
import os
import re
import socket
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from psgpu.analysis.importance_file import IMPORTANCE, is_importance_file
from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.manifest import DESCRIPTOR, complete_numbers
from psgpu.config.job import JobConfig
from psgpu.config.server_options import is_loopback
from psgpu.config.toml import format_options
from psgpu.data.paths import DataFile
from psgpu.dump.dump_writer import truncate_to_checkpoint
from psgpu.dump.key_values import remove_key_values
from psgpu.dump.output_directory import DUMP, DUMP_VALUES, JOB_ID, JOB_OPTIONS, SUMMARY
from psgpu.errors import InputError, warn
from psgpu.job.directories import check_writable
from psgpu.job.output_names import RESULTS
from psgpu.job.resolve.request import Request
from psgpu.system.locks.directory_lock import lock_directory
from psgpu.system.locks.holder import Lock
from psgpu.system.storage import locate, reading, writing
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase
from psgpu.worker.messages import Start

_WAITS_PER_TIMEOUT = 3  # the leader may have to wait out a dead run's two locks, and the other launchers with it


class Output:
    """psgpu touches only its own entries there."""

    def __init__(self, request: Request) -> None:
        self.path = locate(request.options.output)
        self._request = request
        self._options = request.options
        self._locks: list[Lock] = []  # the output's comes first
        self._own_names = request.output_names
        self._own_paths = {(self.path / name).real() for name in self._own_names}

    def job_id(self) -> str:
        """Return the id of the job that is there, or a new one. A checkpoint has its job's id too."""
        path = self.path / JOB_ID
        with reading(path):
            if not path.kind:
                return uuid.uuid4().hex
            first_line, _, _ = path.read().partition(b"\n")
        if re.fullmatch(rb"[0-9a-f]{32}", first_line):
            return first_line.decode()
        warn(f"{path} is damaged, so the job gets a new id")
        return uuid.uuid4().hex

    def summary(self) -> dict[str, Any] | None:
        """Return the summary of the job that has finished there, if one has. A checkpoint can replace a damaged one."""
        path = self.path / SUMMARY
        with reading(path):
            if not path.kind:
                return None
            summary = parse_summary(path.read())
        if summary is None and not self._request.start.resumes:
            raise InputError(f"{path} is damaged, and the job has no checkpoint. Remove the file to run the job again.")
        if summary is None:
            warn(f"{path} is damaged, and is written anew from the checkpoint")
        return None if summary and "watch" in summary else summary  # such a job has only stopped

    def check_before_start(self, files: Mapping[Phase, Sequence[DataFile]]) -> None:
        """Raise if the output cannot be written, holds one of the inputs, or holds a result that must stay."""
        check_writable("--output", self._options.output)
        inputs = self._request.settings_files
        start = self._request.start
        if start.checkpoint and not start.resumes:
            inputs.append(str(start.checkpoint.directory))
        inputs += filter(None, [self._options.publish, self._options.table_dir])
        inputs += [file.path for own in files.values() for file in own]
        for path in inputs:
            self._check_not_in_the_way(path)
        if not self._request.trains and complete_numbers(self.path / "checkpoint"):
            raise InputError(f"{self.path} holds a trained model. Choose another --output for the predictions.")
        self._check_no_result()

    def prepare(self, plan: JobPlan, start: Start) -> None:
        """Remove what an earlier job has left, or what this one has written since its checkpoint; record this one."""
        settings = self.settings_texts(plan)  # first, as it may refuse an option
        self._check_room_for_values(plan)
        self._take_locks(plan, start)
        with writing(self.path):
            self._check_no_result()  # again, now that no other job can write one
            had_job = bool((self.path / JOB_ID).kind)
            replace_file(self.path / JOB_ID, start.job_file)  # from now on an older run adds nothing to the dumps
            if resumed := plan.start.resumed:
                if complete_numbers(self.path / "checkpoint", after=resumed.manifest.sequence):
                    raise InputError(f"{self.path} has gained a checkpoint while this job started. Run it again.")
                (self.path / SUMMARY).remove()  # a damaged one, or that of a watching job's last stop
                truncate_to_checkpoint(self.path / DUMP, plan.state.dumps)
            else:
                for name in RESULTS:
                    (self.path / name).remove()
                if IMPORTANCE in self._own_names:
                    (self.path / IMPORTANCE).remove()
                if had_job:
                    remove_key_values(self.path)
        for name, text in settings.items():
            replace_file(self.path / name, text.encode())

    def check(self) -> None:
        """Raise if another writer is known to have taken one of the directories. This never waits."""
        for lock in self._locks:
            lock.check()

    def finish(self, summary: dict[str, Any]) -> None:
        self._locks[0].confirm()
        replace_file(self.path / SUMMARY, (json.dumps(summary, indent=1) + "\n").encode())

    def close(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def settings_texts(self, plan: JobPlan) -> dict[str, str]:
        """Return the texts that let a user repeat a training job."""
        if not self._request.trains:
            return {}
        texts = {JOB_OPTIONS: format_options(plan.options, JobConfig)}
        if not self._request.fleet_desc and not plan.start.resumes:
            texts[DESCRIPTOR] = plan.descriptor.text
        return texts

    def _check_not_in_the_way(self, input_path: str) -> None:
        path = locate(input_path)
        link = os.path.join(path.parent.real(), path.name)  # if the input is a link, both it and its target count
        for form in (path.real(), link):
            if any(form == own or form.startswith(own + os.sep) for own in self._own_paths):
                raise InputError(f"{path} is an input, and lies where this job writes. Choose another --output.")

    def _check_room_for_values(self, plan: JobPlan) -> None:
        folder = self.path / DUMP_VALUES
        with reading(folder):
            if plan.slots_with_values and folder.kind == "file":
                raise InputError(
                    f"{folder} is a file, where this job needs a directory. Move it, or pass --no-dump-values."
                )

    def _check_no_result(self) -> None:
        """Raise if the output holds a result, or somebody else's files under our names, and `--overwrite` is off."""
        if self._options.overwrite:
            return
        with reading(self.path):
            present = set(self.path.names())
        has_checkpoints = bool(complete_numbers(self.path / "checkpoint"))
        if self._options.resume and has_checkpoints:
            return
        has_foreign_files = JOB_ID not in present and not present.isdisjoint(self._own_names)
        if IMPORTANCE in present & self._own_names and not is_importance_file(self.path / IMPORTANCE):
            has_foreign_files = True
        has_result = SUMMARY in present or has_checkpoints
        if has_foreign_files or (has_result and not self._options.resume):
            ways = "--resume or --overwrite" if has_checkpoints and self._options.checkpoint else "--overwrite"
            raise InputError(f"{self.path} already holds a result. Choose another --output, or pass {ways}.")

    def _take_locks(self, plan: JobPlan, start: Start) -> None:
        """The job has its servers' lease by now. So it may replace a run that hangs, and had that lease before."""
        directories = [self.path]
        if plan.schedule.publish_to and locate(plan.schedule.publish_to).real() != self.path.real():
            directories.append(locate(plan.schedule.publish_to))
        servers = _names_for_all_machines(start.servers) if plan.uses_running_servers else ""
        seconds = plan.timeout / _WAITS_PER_TIMEOUT
        for directory in directories:
            lock = lock_directory(
                directory,
                "a job that is still running",
                other_machine_seconds=seconds if self._options.resume else 0,  # it may be replacing that machine
                servers=servers,
                lease_seconds=seconds,
            )
            self._locks.append(lock)


def _names_for_all_machines(addresses: Sequence[str]) -> str:
    """A loopback address names another server on each machine."""
    return ",".join(
        f"{address} of {socket.gethostname()}" if is_loopback(address) else address for address in addresses
    )


def parse_summary(text: bytes) -> dict[str, Any] | None:
    """Return None if it is damaged."""
    try:
        summary = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return summary if isinstance(summary, dict) and "version" in summary else None

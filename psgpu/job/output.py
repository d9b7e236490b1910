"""A job's output directory."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from psgpu.checkpoint.files import replace_file, writing
from psgpu.checkpoint.manifest import complete_checkpoints
from psgpu.config.job import JobConfig
from psgpu.config.toml import format_options
from psgpu.errors import InputError

_RESULTS = ("summary.json", "checkpoint", "dump", "profile")  # the mark of success goes first
_OWN = (*_RESULTS, "job.toml", "job.id")


class Output:
    """psgpu touches only its own entries there."""

    def __init__(self, config: JobConfig) -> None:
        self.path, self._config = Path(config.output), config
        self._lock: int | None = None
        self.entries = {os.path.realpath(self.path / name) for name in _OWN}
        try:
            self.job = (self.path / "job.id").read_text().strip()
        except OSError:
            self.job = uuid.uuid4().hex

    def check(self, inputs: Iterable[str]) -> None:
        """Refuse to replace a result without leave, and an input at all."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--output {self.path}: {nearest} is not a directory that can be written")
        for path in inputs:
            for form in {
                os.path.realpath(path),
                os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)),
            }:
                if any(form == entry or form.startswith(entry + os.sep) for entry in self.entries):
                    raise InputError(f"{path} is an input, and lies where this job writes. Choose another --output.")
        self._check_free()

    def _check_free(self) -> None:
        present = [name for name in _OWN if os.path.lexists(self.path / name)]
        result = "summary.json" in present or complete_checkpoints(self.path / "checkpoint")
        foreign = "job.id" not in present and set(present) & set(_RESULTS)
        if (result or foreign) and not self._config.overwrite:
            raise InputError(f"{self.path} already holds a result. Choose another --output, or pass --overwrite.")

    def prepare(self, resolved: JobConfig) -> None:
        """Remove what an earlier job left, and record this one."""
        text = format_options(resolved)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._config.servers:  # with servers, the lease keeps two runs of one job apart
                self._take_lock()
            self._check_free()
            for path in (self.path / name for name in _RESULTS):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        replace_file(self.path / "job.id", f"{self.job}\n".encode())
        replace_file(self.path / "job.toml", text.encode())

    def _take_lock(self) -> None:
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path} is in use by a job that is still running") from None
        except OSError:
            pass  # some network file systems have no locks

    def finish(self, summary: dict[str, Any]) -> None:
        replace_file(self.path / "summary.json", (json.dumps(summary, indent=1) + "\n").encode())

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

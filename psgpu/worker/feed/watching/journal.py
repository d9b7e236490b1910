"""The order in which a job has taken its files since its checkpoint, so that a resumed job repeats it.

It also says how many passes the job had come, so that a resumed one gives replicas no older model than they have.
The ledger alone makes each sample count once, also if the journal is missing or damaged.
"""

import contextlib
from collections import deque

from psgpu.checkpoint.files.checked_json import read_json, write_json
from psgpu.checkpoint.records import TakenFileRecord, journal_from_json
from psgpu.checkpoint.versions import JOURNAL_FORMAT
from psgpu.errors import InputError, JobError, warn
from psgpu.system.storage import Location

_FORMAT = "psgpu-journal"


class Journal:
    def __init__(self, file: Location, passes: int) -> None:
        """The job has that many `passes` behind it."""
        self.to_repeat: deque[TakenFileRecord] = deque()  # the caller takes them from the left
        self.saved_passes = 0  # those of a complete checkpoint. Any thread may raise it
        self.earlier_passes = 0  # that the job had read before this run
        self._passes = passes  # that it has read now
        self._file = file
        self._taken: deque[TakenFileRecord] = deque()
        self._has_failed = False
        with contextlib.suppress(OSError):  # reading it would name the cause
            if not file.kind:
                return
        try:
            content = read_json(file, _FORMAT, JOURNAL_FORMAT, what="the journal of a psgpu job")
            record = journal_from_json(content, file)
            self.to_repeat.extend(own for own in record.files if own.first_pass >= passes)
            self.earlier_passes = record.passes
        except InputError as error:
            warn(f"{error}. The files since the checkpoint may be trained in another order than before.")

    @property
    def is_behind(self) -> bool:
        """Whether the job has read fewer passes than before this run."""
        return self._passes < self.earlier_passes

    def add_pass(self, number: int, begins: TakenFileRecord | None) -> None:
        """Call it before the pass's first step, with the file that it `begins`, if any."""
        self._passes = number + 1
        if begins:
            self._taken.append(begins)
        while self._taken and self._taken[0].first_pass < self.saved_passes:
            self._taken.popleft()
        fields = {"files": [*self._taken, *self.to_repeat], "passes": max(self._passes, self.earlier_passes)}
        try:
            write_json(self._file, _FORMAT, JOURNAL_FORMAT.version, fields)
        except JobError as error:
            if not self._has_failed:
                warn(f"{error}. The job goes on, and after a crash it may take its newest files in another order.")
            self._has_failed = True

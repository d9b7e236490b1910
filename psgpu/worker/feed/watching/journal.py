"""The order in which a job has taken its files since its checkpoint, so that a resumed job repeats it.

The ledger alone makes each sample count once. So a journal that is missing or damaged costs only that order.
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
        self._file = file
        self._taken: deque[TakenFileRecord] = deque()
        self._has_failed = False
        with contextlib.suppress(OSError):  # reading it would name the cause
            if not file.kind:
                return
        try:
            content = read_json(file, _FORMAT, JOURNAL_FORMAT, what="the journal of a psgpu job")
            self.to_repeat.extend(own for own in journal_from_json(content, file).files if own.first_pass >= passes)
        except InputError as error:
            warn(f"{error}. The files since the checkpoint may be trained in another order than before.")

    def add(self, file: TakenFileRecord) -> None:
        """Call it before the file's first step."""
        self._taken.append(file)
        while self._taken and self._taken[0].first_pass < self.saved_passes:
            self._taken.popleft()
        try:
            write_json(self._file, _FORMAT, JOURNAL_FORMAT.version, {"files": [*self._taken, *self.to_repeat]})
        except JobError as error:
            if not self._has_failed:
                warn(f"{error}. The job goes on, and after a crash it may take its newest files in another order.")
            self._has_failed = True

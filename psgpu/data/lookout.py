"""Looking again and again at the files that some PATHs name, to tell which of them are complete."""

import errno
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from psgpu.data.globs import FileSearch
from psgpu.errors import listing
from psgpu.system.storage import Local, Location, Status, locate, reading

# What tools add to the name of a file that they are still writing, in lower case.
TEMPORARY_SUFFIXES = (
    ".tmp",
    ".temp",
    ".part",
    ".partial",
    ".filepart",
    ".inprogress",
    ".crdownload",
    "._copying_",
    "~",
)

_LOCAL_PAUSE_SECONDS = 0.25  # between two looks
_REMOTE_PAUSE_SECONDS = 1.0
_PAUSE_PER_LOOK = 4  # a slow look is followed by a pause of this many times its duration
_LONGEST_SILENCE_SECONDS = 3600


class Sighting(NamedTuple):
    """A file in its present size and with its present time."""

    location: Location
    status: Status
    arrived: float  # when it became so, in seconds since the epoch. It lies between two looks
    seen_at: float  # the first time, on the monotonic clock

    def has_changed(self) -> bool:
        """Whether a local file is no longer so. A store is not asked, as that would cost a request."""
        try:
            return isinstance(self.location, Local) and self.location.status() != self.status
        except OSError:
            return True


class Reminder:
    """When to say that the job is still waiting: after `quiet_seconds`, and then at doubling intervals."""

    def __init__(self, quiet_seconds: float, at_once: bool = False) -> None:
        self._quiet_seconds = quiet_seconds
        self._began = time.monotonic()
        self._due_after = 0 if at_once else quiet_seconds

    @property
    def seconds(self) -> float:
        """Of the wait so far."""
        return time.monotonic() - self._began

    def restart(self) -> None:
        self._began = time.monotonic()
        self._due_after = self._quiet_seconds

    def take_if_due(self) -> bool:
        waited = self.seconds
        if waited < self._due_after:
            return False
        self._due_after = waited + min(max(waited, self._quiet_seconds), _LONGEST_SILENCE_SECONDS)
        return True


class Lookout:
    """A file is *complete* if neither its name nor a directory's is hidden or temporary, and it has settled.

    It has *settled* if it has kept its size and time for some seconds, or is in an object store, which shows only
    whole files. That is measured by this machine's clock alone, as a file server's may differ.
    """

    def __init__(self, paths: Sequence[str], skip: Collection[str], settle_seconds: float) -> None:
        """`skip` has real paths that are no data."""
        self.files: dict[str, Sighting] = {}  # by real path, so that a link to a file is not another file
        self.looked_at = 0.0  # in seconds since the epoch
        self.unreadable: dict[str, str] = {}  # the entries that were passed over, each with the cause
        self._absent: list[str] = []  # the PATHs that name nothing
        self._temporary: list[str] = []
        self._paths = paths
        self._skip = skip
        self._settle_seconds = settle_seconds
        is_local = all(isinstance(locate(path), Local) for path in paths)
        self._least_pause = _LOCAL_PAUSE_SECONDS if is_local else _REMOTE_PAUSE_SECONDS
        self._look_began = 0.0  # this and the next are on the monotonic clock
        self._next_look = 0.0

    @property
    def seconds_to_next_look(self) -> float:
        return max(0, self._next_look - time.monotonic())

    def look(self) -> None:
        """Raise InputError, and keep what was seen before, if a directory cannot be listed."""
        began = time.monotonic()
        now = time.time()
        try:
            self.files = self._sightings(now)
        finally:
            ended = time.monotonic()
            self._next_look = ended + max(self._least_pause, _PAUSE_PER_LOOK * (ended - began))
        self._look_began = began
        self.looked_at = now

    def is_complete(self, file: Sighting) -> bool:
        shows_whole_files = not isinstance(file.location, Local) and not file.location.path.startswith("hdfs:")
        if shows_whole_files or not self._settle_seconds:
            return True
        return self._look_began - file.seen_at >= self._settle_seconds

    def reasons_to_wait(self) -> list[str]:
        """Return phrases about what the last look has seen and that may be why no file is complete."""
        changing = [str(file.location) for file in self.files.values() if not self.is_complete(file)]
        kinds = {
            "not there": self._absent,
            "still changing": changing,
            "with a temporary name": self._temporary,
            "unreadable": [f"{path} ({cause})" for path, cause in self.unreadable.items()],
        }
        return [f"{kind}: {listing(names, 8)}" for kind, names in kinds.items() if names]

    def _sightings(self, now: float) -> dict[str, Sighting]:
        search = _LenientSearch(self._skip)
        statuses: dict[Location, Status | None] = {}
        absent = []
        for path in self._paths:
            with reading(path):
                found = search.matches(locate(path))
                statuses |= {file: search.status(file) for file in search.files_under(found)}
            if not found:
                absent.append(path)
        self._absent = absent
        self._temporary = search.temporary
        self.unreadable = search.unreadable

        seen_at = time.monotonic()
        sightings = {}
        for location, status in statuses.items():
            if status is None:  # it has just gone
                continue
            real_path = location.real()
            earlier = self.files.get(real_path)
            if earlier and earlier.status == status:
                sightings[real_path] = earlier._replace(location=location)
            else:
                arrived = min(max(status.modified / 1e9, self.looked_at), now)
                sightings[real_path] = Sighting(location, status, arrived, seen_at)
        return sightings


class _LenientSearch(FileSearch):
    """It passes over temporary names, and over entries that are at fault themselves."""

    def __init__(self, skip: Collection[str]) -> None:
        super().__init__(skip)
        self.temporary: list[str] = []
        self.unreadable: dict[str, str] = {}

    def status(self, path: Location) -> Status | None:
        try:
            return super().status(path)
        except OSError as error:
            self._pass_over(path, error)
            return None

    def _names_in(self, directory: Location) -> list[str]:
        try:
            return super()._names_in(directory)
        except OSError as error:
            self._pass_over(directory, error)
            return []

    def _pass_over(self, path: Location, error: OSError) -> None:
        """A failing disk or store says nothing about the entry, so that ends the look."""
        if not isinstance(path, Local) or error.errno not in (errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG):
            raise error
        self.unreadable[str(path)] = str(error.strerror)

    def _without_skipped(self, paths: Iterable[Location], keep_hidden: bool) -> list[Location]:
        kept = []
        for path in super()._without_skipped(paths, keep_hidden):
            if path.name.lower().endswith(TEMPORARY_SUFFIXES):
                self.temporary.append(str(path))
            else:
                kept.append(path)
        return kept

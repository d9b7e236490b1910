"""Keeping a replica, of tables or of a whole model, at the newest publication of a directory."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from psgpu.checkpoint import manifest
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.publications import check_followable, why_unfollowable
from psgpu.errors import InputError, warn
from psgpu.system.pace import BACKGROUND, FULL_SPEED, Pace
from psgpu.system.storage import Location, reading

POLL_SECONDS = 0.5
_RETRY_FACTOR = 10  # a damaged publication is read again after this many times the time that reading it took
_LONGEST_RETRY_SECONDS = 300  # as the reading may have waited through an outage
_STOP_SECONDS = 10  # to finish the publication that is being applied
_SILENCE_SECONDS = 10  # a look at the directory that takes longer counts as failing


class Replica(Protocol):
    """What a follower keeps up to date. Only the follower's thread changes it."""

    @property
    def publication(self) -> str:
        """The id of the one that it holds, which a delta may follow, or an empty text."""

    def prepare(self, publication: Checkpoint) -> Callable[[Pace], None]:
        """Raise if a base, or the next delta, does not fit. Change nothing, and return the function that applies it."""


class _Refusal(NamedTuple):
    publication: str  # its id
    reason: str
    retry_at: float  # on the monotonic clock


def newest_base(root: Location, after: int = -1) -> Checkpoint | None:
    """Find the newest base under `root` whose number is above `after`."""
    return _newest_base_among(root, manifest.complete_numbers(root, after))


def wait_for_first_publication(root: Location) -> None:
    """Raise once the directory is something else than one of publications. It may be empty, or not there yet.

    If the first look at it fails, that raises too, as an option may be wrong. A later one is tried again.
    """
    check_followable(root, "--follow")
    if manifest.complete_numbers(root):
        return
    warn(f"{root} has no base yet. The server starts to answer when one is published there")
    failure = ""
    while True:
        time.sleep(POLL_SECONDS)
        try:
            refusal = why_unfollowable(root)
            if not refusal and manifest.complete_numbers(root):
                return
        except InputError as error:
            if str(error) != failure:
                warn(f"still waiting for a base: {error}")
            failure = str(error)
            continue
        if refusal:
            raise InputError(f"--follow: {refusal}")
        failure = ""


def _newest_base_among(root: Location, numbers: list[int]) -> Checkpoint | None:
    for number in reversed(numbers):
        try:
            publication = manifest.open_checkpoint(manifest.numbered(root, number)).require("base", "delta")
        except InputError:
            continue  # it is reported when its turn comes
        if publication.manifest.kind == "base":
            return publication
    return None


class Follower:
    """Applies publications in order. At any failure it warns, keeps the last good state, and tries again.

    A number alone does not name a publication, as the directory may have been cleared and filled again.
    """

    def __init__(self, root: Location, replica: Replica, loaded: Checkpoint | None) -> None:
        """`loaded` is what the replica holds, if anything: a publication, or a checkpoint that may follow one."""
        self._root = root
        self._replica = replica
        self._is_empty = loaded is None
        self.served = 0  # the number of the publication that the tables hold, if they hold one
        self._served_created = 0.0
        self._served_manifest = b""  # its file, as it was seen last
        publication = loaded
        if loaded and loaded.manifest.kind == "checkpoint":
            publication = self._find(replica.publication)
        if publication:
            self._note_served(publication)
        self.newest = self.served  # the highest number in the directory
        self._error = ""
        self._looking_since: float | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="follower", daemon=True)
        self._behind_since: float | None = None
        self._last_refusal: _Refusal | None = None

    @property
    def error(self) -> str:
        """Why it fails to follow, if it does."""
        since = self._looking_since
        if since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            return f"{self._root} does not answer"
        return self._error

    @property
    def lag_seconds(self) -> float:
        since = self._behind_since
        return 0 if since is None else time.monotonic() - since

    def start(self) -> None:
        """Catch up, and then go on in the background."""
        self._poll(FULL_SPEED)
        self._thread.start()

    def stop(self) -> None:
        """Wait for the thread to apply what it is at. If Python ended while that is within torch, it would abort."""
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _open(self, number: int) -> Checkpoint:
        return manifest.open_checkpoint(manifest.numbered(self._root, number))

    def _find(self, publication_id: str) -> Checkpoint | None:
        publications = map(self._open, reversed(manifest.complete_numbers(self._root)))
        return next((found for found in publications if found.manifest.id == publication_id), None)

    def _note_served(self, publication: Checkpoint) -> None:
        name = publication.directory.name
        is_in_root = name.isdecimal() and publication.directory == manifest.numbered(self._root, int(name))
        self.served = int(name) if is_in_root else publication.manifest.sequence
        self._served_created = publication.manifest.created
        self._served_manifest = b""

    def _run(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self._poll(BACKGROUND)

    def _poll(self, pace: Pace) -> None:
        try:
            self._catch_up(pace)
            self._error = ""
        except Exception as error:  # whatever the storage does, the next poll may succeed
            reason = str(error) or type(error).__name__
            if reason != self._error:
                serving = "nothing to serve yet" if self._is_empty else f"still serving publication {self.served}"
                warn(f"{serving}: {reason}")
            self._error = reason

    def _catch_up(self, pace: Pace) -> None:
        self._looking_since = time.monotonic()
        try:
            numbers = self._waiting_numbers()
            base = newest_base(self._root, after=self.served) if numbers else None
            has_begun_again = base is None and not self._is_continued(numbers)
            if has_begun_again:
                base = self._base_of_new_beginning()
        finally:
            self._looking_since = None
        if base:
            try:
                self._take(base, pace)
            except InputError:
                if self._is_empty:
                    self._start_before(base, numbers, pace)
                raise
            if has_begun_again:
                warn(f"{self._root} has begun again; now serving its base {self.served}")
                numbers = self._waiting_numbers()
        if self._is_empty and numbers:
            raise InputError(f"{self._root} has no base that can be read")
        self._take_deltas(numbers, pace)
        self._behind_since = None

    def _start_before(self, bad_base: Checkpoint, numbers: list[int], pace: Pace) -> None:
        """Come to the state that a replica would have which had been running when the bad base appeared."""
        earlier = [number for number in numbers if number < int(bad_base.directory.name)]
        base = _newest_base_among(self._root, earlier)
        if base:
            self._take(base, pace)
            self._take_deltas(earlier, pace)

    def _take_deltas(self, numbers: list[int], pace: Pace) -> None:
        for number in numbers:
            if self._stopped.is_set():
                return
            if number <= self.served:  # the base has replaced it
                continue
            if number != self.served + 1:
                raise InputError(f"{manifest.numbered(self._root, self.served + 1)} is missing, and {number} exists")
            delta = self._open(number).require("delta")
            if delta.manifest.parent != self._replica.publication:
                raise InputError(f"{delta.directory} follows another publication than the one that is served")
            self._take(delta, pace)

    def _waiting_numbers(self) -> list[int]:
        """List those above the served one, and note the lag."""
        numbers = manifest.complete_numbers(self._root, after=self.served)
        self.newest = max(numbers, default=self.served)
        if numbers:
            self._note_behind()
        return numbers

    def _note_behind(self) -> None:
        if self._behind_since is None:
            self._behind_since = time.monotonic()

    def _is_continued(self, waiting: list[int]) -> bool:
        """Whether the directory has the served publication, or the one that follows it."""
        if not self.served:
            return True
        if self.served + 1 in waiting and self._open(self.served + 1).manifest.parent == self._replica.publication:
            return True
        file = manifest.numbered(self._root, self.served) / manifest.MANIFEST
        with reading(file):
            if not file.kind:
                return False
            text = file.read()
        if text != self._served_manifest:  # parsing it at every poll would hold up pulls
            if self._open(self.served).manifest.id != self._replica.publication:
                return False
            self._served_manifest = text
        return True

    def _base_of_new_beginning(self) -> Checkpoint:
        """An older base will not do: it may be what is left of a directory that is being cleared."""
        self._note_behind()
        base = newest_base(self._root)
        if base is None or base.manifest.created <= self._served_created:
            raise InputError(f"{self._root} no longer has it, and has no base that was published after it")
        return base

    def _take(self, publication: Checkpoint, pace: Pace) -> None:
        apply = self._prepare(publication, pace)  # first, as a delta changes the tables in place
        apply(pace)
        self._is_empty = False
        self._note_served(publication)

    def _prepare(self, publication: Checkpoint, pace: Pace) -> Callable[[Pace], None]:
        """Raise if it is damaged or does not fit. It is then read again only now and then, in case it was mended."""
        refusal = self._last_refusal
        if refusal and refusal.publication == publication.manifest.id and time.monotonic() < refusal.retry_at:
            raise InputError(refusal.reason)
        began = time.monotonic()
        try:
            publication.verify()
            with pace.turn():
                return self._replica.prepare(publication)
        except InputError as error:
            now = time.monotonic()
            retry_at = now + min(_RETRY_FACTOR * (now - began), _LONGEST_RETRY_SECONDS)
            self._last_refusal = _Refusal(publication=publication.manifest.id, reason=str(error), retry_at=retry_at)
            raise

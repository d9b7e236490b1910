"""Keeping a read-only server at the newest publication of a directory."""

import threading
import time
from typing import NamedTuple

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.row_files import read_key_file
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.errors import InputError, JobError, warn
from psgpu.server.shard_state import ShardState
from psgpu.system.pace import BACKGROUND, FULL_SPEED, Pace
from psgpu.system.storage import Location

POLL_SECONDS = 0.5
_RETRY_FACTOR = 10  # a damaged publication is read again after this many times the time that reading it took


class _Refusal(NamedTuple):
    publication: str  # its id
    reason: str
    retry_at: float  # on the monotonic clock


def newest_base(root: Location, after: int = -1) -> Checkpoint | None:
    """Find the newest base under `root` whose number is above `after`."""
    for number in reversed(manifest.complete_numbers(root, after)):
        try:
            publication = manifest.open_checkpoint(manifest.numbered(root, number)).require("base", "delta")
        except InputError:
            continue  # it is reported when its turn comes
        if publication.manifest.kind == "base":
            return publication
    return None


class Follower:
    """Applies publications in order. At a gap or a damaged one it warns, keeps the last good state, and tries again."""

    def __init__(self, root: Location, state: ShardState, loaded: Checkpoint) -> None:
        """`loaded` is what the state holds already: a base, or a checkpoint that may follow a publication."""
        self._root = root
        self._state = state
        if loaded.manifest.kind == "base":
            self.served = loaded.manifest.sequence  # the number of the publication that the tables hold
        else:
            self.served = self._number_of(state.publication)
        self.newest = self.served  # the highest number in the directory
        self.error = ""  # why the last poll failed, if it did
        self._behind_since: float | None = None
        self._last_refusal: _Refusal | None = None

    @property
    def lag_seconds(self) -> float:
        since = self._behind_since
        return 0 if since is None else time.monotonic() - since

    def start(self) -> None:
        """Catch up, and then go on in the background."""
        self._poll(FULL_SPEED)
        threading.Thread(target=self._run, name="follower", daemon=True).start()

    def _open(self, number: int) -> Checkpoint:
        return manifest.open_checkpoint(manifest.numbered(self._root, number))

    def _number_of(self, publication: str) -> int:
        """The number of the publication with that id, or 0 if the directory lacks it."""
        for number in reversed(manifest.complete_numbers(self._root)):
            if self._open(number).manifest.id == publication:
                return number
        return 0

    def _run(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._poll(BACKGROUND)

    def _poll(self, pace: Pace) -> None:
        try:
            self._catch_up(pace)
            self.error = ""
        except (InputError, JobError, MemoryError) as error:
            if str(error) != self.error:
                warn(f"still serving publication {self.served}: {error}")
            self.error = str(error)

    def _catch_up(self, pace: Pace) -> None:
        numbers = manifest.complete_numbers(self._root, after=self.served)
        self.newest = max(numbers, default=self.served)
        if numbers and self._behind_since is None:
            self._behind_since = time.monotonic()
        base = newest_base(self._root, after=self.served)
        if base:
            self._verify(base)
            self._state.load(base)
            self.served = base.manifest.sequence
        for number in numbers:
            if number <= self.served:  # the base has replaced it
                continue
            if number != self.served + 1:
                raise InputError(f"{manifest.numbered(self._root, self.served + 1)} is missing, and {number} exists")
            self._apply(self._open(number).require("delta"), pace)
            self.served = number
        self._behind_since = None

    def _verify(self, publication: Checkpoint) -> None:
        """Raise if it is damaged or does not fit. It is then read again only now and then, in case it was mended."""
        refusal = self._last_refusal
        if refusal and refusal.publication == publication.manifest.id and time.monotonic() < refusal.retry_at:
            raise InputError(refusal.reason)
        began = time.monotonic()
        try:
            publication.verify()
            check_layouts(publication.descriptor(), self._state.descriptor, str(publication.directory), "the server")
        except InputError as error:
            retry_at = began + _RETRY_FACTOR * (time.monotonic() - began)
            self._last_refusal = _Refusal(publication=publication.manifest.id, reason=str(error), retry_at=retry_at)
            raise

    def _apply(self, delta: Checkpoint, pace: Pace) -> None:
        if delta.manifest.parent != self._state.publication:
            raise InputError(f"{delta.directory} follows another publication than the one that is served")
        self._verify(delta)  # first, as the tables are changed in place
        for record in delta.manifest.tables:
            table = self._state.tables[record.id]
            step = pace.rows_per_turn(table.layout.words)
            for name in record.deleted:
                for keys in read_key_file(delta.directory, delta.file(name)):
                    for start in pace.over(range(0, len(keys), step)):
                        with self._state.writing:
                            table.store.remove(keys[start : start + step])
            for batch in rows_of(delta, table.config, self._state.position):
                for start in pace.over(range(0, len(batch.keys), step)):
                    with self._state.writing:
                        table.restore(batch.part(slice(start, start + step)))
        self._state.checkpoint = ""
        self._state.publication = delta.manifest.id

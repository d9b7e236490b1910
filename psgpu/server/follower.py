"""Keeping a read-only server at the newest publication of a directory."""

import threading
import time

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.row_files import read_keys
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.errors import InputError, JobError, warn
from psgpu.server.pace import Pace
from psgpu.server.shard_state import ShardState
from psgpu.system.storage import Location
from psgpu.table.layout import StoredRows

POLL_SECONDS = 0.5


def newest_base(root: Location, after: int = -1) -> Checkpoint | None:
    for number in reversed(manifest.complete_numbers(root, after)):
        try:
            found = manifest.open_checkpoint(manifest.numbered(root, number)).require("base", "delta")
        except InputError:
            continue  # it is reported when its turn comes
        if found.manifest.kind == "base":
            return found
    return None


class Follower:
    def __init__(self, root: Location, state: ShardState, loaded: Checkpoint) -> None:
        self._root, self._state = root, state
        self.sequence = (
            loaded.manifest.sequence if loaded.manifest.kind == "base" else self._number_of(state.publication)
        )
        self.newest, self.fault = self.sequence, ""
        self._behind_since: float | None = None
        self._refused: dict[str, tuple[float, InputError]] = {}

    @property
    def lag_seconds(self) -> float:
        since = self._behind_since
        return 0 if since is None else time.monotonic() - since

    def start(self) -> None:
        """Catch up, and then go on in the background."""
        self._poll(Pace(None))
        threading.Thread(target=self._run, name="follower", daemon=True).start()

    def _number_of(self, publication: str) -> int:
        for number in reversed(manifest.complete_numbers(self._root)):
            if manifest.open_checkpoint(manifest.numbered(self._root, number)).manifest.id == publication:
                return number
        return 0

    def _run(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._poll(Pace(1 / 3))

    def _poll(self, pace: Pace) -> None:
        try:
            self._catch_up(pace)
            self.fault = ""
        except (InputError, JobError, MemoryError) as error:
            if str(error) != self.fault:
                warn(f"still serving publication {self.sequence}: {error}")
            self.fault = str(error)

    def _catch_up(self, pace: Pace) -> None:
        numbers = manifest.complete_numbers(self._root, self.sequence)
        self.newest = max([self.sequence, *numbers])
        if numbers and self._behind_since is None:
            self._behind_since = time.monotonic()
        if base := newest_base(self._root, self.sequence):
            self._state.load(self._verified(base))
            self.sequence = base.manifest.sequence
        for number in numbers:
            if number > self.sequence + 1:
                raise InputError(f"{manifest.numbered(self._root, self.sequence + 1)} is missing, and {number} exists")
            if number > self.sequence:
                self._apply(manifest.open_checkpoint(manifest.numbered(self._root, number)).require("delta"), pace)
                self.sequence = number
        self._behind_since = None

    def _verified(self, publication: Checkpoint) -> Checkpoint:
        """A damaged one is read again only now and then, in case it has been mended."""
        again, error = self._refused.get(publication.manifest.id, (0, None))
        if error and time.monotonic() < again:
            raise InputError(str(error))
        began = time.monotonic()
        try:
            publication.verify()
            check_layouts(publication.descriptor(), self._state.descriptor, str(publication.directory), "the server")
        except InputError as fault:
            self._refused = {publication.manifest.id: (began + 10 * (time.monotonic() - began), fault)}
            raise
        return publication

    def _apply(self, delta: Checkpoint, pace: Pace) -> None:
        if delta.manifest.parent != self._state.publication:
            raise InputError(f"{delta.directory} follows another publication than the one that is served")
        self._verified(delta)
        for stored in delta.manifest.tables:
            table = self._state.tables[stored.id]
            size = pace.rows(table.layout.words)
            for keys in (keys for name in stored.deleted for keys in read_keys(delta.directory, delta.file(name))):
                for start in pace.over(range(0, len(keys), size)):
                    table.remove(keys[start : start + size])
            for rows in rows_of(delta, table.config, self._state.position):
                for start in pace.over(range(0, len(rows.keys), size)):
                    table.restore(StoredRows._make(part[start : start + size] for part in rows))
        self._state.checkpoint, self._state.publication = "", delta.manifest.id

"""The one job that may replace a server's rows."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from psgpu.config.table_config import TableConfig
from psgpu.errors import LeaseError
from psgpu.table.store.shared_lock import SharedLock


@dataclass
class _Grant:
    job: str
    generation: int
    holder: str  # how refusals name the job
    tables: dict[int, TableConfig]  # the job's own rates and thresholds, by table id
    renewed: float  # on the monotonic clock

    def belongs_to(self, job: str, generation: int) -> bool:
        return self.job == job and self.generation == generation


class WriterLease:
    """Writes hold a shared lock, so none of an older generation is in progress once `acquire` returns.

    A grant that has run out stays good until somebody else writes: a trainer that merely paused goes on.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.generation = 0  # the highest so far
        self._grant: _Grant | None = None
        self._lock = SharedLock()

    def acquire(self, job: str, generation: int, holder: str, tables: dict[int, TableConfig]) -> None:
        """Grant the lease, unless another job's is live. A job replaces its own earlier generation at once."""
        with self._lock.exclusive():
            if self._grant and self._grant.belongs_to(job, generation) and self._grant.holder == holder:
                return  # the call was repeated
            if self._grant and self._grant.job != job:
                self._refuse_while_live(self._grant)
            if generation <= self.generation:
                raise LeaseError(f"generation {generation} is not above {self.generation}: another trainer came first")
            self._grant = _Grant(job=job, generation=generation, holder=holder, tables=tables, renewed=time.monotonic())
            self.generation = generation

    def release(self, job: str, generation: int) -> bool:
        """Returns whether that job still held it."""
        with self._lock.exclusive():
            was_held = self.is_held_by(job, generation)
            if was_held:
                self._grant = None
            return was_held

    def is_held_by(self, job: str, generation: int) -> bool:
        grant = self._grant
        return grant is not None and grant.belongs_to(job, generation)

    @property
    def tables(self) -> dict[int, TableConfig]:
        """The holder's table settings by id. Empty if nobody holds the lease."""
        grant = self._grant
        return grant.tables if grant else {}

    @contextlib.contextmanager
    def held_by(self, job: str, generation: int) -> Iterator[dict[int, TableConfig]]:
        """Renew the lease and keep it for a write. Yields the holder's table settings."""
        with self._lock.shared():
            grant = self._grant
            if grant is None:
                raise LeaseError(
                    "this job no longer holds the lease: somebody else has written, or the server restarted"
                )
            if not grant.belongs_to(job, generation):
                raise LeaseError(f"this job no longer holds the lease: it was replaced by {grant.holder}")
            grant.renewed = time.monotonic()
            yield grant.tables

    @contextlib.contextmanager
    def while_unleased(self) -> Iterator[None]:
        """Keep any job from holding the lease during a client's write."""
        while True:
            with self._lock.shared():
                if self._grant is None:
                    yield
                    return
                self._refuse_while_live(self._grant)
            # The grant has run out. End it, unless it was renewed between the two locks, and try again.
            with self._lock.exclusive():
                if self._grant:
                    self._refuse_while_live(self._grant)
                self._grant = None

    def _refuse_while_live(self, grant: _Grant) -> None:
        seconds_left = grant.renewed + self.seconds - time.monotonic()
        if seconds_left > 0:
            raise LeaseError(
                f"the tables are being trained by {grant.holder}. "
                f"Its lease ends when it finishes, or in {seconds_left:.0f} s if it has died."
            )

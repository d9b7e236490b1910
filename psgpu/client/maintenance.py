"""The life cycle of served tables, for programs that train through a client."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Self

from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.client.credentials import Credentials
from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.leased.held_tables import HeldTables, newest_publication
from psgpu.client.leased.team import Alone
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import check_layouts
from psgpu.config.table_config import RowPrecision
from psgpu.rpc.access import FilePath
from psgpu.system.locks.directory_lock import lock_directory
from psgpu.system.locks.holder import Lock
from psgpu.system.storage import Location, locate, store_timeout
from psgpu.table.lifecycle import Selection

_LEASES_PER_TIMEOUT = 3  # so that a writer with the same timeout can wait out a dead one's


class _AloneUnderLock(Alone):
    """A team meets before each step of a save or a publication, the commit too. This one confirms its lock then."""

    lock: Lock | None = None

    def gather_objects(self, own: Any) -> list[Any]:
        if self.lock:
            self.lock.confirm()
        return super().gather_objects(own)


class Tables:
    """Holds the writer lease until it is closed, so pushes are refused meanwhile. Pulls go on.

    A save or a publication waits up to `timeout` for any other writer of its directory.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        *,
        timeout: float = 300.0,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
    ) -> None:
        credentials = Credentials.find(
            token=token, token_file=token_file, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key
        )
        self._shards = Shards(servers, timeout, credentials)
        try:
            self._descriptor = self._shards.descriptor()
            self._held = HeldLease(
                self._shards, job=uuid.uuid4().hex, purpose="maintenance", fleet_desc=self._descriptor.text
            )
        except BaseException:
            self._shards.close()
            raise
        self._timeout = timeout
        self._team = _AloneUnderLock()
        self._tables = HeldTables(self._shards, self._held.lease, self._descriptor, self._team)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.release()
        self._shards.close()

    def shrink(self, dry_run: bool = False) -> dict[int, int]:
        """Decay show and click, and delete stale keys. Returns their number by table."""
        return self._tables.shrink(dry_run)

    def age(self) -> None:
        """End a day: every key has gone unseen for one more."""
        self._tables.age()

    def publish_base(self, directory: FilePath, *, precision: RowPrecision | None = None) -> str:
        """Add a publication of all rows that are worth serving to the directory. Returns its path.

        `precision` is that of embedx: "fp32", "fp16" or "int8". By default it is the newest publication's, or "fp32".
        """
        return self._publish(directory, "base", precision)

    def publish_delta(self, directory: FilePath, *, precision: RowPrecision | None = None) -> str:
        """Add a publication of what has changed since the last one to the directory. Returns its path.

        If the directory's newest publication is not these tables' last, or has another `precision`, a base goes first.
        """
        return self._publish(directory, "delta", precision)

    def save(self, directory: FilePath) -> str:
        """Add a numbered checkpoint of the tables to the directory. Returns its path.

        If the directory's newest is these tables' last, it shares that one's files, and adds only what has changed.
        """
        root = locate(directory)
        with self._locking(root, role="Tables.save"):
            finish = self._tables.begin_save(root, extra_files={})
            return str(finish(self._team).directory)

    def load(self, checkpoint: FilePath) -> None:
        """Replace all rows by the checkpoint's."""
        with store_timeout(self._timeout):
            stored = open_checkpoint(checkpoint).require("checkpoint")
            check_layouts(stored.descriptor(), self._descriptor, str(stored.directory), "the servers")
            warn_of_unfinished_pass(stored)
            self._tables.load(stored)

    def _publish(self, directory: FilePath, selection: Selection, precision: RowPrecision | None) -> str:
        """Publish the tables together with the dense model of the previous publication, if that has one."""
        root = locate(directory)
        with self._locking(root, role=f"Tables.publish_{selection}"):
            previous = newest_publication(root)
            extra_files = {}
            model = None
            if previous and previous.has(ROOT_SCOPE):
                extra_files[ROOT_SCOPE] = previous.read(ROOT_SCOPE)
                model = previous.manifest.model
            if precision is None:
                precision = previous.manifest.precision if previous else "fp32"
            return str(self._tables.publish(root, selection, extra_files, model=model, precision=precision).directory)

    @contextlib.contextmanager
    def _locking(self, root: Location, role: str) -> Iterator[None]:
        lease_seconds = self._timeout / _LEASES_PER_TIMEOUT
        with (
            store_timeout(self._timeout),
            lock_directory(root, role, wait_seconds=self._timeout, lease_seconds=lease_seconds) as lock,
        ):
            self._team.lock = lock
            try:
                yield
            finally:
                self._team.lock = None

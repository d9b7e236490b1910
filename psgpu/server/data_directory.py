"""A server's data directory: a snapshot, and logs of every write since it began.

Snapshot N is written while the server goes on, so it holds some of the writes in log N. That is harmless:
a record holds the resulting rows, and replaying it twice changes nothing. Operations on whole tables
are not like that, so they first cancel a snapshot that is under way.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import write_checkpoint
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import OperationEntry, RowsEntry, WriteOrigin
from psgpu.checkpoint.write_log import Log, read_log
from psgpu.config.paddle.descriptor import Descriptor, check_layouts, parse_descriptor
from psgpu.errors import InputError, JobError, warn
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.server.pace import BACKGROUND, FULL_SPEED, Pace
from psgpu.server.shard_state import ShardState
from psgpu.system.storage import Local, locate, writing
from psgpu.table.layout import StoredRows
from psgpu.table.store.memory_table import Table

LEAST_LOG_BYTES = 16 << 20
_BEHIND_AT = 0.7  # the share of the log's limit from which pushes are turned away while a snapshot is under way
_RETRY_SECONDS = 30  # after a snapshot has failed
_HARMLESS_NAMES = {"lost+found", ".000001.partial"}  # a new file system's, and an unfinished first snapshot
_NUMBERED_NAME = re.compile(r"\.?(log-)?(?P<number>\d{6,})(\.partial)?")  # a snapshot or a log, whole or not


class _Cancelled(Exception):
    """Ends the writing of a snapshot."""


class _SnapshotSource(NamedTuple):
    """What a snapshot takes from the state as it begins. The tables themselves go on changing."""

    descriptor: Descriptor
    tables: dict[int, Table]
    metadata: Metadata

    @classmethod
    def of(cls, state: ShardState, number: int) -> "_SnapshotSource":
        return cls(state.descriptor, state.tables, state.snapshot_metadata(number))


class DataDirectory:
    """A server's snapshots and logs. It is locked against other processes while it is open.

    One thread at a time may log.
    """

    def __init__(self, path: str, fsync: str = "always") -> None:
        root = locate(path)
        if not isinstance(root, Local):
            raise InputError(f"--data-dir {path}: it must be a directory on this machine")
        self.root = root
        self._fsync = fsync
        self._lock_handle = _lock_directory(root)
        self._closed = threading.Event()
        self._log: Log | None = None
        self._replayed_bytes = 0  # in the logs from before this start, which count towards the next snapshot
        self._snapshot_thread: threading.Thread | None = None
        self._cancelling = threading.Event()
        self._snapshot_was_cancelled = False  # so the next write begins another
        self._no_snapshot_before = 0.0  # on the monotonic clock

    def snapshot(self) -> Checkpoint | None:
        """Open the newest snapshot. Return None for a new directory, and raise for one that holds anything else."""
        if manifest.complete_numbers(self.root):
            return manifest.open_checkpoint(self.root).require("snapshot")
        if self._log_numbers():
            raise InputError(f"{self.root}: damaged: it has logs and no snapshot")
        foreign = set(self.root.names()) - _HARMLESS_NAMES
        if foreign:
            raise InputError(f'{self.root} is not a server\'s data directory, and not empty: it has "{min(foreign)}"')
        return None

    def recover(self, state: ShardState) -> None:
        """Load the newest snapshot into the state, and replay the logs from its number on."""
        snapshot = self.snapshot()
        assert snapshot and snapshot.manifest.shard
        if snapshot.manifest.shard.shard != state.position:
            held = "{}/{}".format(*snapshot.manifest.shard.shard)
            wanted = "{}/{}".format(*state.position)
            raise InputError(
                f"{self.root} holds shard {held}, not {wanted}. psgpu-table reshard changes the number of shards."
            )
        # Both ways, as neither may have a table that the other lacks.
        check_layouts(state.descriptor, snapshot.descriptor(), "the descriptor", str(self.root))
        check_layouts(snapshot.descriptor(), state.descriptor, str(self.root), "the descriptor")
        state.load(snapshot)
        first = snapshot.manifest.sequence
        numbers = [number for number in self._log_numbers() if number >= first]
        for expected, number in enumerate(numbers, start=first):
            if number != expected:
                raise InputError(f"{self._log_path(expected)} is missing")
            for entry, data in read_log(self._log_path(number), last=number == numbers[-1]):
                if isinstance(entry, RowsEntry):
                    _replay_rows(state, entry, data)
                else:
                    _replay_operation(state, entry, data)
                self._replayed_bytes += len(data)

    def start(self, state: ShardState) -> None:
        """Begin logging. A new directory gets its first snapshot."""
        if not self.snapshot():
            self._write_snapshot(_SnapshotSource.of(state, number=1), FULL_SPEED)
        self._begin_next_log()
        if self._fsync == "second":
            threading.Thread(target=self._sync_every_second, name="fsync", daemon=True).start()

    def snapshot_is_behind(self, state: ShardState) -> bool:
        """Whether the log will soon be full while a snapshot is still under way, so that writes would have to wait."""
        if self._log is None or self._snapshot_thread is None:
            return False
        return self._snapshot_thread.is_alive() and self._log.size > _BEHIND_AT * _log_limit(state)

    def log_rows(self, state: ShardState, table: int, rows: StoredRows, origin: WriteOrigin) -> None:
        """Log the result of a write before it is stored. If the log is full, begin a snapshot and a new log first."""
        if self._snapshot_is_due(state):
            self._begin_snapshot(state)
        assert self._log
        entry = RowsEntry(table=table, keys=len(rows.keys), origin=origin)
        parts = [rows.keys.tobytes(), rows.rows.tobytes(), rows.history.tobytes()]
        self._log.append(entry, *parts, sync=self._fsync == "always")

    def log_operation(self, request: pb.MaintainRequest, fleet_desc: str) -> None:
        """Log an operation on whole tables before it runs. `fleet_desc` has the thresholds that it uses."""
        assert self._log
        if request.operation != pb.MaintainRequest.SAVED:  # that one changes no row
            self._cancel_snapshot()
        entry = OperationEntry(fleet_desc=fleet_desc)
        self._log.append(entry, request.SerializeToString(), sync=self._fsync != "never")

    def close(self) -> None:
        self._closed.set()
        self._cancel_snapshot()
        if self._log:
            self._log.sync()
            self._log.close()
        os.close(self._lock_handle)

    def _snapshot_is_due(self, state: ShardState) -> bool:
        assert self._log
        wanted = self._snapshot_was_cancelled or self._log.size + self._replayed_bytes > _log_limit(state)
        return wanted and time.monotonic() > self._no_snapshot_before

    def _begin_snapshot(self, state: ShardState) -> None:
        if self._snapshot_thread:
            self._snapshot_thread.join()  # writers that outrun a snapshot wait for it, which bounds the disk's use
        self._replayed_bytes = 0
        self._snapshot_was_cancelled = False
        number = self._begin_next_log()
        source = _SnapshotSource.of(state, number)
        self._snapshot_thread = threading.Thread(
            target=self._write_snapshot_in_background, args=[source], name="snapshot", daemon=True
        )
        self._snapshot_thread.start()

    def _begin_next_log(self) -> int:
        """Return the new log's number: the one after the last log's, or the newest snapshot's if that has no log."""
        after_logs = [number + 1 for number in self._log_numbers()]
        number = max(manifest.complete_numbers(self.root) + after_logs)
        previous = self._log
        if previous:
            previous.sync()  # first, as only the last log may end in a partial record
        self._log = Log(self._log_path(number))
        if previous:
            previous.close()
        return number

    def _write_snapshot_in_background(self, source: _SnapshotSource) -> None:
        try:
            self._write_snapshot(source, BACKGROUND)
        except _Cancelled:
            self._snapshot_was_cancelled = True
        except JobError as error:
            self._no_snapshot_before = time.monotonic() + _RETRY_SECONDS
            warn(f"no snapshot was made, and the logs are kept: {error}")

    def _write_snapshot(self, source: _SnapshotSource, pace: Pace) -> None:
        """Write a snapshot, and then remove the older snapshots and logs."""
        number = source.metadata.sequence
        write_checkpoint(
            manifest.numbered(self.root, number),
            source.descriptor,
            seeds={table_id: table.seed for table_id, table in source.tables.items()},
            rows={table_id: self._scan(table, pace) for table_id, table in source.tables.items()},
            metadata=source.metadata,
        )
        for name in self.root.names():
            match = _NUMBERED_NAME.fullmatch(name)
            if match and int(match["number"]) < number:
                manifest.discard(self.root / name)

    def _scan(self, table: Table, pace: Pace) -> Iterator[StoredRows]:
        step = pace.rows_per_turn(table.layout.words)
        for start in pace.over(range(0, len(table), step)):
            if self._cancelling.is_set():
                raise _Cancelled
            yield table.scan(start, step)
        # The scan may have seen later writes. After a power cut, the snapshot must not hold one that the log has lost.
        if self._log:
            _sync_by_name(self._log)

    def _cancel_snapshot(self) -> None:
        """Return once no snapshot is under way."""
        if self._snapshot_thread:
            self._cancelling.set()
            self._snapshot_thread.join()
            self._cancelling.clear()

    def _sync_every_second(self) -> None:
        while not self._closed.wait(1):
            assert self._log
            try:
                with contextlib.suppress(FileNotFoundError):  # a snapshot has just replaced it
                    _sync_by_name(self._log)
            except OSError as error:
                warn(f"{self._log.path}: cannot sync: {error.strerror}")

    def _log_numbers(self) -> list[int]:
        endings = [name.removeprefix("log-") for name in self.root.names() if name.startswith("log-")]
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def _log_path(self, number: int) -> Local:
        return self.root / f"log-{number:06d}"


def _lock_directory(root: Local) -> int:
    """Make the directory if need be, and lock it until the returned handle is closed."""
    with writing(root):
        root.make_directory()
        handle = os.open(root.path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        raise InputError(f"{root} is in use by a running server") from None
    return handle


def _sync_by_name(log: Log) -> None:
    """Sync a log from another thread than the writer's, which may be using or closing the log's own handle."""
    Local(log.path.path).sync()


def _log_limit(state: ShardState) -> int:
    """The size at which a log is full: the tables' own, so that snapshots at most double what is written."""
    return max(LEAST_LOG_BYTES, sum(table.nbytes() for table in state.tables.values()))


def _replay_operation(state: ShardState, entry: OperationEntry, data: bytes) -> None:
    settings = {table.id: table for table in parse_descriptor(entry.fleet_desc, "the log").tables}
    state.maintain(pb.MaintainRequest.FromString(data), settings)


def _replay_rows(state: ShardState, entry: RowsEntry, data: bytes) -> None:
    table = state.tables[entry.table]
    count = entry.keys
    row_words = table.layout.words
    keys = np.frombuffer(data, np.uint64, count)
    floats = np.frombuffer(data, np.float32, offset=keys.nbytes)
    rows = floats[: count * row_words].reshape(count, row_words)
    history = floats[count * row_words :].reshape(count, wire.HISTORY_WORDS)
    table.restore(StoredRows(keys, rows, history))
    state.note_write(entry.origin.writer, entry.origin.sender, entry.origin.sequence)

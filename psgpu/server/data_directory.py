"""A server's data directory: a snapshot, and logs of every write since it began.

Snapshot N is written while the server goes on, so it holds some of the writes in log N. That is harmless:
a record holds the resulting rows, and replaying it twice changes nothing. Operations on whole tables
are not like that, so they first call off a snapshot that is under way.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import write_checkpoint
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import LogEntry, OperationEntry, RowsEntry, WriteOrigin
from psgpu.checkpoint.write_log import Log, read_log
from psgpu.config.paddle.descriptor import Descriptor, check_layouts, parse_descriptor
from psgpu.errors import InputError, JobError, warn
from psgpu.protos import service_pb2 as pb
from psgpu.server.pace import Pace
from psgpu.server.shard_state import ShardState
from psgpu.system.storage import Local, locate, writing
from psgpu.table.layout import StoredRows
from psgpu.table.store.memory_table import Table

LEAST_LOG_BYTES = 16 << 20


class _CalledOff(Exception):
    pass


class DataDirectory:
    """Locked for as long as it is open. One thread at a time may log."""

    def __init__(self, path: str, fsync: str = "always") -> None:
        root = locate(path)
        if not isinstance(root, Local):
            raise InputError(f"--data-dir {path}: it must be a directory on this machine")
        self.root, self._fsync = root, fsync
        with writing(root):
            root.make_directory()
            self._lock = os.open(root.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"{root} is in use by a running server") from None
        self._log: Log | None = None
        self._saver: threading.Thread | None = None
        self._called_off, self._closed = threading.Event(), threading.Event()
        self._older_bytes, self._not_before = 0, 0.0

    def snapshot(self) -> Checkpoint | None:
        if manifest.complete_numbers(self.root):
            return manifest.open_checkpoint(self.root).require("snapshot")
        if self._logs():
            raise InputError(f"{self.root}: damaged: it has logs and no snapshot")
        for name in set(self.root.names()) - {"lost+found", ".000001.partial"}:
            raise InputError(f'{self.root} is not a server\'s data directory, and not empty: it has "{name}"')
        return None

    def recover(self, state: ShardState) -> None:
        snapshot = self.snapshot()
        assert snapshot and snapshot.manifest.shard
        held, ours = ("{}/{}".format(*position) for position in (snapshot.manifest.shard.shard, state.position))
        if held != ours:
            raise InputError(
                f"{self.root} holds shard {held}, not {ours}. psgpu-table reshard changes the number of shards."
            )
        check_layouts(state.descriptor, snapshot.descriptor(), "the descriptor", str(self.root))
        check_layouts(snapshot.descriptor(), state.descriptor, str(self.root), "the descriptor")
        state.load(snapshot)
        numbers = [number for number in self._logs() if number >= snapshot.manifest.sequence]
        for expected, number in enumerate(numbers, snapshot.manifest.sequence):
            if number != expected:
                raise InputError(f"{self._log_path(expected)} is missing")
            for entry, data in read_log(self._log_path(number), last=number == numbers[-1]):
                _replay(state, entry, data)
                self._older_bytes += len(data)

    def start(self, state: ShardState) -> None:
        """Begin logging. A new directory gets its first snapshot."""
        if not self.snapshot():
            self._save(1, state.descriptor, state.tables, state.described(), Pace(None))
        self._next_log()
        if self._fsync == "second":
            threading.Thread(target=self._sync_often, name="fsync", daemon=True).start()

    def behind(self, state: ShardState) -> bool:
        """Whether writes are about to outrun a snapshot, and would have to wait for it."""
        return bool(self._log and self._saver and self._saver.is_alive() and self._log.size > 0.7 * _log_limit(state))

    def log_rows(self, state: ShardState, table: int, rows: StoredRows, origin: WriteOrigin) -> None:
        self._append(
            state, RowsEntry(table=table, keys=len(rows.keys), origin=origin), *(part.tobytes() for part in rows)
        )

    def log_operation(self, request: pb.MaintainRequest, fleet_desc: str) -> None:
        assert self._log
        if request.operation != pb.MaintainRequest.SAVED:
            self._call_off()
        self._log.append(
            OperationEntry(fleet_desc=fleet_desc), request.SerializeToString(), sync=self._fsync != "never"
        )

    def close(self) -> None:
        self._closed.set()
        self._call_off()
        if self._log:
            self._log.sync()
            self._log.close()
        os.close(self._lock)

    def _append(self, state: ShardState, entry: LogEntry, *parts: bytes) -> None:
        assert self._log
        if self._log.size + self._older_bytes > _log_limit(state) and time.monotonic() > self._not_before:
            if self._saver:
                self._saver.join()  # writers that outrun a snapshot wait for it, which bounds the disk's use
            self._older_bytes = 0
            arguments = self._next_log(), state.descriptor, state.tables, state.described()
            self._saver = threading.Thread(target=self._save_meanwhile, args=arguments, name="snapshot", daemon=True)
            self._saver.start()
        self._log.append(entry, *parts, sync=self._fsync == "always")

    def _next_log(self) -> int:
        number, old = max([*manifest.complete_numbers(self.root), *(n + 1 for n in self._logs())]), self._log
        if old:
            old.sync()
        self._log = Log(self._log_path(number))
        if old:
            old.close()
        return number

    def _save_meanwhile(
        self, number: int, descriptor: Descriptor, tables: dict[int, Table], fields: dict[str, Any]
    ) -> None:
        try:
            self._save(number, descriptor, tables, fields, Pace(1 / 3))
        except _CalledOff:
            self._older_bytes = 1 << 62  # the next write begins another
        except JobError as error:
            self._not_before = time.monotonic() + 30
            warn(f"no snapshot was made, and the logs are kept: {error}")

    def _save(
        self, number: int, descriptor: Descriptor, tables: dict[int, Table], fields: dict[str, Any], pace: Pace
    ) -> None:
        def rows(table: Table) -> Iterator[StoredRows]:
            size = pace.rows(table.layout.words)
            for start in pace.over(range(0, len(table), size)):
                if self._called_off.is_set():
                    raise _CalledOff
                yield table.scan(start, size)
            if self._log:  # the snapshot may hold later writes, which must not outlive their records
                Local(self._log.path.path).sync()

        seeds = {table: held.seed for table, held in tables.items()}
        scans = {table: rows(held) for table, held in tables.items()}
        write_checkpoint(manifest.numbered(self.root, number), descriptor, seeds, scans, {}, sequence=number, **fields)
        for name in self.root.names():
            older = re.fullmatch(r"\.?(?:log-)?(\d{6,})(?:\.partial)?", name)
            if older and int(older[1]) < number:
                manifest.discard(self.root / name)

    def _call_off(self) -> None:
        if self._saver:
            self._called_off.set()
            self._saver.join()
            self._called_off.clear()

    def _sync_often(self) -> None:
        while not self._closed.wait(1):
            assert self._log
            try:
                with contextlib.suppress(FileNotFoundError):
                    Local(self._log.path.path).sync()
            except OSError as error:
                warn(f"{self._log.path}: cannot sync: {error.strerror}")

    def _logs(self) -> list[int]:
        return sorted(int(name[4:]) for name in self.root.names() if name.startswith("log-") and name[4:].isdecimal())

    def _log_path(self, number: int) -> Local:
        return self.root / f"log-{number:06d}"


def _log_limit(state: ShardState) -> int:
    return max(LEAST_LOG_BYTES, sum(table.nbytes() for table in state.tables.values()))


def _replay(state: ShardState, entry: LogEntry, data: bytes) -> None:
    if isinstance(entry, OperationEntry):
        settings = {table.id: table for table in parse_descriptor(entry.fleet_desc, "the log").tables}
        state.maintain(pb.MaintainRequest.FromString(data), settings)
        return
    table, count = state.tables[entry.table], entry.keys
    rows, history = np.split(np.frombuffer(data, np.float32, offset=8 * count), [count * table.layout.words])
    table.restore(
        StoredRows(
            np.frombuffer(data, np.uint64, count), rows.reshape(count, table.layout.words), history.reshape(count, 2)
        )
    )
    state.note_write(entry.origin.writer, entry.origin.sender, entry.origin.sequence)

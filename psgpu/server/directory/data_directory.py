"""A server's data directory: the segments that hold its rows, and a catalog of them.

A directory holds tables from the moment at which it has a catalog. Until then a mark says that it is being filled,
from a checkpoint or from the files of version 1, and the next start begins that again. The mark names those files,
which are removed once there is a catalog.
"""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

import numpy as np

from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.files.checked_json import read_json, write_json
from psgpu.checkpoint.files.write_log import FIRST_LINE
from psgpu.checkpoint.manifest import CATALOG
from psgpu.checkpoint.records import Catalog, MaintenanceEntry, StateEntry, catalog_from_json
from psgpu.checkpoint.versions import DIRECTORY_FORMAT
from psgpu.config.paddle.descriptor import Descriptor, check_same_layouts, parse_descriptor
from psgpu.errors import InputError, JobError, counted, warn
from psgpu.server.directory import old_directory
from psgpu.server.shard.shard_state import ShardState
from psgpu.system.locks.directory_lock import LOCK_NAME, lock_directory
from psgpu.system.locks.holder import Lock
from psgpu.system.storage import Local, locate, reading, writing
from psgpu.tier.segment_files import NAME_START, Segments, Stored, Syncing
from psgpu.tier.tiered_store import TieredStore

_FORMAT = "psgpu-data-directory"
_FILLING_MARK = ".filling"
_SEGMENT_NAME = re.compile(rf"{NAME_START}(?P<number>\d{{6,}})")
_UNFINISHED_NAME = re.compile(rf"\.({NAME_START}\w+|{CATALOG}|{_FILLING_MARK}|000001)\.partial")


def local_directory(path: str) -> Local:
    """Return the directory that --data-dir names, which is made if need be."""
    root = locate(path)
    if not isinstance(root, Local):
        raise InputError(f"--data-dir {path}: it must be a directory on this machine")
    with writing(root):
        root.make_directory()
    return root


def is_data_directory(root: Local) -> bool:
    """Of either version, even if it is damaged."""
    with reading(root):
        names = root.names()
    return any(name == CATALOG or _SEGMENT_NAME.fullmatch(name) or name.startswith("log-0") for name in names)


def verify(root: Local) -> str:
    """Read all files, and raise at any damage. Returns a description of them."""
    catalog = _read_catalog(root)
    if catalog:
        segments = Segments(root, fsync="never")
        records = sum(1 for _ in segments.read_stored(catalog.first, catalog.sizes))
        return f"{counted(len(catalog.sizes), 'segment')} with {counted(records, 'record')} in {segments.size:,} bytes"
    snapshot = old_directory.newest_snapshot(root)
    if snapshot is None:
        raise _catalog_missing(root)
    snapshot.verify()
    return f"version 1, with {sum(1 for _ in old_directory.records(snapshot, root)):,} records after its snapshot"


def _catalog_missing(root: Local) -> InputError:
    return InputError(f"{root / CATALOG} is missing. Restore it, or start from a checkpoint.")


class _StateKeeper:
    def __init__(self, root: Local, lock: Lock, state: ShardState) -> None:
        self._root = root
        self._lock = lock
        self._state = state

    def save_catalog(self, first: int, sizes: Sequence[int]) -> None:
        state = self._state
        stores = state.tier.stores if state.tier else []
        catalog = Catalog(
            shard=state.position,
            fleet_desc=state.descriptor.text,
            first=first,
            sizes=tuple(sizes),
            room=tuple((store.table_id, store.useful_room) for store in stores),
        )
        self._lock.confirm()
        write_json(self._root / CATALOG, _FORMAT, DIRECTORY_FORMAT.version, asdict(catalog))

    def state_record(self) -> tuple[StateEntry, memoryview]:
        return self._state.to_record()


def _read_catalog(root: Local) -> Catalog | None:
    path = root / CATALOG
    if not path.kind:
        return None
    return catalog_from_json(read_json(path, _FORMAT, DIRECTORY_FORMAT, what="a psgpu server's catalog"), path)


class DataDirectory:
    """It is locked against other processes while it is open. Opening and closing it changes nothing in it."""

    def __init__(self, path: str, fsync: Syncing = "always", role: str = "a running server") -> None:
        """Those whom the lock refuses are told the `role`."""
        self.root = local_directory(path)
        self.segments = Segments(self.root, fsync)
        self._fsync = fsync
        self._syncer_must_end = False
        self._syncer = threading.Thread(target=self._sync_in_background, name="fsync", daemon=True)
        self._lock = lock_directory(self.root, role)
        try:
            self._catalog = _read_catalog(self.root)
            self._old_snapshot = None if self._catalog else old_directory.newest_snapshot(self.root)
            self._check_names()
        except BaseException:
            self._lock.release()
            raise

    @property
    def has_tables(self) -> bool:
        return bool(self._catalog or self._old_snapshot)

    @property
    def is_old(self) -> bool:
        """Whether its tables are of version 1. Reading those writes their rows to the state's segments."""
        return self._old_snapshot is not None

    @property
    def position(self) -> tuple[int, int]:
        """The number of the shard whose tables it has, and the number of shards."""
        if self._catalog:
            return self._catalog.shard
        assert self._old_snapshot and self._old_snapshot.manifest.shard
        return self._old_snapshot.manifest.shard.shard

    def descriptor(self) -> Descriptor:
        """That of the tables that it has."""
        if self._old_snapshot:
            return self._old_snapshot.descriptor()
        assert self._catalog
        return parse_descriptor(self._catalog.fleet_desc, str(self.root / CATALOG))

    def read_into(self, state: ShardState) -> None:
        """Give a new state the tables. Unless they are old, its tier must be on this directory's `segments`."""
        if self.position != state.position:
            held = "{}/{}".format(*self.position)
            wanted = "{}/{}".format(*state.position)
            raise InputError(
                f"{self.root} holds shard {held}, not {wanted}. psgpu-table reshard changes the number of shards."
            )
        check_same_layouts(state.descriptor, self.descriptor(), "the descriptor", str(self.root))
        if self._old_snapshot:
            old_directory.replay(self._old_snapshot, self.root, state)
            return
        assert self._catalog
        room = dict(self._catalog.room)
        for table_id, table in state.tables.items():
            with contextlib.suppress(MemoryError):  # it is only a hint, and the rows may fit all the same
                table.store.expect(room.get(table_id, 0))
        for record in self.segments.read_stored(self._catalog.first, self._catalog.sizes):
            _replay(state, record)

    def resume(self, state: ShardState) -> None:
        """Give a new state the tables, and keep what is written to it. Only an upgrade needs room on the disk."""
        if self.is_old:
            with self.filling(state):
                self.read_into(state)
            return
        self.read_into(state)
        assert state.tier
        state.tier.fill_caches()
        for table in state.tables.values():
            table.recount_steps()  # only now: a table without a bound on its cache is read from that
        self.segments.continue_newest()
        self.segments.keeper = _StateKeeper(self.root, self._lock, state)
        self._syncer.start()
        self._begin_serving()
        if state.descriptor.text != self.descriptor().text:  # it has other rates or thresholds from now on
            self._update_catalog()

    @contextlib.contextmanager
    def filling(self, state: ShardState) -> Iterator[None]:
        """The state's tables at the end of the block become the directory's, and what is written later is kept."""
        old_names = old_directory.own_names(self._old_snapshot, self.root) if self._old_snapshot else []
        replace_file(self.root / _FILLING_MARK, " ".join(old_names).encode())
        self._remove_unlisted()
        self._syncer.start()
        try:
            yield
            self.commit(state)
        except BaseException:
            self._stop_syncer()
            self.abandon()
            raise
        self._begin_serving()

    def commit(self, state: ShardState) -> None:
        """Write the first catalog, for the segments so far."""
        self.segments.append(*state.to_record())
        self.segments.keeper = _StateKeeper(self.root, self._lock, state)
        self.segments.list_all()

    def abandon(self) -> None:
        """Remove the segments, unless a catalog has been written."""
        if not (self.root / CATALOG).kind:
            self.segments.keeper = None
            self.segments.files = []
            self._remove_unlisted()
            with writing(self.root):
                (self.root / _FILLING_MARK).remove()

    def close(self) -> None:
        """Nothing may be written any more. Closing it again does nothing."""
        with self._lock:
            self._stop_syncer()
            if self.segments.keeper:
                self._update_catalog()  # so that even a loss at the very end is noticed
                self.segments.keeper = None
            self.segments.close()

    def _update_catalog(self) -> None:
        """The one that is there would do too, so a full disk is no error."""
        try:
            self.segments.list_all()
        except JobError as error:
            warn(str(error))

    def _check_names(self) -> None:
        """Raise if it has segments that no catalog accounts for, or if it is new and has somebody else's files."""
        names = self.root.names()
        segments = self._segment_paths()
        if self._catalog:
            after_newest = self._catalog.first + len(self._catalog.sizes)
            for number, path in segments.items():
                status = path.status()
                if number >= after_newest and status and status.size > len(FIRST_LINE):
                    raise InputError(f"{self.root / CATALOG}: damaged or outdated: it does not list {path.name}")
        elif segments and _FILLING_MARK not in names:
            raise _catalog_missing(self.root)
        elif not self._old_snapshot:
            harmless = {"lost+found", LOCK_NAME, _FILLING_MARK, *(path.name for path in segments.values())}
            foreign = [name for name in names if name not in harmless and not _UNFINISHED_NAME.fullmatch(name)]
            if foreign:
                raise InputError(
                    f'{self.root} is not a server\'s data directory, and not empty: it has "{min(foreign)}"'
                )

    def _segment_paths(self) -> dict[int, Local]:
        matches = filter(None, map(_SEGMENT_NAME.fullmatch, self.root.names()))
        return {int(match["number"]): self.root / match[0] for match in matches}

    def _begin_serving(self) -> None:
        self._remove_unlisted()
        self._old_snapshot = None
        mark = self.root / _FILLING_MARK
        with writing(self.root):
            if mark.kind:
                old_directory.remove_files(self.root, mark.read().decode(errors="replace").split())
                mark.remove()

    def _remove_unlisted(self) -> None:
        """Remove what a crash has left of files that were being made, or removed."""
        listed = {segment.number for segment in self.segments.files}
        unlisted = [path for number, path in self._segment_paths().items() if number not in listed]
        unfinished = [self.root / name for name in self.root.names() if _UNFINISHED_NAME.fullmatch(name)]
        for path in (*unlisted, *unfinished):
            with writing(path):
                path.remove()

    def _stop_syncer(self) -> None:
        self._syncer_must_end = True
        self.segments.sync_wanted.set()  # this wakes it
        if self._syncer.is_alive():
            self._syncer.join()

    def _sync_in_background(self) -> None:
        """Sync when a segment becomes full, so that the next append waits less. With "second", also every second."""
        while not self._syncer_must_end:
            self.segments.sync_wanted.wait(1 if self._fsync == "second" else None)
            self.segments.sync_wanted.clear()
            try:
                self.segments.sync()
            except JobError as error:
                warn(str(error))
                return  # the segment refuses writes from now on


def _replay(state: ShardState, record: Stored) -> None:
    """Records before the first one of the state meet a state that is not yet right. That one then replaces it."""
    entry = record.entry

    def check_tables(table_ids: Iterable[int]) -> None:
        if not state.tables.keys() >= set(table_ids):
            raise InputError(f"{record.segment.path}: damaged: it has a record for a table that the catalog lacks")

    if isinstance(entry, StateEntry):
        check_tables(dict(entry.seeds))
        state.take_record(entry, record.data)
    elif isinstance(entry, MaintenanceEntry):
        check_tables(step.id for step in entry.tables)
        state.carry_out(entry, removed=np.frombuffer(record.data, np.uint64).copy())
    else:
        check_tables([entry.table])
        store = state.tables[entry.table].store
        assert isinstance(store, TieredStore)
        store.replay(record)
        if entry.origin:
            state.note_write(entry.origin.writer, entry.origin.sender, entry.origin.sequence)

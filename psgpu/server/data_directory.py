"""A server's data directory: the segments that hold its rows, and a catalog of them.

A directory holds tables from the moment at which it has a catalog. Until then a mark says that it is being filled,
from a checkpoint or from the files of version 1, and the next start begins that again.
"""

import contextlib
import fcntl
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from psgpu.checkpoint.checked_files import replace_file
from psgpu.checkpoint.checked_json import read_json, write_json
from psgpu.checkpoint.manifest import CATALOG
from psgpu.checkpoint.records import Catalog, MaintenanceEntry, catalog_from_json
from psgpu.checkpoint.versions import DIRECTORY_FORMAT
from psgpu.checkpoint.write_log import FIRST_LINE
from psgpu.config.paddle.descriptor import Descriptor, check_same_layouts, parse_descriptor
from psgpu.errors import InputError, JobError, warn
from psgpu.server import old_directory
from psgpu.server.shard_state import ShardState
from psgpu.system.storage import Local, locate, writing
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


def holds_tables(root: Local) -> bool:
    return bool((root / CATALOG).kind or old_directory.newest_snapshot(root))


def verify(root: Local) -> str:
    """Read all segments, and raise at any damage. Returns a description of them."""
    catalog = _read_catalog(root)
    assert catalog
    segments = Segments(root, fsync="never")
    records = sum(1 for _ in segments.read_stored(catalog.first, catalog.sizes))
    return f"{len(catalog.sizes):,} segments with {records:,} records in {segments.size:,} bytes"


def _read_catalog(root: Local) -> Catalog | None:
    path = root / CATALOG
    if not path.kind:
        return None
    return catalog_from_json(read_json(path, _FORMAT, DIRECTORY_FORMAT, what="a psgpu server's catalog"), path)


class DataDirectory:
    """It is locked against other processes while it is open. Opening it changes nothing in it."""

    def __init__(self, path: str, fsync: Syncing = "always") -> None:
        self.root = local_directory(path)
        self.segments = Segments(self.root, fsync)
        self._fsync = fsync
        self._closed = threading.Event()
        self._lock_handle = _lock(self.root)
        try:
            self._catalog = _read_catalog(self.root)
            self._old_snapshot = None if self._catalog else old_directory.newest_snapshot(self.root)
            self._check_names()
        except BaseException:
            os.close(self._lock_handle)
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
        shard = self._old_snapshot.manifest.shard if self._old_snapshot else self._catalog and self._catalog.shard
        assert shard
        return shard.shard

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
        else:
            self._replay(state)

    def resume(self, state: ShardState) -> None:
        """Give a new state the tables, and keep what is written to it. Only an upgrade needs room on the disk."""
        if self.is_old:
            with self.filling(state):
                self.read_into(state)
            return
        self.read_into(state)
        assert state.tier
        state.tier.fill_caches()
        self.segments.continue_newest()
        self.segments.save_catalog = partial(self._save_catalog, state)
        self._begin_serving()

    @contextlib.contextmanager
    def filling(self, state: ShardState) -> Iterator[None]:
        """The state's tables at the end of the block become the directory's, and what is written later is kept."""
        replace_file(self.root / _FILLING_MARK, b"")
        self._remove_unlisted()
        try:
            yield
            self.commit(state)
        except BaseException:
            self.abandon()
            raise
        self._begin_serving()

    def commit(self, state: ShardState) -> None:
        """Write the first catalog, for the segments so far."""
        self.segments.save_catalog = partial(self._save_catalog, state)
        self.segments.begin_next()

    def abandon(self) -> None:
        """Remove the segments, unless a catalog has been written."""
        if not (self.root / CATALOG).kind:
            self.segments.save_catalog = None
            self._remove_unlisted()
            with writing(self.root):
                (self.root / _FILLING_MARK).remove()

    def close(self) -> None:
        """Nothing may be written any more."""
        self._closed.set()
        if self.segments.save_catalog:
            try:
                self.segments.list_all()  # so that even a loss at the very end is noticed
            except JobError as error:
                warn(str(error))
        self.segments.close()
        os.close(self._lock_handle)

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
            raise InputError(f"{self.root / CATALOG} is missing. Restore it, or start from a checkpoint.")
        elif not self._old_snapshot:
            harmless = {"lost+found", _FILLING_MARK, *(path.name for path in segments.values())}
            foreign = [name for name in names if name not in harmless and not _UNFINISHED_NAME.fullmatch(name)]
            if foreign:
                raise InputError(
                    f'{self.root} is not a server\'s data directory, and not empty: it has "{min(foreign)}"'
                )

    def _segment_paths(self) -> dict[int, Local]:
        matches = filter(None, map(_SEGMENT_NAME.fullmatch, self.root.names()))
        return {int(match["number"]): self.root / match[0] for match in matches}

    def _replay(self, state: ShardState) -> None:
        catalog = self._catalog
        assert catalog
        for table_id, seed in catalog.seeds:
            state.tables[table_id].seed = seed
        newest = catalog.first + len(catalog.sizes) - 1
        has_reached_newest = False
        for record in self.segments.read_stored(catalog.first, catalog.sizes):
            if record.segment.number == newest and not has_reached_newest:
                state.take_on(catalog.shard, catalog.publication)
                has_reached_newest = True
            _replay_record(state, record)
        if not has_reached_newest:
            state.take_on(catalog.shard, catalog.publication)

    def _save_catalog(self, state: ShardState, first: int, sizes: Sequence[int]) -> None:
        """The state is recorded as it is when a segment begins, because that segment's records are replayed onto it."""
        catalog = self._catalog
        if catalog and catalog.first + len(catalog.sizes) == first + len(sizes):
            catalog = replace(catalog, first=first, sizes=tuple(sizes))
        else:
            shard, publication = state.record()
            catalog = Catalog(
                first=first,
                sizes=tuple(sizes),
                fleet_desc=state.descriptor.text,
                seeds=tuple((table_id, table.seed) for table_id, table in state.tables.items()),
                shard=shard,
                publication=publication,
            )
        write_json(self.root / CATALOG, _FORMAT, DIRECTORY_FORMAT.version, asdict(catalog))
        self._catalog = catalog

    def _begin_serving(self) -> None:
        self._remove_unlisted()
        old_directory.remove_files(self.root)
        self._old_snapshot = None
        with writing(self.root):
            (self.root / _FILLING_MARK).remove()
        if self._fsync == "second":
            threading.Thread(target=self._sync_every_second, name="fsync", daemon=True).start()

    def _remove_unlisted(self) -> None:
        """Remove what a crash has left of files that were being made, or removed."""
        listed = range(self._catalog.first, self._catalog.first + len(self._catalog.sizes)) if self._catalog else ()
        unlisted = [path for number, path in self._segment_paths().items() if number not in listed]
        unfinished = [self.root / name for name in self.root.names() if _UNFINISHED_NAME.fullmatch(name)]
        for path in (*unlisted, *unfinished):
            with writing(path):
                path.remove()

    def _sync_every_second(self) -> None:
        while not self._closed.wait(1):
            try:
                self.segments.sync()
            except JobError as error:
                warn(str(error))


def _replay_record(state: ShardState, record: Stored) -> None:
    entry = record.entry
    table_ids = [step.id for step in entry.tables] if isinstance(entry, MaintenanceEntry) else [entry.table]
    if not state.tables.keys() >= set(table_ids):
        raise InputError(f"{record.segment.path}: damaged: it has a record for a table that the catalog lacks")
    if isinstance(entry, MaintenanceEntry):
        state.carry_out(entry, removed=np.frombuffer(record.data, np.uint64).copy())
        return
    store = state.tables[entry.table].store
    assert isinstance(store, TieredStore)
    store.replay(record)
    if entry.origin:
        state.note_write(entry.origin.writer, entry.origin.sender, entry.origin.sequence)


def _lock(root: Local) -> int:
    """Lock the directory until the returned handle is closed."""
    with writing(root):
        handle = os.open(root.path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        raise InputError(f"{root} is in use by a running server") from None
    return handle

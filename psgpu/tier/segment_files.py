"""The files in which a shard's rows lie. Only the newest grows, and only the oldest is removed."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Literal, NamedTuple, Protocol

from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.files.write_log import FIRST_LINE, Log, read_log
from psgpu.checkpoint.records import PackedRowsEntry, SegmentEntry, StateEntry, segment_entry_from_json
from psgpu.errors import InputError, JobError
from psgpu.system.direct_reads import open_direct, release_page_cache
from psgpu.system.storage import Local, reading, writing

NAME_START = "segment-"
_LEAST_SEGMENT_BYTES = 2 << 20
_SEGMENTS_OF_ALL = 32  # a segment is full at this fraction of all, so there are few, and none is much of the whole
_CACHED_BYTES = 2 << 20  # the page cache is told to let go after this many new ones

Syncing = Literal["always", "second", "never"]


class Keeper(Protocol):
    """What durable segments need from their directory."""

    def save_catalog(self, first: int, sizes: Sequence[int]) -> None:
        """Record, whole or not at all, the number of the oldest segment and the sizes of all."""

    def state_record(self) -> tuple[StateEntry, memoryview]:
        """What the records so far have left of the server's state, apart from the rows."""


class Segment:
    """It stays readable for as long as something refers to it, even after it has been removed."""

    def __init__(self, path: Local, number: int, handle: int) -> None:
        """`path` names it in messages, and `handle` is for direct reads."""
        self.path = path
        self.number = number
        self.size = len(FIRST_LINE)  # up to its last whole record
        self.is_damaged = False  # a read has found that
        self.handle = handle
        weakref.finalize(self, os.close, self.handle)


class Stored(NamedTuple):
    """A record, and where its data lies."""

    entry: SegmentEntry
    data: memoryview
    segment: Segment
    offset: int


class Segments:
    """One thread at a time may change them, and any may call `sync`.

    They are *durable* or not. Durable ones have numbered names. The others have no names, so the system frees them
    when the process ends, however it does.
    """

    def __init__(self, root: Local, fsync: Syncing | None) -> None:
        """Without `fsync` they are not durable. With "second", the owner calls `sync` that often.

        The owner may also call it when `sync_wanted` is set, which saves the next append that wait.
        """
        self.root = root
        self.is_durable = fsync is not None
        self.files: list[Segment] = []  # the oldest first
        self.size = 0  # of all
        self.bytes_written = 0  # by this process
        self.state_bytes = 0  # of the newest record of the state, which is not stale
        self.keeper: Keeper | None = None  # until it is set, nothing is promised and no append syncs its record
        self.sync_wanted = threading.Event()  # set when the newest segment becomes full
        self._fsync = fsync
        self._newest: tuple[Segment, Log] | None = None  # None until something is to be written
        self._is_sealed = False  # whether the catalog may say that the newest segment is complete
        self._is_closed = False
        self._state_number = 0  # of the segment that has that record
        self._removed: list[weakref.ref[Segment]] = []
        self._released_at = 0

    @property
    def removed_bytes(self) -> int:
        """Of removed segments that are still on the disk, as a scan or a save is reading them."""
        still_open = [reference() for reference in self._removed]
        return sum(segment.size for segment in still_open if segment)

    def read_stored(self, first: int, sizes: Sequence[int]) -> Iterator[Stored]:
        """Open the segments that a catalog lists, and yield their records. The newest may be longer than it says."""
        for number, listed_size in enumerate(sizes, first):
            is_newest = number == first + len(sizes) - 1
            path = self._path(number)
            with reading(path):
                status = path.status()
            if status is None:
                raise InputError(f"{path} is missing. Restore it, or start from a checkpoint.")
            if status.size < listed_size or (status.size > listed_size and not is_newest):
                raise InputError(f"{path}: damaged: it has {status.size:,} bytes, and was written with {listed_size:,}")
            with reading(path):
                segment = Segment(path, number, open_direct(path.path))
            self.files.append(segment)
            for entry, data, offset, end in read_log(path, whole_bytes=listed_size if is_newest else None):
                if entry.get("segment") != number:
                    raise InputError(f"{path}: damaged: it has a record of segment {entry.get('segment')}")
                segment.size = end
                yield self._noted(Stored(segment_entry_from_json(entry, path), data, segment, offset))
            self.size += segment.size
            release_page_cache(segment.handle)
        if not self._state_number:
            raise InputError(f"{self.root}: damaged: no segment has the server's state")

    def continue_newest(self) -> None:
        """Go on appending where `read_stored` has ended. This needs no room on the disk."""
        segment = self.files[-1]
        with writing(segment.path):
            log = Log(segment.path, os.open(segment.path.path, os.O_WRONLY), segment.size)
            log.cut_partial_record()
        self._newest = (segment, log)
        self.sync()

    def append(self, entry: SegmentEntry, data: memoryview) -> Stored:
        """Add a record. If this raises, there is none."""
        if self._is_closed:
            raise JobError("the server is stopping; nothing was changed")
        if self._newest is None or self._is_sealed or self._is_newest_full():
            self.begin_next()
        assert self._newest
        segment, log = self._newest
        offset = log.append({"segment": segment.number} | asdict(entry), data, sync=self._syncs_at_once(entry))
        self.size += log.size - segment.size
        self.bytes_written += log.size - segment.size
        segment.size = log.size
        if self.bytes_written - self._released_at > _CACHED_BYTES:
            self._released_at = self.bytes_written
            for recent in self.files[-2:]:
                release_page_cache(recent.handle)
        if self._is_newest_full():
            self.sync_wanted.set()
        return self._noted(Stored(entry, data, segment, offset))

    def begin_next(self) -> None:
        """Complete the newest segment, and begin another."""
        if self._newest:
            with writing(self.files[-1].path):
                self._newest[1].cut_partial_record()
            self.sync()  # first, as only the newest segment may end in a partial record
        segment, log = self._create(self.files[-1].number + 1 if self.files else 1)
        self._is_sealed = True
        try:
            self._list([*self.files, segment])
        except BaseException:
            log.close()
            raise
        self._is_sealed = False
        if self._newest:
            self._newest[1].close()
        self._newest = (segment, log)
        self.size += segment.size

    def remove_oldest(self) -> None:
        """All that is needed of it must have been appended again. It must not be the only one."""
        oldest = self.files[0]
        if self.keeper and self._state_number <= oldest.number:
            self.append(*self.keeper.state_record())
        self.sync()
        self._list(self.files[1:])
        self._removed = [reference for reference in self._removed if reference()] + [weakref.ref(oldest)]
        self.size -= oldest.size
        if self.is_durable:
            with writing(oldest.path):
                oldest.path.remove()

    def sync(self) -> None:
        """Make all records so far survive a power cut."""
        newest = self._newest  # the writer may replace it meanwhile
        if self.is_durable and newest:
            segment, log = newest
            with writing(segment.path):
                log.sync(segment.handle)  # the log's own handle may be closed meanwhile

    def list_all(self) -> None:
        """Sync the segments, and save their present sizes in the catalog."""
        self.sync()
        self._list(self.files)

    def close(self) -> None:
        self._is_closed = True
        if self._newest:
            self._newest[1].close()
            self._newest = None

    def _is_newest_full(self) -> bool:
        return self.files[-1].size >= max(_LEAST_SEGMENT_BYTES, self.size // _SEGMENTS_OF_ALL)

    def _noted(self, record: Stored) -> Stored:
        if isinstance(record.entry, StateEntry):
            self._state_number = record.segment.number
            self.state_bytes = len(record.data)
        return record

    def _syncs_at_once(self, entry: SegmentEntry) -> bool:
        if self.keeper is None:
            return False
        if isinstance(entry, PackedRowsEntry):  # rows that have only moved are still in their old place
            return self._fsync == "always" and entry.origin is not None
        return self._fsync != "never"

    def _list(self, files: list[Segment]) -> None:
        if self.keeper:
            self.keeper.save_catalog(files[0].number, [segment.size for segment in files])
        self.files = files

    def _create(self, number: int) -> tuple[Segment, Log]:
        if self.is_durable:
            path = self._path(number)
            replace_file(path, FIRST_LINE)  # after a failed attempt, the catalog may list it already
            return _open_new(path.path, number, shown_as=path)
        with (
            writing(self.root),
            tempfile.NamedTemporaryFile(prefix=f".{NAME_START}", suffix=".partial", dir=self.root.path) as temporary,
        ):
            temporary.write(FIRST_LINE)
            temporary.flush()
            return _open_new(temporary.name, number, shown_as=self.root)

    def _path(self, number: int) -> Local:
        return self.root / f"{NAME_START}{number:06d}"


def _open_new(path: str, number: int, shown_as: Local) -> tuple[Segment, Log]:
    with writing(shown_as):
        return Segment(shown_as, number, open_direct(path)), Log(shown_as, os.open(path, os.O_WRONLY), len(FIRST_LINE))

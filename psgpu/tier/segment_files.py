"""The files in which a shard's rows lie. Only the newest grows, and only the oldest is removed."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Literal, NamedTuple

from psgpu.checkpoint.checked_files import replace_file
from psgpu.checkpoint.records import PackedRowsEntry, SegmentEntry, segment_entry_from_json
from psgpu.checkpoint.write_log import FIRST_LINE, Log, read_log
from psgpu.errors import InputError, warn
from psgpu.system.direct_reads import open_direct, release_page_cache
from psgpu.system.storage import Local, reading, writing

NAME_START = "segment-"
_LEAST_SEGMENT_BYTES = 2 << 20
_SEGMENTS_OF_ALL = 32  # a segment is full at this fraction of all, so there are few, and none is much of the whole
_CACHED_BYTES = 2 << 20  # the page cache is told to let go after this many new ones

Syncing = Literal["always", "second", "never"]
# It must record, whole or not at all, the number of the oldest segment and the sizes of all. It refuses by raising.
SaveCatalog = Callable[[int, Sequence[int]], None]


class Segment:
    """It stays readable for as long as something refers to it, even after it has been removed."""

    def __init__(self, path: Local, number: int, size: int) -> None:
        self.path = path
        self.number = number
        self.size = size  # up to its last whole record
        self.handle = open_direct(path.path)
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
        """Without `fsync` they are not durable. With "second", the owner calls `sync` that often."""
        self.root = root
        self.is_durable = fsync is not None
        self.files: list[Segment] = []  # the oldest first
        self.size = 0  # of all
        self.bytes_written = 0  # by this process
        self.save_catalog: SaveCatalog | None = None  # until it is set, nothing is promised and no record is synced
        self._fsync = fsync
        self._newest: tuple[Segment, Log] | None = None  # None until something is to be written
        self._is_sealed = False  # whether the catalog may say that the newest segment is complete
        self._released_at = 0

    def read_stored(self, first: int, sizes: Sequence[int]) -> Iterator[Stored]:
        """Open the segments that a catalog lists, and yield their records. The newest may be longer than it says."""
        for number, listed_size in enumerate(sizes, first):
            is_newest = number == first + len(sizes) - 1
            path = self._path(number)
            status = path.status()
            if status is None:
                raise InputError(f"{path} is missing. Restore it, or start from a checkpoint.")
            if status.size < listed_size or (status.size > listed_size and not is_newest):
                raise InputError(f"{path}: damaged: it has {status.size:,} bytes, and was written with {listed_size:,}")
            with reading(path):
                segment = Segment(path, number, size=len(FIRST_LINE))
            self.files.append(segment)
            for entry, data, end in read_log(path, whole_bytes=listed_size if is_newest else None):
                if entry.get("segment") != number:
                    raise InputError(f"{path}: damaged: it has a record of segment {entry.get('segment')}")
                segment.size = end
                yield Stored(segment_entry_from_json(entry, path), data, segment, offset=end - len(data))
            if segment.size < status.size:
                warn(f"{path}: passing over an unfinished write in its last {status.size - segment.size:,} bytes")
            self.size += segment.size
            release_page_cache(segment.handle)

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
        full_size = max(_LEAST_SEGMENT_BYTES, self.size // _SEGMENTS_OF_ALL)
        if self._newest is None or self._is_sealed or self.files[-1].size >= full_size:
            self.begin_next()
        assert self._newest
        segment, log = self._newest
        log.append({"segment": segment.number} | asdict(entry), data, sync=self._syncs_at_once(entry))
        self.size += log.size - segment.size
        self.bytes_written += log.size - segment.size
        segment.size = log.size
        if self.bytes_written - self._released_at > _CACHED_BYTES:
            self._released_at = self.bytes_written
            for recent in self.files[-2:]:
                release_page_cache(recent.handle)
        return Stored(entry, data, segment, offset=segment.size - len(data))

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
        self.sync()
        self._list(self.files[1:])
        self.size -= oldest.size
        if self.is_durable:
            with writing(oldest.path):
                oldest.path.remove()

    def sync(self) -> None:
        """Make all records so far survive a power cut."""
        if self.is_durable and self._newest:
            segment, log = self._newest
            size = log.size
            if log.synced < size:
                with writing(segment.path):
                    os.fsync(segment.handle)  # the log's own handle may be closed meanwhile
                log.synced = size

    def list_all(self) -> None:
        """Sync the segments, and save their present sizes in the catalog."""
        self.sync()
        self._list(self.files)

    def close(self) -> None:
        if self._newest:
            self._newest[1].close()
            self._newest = None

    def _syncs_at_once(self, entry: SegmentEntry) -> bool:
        if self.save_catalog is None:
            return False
        if isinstance(entry, PackedRowsEntry):  # rows that have only moved are still in their old place
            return self._fsync == "always" and entry.origin is not None
        return self._fsync != "never"

    def _list(self, files: list[Segment]) -> None:
        if self.save_catalog:
            self.save_catalog(files[0].number, [segment.size for segment in files])
        self.files = files

    def _create(self, number: int) -> tuple[Segment, Log]:
        if self.is_durable:
            path = self._path(number)
            replace_file(path, FIRST_LINE)
            return _open_new(path, number)
        with (
            writing(self.root),
            tempfile.NamedTemporaryFile(prefix=f".{NAME_START}", suffix=".partial", dir=self.root.path) as file,
        ):
            file.write(FIRST_LINE)
            file.flush()
            return _open_new(Local(file.name), number)

    def _path(self, number: int) -> Local:
        return self.root / f"{NAME_START}{number:06d}"


def _open_new(path: Local, number: int) -> tuple[Segment, Log]:
    with writing(path):
        return Segment(path, number, len(FIRST_LINE)), Log(path, os.open(path.path, os.O_WRONLY), len(FIRST_LINE))

"""A file of checksummed records that only grows: a segment, or a log of version 1. See docs/checkpoints.md."""

import contextlib
import errno
import json
import mmap
import os
import re
import struct
import threading
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import xxhash

from psgpu.checkpoint.records import Json
from psgpu.checkpoint.versions import DIRECTORY_FORMAT
from psgpu.errors import InputError, JobError, warn
from psgpu.system.storage import Location, reading

FIRST_LINE = b"psgpu-log %d\n" % DIRECTORY_FORMAT.version
_LONGEST_FIRST_LINE = 32

# A record's head is the length and the checksum of its body, and then the checksum of these two.
_HEAD_FIELDS = struct.Struct("<QQ")
_HEAD_BYTES = _HEAD_FIELDS.size + 8
# How a body of version 2 begins: with the number of the file's bytes that were known to be on the disk before it.
_BODY_START = re.compile(rb'\{"synced": (\d{1,18})[,}]')
_BODY_END = b"\n"  # of version 2, so that zeros at a record's end are never its own
_SECTOR_BYTES = 512


class Record(NamedTuple):
    entry: Json
    data: memoryview
    data_offset: int  # in the file
    end: int  # likewise, of the record


class Log:
    """A file that is open for appending. `size` is its length up to the last whole record."""

    def __init__(self, path: Location, handle: int, size: int) -> None:
        """`path` names it in messages. Whatever follows `size` bytes is cut off before the first record is added."""
        self.path = path
        self.size = size
        self.synced = 0  # this many bytes are known to be on the disk
        self._handle = handle
        self._sync_error: str | None = None
        self._syncing = threading.Lock()  # of two syncs through one handle, only one would learn of a failure
        self._may_end_in_partial_record = True

    def append(self, entry: Json, data: bytes | memoryview, sync: bool) -> int:
        """Add a record, and return the offset of its data. If this raises, the record is not in the log."""
        line = json.dumps({"synced": self.synced} | entry).encode() + b"\n"
        checksum = xxhash.xxh3_64(line)
        checksum.update(data)
        checksum.update(_BODY_END)
        head_fields = _HEAD_FIELDS.pack(len(line) + len(data) + len(_BODY_END), checksum.intdigest())
        start = head_fields + xxhash.xxh3_64_digest(head_fields) + line
        data_offset = self.size + len(start)
        try:
            self._check_sync_error()
            self.cut_partial_record()
            self._may_end_in_partial_record = True
            self._write(start, self.size)
            self._write(data, data_offset)
            self._write(_BODY_END, data_offset + len(data))
            if sync:
                self._fsync(self._handle)
        except OSError as error:
            with contextlib.suppress(OSError):  # the next append tries again
                self.cut_partial_record()
            raise JobError(f"{self.path}: cannot write: {error.strerror}; nothing was changed") from None
        self.size = data_offset + len(data) + len(_BODY_END)
        self._may_end_in_partial_record = False
        if sync:
            self.synced = self.size
        return data_offset

    def sync(self, handle: int) -> None:
        """Any thread may call this, with a handle of the file that stays open meanwhile."""
        size = self.size
        with self._syncing:
            self._check_sync_error()
            if self.synced < size:
                self._fsync(handle)
                self.synced = size

    def cut_partial_record(self) -> None:
        if self._may_end_in_partial_record:
            os.ftruncate(self._handle, self.size)
            self._may_end_in_partial_record = False

    def close(self) -> None:
        os.close(self._handle)

    def _fsync(self, handle: int) -> None:
        try:
            os.fsync(handle)
        except OSError as error:
            self._sync_error = error.strerror
            raise

    def _check_sync_error(self) -> None:
        """Linux reports a failed write only once, and may drop its data. No later sync could be believed."""
        if self._sync_error:
            raise OSError(errno.EIO, f"an earlier sync has failed ({self._sync_error}), so the server must restart")

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        unwritten = memoryview(data)
        while unwritten:
            written = os.pwrite(self._handle, unwritten, offset)
            unwritten = unwritten[written:]
            offset += written


def read_log(path: Location, whole_bytes: int | None = None) -> Iterator[Record]:
    """Yield the records, and raise at any damage.

    With `whole_bytes`, only that many are known to have reached the disk. After them, the reading ends with a warning
    at a record that a crash or a power cut has left unfinished.
    """
    with reading(path), path.open() as file:
        file_size = os.fstat(file.fileno()).st_size
        version = _read_version(file, path)
        while (start := file.tell()) < file_size:
            body = _read_body(file, file_size)
            if body is None:
                if whole_bytes is None or start < whole_bytes or not _is_unfinished(file, start, version):
                    raise InputError(f"{path}: damaged at byte {start}. Restore it, or start from a checkpoint.")
                warn(f"{path}: passing over an unfinished write in its last {file_size - start:,} bytes")
                return
            line = body[: body.find(b"\n") + 1] or body
            data = memoryview(body)[len(line) : -len(_BODY_END) if version > 1 else None]
            yield Record(_to_entry(line, path), data, data_offset=start + _HEAD_BYTES + len(line), end=file.tell())


def _to_entry(line: bytes, path: Location) -> Json:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path}: damaged: a record begins with {line[:40]!r}, and not with a JSON object")
    return content


def _read_version(file: BinaryIO, path: Location) -> int:
    first_line = file.readline(_LONGEST_FIRST_LINE)
    match = re.fullmatch(rb"psgpu-log ([1-9]\d*)\n", first_line)
    if not match:
        raise InputError(f"{path}: damaged: it begins with {first_line!r}, and a log with {FIRST_LINE!r}")
    return DIRECTORY_FORMAT.check(int(match[1]), path)


def _read_body(file: BinaryIO, file_size: int) -> bytes | None:
    """Returns None unless the next record is whole."""
    head = file.read(_HEAD_BYTES)
    if not _is_sound(head):
        return None
    size, checksum = _HEAD_FIELDS.unpack_from(head)
    if size > file_size - file.tell():
        return None
    body = file.read(size)
    return body if xxhash.xxh3_64_intdigest(body) == checksum else None


def _is_sound(head: bytes) -> bool:
    return xxhash.xxh3_64_digest(head[: _HEAD_FIELDS.size]) == head[_HEAD_FIELDS.size :]


def _is_unfinished(file: BinaryIO, start: int, version: int) -> bool:
    """Whether the bad record at `start` is cut short, or has zeros where a power cut can have kept bytes from it."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        head = content[start : start + _HEAD_BYTES]
        stop = start + _HEAD_BYTES + (_HEAD_FIELDS.unpack_from(head)[0] if _is_sound(head) else 0)
        if stop > len(content):
            return True
        if version == 1:  # its rows have runs of zeros of their own, and nothing says what was synced
            return _are_zeros(content, max(start, stop - _SECTOR_BYTES), len(content))
        sectors = range(start - start % _SECTOR_BYTES, stop, _SECTOR_BYTES)
        has_lost_sector = any(_are_zeros(content, max(start, sector), sector + _SECTOR_BYTES) for sector in sectors)
        has_lost_end = _are_zeros(content, stop - 1, len(content))
        return has_lost_end or (has_lost_sector and not _was_synced(content, start))


def _are_zeros(content: mmap.mmap, start: int, stop: int) -> bool:
    return re.compile(rb"[^\0]").search(content, start, stop) is None


def _was_synced(content: mmap.mmap, start: int) -> bool:
    """Whether a later record says that the one at `start` had reached the disk."""
    bodies = [(match.start(), int(match[1])) for match in _BODY_START.finditer(content, start + _HEAD_BYTES)]
    return any(synced > start and _is_sound(content[body - _HEAD_BYTES : body]) for body, synced in bodies)

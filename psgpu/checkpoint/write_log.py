"""A file of checksummed records that only grows: a segment, or a log of version 1. See docs/checkpoints.md."""

import contextlib
import json
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import xxhash

from psgpu.checkpoint.records import Json
from psgpu.checkpoint.versions import DIRECTORY_FORMAT
from psgpu.errors import InputError, JobError
from psgpu.system.storage import Location, reading

FIRST_LINE = b"psgpu-log %d\n" % DIRECTORY_FORMAT.version
_LONGEST_FIRST_LINE = 32

# A record's head is the length and the checksum of its body, and then the checksum of these two.
_HEAD_FIELDS = struct.Struct("<QQ")
_HEAD_BYTES = _HEAD_FIELDS.size + 8
# How a body of version 2 begins: with the number of the file's bytes that were known to be on the disk before it.
_BODY_START = re.compile(rb'\{"synced": (\d{1,18})[,}]')
_SECTOR_BYTES = 512


class Record(NamedTuple):
    entry: Json
    data: memoryview
    end: int  # the offset in the file at which the data ends


class Log:
    """A file that is open for appending. `size` is its length up to the last whole record."""

    def __init__(self, path: Location, handle: int, size: int) -> None:
        """`path` names it in messages. Whatever follows `size` bytes is cut off before the first record is added."""
        self.path = path
        self.size = size
        self.synced = 0  # this many bytes are known to be on the disk
        self._handle = handle
        self._may_end_in_partial_record = True

    def append(self, entry: Json, data: bytes | memoryview, sync: bool) -> None:
        """Add a record. If this raises, the record is not in the log."""
        line = json.dumps({"synced": self.synced} | entry).encode() + b"\n"
        checksum = xxhash.xxh3_64(line)
        checksum.update(data)
        head_fields = _HEAD_FIELDS.pack(len(line) + len(data), checksum.intdigest())
        start = head_fields + xxhash.xxh3_64_digest(head_fields) + line
        try:
            self.cut_partial_record()
            self._may_end_in_partial_record = True
            self._write(start, self.size)
            self._write(data, self.size + len(start))
            if sync:
                os.fsync(self._handle)
        except OSError as error:
            with contextlib.suppress(OSError):  # the next append tries again
                self.cut_partial_record()
            raise JobError(f"{self.path}: cannot write: {error.strerror}; nothing was changed") from None
        self.size += len(start) + len(data)
        self._may_end_in_partial_record = False
        if sync:
            self.synced = self.size

    def cut_partial_record(self) -> None:
        if self._may_end_in_partial_record:
            os.ftruncate(self._handle, self.size)
            self._may_end_in_partial_record = False

    def close(self) -> None:
        os.close(self._handle)

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        unwritten = memoryview(data)
        while unwritten:
            written = os.pwrite(self._handle, unwritten, offset)
            unwritten = unwritten[written:]
            offset += written


class _BadRecord(Exception):
    """A record is not whole. It is `unfinished` if it looks as a crash or a power cut would leave it."""

    def __init__(self, unfinished: bool) -> None:
        self.unfinished = unfinished


def read_log(path: Location, whole_bytes: int | None = None) -> Iterator[Record]:
    """Yield the records, and raise at any damage.

    With `whole_bytes`, only that many are known to have reached the disk. After them, the reading ends without an error
    at a record that was cut short, or that has lost sectors before it was synced.
    """
    with reading(path), path.open() as file:
        file_size = os.fstat(file.fileno()).st_size
        _check_first_line(file, path)
        while (start := file.tell()) < file_size:
            try:
                body = _read_body(file, file_size)
            except _BadRecord as bad:
                may_be_unfinished = whole_bytes is not None and start >= whole_bytes
                if may_be_unfinished and bad.unfinished and not _was_synced(file, start):
                    return
                raise InputError(f"{path}: damaged at byte {start}. Restore it, or start from a checkpoint.") from None
            line_end = body.find(b"\n")
            line_end = len(body) if line_end < 0 else line_end
            yield Record(_to_entry(body[:line_end], path), memoryview(body)[line_end + 1 :], end=file.tell())


def _to_entry(line: bytes, path: Location) -> Json:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path}: damaged: a record begins with {line[:40]!r}, and not with a JSON object")
    return content


def _check_first_line(file: BinaryIO, path: Location) -> None:
    first_line = file.readline(_LONGEST_FIRST_LINE)
    match = re.fullmatch(rb"psgpu-log ([1-9]\d*)\n", first_line)
    if not match:
        raise InputError(f"{path}: damaged: it begins with {first_line!r}, and a log with {FIRST_LINE!r}")
    DIRECTORY_FORMAT.check(int(match[1]), path)


def _read_body(file: BinaryIO, file_size: int) -> bytes:
    start = file.tell()
    head = file.read(_HEAD_BYTES)
    if len(head) < _HEAD_BYTES:
        raise _BadRecord(unfinished=True)
    if not _is_sound(head):
        raise _BadRecord(unfinished=_has_lost_sector(file, start, start + _HEAD_BYTES))
    size, checksum = _HEAD_FIELDS.unpack_from(head)
    if size > file_size - file.tell():
        raise _BadRecord(unfinished=True)
    body = file.read(size)
    if xxhash.xxh3_64_intdigest(body) != checksum:
        raise _BadRecord(unfinished=_has_lost_sector(file, start, start + _HEAD_BYTES + size))
    return body


def _is_sound(head: bytes) -> bool:
    return xxhash.xxh3_64_digest(head[: _HEAD_FIELDS.size]) == head[_HEAD_FIELDS.size :]


def _has_lost_sector(file: BinaryIO, start: int, stop: int) -> bool:
    """Whether zeros stand in for bytes of this record, as after a power cut: to the file's end, or a sector's."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        last_word = stop - 4
        if not re.compile(rb"[^\0]").search(content, last_word):
            return True
        for sector in range(start - start % _SECTOR_BYTES, stop, _SECTOR_BYTES):
            if not content[max(start, sector) : sector + _SECTOR_BYTES].strip(b"\0"):
                return True
    return False


def _was_synced(file: BinaryIO, start: int) -> bool:
    """Whether a later record says that the one at `start` had reached the disk. Then no power cut has damaged it."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        bodies = [(match.start(), int(match[1])) for match in _BODY_START.finditer(content, start + _HEAD_BYTES)]
        return any(synced > start and _is_sound(content[body - _HEAD_BYTES : body]) for body, synced in bodies)

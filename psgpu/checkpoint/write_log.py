"""A file of checksummed records that only grows. The format is in docs/checkpoints.md."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import asdict
from typing import BinaryIO

import xxhash

from psgpu.checkpoint.checked_files import replace_file
from psgpu.checkpoint.records import LogEntry, log_entry_from_json
from psgpu.checkpoint.versions import LOG_FORMAT
from psgpu.errors import InputError, JobError
from psgpu.system.storage import Location, reading, writing

_FIRST_LINE = b"psgpu-log %d\n" % LOG_FORMAT.version
_LONGEST_FIRST_LINE = 32

# A record's head is the length and the checksum of its body, and then the checksum of these two.
_HEAD_FIELDS = struct.Struct("<QQ")
_HEAD_BYTES = _HEAD_FIELDS.size + 8


class Log:
    """A new log file on this machine, open for appending. `size` is its length up to the last whole record."""

    def __init__(self, path: Location) -> None:
        replace_file(path, _FIRST_LINE)
        self.path = path
        self.size = len(_FIRST_LINE)
        self._may_end_in_partial_record = False
        with writing(path):
            self._handle = os.open(path.path, os.O_WRONLY | os.O_APPEND)

    def append(self, entry: LogEntry, *parts: bytes, sync: bool) -> None:
        """Add a record, whose data is the parts joined. If this raises, the record is not in the log."""
        body = b"".join([json.dumps(asdict(entry)).encode(), b"\n", *parts])
        head_fields = _HEAD_FIELDS.pack(len(body), xxhash.xxh3_64_intdigest(body))
        unwritten = memoryview(head_fields + xxhash.xxh3_64_digest(head_fields) + body)
        try:
            self._cut_partial_record()
            self._may_end_in_partial_record = True
            while unwritten:
                written = os.write(self._handle, unwritten)
                unwritten = unwritten[written:]
            if sync:
                os.fsync(self._handle)
        except OSError as error:
            with contextlib.suppress(OSError):  # the next append or sync tries again
                self._cut_partial_record()
            raise JobError(f"{self.path}: cannot write: {error.strerror}; nothing was changed") from None
        self.size += _HEAD_BYTES + len(body)
        self._may_end_in_partial_record = False

    def sync(self) -> None:
        with writing(self.path):
            self._cut_partial_record()
            os.fsync(self._handle)

    def close(self) -> None:
        os.close(self._handle)

    def _cut_partial_record(self) -> None:
        if self._may_end_in_partial_record:
            os.ftruncate(self._handle, self.size)
            self._may_end_in_partial_record = False


class _BadRecord(Exception):
    """A record is not whole. It is `unfinished` if it looks as a crash would leave it, and else it was damaged."""

    def __init__(self, unfinished: bool) -> None:
        self.unfinished = unfinished


def read_log(path: Location, last: bool) -> Iterator[tuple[LogEntry, bytes]]:
    """Yield the entry and the data of each record.

    The `last` log may end in a record that a crash cut short, which was never acknowledged. The file is truncated
    before it. Any other damage raises.
    """
    with reading(path), path.open() as file:
        file_size = os.fstat(file.fileno()).st_size
        version = _read_version(file, path)
        while True:
            start = file.tell()
            try:
                body = _read_body(file, file_size)
            except _BadRecord as bad:
                if last and bad.unfinished:
                    os.truncate(path.path, start)
                    return
                raise InputError(
                    f"{path}: damaged at byte {start}. To give up every write from there on, "
                    "truncate the file to that size and remove any later log."
                ) from None
            if body is None:
                return
            entry_json, _, data = body.partition(b"\n")
            yield _to_entry(entry_json, version, path), data


def _to_entry(entry_json: bytes, version: int, path: Location) -> LogEntry:
    try:
        content = json.loads(entry_json)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path}: damaged: a record begins with {entry_json[:40]!r}, and not with a JSON object")
    return log_entry_from_json(LOG_FORMAT.upgrade(content, version), path)


def _read_version(file: BinaryIO, path: Location) -> int:
    first_line = file.readline(_LONGEST_FIRST_LINE)
    match = re.fullmatch(rb"psgpu-log (\d+)\n", first_line)
    if not match:
        raise InputError(f"{path}: damaged: it begins with {first_line!r}, and a log with {_FIRST_LINE!r}")
    return LOG_FORMAT.check(int(match[1]), path)


def _read_body(file: BinaryIO, file_size: int) -> bytes | None:
    """Read the next record and return its body, or None at the end of the file."""
    head = file.read(_HEAD_BYTES)
    if not head:
        return None
    if len(head) < _HEAD_BYTES:
        raise _BadRecord(unfinished=True)
    head_fields = head[: _HEAD_FIELDS.size]
    if xxhash.xxh3_64_digest(head_fields) != head[_HEAD_FIELDS.size :]:
        # After a power cut, a file may have its new length and zeros in place of its new bytes.
        only_zeros_left = not (head + file.read()).strip(b"\0")
        raise _BadRecord(unfinished=only_zeros_left)
    size, checksum = _HEAD_FIELDS.unpack(head_fields)
    if size > file_size - file.tell():
        raise _BadRecord(unfinished=True)
    body = file.read(size)
    if xxhash.xxh3_64_intdigest(body) != checksum:
        raise _BadRecord(unfinished=False)
    return body

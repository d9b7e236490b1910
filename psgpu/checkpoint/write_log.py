"""A file of checksummed records that only grows. The format is in docs/checkpoints.md."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import asdict

import xxhash

from psgpu.checkpoint.checked_files import replace_file
from psgpu.checkpoint.records import LogEntry, log_entry_from_json
from psgpu.checkpoint.versions import LOG_FORMAT
from psgpu.errors import InputError, JobError
from psgpu.system.storage import Location, reading, writing

_MAGIC = b"psgpu-log %d\n" % LOG_FORMAT.version
_HEAD = struct.Struct("<QQ")  # the length and checksum of the body; the checksum of these two follows
_HEAD_BYTES = _HEAD.size + 8


class Log:
    def __init__(self, path: Location) -> None:
        """Starts a new file."""
        replace_file(path, _MAGIC)
        self.path, self.size, self._torn = path, len(_MAGIC), False
        with writing(path):
            self._handle = os.open(path.path, os.O_WRONLY | os.O_APPEND)

    def append(self, entry: LogEntry, *parts: bytes, sync: bool) -> None:
        """If this raises, the record is not in the log."""
        body = b"".join([json.dumps(asdict(entry)).encode(), b"\n", *parts])
        head = _HEAD.pack(len(body), xxhash.xxh3_64_intdigest(body))
        left = memoryview(head + xxhash.xxh3_64_digest(head) + body)
        try:
            self._mend()
            self._torn = True
            while left:
                left = left[os.write(self._handle, left) :]
            if sync:
                os.fsync(self._handle)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._mend()
            raise JobError(f"{self.path}: cannot write: {error.strerror}; nothing was changed") from None
        self.size, self._torn = self.size + _HEAD_BYTES + len(body), False

    def sync(self) -> None:
        with writing(self.path):
            self._mend()
            os.fsync(self._handle)

    def close(self) -> None:
        os.close(self._handle)

    def _mend(self) -> None:
        if self._torn:
            os.ftruncate(self._handle, self.size)
            self._torn = False


def read_log(path: Location, last: bool) -> Iterator[tuple[LogEntry, bytes]]:
    """The `last` log may end in a record that a crash cut short, which was never acknowledged. That is cut off."""
    with reading(path), path.open() as file:
        first_line = file.readline(32)
        magic = re.fullmatch(rb"psgpu-log (\d+)\n", first_line)
        if not magic:
            raise InputError(f"{path}: damaged: it begins with {first_line!r}, and a log with {_MAGIC!r}")
        version = LOG_FORMAT.check(int(magic[1]), path)
        while head := file.read(_HEAD_BYTES):
            start, cut_short = file.tell() - len(head), len(head) < _HEAD_BYTES
            if xxhash.xxh3_64_digest(head[: _HEAD.size]) == head[_HEAD.size :]:
                size, checksum = _HEAD.unpack_from(head)
                body = file.read(size)
                if xxhash.xxh3_64_intdigest(body) == checksum:
                    fields, _, data = body.partition(b"\n")
                    yield log_entry_from_json(LOG_FORMAT.upgrade(json.loads(fields), version), path), data
                    continue
                cut_short = len(body) < size
            if not last or not (cut_short or not (head + file.read()).strip(b"\0")):
                raise InputError(
                    f"{path}: damaged at byte {start}. To give up every write from there on, "
                    "truncate the file to that size and remove any later log."
                )
            os.truncate(path.path, start)
            return

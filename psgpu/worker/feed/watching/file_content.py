"""Whether a file has the content of one that was trained, perhaps with more after it, or compressed since."""

import contextlib
import enum
import io
import os
from typing import Any

import xxhash

from psgpu.checkpoint.records import TrainedFileRecord
from psgpu.data.fingerprints import fingerprint, pieces_for, read_fingerprint
from psgpu.data.paths import HEAD_BYTES, DataFile
from psgpu.system.storage import Local, locate, reading

_SKIPPED_BYTES = 1 << 20  # at a time


class Likeness(enum.Enum):
    OTHER = enum.auto()
    SAME = enum.auto()
    CONTINUED = enum.auto()  # it begins with that content, and may have more


class FileContent:
    """All of it raises InputError if the file cannot be read."""

    def __init__(self, path: str, file: DataFile) -> None:
        """`path` is the file's real one."""
        self.path = path
        self.file = file
        self.inode = inode_of(path)
        self.compression = file.compression or ""
        self._location = locate(file.path)
        with reading(file.path), contextlib.closing(_Decompressed(file)) as stream:
            self.head = stream.read(HEAD_BYTES)
        self._head_hash = xxhash.xxh3_64_hexdigest(self.head)

    def entry(self, *, number: int, samples: int, finished: bool) -> TrainedFileRecord:
        return TrainedFileRecord(
            path=self.path,
            size=self.file.size,
            modified=self.file.modified,
            fingerprint=self.file.fingerprint,
            inode=self.inode,
            compression=self.compression,
            head_size=len(self.head),
            head_hash=self._head_hash,
            number=number,
            samples=samples,
            finished=finished,
        )

    def has_head_of(self, old: TrainedFileRecord) -> bool:
        """It reads nothing, and rules out most files."""
        if old.head_size >= len(self.head):
            return self._head_hash == old.head_hash
        return xxhash.xxh3_64_hexdigest(self.head[: old.head_size]) == old.head_hash

    def is_start_of(self, other: "FileContent") -> bool:
        """Whether the other file begins as this one does, as far as their heads show it."""
        return bool(self.head) and other.head.startswith(self.head)

    def likeness(self, old: TrainedFileRecord) -> Likeness:
        if not self.has_head_of(old):
            return Likeness.OTHER
        with reading(self.file.path):
            if not old.compression:
                return self._likeness_decompressed(old) if self.compression else self._likeness_as_stored(old)
            if (
                self.compression == old.compression
                and (likeness := self._likeness_as_stored(old)) is not Likeness.OTHER
            ):
                return likeness
        # Of the text of a compressed file, the ledger knows only the head. Compressing it anew gives other bytes.
        return Likeness.SAME if len(self.head) == old.head_size < HEAD_BYTES else Likeness.CONTINUED

    def _likeness_as_stored(self, old: TrainedFileRecord) -> Likeness:
        if self.file.size <= old.size:
            is_same = (self.file.size, self.file.fingerprint) == (old.size, old.fingerprint)
            return Likeness.SAME if is_same else Likeness.OTHER
        has_grown = read_fingerprint(self._location, old.size, pieces_for(self._location)) == old.fingerprint
        return Likeness.CONTINUED if has_grown else Likeness.OTHER

    def _likeness_decompressed(self, old: TrainedFileRecord) -> Likeness:
        with contextlib.closing(_Decompressed(self.file)) as stream:
            if fingerprint(stream, old.size, pieces_for(locate(old.path))) != old.fingerprint:
                return Likeness.OTHER
            return Likeness.CONTINUED if stream.read(1) else Likeness.SAME  # the last piece ends at the old size


def inode_of(path: str) -> int:
    """Return 0 for a file that has none, or is gone."""
    try:
        return os.stat(path).st_ino if isinstance(locate(path), Local) else 0
    except OSError:
        return 0


class _Decompressed:
    """A file's content, to read and to seek in. To go back, it begins anew."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._stream = self._open()
        self._position = 0

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self._stream.read(size)
        except OSError as error:
            if error.strerror or not self._file.compression:
                raise
            raise OSError(f"the {self._file.compression} data is truncated or damaged ({error})") from None
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            self.close()
            self._stream = self._open()
            self._position = 0
        while self._position < position:
            if not self.read(min(position - self._position, _SKIPPED_BYTES)):
                return

    def close(self) -> None:
        self._stream.close()

    def _open(self) -> Any:
        if not self._file.compression:
            return self._file.open()
        import pyarrow  # slow to import

        return io.BufferedReader(pyarrow.CompressedInputStream(self._file.open(), self._file.compression))

"""Files that are synced when written and checked against their checksum when read."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import xxhash

from psgpu.checkpoint.records import FileRecord
from psgpu.errors import InputError, JobError
from psgpu.system.storage import Location, StoreError, reading, writing

_VERIFIED_AT_ONCE = 4 << 20  # bytes


class ChecksumWriter:
    """A binary file that keeps the checksum of what is written to it."""

    closed = False  # pyarrow asks every file

    def __init__(self, file: Any, name: str) -> None:
        self._file = file
        self._name = name
        self._hash = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: Any) -> int:
        self._hash.update(data)
        written = int(self._file.write(data))
        self._size += written
        return written

    def fileno(self) -> int:
        """Only a local file has one."""
        return int(self._file.fileno())

    def record(self) -> FileRecord:
        """The manifest's entry for what has been written so far."""
        return FileRecord(name=self._name, size=self._size, xxh3=self._hash.hexdigest())


@contextlib.contextmanager
def create_checked(path: Location) -> Iterator[ChecksumWriter]:
    with writing(path), path.create() as file:
        yield ChecksumWriter(file, path.name)


def write_file(path: Location, data: bytes) -> FileRecord:
    with create_checked(path) as file:
        file.write(data)
    return file.record()


def replace_file(path: Location, data: bytes) -> None:
    """Write a file that appears whole or not at all. No checksum is kept."""
    with writing(path):
        path.replace(data)


def share_file(source: Location, file: FileRecord, target: Location) -> None:
    """Give the target directory a file of the source directory too. Removing either leaves the other whole."""
    with writing(target / file.name):
        (source / file.name).share_as(target / file.name)


def check_space(directory: Location, needed: int) -> None:
    """Raise if fewer bytes than `needed` are known to be free."""
    with writing(directory):
        free = directory.free_bytes()
    if free is not None and free < needed:
        raise JobError(f"{directory}: cannot write: it needs about {needed:,} bytes, and {free:,} are free")


class ChecksumReader:
    """A binary file that keeps the checksum of what is read from it."""

    closed = False  # pyarrow asks every file

    def __init__(self, file: Any, size: int) -> None:
        self._file = file
        self._bytes_left = size
        self._hash = xxhash.xxh3_64()

    def read(self, size: int = -1) -> bytes:
        if size < 0 or size > self._bytes_left:  # a damaged length field must not become a huge allocation
            size = self._bytes_left
        data = bytes(self._file.read(size))
        self._bytes_left -= len(data)
        self._hash.update(data)
        return data

    def checksum(self) -> str:
        """Read what is left, and return the checksum of the whole file."""
        while self.read(_VERIFIED_AT_ONCE):
            pass
        return self._hash.hexdigest()


@contextlib.contextmanager
def open_checked(directory: Location, record: FileRecord) -> Iterator[ChecksumReader]:
    """Read a file once. On leaving, a wrong checksum is raised in place of any error that the damage caused."""
    path = directory / record.name
    with reading(path), path.open() as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size != record.size:
            raise InputError(f"{path}: damaged: it has {size:,} bytes, and was written with {record.size:,}")
        reader = ChecksumReader(file, size)

        def check() -> None:
            if reader.checksum() != record.xxh3:
                raise InputError(f"{path}: damaged: its checksum is not the one it was written with") from None

        try:
            yield reader
        except StoreError:  # bytes that had arrived may have been dropped, so the checksum would be wrong
            raise
        except Exception:
            check()
            raise
        check()


def read_file(directory: Location, record: FileRecord) -> bytes:
    with open_checked(directory, record) as file:
        return file.read()


def verify_file(directory: Location, record: FileRecord) -> None:
    """Raise unless the file has the recorded size and checksum."""
    with open_checked(directory, record):
        pass

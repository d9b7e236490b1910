"""Files that are synced when written and checked against their checksum when read."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import xxhash

from psgpu.checkpoint.records import FileRecord
from psgpu.errors import InputError, JobError
from psgpu.system.storage import Location, reading, writing


class Sink:
    """A binary file that keeps the checksum of what it is given."""

    closed = False

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._hash, self._size = file, name, xxhash.xxh3_64(), 0

    def write(self, data: Any) -> int:
        self._hash.update(data)
        written = int(self._file.write(data))
        self._size += written
        return written

    def stored(self) -> FileRecord:
        return FileRecord(name=self._name, size=self._size, xxh3=self._hash.hexdigest())


@contextlib.contextmanager
def create(path: Location) -> Iterator[Sink]:
    with writing(path), path.create() as file:
        yield Sink(file, path.name)


def write_file(path: Location, data: bytes) -> FileRecord:
    with create(path) as sink:
        sink.write(data)
    return sink.stored()


def replace_file(path: Location, data: bytes) -> None:
    with writing(path):
        path.replace(data)


def check_space(directory: Location, needed: int) -> None:
    with writing(directory):
        free = directory.free_bytes()
    if free is not None and free < needed:
        raise JobError(f"{directory}: cannot write: it needs about {needed:,} bytes, and {free:,} are free")


class Source:
    """A binary file that keeps the checksum of what is read from it."""

    closed = False

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._left, self.hash = file, size, xxhash.xxh3_64()

    def read(self, size: int = -1) -> bytes:
        # A damaged length field must not become a huge allocation.
        data = bytes(self._file.read(self._left if size < 0 else min(size, self._left)))
        self._left -= len(data)
        self.hash.update(data)
        return data


@contextlib.contextmanager
def open_checked(directory: Location, stored: FileRecord) -> Iterator[Source]:
    """Read a file once. On leaving, a wrong checksum is raised in place of any error that the damage caused."""
    path = directory / stored.name
    with reading(path), path.open() as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size != stored.size:
            raise InputError(f"{path}: damaged: it has {size:,} bytes, and was written with {stored.size:,}")
        source = Source(file, size)

        def check() -> None:
            while source.read(1 << 22):
                pass
            if source.hash.hexdigest() != stored.xxh3:
                raise InputError(f"{path}: damaged: its checksum is not the one it was written with") from None

        try:
            yield source
        except Exception:
            check()
            raise
        check()


def read_file(directory: Location, stored: FileRecord) -> bytes:
    with open_checked(directory, stored) as source:
        return source.read()


def verify_file(directory: Location, stored: FileRecord) -> None:
    with open_checked(directory, stored):
        pass

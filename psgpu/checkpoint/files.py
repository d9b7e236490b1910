"""Files that are synced when written and checked against their checksum when read."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from psgpu.errors import InputError, JobError


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    xxh3: str


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Name the file in a failure such as a full disk."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{path}: cannot write: {error.strerror or error}") from None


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

    def stored(self) -> StoredFile:
        return StoredFile(self._name, self._size, self._hash.hexdigest())


@contextlib.contextmanager
def create(path: Path) -> Iterator[Sink]:
    with writing(path), path.open("wb") as file:
        yield Sink(file, path.name)
        file.flush()
        os.fsync(file.fileno())


def write_file(path: Path, data: bytes) -> StoredFile:
    with create(path) as sink:
        sink.write(data)
    return sink.stored()


def replace_file(path: Path, data: bytes) -> None:
    """Write a file that appears whole or not at all, and survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    write_file(partial, data)
    with writing(path):
        sync_directory(path.parent)
        partial.replace(path)
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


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
def open_checked(directory: Path, stored: StoredFile) -> Iterator[Source]:
    """Read a file once. On leaving, a wrong checksum is raised in place of any error that the damage caused."""
    path = directory / stored.name
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    with file:
        size = os.fstat(file.fileno()).st_size
        if size != stored.size:
            raise InputError(f"{path}: damaged: it has {size:,} bytes, and was written with {stored.size:,}")
        source = Source(file, size)
        try:
            yield source
        finally:
            while source.read(1 << 22):
                pass
            if source.hash.hexdigest() != stored.xxh3:
                raise InputError(f"{path}: damaged: its checksum is not the one it was written with") from None


def read_file(directory: Path, stored: StoredFile) -> bytes:
    with open_checked(directory, stored) as source:
        return source.read()

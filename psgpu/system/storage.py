"""Files on this machine, or behind a URI of one of pyarrow's file systems. Failures are OSError."""

import abc
import contextlib
import functools
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from psgpu.errors import InputError, JobError

_COPIED_AT_ONCE = 4 << 20  # bytes
_LARGEST_OBJECT_COPY = 5 * 10**9  # that S3 makes in one call

_timeout_seconds = 300.0


@contextlib.contextmanager
def store_timeout(seconds: float) -> Iterator[None]:
    """Set how long this process waits for a remote store that fails or is silent."""
    global _timeout_seconds
    previous = _timeout_seconds
    _timeout_seconds = seconds
    try:
        yield
    finally:
        _timeout_seconds = previous


class Status(NamedTuple):
    kind: str  # "file", "directory" or "other"
    size: int
    modified: int  # nanoseconds since the epoch


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a JobError that names the file."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{path}: cannot write: {error.strerror or error}") from None


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn an OSError into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def locate(path: "str | os.PathLike[str] | Location") -> "Location":
    """The location that a path or a URI names. Nothing need be there."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if text.startswith("file://"):
        return Local(unquote(urlsplit(text).path))
    if not re.match(r"[a-z][a-z0-9+]+://", text):
        return Local(text.rstrip("/") or text)
    if re.match(r"[^/]+//[^/@]*:[^@]*@", text):  # it would end up in job.toml and in messages
        raise InputError("a URI must not hold a password. Give it in the environment, as AWS_SECRET_ACCESS_KEY.")
    base, _, query = text.partition("?")
    if "=" in query:
        return Remote(base.rstrip("/"), f"?{query}")
    return Remote(text.rstrip("/"))  # any "?" in it is a wildcard


@dataclass(frozen=True)
class Location(abc.ABC):
    """The name of a file or a directory, with the operations that every kind of storage has."""

    path: str
    query: str = ""  # a URI's options, such as "?region=eu-west-1"

    def __str__(self) -> str:
        return self.path + self.query

    def __truediv__(self, name: str) -> Self:
        return type(self)(os.path.join(self.path, name), self.query) if name else self

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(os.path.dirname(self.path) or ".", self.query)

    @property
    def kind(self) -> str | None:
        """As in `Status`, or None if nothing is there."""
        status = self.status()
        return status.kind if status else None

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def files(self) -> dict[str, int]:
        """The size of every file below, by relative path."""
        found: dict[str, int] = {}
        for name in self.names():
            entry = self / name
            status = entry.status()
            if status is None:
                continue
            if status.kind == "directory":
                found |= {f"{name}/{inner}": size for inner, size in entry.files().items()}
            else:
                found[name] = status.size
        return found

    def absolute(self) -> Self:
        return self

    def real(self) -> str:
        """The same text for all the ways to name one file."""
        return self.path

    def free_bytes(self) -> int | None:
        """The room that is left for writing here, or None if the storage does not tell."""
        return None

    def share_as(self, target: "Location") -> None:
        """Give a new file this one's content, as cheaply as the storage allows. Neither may change afterwards."""
        with self.open() as source, target.create() as copy:
            shutil.copyfileobj(source, copy, _COPIED_AT_ONCE)

    def staging(self) -> Self:
        """Where to write this file or directory until it is whole. Storage without renames writes in place."""
        return self

    def commit_staging(self) -> None:
        """Move what was written at `staging()` here, in one step."""
        return

    @abc.abstractmethod
    def status(self) -> Status | None:
        """Return None if nothing is there."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """List the names in this directory, in any order. An absent directory has none."""

    @abc.abstractmethod
    def open(self) -> Any:
        """Open a binary file to read and seek in."""

    @abc.abstractmethod
    def create(self) -> contextlib.AbstractContextManager[Any]:
        """Open a binary file to write, whose content survives a power cut once the context has ended."""

    @abc.abstractmethod
    def replace(self, data: bytes) -> None:
        """Write a file that appears whole or not at all."""

    @abc.abstractmethod
    def make_directory(self) -> None:
        """Make this directory and its parents, unless they exist."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file or a whole directory, if it is there."""


class Local(Location):
    """A path on this machine."""

    def absolute(self) -> Self:
        return type(self)(os.path.abspath(self.path))

    def real(self) -> str:
        return os.path.realpath(self.path)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.path).free if self.kind else self.parent.free_bytes()

    def share_as(self, target: Location) -> None:
        if isinstance(target, Local):
            with contextlib.suppress(OSError):  # it is on another file system, or on one without hard links
                os.link(self.real(), target.path)
                return
        super().share_as(target)

    def staging(self) -> Self:
        return self.parent / f".{self.name}.partial"

    def commit_staging(self) -> None:
        self.staging().sync()
        os.replace(self.staging().path, self.path)  # fails if a directory with content has the name
        self.parent.sync()

    def sync(self) -> int:
        """Flush this file or directory to the disk, and return its size."""
        handle = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(handle)
            return os.fstat(handle).st_size
        finally:
            os.close(handle)

    def status(self) -> Status | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(found.st_mode):
            kind = "file"
        elif stat.S_ISDIR(found.st_mode):
            kind = "directory"
        else:
            kind = "other"
        return Status(kind=kind, size=found.st_size, modified=found.st_mtime_ns)

    def names(self) -> list[str]:
        return os.listdir(self.path) if self.kind == "directory" else []

    def open(self) -> Any:
        return open(self.path, "rb")

    @contextlib.contextmanager
    def create(self) -> Iterator[Any]:
        with open(self.path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def replace(self, data: bytes) -> None:
        with self.staging().create() as file:
            file.write(data)
        self.commit_staging()

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path)
        elif os.path.lexists(self.path):
            os.unlink(self.path)


@functools.cache
def _file_system(root: str) -> tuple[Any, str]:
    """pyarrow's file system for the URI of a bucket or a host, and the path of that root within it."""
    import pyarrow.fs

    try:
        system, path = pyarrow.fs.FileSystem.from_uri(root)
    except (ValueError, NotImplementedError, ImportError, OSError) as error:
        raise InputError(f"{root}: {error}") from None
    return system, path


class Remote(Location):
    """A store without renames or appends, in which a file appears when it is closed."""

    def status(self) -> Status | None:
        system, path = self._resolve()
        info = system.get_file_info(path)
        if info.type.name == "NotFound":
            return None
        return Status(kind=info.type.name.lower(), size=info.size or 0, modified=info.mtime_ns or 0)

    def names(self) -> list[str]:
        from pyarrow.fs import FileSelector

        system, path = self._resolve()
        return [info.base_name for info in system.get_file_info(FileSelector(path, allow_not_found=True))]

    def open(self) -> Any:
        system, path = self._resolve()
        return io.BufferedReader(system.open_input_file(path), buffer_size=1 << 16)

    def create(self) -> contextlib.AbstractContextManager[Any]:
        system, path = self._resolve()
        return contextlib.closing(system.open_output_stream(path, compression=None))

    def replace(self, data: bytes) -> None:
        system, path = self._resolve()
        if system.type_name == "hdfs":  # unlike the others, it shows a file while it is written, and can rename
            partial = self.parent / f".{self.name}.partial"
            with partial.create() as file:
                file.write(data)
            _, partial_path = partial._resolve()
            system.move(partial_path, path)
        else:
            with self.create() as file:
                file.write(data)

    def share_as(self, target: Location) -> None:
        system, path = self._resolve()
        status = self.status()
        if isinstance(target, Remote) and status and status.size <= _LARGEST_OBJECT_COPY:
            target_system, target_path = target._resolve()
            if target_system is system:
                system.copy_file(path, target_path)  # within the store
                return
        super().share_as(target)

    def make_directory(self) -> None:
        system, path = self._resolve()
        system.create_dir(path)

    def remove(self) -> None:
        system, path = self._resolve()
        kind = self.kind
        if kind == "directory":
            system.delete_dir(path)
        elif kind:
            system.delete_file(path)

    def _resolve(self) -> tuple[Any, str]:
        """pyarrow's file system, and this location's path within it."""
        scheme, _, host, *rest = self.path.split("/", 3)
        system, root = _file_system(f"{scheme}//{host}/{self.query}")
        return system, "/".join([root.rstrip("/"), *rest])

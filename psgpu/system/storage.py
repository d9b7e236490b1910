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


class Status(NamedTuple):
    kind: str  # "file", "directory" or "other"
    size: int
    modified: int


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Name the file in a failure such as a full disk."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{path}: cannot write: {error.strerror or error}") from None


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def locate(path: "str | os.PathLike[str] | Location") -> "Location":
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if text.startswith("file://"):
        return Local(unquote(urlsplit(text).path))
    if not re.match(r"[a-z][a-z0-9+]+://", text):
        return Local(text.rstrip("/") or text)
    if re.match(r"[^/]+//[^/@]*:[^@]*@", text):  # it would end up in job.toml and in messages
        raise InputError("a URI must not hold a password. Give it in the environment, as AWS_SECRET_ACCESS_KEY.")
    base, mark, query = text.partition("?") if "=" in text.partition("?")[2] else (text, "", "")
    return Remote(base.rstrip("/"), mark + query)


@dataclass(frozen=True)
class Location(abc.ABC):
    path: str
    query: str = ""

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
        status = self.status()
        return status and status.kind

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def files(self) -> dict[str, int]:
        """The size of every file below, by relative path."""
        found: dict[str, int] = {}
        for name in self.names():
            status = (self / name).status()
            if status and status.kind == "directory":
                found |= {f"{name}/{inner}": size for inner, size in (self / name).files().items()}
            elif status:
                found[name] = status.size
        return found

    def absolute(self) -> Self:
        return self

    def real(self) -> str:
        """The same text for all the ways to name one file."""
        return self.path

    def free_bytes(self) -> int | None:
        return None

    def staging(self) -> Self:
        """Where to fill this directory, so that `reveal` can make it appear."""
        return self

    def reveal(self) -> None:
        return

    @abc.abstractmethod
    def status(self) -> Status | None:
        """None if nothing is there."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Of a directory's entries; none if it is absent."""

    @abc.abstractmethod
    def open(self) -> Any:
        """A binary file to read and seek in."""

    @abc.abstractmethod
    def create(self) -> contextlib.AbstractContextManager[Any]:
        """A binary file whose content survives a power cut once the context has ended."""

    @abc.abstractmethod
    def replace(self, data: bytes) -> None:
        """Write a file that appears whole or not at all."""

    @abc.abstractmethod
    def make_directory(self) -> None: ...

    @abc.abstractmethod
    def remove(self) -> None:
        """A file or a whole directory, if it is there."""


class Local(Location):
    def absolute(self) -> Self:
        return type(self)(os.path.abspath(self.path))

    def real(self) -> str:
        return os.path.realpath(self.path)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.path).free if self.kind else self.parent.free_bytes()

    def staging(self) -> Self:
        return self.parent / f".{self.name}.partial"

    def reveal(self) -> None:
        self.staging().sync()
        os.replace(self.staging().path, self.path)  # fails if a directory with content has the name
        self.parent.sync()

    def sync(self) -> int:
        """Returns the size."""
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
        kind = "file" if stat.S_ISREG(found.st_mode) else "directory" if stat.S_ISDIR(found.st_mode) else "other"
        return Status(kind, found.st_size, found.st_mtime_ns)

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
        self.reveal()

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path)
        elif os.path.lexists(self.path):
            os.unlink(self.path)


@functools.cache
def _file_system(root: str) -> tuple[Any, str]:
    import pyarrow.fs

    try:
        system, path = pyarrow.fs.FileSystem.from_uri(root)
    except (ValueError, NotImplementedError, ImportError, OSError) as error:
        raise InputError(f"{root}: {error}") from None
    return system, path


class Remote(Location):
    """A store without renames or appends, in which a file appears when it is closed."""

    def _call(self, method: str, **options: Any) -> Any:
        system, path = self._resolve()
        return getattr(system, method)(path, **options)

    def _resolve(self) -> tuple[Any, str]:
        scheme, _, host, *rest = self.path.split("/", 3)
        system, root = _file_system(f"{scheme}//{host}/{self.query}")
        return system, "/".join([root.rstrip("/"), *rest])

    def status(self) -> Status | None:
        info = self._call("get_file_info")
        if info.type.name == "NotFound":
            return None
        return Status(info.type.name.lower(), info.size or 0, info.mtime_ns or 0)

    def names(self) -> list[str]:
        from pyarrow.fs import FileSelector

        system, path = self._resolve()
        return [info.base_name for info in system.get_file_info(FileSelector(path, allow_not_found=True))]

    def open(self) -> Any:
        return io.BufferedReader(self._call("open_input_file"), 1 << 16)

    def create(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.closing(self._call("open_output_stream", compression=None))

    def replace(self, data: bytes) -> None:
        if self._resolve()[0].type_name == "hdfs":  # the one that shows a file while it is written
            partial = self.parent / f".{self.name}.partial"
            with partial.create() as file:
                file.write(data)
            partial._call("move", dest=self._resolve()[1])
            return
        with self.create() as file:
            file.write(data)

    def make_directory(self) -> None:
        self._call("create_dir")

    def remove(self) -> None:
        if kind := self.kind:
            self._call("delete_dir" if kind == "directory" else "delete_file")

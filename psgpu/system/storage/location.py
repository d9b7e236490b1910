"""What every kind of storage can do."""

import abc
import contextlib
import os
import shutil
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

_COPIED_AT_ONCE = 4 << 20  # bytes


class Status(NamedTuple):
    kind: str  # "file", "directory" or "other"
    size: int
    modified: int  # nanoseconds since the epoch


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

    def create_whole(self) -> contextlib.AbstractContextManager[Any]:
        """As `create`, but nothing has this name before the context has ended, even if the process is killed."""
        return self.create()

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
        """Open a binary file to write, whose content survives a power cut once the context has ended.

        If the context ends with an error, no part of the file is left.
        """

    @abc.abstractmethod
    def replace(self, data: bytes) -> None:
        """Write a file that appears whole or not at all."""

    @abc.abstractmethod
    def make_directory(self) -> None:
        """Make this directory and its parents, unless they exist."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file or a whole directory, if it is there."""

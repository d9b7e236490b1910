"""The data files that a job's PATH arguments name, in order, each with what its first bytes say about it."""

import functools
import io
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from psgpu.data import small_files
from psgpu.data.containers import read_outline
from psgpu.data.dialect import Dialect
from psgpu.data.fingerprints import fingerprint, pieces_for
from psgpu.data.globs import FileSearch, side_by_side
from psgpu.data.table_folders import Partitions, find_logged_table, partitions_of
from psgpu.errors import InputError, counted, warn
from psgpu.schema import plain
from psgpu.system.decoding import marked_encoding
from psgpu.system.storage import Local, Location, Status, locate, reading

# By the bytes that a file begins with.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CONTAINERS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}

HEAD_BYTES = 1 << 16  # how much of a file's start is looked at


class NoSamples(InputError):
    """The files are empty, or have only a header."""


@dataclass(frozen=True)
class DataFile:
    path: str
    name: str  # relative to the common parent of the PATHs; instance ids are made from it
    size: int  # in bytes, as stored
    compression: str | None  # "gzip" or "zstd"
    container: str | None = None  # "parquet" or "arrow", if it is not text
    row_groups: int = 0  # of a Parquet file
    columns: tuple[str, ...] = ()  # of a Parquet or Arrow file
    partitions: Partitions = ()  # the columns that its directories give
    dialect: Dialect | None = None  # of a text table, once it has been detected. One without rows has no names
    quoted: bool = False  # its head has a quote or its dialect an escape, so a cell may hold a line break
    encoding: str | None = None  # if its text has to be converted
    command: str | None = None  # shell code that its text passes through
    command_timeout: float = 300  # the longest wait for that command, in seconds
    fingerprint: str = ""  # a hash of some pieces of its content
    modified: int = 0  # when it was found, as in `Status`; 0 if that is unknown

    @property
    def own_columns(self) -> tuple[str, ...]:
        """The names of a table's columns that the file itself holds."""
        return self.dialect.names if self.dialect else self.columns

    @property
    def all_columns(self) -> tuple[str, ...]:
        """Those, and after them the others that its directories give."""
        if not self.partitions:
            return self.own_columns
        own = set(map(plain, self.own_columns))
        return (*self.own_columns, *(name for name, _ in self.partitions if plain(name) not in own))

    @property
    def streamed(self) -> bool:
        """Whether it can only be read from its start."""
        return bool(self.compression or self.encoding or self.command or self.container == "arrow")

    def open(self) -> Any:
        """Open it to read and seek in. A refusal is an InputError, so that no reader takes it for damage."""
        content = small_files.kept((self.path, self.fingerprint))
        if content is not None:
            return io.BufferedReader(io.BytesIO(content), HEAD_BYTES)
        with reading(self.path):
            return locate(self.path).open()


def find_files(paths: Sequence[str], skip: Collection[str] = ()) -> list[DataFile]:
    """Return the files that the paths name, in argument order and then in natural order.

    Directories and globs pass over names that begin with `.` or `_`, and over the real paths in `skip`.
    """
    by_real_path: dict[str, Location] = {}
    search = FileSearch(skip)
    search.ask_ahead(map(locate, paths))
    directories = set()
    named = set()  # the files that a path names by itself
    for path in paths:
        with reading(path):
            found = search.matches(locate(path))
            files = search.files_under(found)
            directories |= {_rooted(match if search.is_directory(match) else match.parent) for match in found}
        if files == [locate(path)]:
            named.add(str(locate(path)))
        if not found:
            raise InputError(f"{path}: no such file or directory")
        if not files:
            raise InputError(f"{path}: holds no data file")
        for file in sorted(files, key=lambda file: natural_order(file.path)):
            real_path = file.real()
            if real_path in by_real_path:
                raise _given_twice(file, first=by_real_path[real_path])
            by_real_path[real_path] = file
    root = os.path.commonpath(list(directories)) if directories else ""
    described = _describe_all({file: search.status(file) for file in by_real_path.values()}, root)
    _check_no_logged_table([file.path for file in described if file.container == "parquet"], named)
    return described


def describe_found(statuses: Mapping[Location, Status]) -> list[DataFile]:
    """Like `find_files`, for files that a search of directories has found already."""
    described = _describe_all(statuses, root="/")
    _check_no_logged_table([file.path for file in described if file.container == "parquet"], named=())
    return described


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that compares runs of digits as numbers, so that part-9 comes before part-10."""
    parts = re.split(r"([0-9]+)", name)  # the digits are at the odd positions
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def encoding_of(head: bytes) -> str | None:
    """Return the encoding of text that must be converted before it is parsed, or None.

    That is text with the byte order mark of another encoding than UTF-8, and text whose lines end in a carriage
    return alone: decoding it makes newlines of them.
    """
    encoding = marked_encoding(head)
    if encoding not in (None, "utf-8"):
        return encoding
    # The newline of a CRLF at the very end of the head may have been cut off.
    if b"\r" in head.rstrip(b"\r") and b"\n" not in head:
        return "utf-8"
    return None


@functools.lru_cache(maxsize=16)
def shared_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one object for equal names of columns, so that many files cost little memory and little to send."""
    return names


def no_samples(files: Sequence[DataFile]) -> InputError:
    others = f" or in the {counted(len(files) - 1, 'file')} after it" if len(files) > 1 else ""
    return NoSamples(f"no samples in {files[0].path}{others}")


def _given_twice(file: Location, first: Location) -> InputError:
    other_name = "" if first == file else f" (first as {first})"
    return InputError(f"{file}: given twice{other_name}, so its samples would count twice")


def _check_no_logged_table(parquet_paths: Sequence[str], named: Collection[str]) -> None:
    """Files that are named one by one may be the live ones, or a shell may have made them of a glob."""
    cause = "The files may hold rows that the table's log has deleted or replaced"
    if table := find_logged_table([locate(path) for path in parquet_paths if path not in named]):
        kind, directory = table
        raise InputError(
            f"{directory}: {kind} tables are not read. {cause}. "
            "Export it as Parquet to another place, or name its live files one by one."
        )
    if table := find_logged_table([locate(path) for path in parquet_paths if path in named]):
        kind, directory = table
        warn(f"{directory} is in the {kind} format. {cause}, and are read whole.")


def _rooted(path: Location) -> str:
    """Return the absolute path with a leading slash, which those in remote stores lack."""
    return os.path.join("/", path.absolute().path)


def _describe_all(statuses: Mapping[Location, Status | None], root: str) -> list[DataFile]:
    sizes = {path: status.size for path, status in statuses.items() if status and not isinstance(path, Local)}
    to_keep = small_files.worth_keeping({path: size for path, size in sizes.items() if size <= HEAD_BYTES})
    contents = {}

    def describe(path: Location) -> DataFile:
        file, head = _describe(path, statuses[path], root)
        if path in to_keep and len(head) == file.size:
            contents[file.path, file.fingerprint] = head
        return file

    files = side_by_side(describe, statuses)
    small_files.keep(contents)
    return files


def _describe(path: Location, status: Status | None, root: str) -> tuple[DataFile, bytes]:
    """Return the file, and its head."""
    with reading(path):
        if status and status.kind != "file":
            raise InputError(f"{path}: not a regular file. Workers must be able to read it more than once.")
        size = status.size if status else 0
        with path.open() as stream:
            # A remote file's buffer holds the whole head, which the fingerprint then need not fetch again.
            head = stream.read(HEAD_BYTES) if isinstance(path, Local) else stream.peek(HEAD_BYTES)[:HEAD_BYTES]
            content_hash = fingerprint(stream, size, pieces_for(path))
            compression = _recognise(head, _COMPRESSIONS)
            container = _recognise(head, _CONTAINERS)
            columns, row_groups = read_outline(stream, container, str(path)) if container else ([], 0)
    file = DataFile(
        path=str(path),
        name=os.path.relpath(_rooted(path), root),
        size=size,
        compression=compression,
        container=container,
        row_groups=row_groups,
        columns=shared_names(tuple(columns)),
        partitions=partitions_of(path),
        encoding=None if compression or container else encoding_of(head),
        fingerprint=content_hash,
        modified=status.modified if status else 0,
    )
    return file, head


def _recognise(head: bytes, kinds: dict[bytes, str]) -> str | None:
    for magic, kind in kinds.items():
        if head.startswith(magic):
            return kind
    return None

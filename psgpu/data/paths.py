"""The data files that a job's PATH arguments name, in order, each with what its first bytes say about it."""

import codecs
import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import xxhash

from psgpu.errors import InputError
from psgpu.system.storage import Local, Location, locate, reading

# By the bytes that a file begins with.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CONTAINERS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"BZh91AY": "bzip2 data", b"\xfd7zXZ": "xz data"}

HEAD_BYTES = 1 << 16  # how much of a file's start is looked at
_LOCAL_PIECES = 15  # pieces after the head that go into a file's fingerprint
_REMOTE_PIECES = 1  # each one costs a request
_THREADS = 16  # opening a remote file is mostly waiting


@dataclass(frozen=True)
class DataFile:
    path: str
    name: str  # relative to the common parent of the PATHs; instance ids are made from it
    size: int  # in bytes, as stored
    compression: str | None  # "gzip" or "zstd"
    container: str | None = None  # "parquet" or "arrow", if it is not text
    row_groups: int = 0  # of a Parquet file
    quoted: bool = False  # its head has a double quote
    encoding: str | None = None  # if its text has to be converted
    command: str | None = None  # shell code that its text passes through
    command_timeout: float = 300  # the longest wait for that command, in seconds
    fingerprint: str = ""  # a hash of some pieces of its content

    @property
    def streamed(self) -> bool:
        """Whether it can only be read from its start."""
        return bool(self.compression or self.encoding or self.command or self.container == "arrow")


def find_files(paths: Sequence[str], skip: Collection[str] = ()) -> list[DataFile]:
    """Return the files that the paths name, in argument order and then in natural order.

    Directories and globs pass over names that begin with `.` or `_`, and over the real paths in `skip`.
    """
    by_real_path: dict[str, Location] = {}
    directories = []
    for path in paths:
        with reading(path):
            matches = _matches(locate(path), skip)
            files = {file for match in matches for file in _walk(match, skip)}
            directories += [_directory_of(match) for match in matches]
        if not matches:
            raise InputError(f"{path}: no such file or directory")
        if not files:
            raise InputError(f"{path}: holds no data file")
        for file in sorted(files, key=lambda file: natural_order(file.path)):
            real_path = file.real()
            if real_path in by_real_path:
                raise _given_twice(file, first=by_real_path[real_path])
            by_real_path[real_path] = file
    root = os.path.commonpath(directories) if directories else ""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda file: _describe(file, root), by_real_path.values()))


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that compares runs of digits as numbers, so that part-9 comes before part-10."""
    parts = re.split(r"([0-9]+)", name)  # the digits are at the odd positions
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def encoding_of(head: bytes) -> str | None:
    """Return the encoding of text that must be converted before it is parsed, or None.

    That is UTF-16 with a byte order mark, and text whose lines end in a carriage return alone: decoding it makes
    newlines of them.
    """
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # The newline of a CRLF at the very end of the head may have been cut off.
    if b"\r" in head.rstrip(b"\r") and b"\n" not in head:
        return "utf-8"
    return None


def open_parquet(stream: Any, path: str) -> Any:
    """Return a `pyarrow.parquet.ParquetFile` on the stream. `path` is for the error message."""
    import pyarrow.parquet  # pyarrow is slow to import

    try:
        return pyarrow.parquet.ParquetFile(stream)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet data is truncated or damaged ({error})") from None


def no_samples(files: Sequence[DataFile]) -> InputError:
    others = f" or in the {len(files) - 1} files after it" if len(files) > 1 else ""
    return InputError(f"no samples in {files[0].path}{others}")


def _given_twice(file: Location, first: Location) -> InputError:
    other_name = "" if first == file else f" (first as {first})"
    return InputError(f"{file}: given twice{other_name}, so its samples would count twice")


def _matches(pattern: Location, skip: Collection[str]) -> list[Location]:
    """Return the files and directories that a path or a glob names."""
    if isinstance(pattern, Local):
        if os.path.lexists(pattern.path):
            return [pattern]
        return _without_skipped(map(locate, glob.glob(pattern.path, recursive=True)), skip)
    if not glob.has_magic(pattern.path):
        return [pattern] if pattern.kind else []
    found = []
    for parent in _matches(pattern.parent, skip):
        found += [parent / name for name in fnmatch.filter(parent.names(), pattern.name)]
    return _without_skipped(found, skip)


def _without_skipped(paths: Iterable[Location], skip: Collection[str]) -> list[Location]:
    return [path for path in paths if not path.name.startswith((".", "_")) and path.real() not in skip]


def _walk(path: Location, skip: Collection[str], ancestors: tuple[str, ...] = ()) -> Iterator[Location]:
    """Yield a file itself, or all files under a directory."""
    if path.kind != "directory":
        yield path
        return
    real_path = path.real()
    if real_path in ancestors:  # a link points back up
        return
    with reading(path):
        children = [path / name for name in path.names()]
    for child in _without_skipped(children, skip):
        yield from _walk(child, skip, (*ancestors, real_path))


def _directory_of(match: Location) -> str:
    return _rooted(match if match.kind == "directory" else match.parent)


def _rooted(path: Location) -> str:
    """Return the absolute path with a leading slash, which those in remote stores lack."""
    return os.path.join("/", path.absolute().path)


def _describe(path: Location, root: str) -> DataFile:
    with reading(path):
        status = path.status()
        if status and status.kind != "file":
            raise InputError(f"{path}: not a regular file. Workers must be able to read it more than once.")
        size = status.size if status else 0
        with path.open() as stream:
            head = stream.read(HEAD_BYTES)
            pieces = _LOCAL_PIECES if isinstance(path, Local) else _REMOTE_PIECES
            fingerprint = _fingerprint(stream, head, size, pieces)
            if refused := _recognise(head, _REFUSED):
                raise InputError(f"{path}: this is {refused}. Unpack it, or save it as CSV; gzip and zstd are read.")
            compression = _recognise(head, _COMPRESSIONS)
            container = _recognise(head, _CONTAINERS)
            row_groups = open_parquet(stream, str(path)).num_row_groups if container == "parquet" else 0
    return DataFile(
        path=str(path),
        name=os.path.relpath(_rooted(path), root),
        size=size,
        compression=compression,
        container=container,
        row_groups=row_groups,
        quoted=b'"' in head,
        encoding=None if compression or container else encoding_of(head),
        fingerprint=fingerprint,
    )


def _recognise(head: bytes, kinds: dict[bytes, str]) -> str | None:
    for magic, kind in kinds.items():
        if head.startswith(magic):
            return kind
    return None


def _fingerprint(stream: Any, head: bytes, size: int, pieces: int) -> str:
    """Hash the head and evenly spaced pieces, the last at the file's end. Checkpoints store the result."""
    digest = xxhash.xxh3_64(head)
    if size > HEAD_BYTES:
        for piece in range(1, pieces + 1):
            stream.seek((size - HEAD_BYTES) * piece // pieces)
            digest.update(stream.read(HEAD_BYTES))
    return digest.hexdigest()

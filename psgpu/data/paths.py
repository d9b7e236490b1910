"""The PATH arguments of a job, to an ordered list of files."""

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

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_CONTAINERS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"BZh91AY": "bzip2 data", b"\xfd7zXZ": "xz data"}
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class DataFile:
    path: str
    name: str  # relative to the common parent of the PATHs; instance ids are made from it
    size: int
    compression: str | None
    container: str | None = None  # "parquet" or "arrow", if it is not text
    row_groups: int = 0
    quoted: bool = False  # its start has a double quote
    encoding: str | None = None  # if its text has to be converted
    command: str | None = None  # shell code that its text passes through
    fingerprint: str = ""  # of samples of its content

    @property
    def streamed(self) -> bool:
        """Whether it can only be read from its start."""
        return bool(self.compression or self.encoding or self.command or self.container == "arrow")


def find_files(paths: Sequence[str], skip: Collection[str] = ()) -> list[DataFile]:
    """Files in argument order, then natural order.

    Directories and globs pass over names that begin with `.` or `_`, and over the real paths in `skip`.
    """
    found: dict[str, Location] = {}
    parents = []
    for path in paths:
        with reading(path):
            matches = _matches(locate(path), skip)
            files = sorted(
                {file for match in matches for file in _walk(match, skip, ())}, key=lambda f: natural(f.path)
            )
            parents += [(match if match.kind == "directory" else match.parent).absolute().path for match in matches]
        if not files:
            raise InputError(f"{path}: {'holds no data file' if matches else 'no such file or directory'}")
        for file in files:
            if (real := file.real()) in found:
                also = "" if found[real] == file else f" (first as {found[real]})"
                raise InputError(f"{file}: given twice{also}, so its samples would count twice")
            found[real] = file
    root = os.path.commonpath([os.path.join("/", parent) for parent in parents]) if parents else ""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda file: _describe(file, root), found.values()))


def natural(path: str) -> tuple[list[int | str], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


def _matches(path: Location, skip: Collection[str]) -> list[Location]:
    if isinstance(path, Local):
        return (
            [path] if os.path.lexists(path.path) else _wanted(map(locate, glob.glob(path.path, recursive=True)), skip)
        )
    if not glob.has_magic(path.path):
        return [path] if path.kind else []
    parents = _matches(path.parent, skip)
    return _wanted((parent / name for parent in parents for name in fnmatch.filter(parent.names(), path.name)), skip)


def _wanted(paths: Iterable[Location], skip: Collection[str]) -> list[Location]:
    return [path for path in paths if not path.name.startswith((".", "_")) and path.real() not in skip]


def _walk(path: Location, skip: Collection[str], above: tuple[str, ...]) -> Iterator[Location]:
    if path.kind != "directory":
        yield path
    elif (real := path.real()) not in above:  # a link may point back up
        with reading(path):
            names = path.names()
        for child in _wanted((path / name for name in names), skip):
            yield from _walk(child, skip, (*above, real))


def _describe(path: Location, root: str) -> DataFile:
    with reading(path):
        status = path.status()
        if status and status.kind != "file":
            raise InputError(f"{path}: not a regular file. Workers must be able to read it more than once.")
        with path.open() as file:
            size, head = status.size if status else 0, file.read(_HEAD_BYTES)
            digest, pieces = xxhash.xxh3_64(head), 15 if isinstance(path, Local) else 1
            for piece in range(1, pieces + 1) if size > _HEAD_BYTES else ():
                file.seek((size - _HEAD_BYTES) * piece // pieces)
                digest.update(file.read(_HEAD_BYTES))
            compression, container, refused = (
                next((name for magic, name in known.items() if head.startswith(magic)), None)
                for known in (_COMPRESSIONS, _CONTAINERS, _REFUSED)
            )
            if refused:
                raise InputError(f"{path}: this is {refused}. Unpack it, or save it as CSV; gzip and zstd are read.")
            groups = open_parquet(file, str(path)).num_row_groups if container == "parquet" else 0
    name = os.path.relpath(os.path.join("/", path.absolute().path), root)
    encoding = None if compression or container else encoding_of(head)
    return DataFile(
        str(path), name, size, compression, container, groups, b'"' in head, encoding, None, digest.hexdigest()
    )


def encoding_of(head: bytes) -> str | None:
    """Of text that needs converting: UTF-16 with a mark, or lines that end in a carriage return alone."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8" if b"\r" in head.rstrip(b"\r") and b"\n" not in head else None


def open_parquet(file: Any, path: str) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet data is truncated or damaged ({error})") from None


def no_samples(files: Sequence[DataFile]) -> InputError:
    others = f" or in the {len(files) - 1} files after it" if len(files) > 1 else ""
    return InputError(f"no samples in {files[0].path}{others}")

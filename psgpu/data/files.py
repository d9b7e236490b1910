"""The PATH arguments of a job, to an ordered list of files."""

import glob
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from psgpu.errors import InputError

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class DataFile:
    path: str
    name: str  # relative to the common parent of the PATHs; instance ids are made from it
    size: int
    compression: str | None


def find_files(paths: Sequence[str], skip: Collection[str] = ()) -> list[DataFile]:
    """Files in argument order, then natural order.

    Directories and globs pass over names that begin with `.` or `_`, and over the real paths in `skip`.
    """
    found: dict[str, str] = {}
    parents = []
    for path in paths:
        matches = [path] if os.path.lexists(path) else _wanted(glob.glob(path, recursive=True), skip)
        files = sorted({file for match in matches for file in _walk(match, skip, ())}, key=_natural)
        if not files:
            raise InputError(f"{path}: {'holds no data file' if matches else 'no such file or directory'}")
        for file in files:
            real = os.path.realpath(file)
            if real in found:
                also = "" if found[real] == file else f" (first as {found[real]})"
                raise InputError(f"{file}: given twice{also}, so its samples would count twice")
            found[real] = file
        parents += [os.path.abspath(match if os.path.isdir(match) else os.path.dirname(match)) for match in matches]
    root = os.path.commonpath(parents) if parents else ""
    return [_describe(file, root) for file in found.values()]


def _natural(path: str) -> tuple[list[int | str], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


def _wanted(paths: list[str], skip: Collection[str]) -> list[str]:
    return [
        path
        for path in paths
        if not os.path.basename(path).startswith((".", "_")) and os.path.realpath(path) not in skip
    ]


def _walk(path: str, skip: Collection[str], above: tuple[str, ...]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # a link may point back up
        try:
            names = os.listdir(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        for child in _wanted([os.path.join(path, name) for name in names], skip):
            yield from _walk(child, skip, (*above, real))


def _describe(path: str, root: str) -> DataFile:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not a regular file. Workers must be able to read it more than once.")
        with open(path, "rb", buffering=0) as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    compression = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
    return DataFile(path, os.path.relpath(path, root), status.st_size, compression)

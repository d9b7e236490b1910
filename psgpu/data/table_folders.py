"""What the directories above a file say about it: Hive's partition values, and tables whose log says what is live."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from psgpu.data.globs import side_by_side
from psgpu.system.storage import Location

Partitions = tuple[tuple[str, str | None], ...]  # each column's name and its value

_PARTITION = re.compile(r"(?P<name>[^=]+)=(?P<value>.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(file: Location) -> Partitions:
    """Return what directories such as day=31 give. Of two with one name, the inner one counts."""
    found = map(_PARTITION.fullmatch, file.absolute().parent.path.split("/"))
    values = {unquote(match["name"]): unquote(match["value"]) for match in found if match}
    return tuple((name, None if value == _NULL else value) for name, value in values.items())


def find_logged_table(files: Sequence[Location]) -> tuple[str, Location] | None:
    """Return the kind and the directory of a Delta, Iceberg or Hudi table that one of the files belongs to."""
    parents = dict.fromkeys(file.absolute().parent for file in files)
    directories = list(dict.fromkeys(directory for parent in parents for directory in _upwards(parent)))
    for directory, kind in zip(directories, side_by_side(_kind_of_table, directories), strict=True):
        if kind:
            return kind, directory
    return None


def _upwards(directory: Location) -> Iterator[Location]:
    """Yield the directory and those above it, up to the root or the bucket."""
    yield directory
    while not os.path.dirname(directory.path).endswith(":") and directory.parent != directory:
        directory = directory.parent
        yield directory


def _kind_of_table(directory: Location) -> str | None:
    with contextlib.suppress(OSError):  # one may be allowed to read a file, and not to look around above it
        if (directory / "_delta_log").kind:
            return "Delta"
        if (directory / ".hoodie").kind:
            return "Hudi"
        metadata = directory / "metadata"
        if metadata.kind == "directory" and any(".metadata.json" in name for name in metadata.names()):
            return "Iceberg"
    return None

"""From a PATH to the files that it names, alike on every kind of storage.

Directories, and patterns that do not begin so themselves, pass over names that begin with `.` or `_`. All pass over
the real paths in `skip`.
"""

import fnmatch
import glob
import os
from collections.abc import Collection, Iterable, Iterator

from psgpu.system.storage import Local, Location, reading


def matches(pattern: Location, skip: Collection[str]) -> list[Location]:
    """Return the files and directories that a path or a glob names. `**` stands for any number of directories."""
    if _exists(pattern):
        return [pattern]
    if not glob.has_magic(pattern.path):
        return []
    parents = [parent for parent in matches(pattern.parent, skip) if parent.kind == "directory"]
    if pattern.name == "**":
        return [path for parent in parents for path in _tree(parent, skip)]
    if not glob.has_magic(pattern.name):
        return [parent / pattern.name for parent in parents if _exists(parent / pattern.name)]
    found = [_child(parent, name) for parent in parents for name in fnmatch.filter(parent.names(), pattern.name)]
    asks_for_hidden = pattern.name.startswith((".", "_"))
    return [path for path in found if path.real() not in skip] if asks_for_hidden else _without_skipped(found, skip)


def files_under(path: Location, skip: Collection[str]) -> Iterator[Location]:
    """Yield a file itself, or all files under a directory."""
    return (found for found, is_directory in _walk(path, skip) if not is_directory)


def _tree(directory: Location, skip: Collection[str]) -> Iterator[Location]:
    return (found for found, is_directory in _walk(directory, skip) if is_directory)


def _walk(path: Location, skip: Collection[str], ancestors: tuple[str, ...] = ()) -> Iterator[tuple[Location, bool]]:
    """Yield the path and all under it, each with whether it is a directory."""
    if path.kind != "directory":
        yield path, False
        return
    real_path = path.real()
    if real_path in ancestors:  # a link points back up
        return
    yield path, True
    with reading(path):
        children = [path / name for name in path.names()]
    for child in _without_skipped(children, skip):
        yield from _walk(child, skip, (*ancestors, real_path))


def _exists(path: Location) -> bool:
    """A link that leads nowhere exists, so that reading it fails by name."""
    return os.path.lexists(path.path) if isinstance(path, Local) else path.kind is not None


def _child(parent: Location, name: str) -> Location:
    return Local(name) if parent == Local(".") else parent / name


def _without_skipped(paths: Iterable[Location], skip: Collection[str]) -> list[Location]:
    return [path for path in paths if not path.name.startswith((".", "_")) and path.real() not in skip]

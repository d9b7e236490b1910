"""From a PATH to the files that it names, alike on every kind of storage.

Directories, and patterns that do not begin so themselves, pass over names that begin with `.` or `_`. All pass over
the real paths in `skip`.
"""

import fnmatch
import glob
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from psgpu.system.storage import Local, Location, Remote, Status, reading
from psgpu.system.storage.outages import abandon_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 16  # a request to a remote store is mostly waiting


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map on threads. An error or Ctrl-C does not wait for the calls that are running, as a store may hold them."""
    threads: list[threading.Thread] = []
    pool = ThreadPoolExecutor(_THREADS, initializer=lambda: threads.append(threading.current_thread()))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        abandon_threads(threads)  # the process's exit waits for them


class FileSearch:
    """It remembers what a remote store's listings say, and so asks nothing about single files."""

    def __init__(self, skip: Collection[str] = ()) -> None:
        self._skip = skip
        self._statuses: dict[Location, Status | None] = {}
        self._names: dict[Location, list[str]] = {}  # in the remote directories that have been listed
        self._trees: set[Location] = set()  # those of them below which everything is known

    def matches(self, pattern: Location) -> list[Location]:
        """Return the files and directories that a path or a glob names. `**` stands for any number of directories."""
        if self._exists(pattern):
            return [pattern]
        if not glob.has_magic(pattern.path) or _is_bucket(pattern):
            return []
        parents = self._directories(self.matches(pattern.parent))
        if pattern.name == "**":
            return self._directories(self._all_under(parents))
        if not glob.has_magic(pattern.name):
            children = [parent / pattern.name for parent in parents]
            self.ask_ahead(children)
            return [child for child in children if self._exists(child)]
        self._list(parents, recursive=False)
        found = [
            _child(parent, name) for parent in parents for name in fnmatch.filter(self._names_in(parent), pattern.name)
        ]
        return self._without_skipped(found, keep_hidden=pattern.name.startswith((".", "_")))

    def files_under(self, paths: Sequence[Location]) -> list[Location]:
        """Return, once each, those of the paths that are files, and all files under the others."""
        return [path for path in self._all_under(paths) if not self.is_directory(path)]

    def ask_ahead(self, paths: Iterable[Location]) -> None:
        """Get the status of the remote ones among the paths, many at once."""

        def ask(path: Location) -> None:
            with reading(path):
                self.status(path)

        side_by_side(ask, [path for path in paths if isinstance(path, Remote)])

    def status(self, path: Location) -> Status | None:
        if path not in self._statuses and path.parent not in self._names:
            self._statuses[path] = path.status()
        return self._statuses.get(path)

    def is_directory(self, path: Location) -> bool:
        status = self.status(path)
        return status is not None and status.kind == "directory"

    def _directories(self, paths: Iterable[Location]) -> list[Location]:
        return [path for path in paths if self.is_directory(path)]

    def _exists(self, path: Location) -> bool:
        """A link that leads nowhere exists, so that reading it fails by name."""
        return os.path.lexists(path.path) if isinstance(path, Local) else self.status(path) is not None

    def _all_under(self, paths: Sequence[Location]) -> list[Location]:
        self._list(self._directories(paths), recursive=True)
        return list(dict.fromkeys(found for path in paths for found in self._walk(path)))

    def _walk(self, path: Location, ancestors: tuple[str, ...] = ()) -> Iterator[Location]:
        """Yield the path and all under it."""
        if not self.is_directory(path):
            yield path
            return
        real_path = path.real()
        if real_path in ancestors:  # a link points back up
            return
        yield path
        with reading(path):
            children = [path / name for name in self._names_in(path)]
        for child in self._without_skipped(children, keep_hidden=False):
            yield from self._walk(child, (*ancestors, real_path))

    def _names_in(self, directory: Location) -> list[str]:
        return self._names[directory] if directory in self._names else directory.names()

    def _list(self, directories: Sequence[Location], recursive: bool) -> None:
        """Learn what the remote ones of the directories hold."""
        known = self._trees if recursive else self._names
        unknown = [directory for directory in directories if isinstance(directory, Remote) and directory not in known]
        listings = side_by_side(lambda directory: directory.listing(recursive), unknown)
        for directory, listing in zip(unknown, listings, strict=True):
            names: dict[Location, list[str]] = {directory: []}
            for relative_path, status in listing.items():
                path = directory / relative_path
                self._statuses[path] = status
                names.setdefault(path.parent, []).append(path.name)
                if recursive and status.kind == "directory":
                    names.setdefault(path, [])
            self._names |= names
            if recursive:
                self._trees.update(names)

    def _without_skipped(self, paths: Iterable[Location], keep_hidden: bool) -> list[Location]:
        shown = (path for path in paths if keep_hidden or not path.name.startswith((".", "_")))
        return [path for path in shown if path.real() not in self._skip]


def _is_bucket(path: Location) -> bool:
    return isinstance(path, Remote) and path.path.count("/") == 2


def _child(parent: Location, name: str) -> Location:
    return Local(name) if parent == Local(".") else parent / name

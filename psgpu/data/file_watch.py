"""Noticing that a file is no longer the one that was found.

A file's size and times say whether to look, and its fingerprint whether it has changed. So one that was only touched,
or replaced by a copy of itself, is still read.
"""

import os
import threading
import time
from dataclasses import replace
from typing import NamedTuple

from psgpu.data.fingerprints import covers, pieces_for, read_fingerprint
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, warn
from psgpu.system.storage import Local, Location, locate, reading

RESTART_ADVICE = "Start again once nothing writes to it."

_SECOND = 10**9
_BEFORE_ANY_LISTING = time.time_ns() - 600 * _SECOND  # with room for a slow start, and for a file server's clock
_REMOTE_SECONDS = 5  # between two questions about a remote file that is being read
_MOST_WARNINGS = 3


class _State(NamedTuple):
    size: int
    modified: int
    status_changed: int = 0  # of a local file. Unlike the other time, no tool can set it back


class FileWatch:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the next two
        self._accepted: dict[str, _State] = {}  # by path, of the files whose fingerprint was taken again
        self._warnings = 0
        self._asked_at: dict[str, float] = {}  # by path

    def check(self, file: DataFile, more_follows: bool = False) -> None:
        """Raise if the file has changed. While `more_follows`, a remote store is asked only now and then."""
        location = locate(file.path)
        if more_follows and not isinstance(location, Local) and not self._is_due(file):
            return
        with reading(file.path):
            state = _state_of(location)
            if state is None:
                raise changed(file, "it is gone")
            if state.size != file.size:
                raise resized(file, state.size)
            if _has_other_time(file, state) or _may_hide_a_change(state):
                self._check_content(file, state)

    def _is_due(self, file: DataFile) -> bool:
        now = time.monotonic()
        if now - self._asked_at.setdefault(file.path, now) < _REMOTE_SECONDS:
            return False
        self._asked_at[file.path] = now
        return True

    def _check_content(self, file: DataFile, state: _State) -> None:
        with self._lock:
            if self._accepted.get(file.path) == state:
                return
        if _present_fingerprint(file) != file.fingerprint:
            raise changed(file, "it has other content of the same size")
        may_differ = _has_other_time(file, state) and not covers(file.size, pieces_for(locate(file.path)))
        with self._lock:
            if may_differ and self._accepted.get(file.path) != state and self._warnings < _MOST_WARNINGS:
                self._warnings += 1
                warn(
                    f"{file.path} was modified after the start. It is read on, as its size and the pieces that were "
                    "compared are the same. If other parts differ, the result mixes both versions."
                )
            self._accepted[file.path] = state


def changed(file: DataFile, how: str) -> InputError:
    return InputError(f"{file.path}: changed after the start: {how}. {RESTART_ADVICE}")


def resized(file: DataFile, size: int) -> InputError:
    return changed(file, f"it has {size:,} bytes, and had {file.size:,}")


def if_rewritten(file: DataFile) -> DataFile | None:
    """Return the file as it is now if it has other content of the same size, and else None."""
    with reading(file.path):
        state = _state_of(locate(file.path))
        if state is None or state.size != file.size or not _has_other_time(file, state):
            return None
        present = replace(file, fingerprint=_present_fingerprint(file), modified=state.modified)
    return present if present.fingerprint != file.fingerprint else None


def _state_of(location: Location) -> _State | None:
    if not isinstance(location, Local):
        status = location.status()
        return _State(status.size, status.modified) if status else None
    try:
        found = os.stat(location.path)
    except FileNotFoundError:
        return None
    return _State(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _has_other_time(file: DataFile, state: _State) -> bool:
    if not file.modified:
        return False
    if state.status_changed:
        return state.modified != file.modified
    return state.modified // _SECOND != file.modified // _SECOND  # only a store's listing may have the fraction


def _may_hide_a_change(state: _State) -> bool:
    """Whether the file was renamed, or given a time, lately."""
    return state.status_changed > _BEFORE_ANY_LISTING and state.status_changed != state.modified


def _present_fingerprint(file: DataFile) -> str:
    location = locate(file.path)
    return read_fingerprint(location, file.size, pieces_for(location))

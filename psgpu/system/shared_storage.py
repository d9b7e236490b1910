"""Seeing what another machine has just made on a shared file system.

An NFS client remembers for up to a minute that a name was absent, or which file it stood for. Listing the directory
makes it ask the server again. Other clients forget only with time. Object stores have no such delay.
"""

import contextlib
import os
import time
from collections.abc import Callable

from psgpu.system.storage import Local, Location

LONGEST_DELAY_SECONDS = 75  # a little more than NFS's default acdirmax
_POLL_SECONDS = 0.05


def wait_until_seen(path: Location, content: bytes | None = None, seconds: float = LONGEST_DELAY_SECONDS) -> bool:
    """Wait for what another machine has made, perhaps a file with that content. Returns False if it never shows."""

    def is_seen() -> bool:
        try:
            return path.kind is not None if content is None else path.read() == content
        except OSError:
            return False

    return _wait(path, is_seen, seconds) if isinstance(path, Local) else True


def catch_up(path: Location, seconds: float = LONGEST_DELAY_SECONDS) -> None:
    """Prepare to ask whether a path exists: wait while a directory lists a name that this machine takes for absent."""
    if isinstance(path, Local):
        _wait(path, lambda: not _is_hidden(path.absolute()), seconds)


def _wait(path: Location, is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
        _list_parents(path.absolute())
    return True


def _list_parents(path: Location) -> None:
    if path.parent != path:
        _list_parents(path.parent)
        with contextlib.suppress(OSError), os.scandir(path.parent.path) as entries:
            next(entries, None)


def _is_hidden(path: Location) -> bool:
    """Whether the first name of the path that cannot be found is in its directory's listing."""
    try:
        os.lstat(path.path)
    except FileNotFoundError:
        if not os.path.lexists(path.parent.path):
            return _is_hidden(path.parent)
        with contextlib.suppress(OSError):
            return path.name in os.listdir(path.parent.path)
    except OSError:
        pass  # whoever uses the path will report it
    return False

"""Temporary directories under TMPDIR."""

import os
import shutil
import tempfile
import weakref

from psgpu.errors import JobError, warn


def new_directory(longest_parent: int | None = None) -> str:
    """Python chooses the first of the usual places in which it can write a file. /tmp replaces one that is too long."""
    try:
        parent = tempfile.gettempdir()
        wanted = os.environ.get("TMPDIR")
        if wanted and not os.access(wanted, os.W_OK):
            warn(f"TMPDIR {wanted} is not a directory that can be written, so temporary files go to {parent}")
        if longest_parent and len(parent) >= longest_parent:
            parent = "/tmp"
        return tempfile.mkdtemp(prefix="psgpu-", dir=parent)
    except OSError as error:
        place = f" in {os.path.dirname(error.filename)}" if error.filename else ""
        raise JobError(f"cannot make a temporary directory{place}: {error.strerror}. TMPDIR chooses where.") from None


class TemporaryDirectory:
    """It is removed by `close`, with this object, or when the program ends. Unlike Python's own, never by a fork."""

    def __init__(self) -> None:
        self.path = new_directory()
        self.close = weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)

"""Whether a job could write to a directory, judged without writing."""

import os

from psgpu.errors import InputError
from psgpu.system.storage import Local, locate

_WRITE_BITS = 0o222


def check_writable(flag: str, directory: str) -> None:
    """Raise unless it can be written, or made with its parents. A remote store cannot be asked that."""
    path = locate(directory)
    if not isinstance(path, Local):
        return
    existing = path.absolute()
    new_names = []
    while not os.path.lexists(existing.path):
        new_names.append(existing.name)
        existing = existing.parent
    if not _takes_new_entries(existing.path):
        raise InputError(f"{flag} {path}: {existing} is not a directory that can be written")
    most_bytes = os.statvfs(existing.path).f_namemax
    if most_bytes and any(len(os.fsencode(name)) > most_bytes for name in new_names):
        raise InputError(f"{flag} {path}: a directory's name may have at most {most_bytes} bytes there")


def _takes_new_entries(path: str) -> bool:
    if not os.path.isdir(path) or not os.access(path, os.W_OK | os.X_OK):
        return False
    # Root has access to any directory, also to those of /proc, in which nobody can make a file.
    is_virtual = os.statvfs(path).f_blocks == 0 and not os.stat(path).st_mode & _WRITE_BITS
    return not is_virtual

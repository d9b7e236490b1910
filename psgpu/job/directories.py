"""Whether a job can write to its directories. It must find that out before it has anything to lose."""

import os
import tempfile
import uuid

from psgpu.errors import InputError, warn
from psgpu.system.storage import Local, Location, locate

_WRITE_BITS = 0o222
_PROBE = b"psgpu tries whether it can write here. You may remove this file.\n"


def check_writable(flag: str, directory: str) -> None:
    """Raise unless it seems that it can be written, or made with its parents. Only `probe` tells for a remote one."""
    path = locate(directory)
    if not isinstance(path, Local):
        return
    existing, new_names = _existing_part(path)
    if not _takes_new_entries(existing.path):
        raise InputError(f"{flag} {path}: {existing} is not a directory that can be written")
    most_bytes = os.statvfs(existing.path).f_namemax
    if most_bytes and any(len(os.fsencode(name)) > most_bytes for name in new_names):
        raise InputError(f"{flag} {path}: a directory's name may have at most {most_bytes} bytes there")


def probe(flag: str, directory: str) -> None:
    """Write a small file and remove it. That shows a full disk, a quota, a file server's refusal and a store's."""
    path = locate(directory)
    if isinstance(path, Local):
        _probe_local(flag, path)
    else:
        _probe_remote(flag, path)


def _probe_local(flag: str, path: Local) -> None:
    existing, _ = _existing_part(path)
    try:
        with tempfile.TemporaryFile(prefix=".psgpu-probe-", dir=existing.path, buffering=0) as file:
            file.write(_PROBE)
    except OSError as error:
        raise InputError(f"{flag} {path}: cannot write in {existing}: {error.strerror}") from None


def _probe_remote(flag: str, path: Location) -> None:
    file = path / f".psgpu-probe-{uuid.uuid4().hex}"
    try:  # a store that is out of order raises no OSError
        path.make_directory()
        file.replace(_PROBE)
    except OSError as error:
        raise InputError(f"{flag} {path}: cannot write: {error.strerror or error}") from None
    try:
        file.remove()
    except OSError as error:
        warn(f"{file}: cannot remove: {error.strerror or error}")


def _existing_part(path: Local) -> tuple[Local, list[str]]:
    """Return the longest start of the path that exists, and the names after it."""
    existing = path.absolute()
    new_names = []
    while not os.path.lexists(existing.path):
        new_names.append(existing.name)
        existing = existing.parent
    return existing, new_names


def _takes_new_entries(path: str) -> bool:
    if not os.path.isdir(path) or not os.access(path, os.W_OK | os.X_OK):
        return False
    # Root has access to any directory, also to those of /proc, in which nobody can make a file.
    is_virtual = os.statvfs(path).f_blocks == 0 and not os.stat(path).st_mode & _WRITE_BITS
    return not is_virtual

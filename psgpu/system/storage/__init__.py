"""Files on this machine, or behind a URI of one of pyarrow's file systems.

A file that is missing or forbidden raises OSError. A remote store that stays out of order raises StoreError.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from psgpu.errors import InputError, JobError
from psgpu.system.storage.local import Local
from psgpu.system.storage.location import Location, Status
from psgpu.system.storage.outages import StoreError, store_timeout
from psgpu.system.storage.remote import Remote

__all__ = ["Local", "Location", "Remote", "Status", "StoreError", "locate", "reading", "store_timeout", "writing"]


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a JobError that names the file."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{path}: cannot write: {error.strerror or error}") from None


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn an OSError into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def locate(path: "str | os.PathLike[str] | Location") -> "Location":
    """The location that a path or a URI names. Nothing need be there."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if text.startswith("file://"):
        return Local(unquote(urlsplit(text).path))
    if not re.match(r"[a-z][a-z0-9+]+://", text):
        return Local(text.rstrip("/") or text)
    if re.match(r"[^/]+//[^/@]*:[^@]*@", text):  # it would end up in job.toml and in messages
        raise InputError("a URI must not hold a password. Give it in the environment, as AWS_SECRET_ACCESS_KEY.")
    if re.fullmatch(r"[^/]+/+(\?.*)?", text):
        raise InputError(f"{text} names no bucket or host. Is a variable in it empty?")
    base, _, query = text.rpartition("?")
    if re.match(r"\w+=", query):
        return Remote(base.rstrip("/"), f"?{query}")
    return Remote(text.rstrip("/"))  # any "?" in it is a wildcard

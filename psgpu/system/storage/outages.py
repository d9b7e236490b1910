"""Waiting for a remote store that fails or is silent."""

import contextlib
from collections.abc import Iterator

from psgpu.errors import JobError

_timeout_seconds = 300.0


class StoreError(JobError):
    """A remote store has failed. It is neither an OSError nor a ValueError, which readers take for damage."""


@contextlib.contextmanager
def store_timeout(seconds: float) -> Iterator[None]:
    """Set how long this process waits for a remote store that fails or is silent."""
    global _timeout_seconds
    previous = _timeout_seconds
    _timeout_seconds = seconds
    try:
        yield
    finally:
        _timeout_seconds = previous

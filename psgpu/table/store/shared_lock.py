"""A lock for many readers or one writer."""

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A readers-writer lock, not reentrant. Neither side can starve the other."""

    def __init__(self) -> None:
        self._entry = threading.Lock()  # a reader holds it only to enter, a writer until it is done
        self._next_in_line = threading.Lock()  # held while waiting for the entry, so a writer cannot come back first
        self._changed = threading.Condition(threading.Lock())
        self._readers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._next_in_line, self._entry, self._changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._next_in_line:
            self._entry.acquire()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._readers == 0)
            yield
        finally:
            self._entry.release()

"""A lock for many readers or one writer."""

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A readers-writer lock, not reentrant. A waiting writer keeps new readers out, so they cannot starve it."""

    def __init__(self) -> None:
        self._entry = threading.Lock()  # a reader holds it only to enter, a writer until it is done
        self._changed = threading.Condition(threading.Lock())
        self._readers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry, self._changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entry:
            with self._changed:
                self._changed.wait_for(lambda: self._readers == 0)
            yield

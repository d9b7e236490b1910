"""A lock for many readers or one writer."""

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A waiting writer holds the gate, so a stream of readers cannot starve it. Not reentrant."""

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._changed = threading.Condition(threading.Lock())
        self._readers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._gate, self._changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._gate:
            with self._changed:
                self._changed.wait_for(lambda: not self._readers)
            yield

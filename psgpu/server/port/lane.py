"""The calls of one kind, of which only a few are worked on at once."""

import threading
from queue import SimpleQueue

from psgpu.rpc import wire
from psgpu.server.port.call_threads import CallThreads
from psgpu.server.port.peer_limits import MOST_THREADS


class Lane:
    """Each call has a thread. One whose request has arrived needs a turn too, which it holds within `with`."""

    def __init__(self, name: str, turns: int, most_queued: int = MOST_THREADS) -> None:
        """A call is refused if it finds `most_queued` others waiting for a turn."""
        self.threads = CallThreads(MOST_THREADS, name)
        self._turns: SimpleQueue[None] = SimpleQueue()  # a semaphore, and several times as quick as threading's
        for _ in range(turns):
            self._turns.put(None)
        self._most_queued = most_queued
        self._most_calls = turns + most_queued
        self._calls = 0  # that have a turn, or wait for one
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._calls >= self._most_calls:
                raise wire.Unavailable(f"the server is overloaded: {self._most_queued} requests are waiting already")
            self._calls += 1
        self._turns.get()

    def __exit__(self, *error: object) -> None:
        self._turns.put(None)
        with self._lock:
            self._calls -= 1

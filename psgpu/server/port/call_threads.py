"""The threads on which a server's calls run."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_SECONDS = 10  # after which a thread ends

Task = Callable[[], None]


class CallThreads(ThreadPoolExecutor):
    """A pool for crowds of calls that come and go. It has that base class only because gRPC demands it.

    The standard pool would keep all the threads of a crowd, and use them in turn, each with cold caches. And where
    the system allows no more threads, it would raise in gRPC's own thread, which would end the serving.
    """

    def __init__(self, most: int, name: str) -> None:
        super().__init__(most)
        self._most = most
        self._name = name
        self._count = 0
        self._idle: list[SimpleQueue[Task]] = []  # the inbox of each idle thread. The last is used first
        self._backlog: deque[Task] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        task = partial(_run, future, partial(function, *args, **kwargs))
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
                return future
            self._backlog.append(task)
            if self._count < self._most:
                with contextlib.suppress(RuntimeError):  # the task then waits for a thread that there is
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    self._count += 1
        return future

    def _work(self) -> None:
        inbox: SimpleQueue[Task] = SimpleQueue()
        while task := self._next_task(inbox):
            task()
            del task  # it refers to its call's messages

    def _next_task(self, inbox: SimpleQueue[Task]) -> Task | None:
        """Return None if this thread is to end."""
        with self._lock:
            if self._backlog:
                return self._backlog.popleft()
            self._idle.append(inbox)
        with contextlib.suppress(Empty):
            return inbox.get(timeout=_IDLE_SECONDS)
        with self._lock:
            if not inbox.empty():  # a task came at the last moment
                return inbox.get()
            self._idle.remove(inbox)
            self._count -= 1
            return None


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)

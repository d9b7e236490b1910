"""Two ways to share work among threads. The work must spend its time in kernels, which release the GIL."""

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_TEAM_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Threads:
    """The calling thread alone. Subclasses add others, and are for one caller at a time."""

    count = 1

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return each item's result. A thread that is free takes the next item."""
        if self.count == 1 or len(items) <= 1:
            return [work(item) for item in items]
        waiting = deque(enumerate(items))
        results: list[Any] = [None] * len(items)

        def take_items() -> None:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                results[number] = work(item)

        self._run_on(take_items, min(self.count, len(items)))
        return results

    def ranges(self, length: int, least: int) -> list[slice]:
        """Cut `range(length)` into a part for each thread, or into fewer so that each has `least` items."""
        parts = max(1, min(self.count, length // max(1, least)))
        bounds = [length * part // parts for part in range(parts + 1)]
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def close(self) -> None:
        """Let the other threads end."""

    def _run_on(self, function: Callable[[], None], threads: int) -> None:
        """Run it on at least that many threads at once, and wait for them."""
        function()


ONE_THREAD = Threads()


class Pool(Threads):
    """The calling thread and others of the pool's own, which sleep between calls."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._others = ThreadPoolExecutor(count, name)  # it starts a thread only when it needs one

    def close(self) -> None:
        self._others.shutdown(wait=False)

    def _run_on(self, function: Callable[[], None], threads: int) -> None:
        others = [self._others.submit(function) for _ in range(threads - 1)]
        try:
            function()
        finally:
            wait(others)
        for other in others:
            other.result()


class OpenMpTeam(Threads):
    """The threads that torch computes on, for the thread that calls torch.

    They spin for milliseconds after each of torch's operators, so any other thread would have to fight them for a CPU.
    If no OpenMP library has been loaded, this is the calling thread alone.
    """

    def __init__(self, count: int) -> None:
        # This is what a compiler calls for `#pragma omp parallel`. The libraries of GCC, LLVM and Intel all have it.
        self._parallel: Any = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
        self.count = count if self._parallel else 1

    def _run_on(self, function: Callable[[], None], threads: int) -> None:
        errors: list[BaseException] = []

        def run(_: object) -> None:
            try:
                function()
            except BaseException as error:  # ctypes would only print it
                errors.append(error)

        no_data = None
        no_flags = 0
        self._parallel(_TEAM_FUNCTION(run), no_data, self.count, no_flags)
        if errors:
            raise errors[0]

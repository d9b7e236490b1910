"""Where a worker's time goes."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

STAGES = ("read", "deal", "build", "wait", "gather", "dense", "update", "write-back", "dump")


class StageTimers:
    """Seconds by stage, summed over threads, and counts of the work done. Safe from any thread."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.counts: Counter[str] = Counter()
        # While a profiler runs, this marks each timed stage in its trace.
        self.label: Callable[[str], contextlib.AbstractContextManager[Any]] | None = None
        self._lock = threading.Lock()

    def time(self, stage: str) -> "_Timer":
        """A context that adds the time spent in it to the stage."""
        return _Timer(self, stage)

    def count(self, name: str, amount: int) -> None:
        with self._lock:
            self.counts[name] += amount

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.seconds[stage] += seconds


class _Timer:
    """A class, because a generator's context costs more, and every step enters several."""

    def __init__(self, timers: StageTimers, stage: str) -> None:
        self._timers = timers
        self._stage = stage
        self._label = timers.label(stage) if timers.label else None

    def __enter__(self) -> None:
        if self._label:
            self._label.__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        self._timers.add(self._stage, time.perf_counter() - self._start)
        if self._label:
            self._label.__exit__(*error)

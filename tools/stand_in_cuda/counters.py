"""What the host has asked of the device, and what the stand-in has cost the host."""

import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class HostSync(NamedTuple):
    thread: str
    place: str  # file:line
    cause: str


@dataclass
class Counters:
    """Threads are given by name. To count over a span, take the difference of its ends."""

    bytes_to_device: int = 0
    bytes_to_host: int = 0
    host_syncs: Counter[HostSync] = field(default_factory=Counter)
    # By thread: operators, copies, kernels and collectives. A replay is one, and a view or an allocation is none.
    launches: Counter[str] = field(default_factory=Counter)
    # By thread: CPU time in the stand-in and in the device's work, which includes all of a backward pass.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def thread_name() -> str:
    return threading.current_thread().name


class Stopwatch(threading.local):
    """A context that adds the thread's CPU time within it to `seconds`. It may be nested."""

    def __init__(self, seconds: defaultdict[str, float]) -> None:
        self._seconds = seconds
        self._depth = 0
        self._began = 0.0

    def __enter__(self) -> None:
        if self._depth == 0:
            self._began = time.thread_time()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._seconds[thread_name()] += time.thread_time() - self._began

"""The life of a server's process: its settings, and its wait for SIGTERM or Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterable

from psgpu.process.standard_streams import excuse_lost_output
from psgpu.system.machine import keep_freed_memory, limit_heaps

_THREAD_SWITCH_SECONDS = 0.0002  # the longest that a call waits for a busy background thread to release the GIL
_SIGNAL_POLL_SECONDS = 0.2
_HEAPS = 4  # a crowd of stalled calls spreads the work over all there are, and each then keeps its own buffers


def tune_for_serving() -> None:
    """Call it before there are many threads."""
    keep_freed_memory()
    limit_heaps(_HEAPS)
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)


def announce_and_wait(lines: Iterable[str]) -> None:
    """Print the lines, and return at a signal to stop. That is heard from before the first line on."""
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    for line in lines:
        print(line, flush=True)
    excuse_lost_output()
    # A signal may land on any of gRPC's threads, which would not wake this one from a wait without a limit.
    while not stopping.wait(_SIGNAL_POLL_SECONDS):
        pass

"""Timing a store at the rows of whole passes. Peers import this, so it needs only NumPy."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tools.bench.probe import Figures, disk_bytes_read

Keys = NDArray[np.uint64]

KEY_FACTOR = np.uint64(0xD1342543DE82EF95)  # key i is (i + 1) times this; it is odd, so all keys differ
PASS_ROWS = 1_000_000
BATCH_ROWS = 50_000  # about as many as a message of psgpu's has
_PASSES = 5


def some_keys(start: int, stop: int) -> Keys:
    return np.arange(start + 1, stop + 1, dtype=np.uint64) * KEY_FACTOR


def bulk_rates(keys: int, read: Callable[[Keys], None], write: Callable[[Keys], None], pid: int) -> Figures:
    """Time passes of uniformly drawn keys among the first `keys`. `pid` is the process that reads the disk."""
    rng = np.random.default_rng(0)
    bytes_before = disk_bytes_read(pid)
    read_seconds = 0.0
    write_seconds = 0.0
    for _ in range(_PASSES):
        chosen = rng.choice(some_keys(0, keys), PASS_ROWS, replace=False)
        began = time.perf_counter()
        read(chosen)
        between = time.perf_counter()
        write(chosen)
        read_seconds += between - began
        write_seconds += time.perf_counter() - between
    rows = _PASSES * PASS_ROWS
    return {
        "read_rate": rows / read_seconds,
        "write_rate": rows / write_seconds,
        "rate": rows / (read_seconds + write_seconds),
        "read_bytes": disk_bytes_read(pid) - bytes_before,
    }

"""Working memory that each thread keeps from one use to the next."""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Scratch(threading.local):
    """One array for each thread. Unlike a new array, it costs no page faults and is likely to be in the CPU's cache."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._array = np.empty(0, dtype)

    def take(self, length: int) -> NDArray[Any]:
        """Return an array with undefined content, which this thread's next call may overwrite."""
        if length > len(self._array):
            # Lengths that creep upwards must not make a new array each time.
            self._array = np.empty(max(length, len(self._array) * 5 // 4), self._array.dtype)
        return self._array[:length]

"""Arrays that grow without a copy and cost memory only where they have been written."""

import contextlib
import errno
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20


class Pages:
    """A zero-filled array [rows, *row_shape] in a mapping of its own, which the system takes back when it is freed."""

    def __init__(self, dtype: DTypeLike, rows: int, *row_shape: int) -> None:
        self._dtype = np.dtype(dtype)
        self._row_shape = row_shape
        self._row_elements = math.prod(row_shape)
        self._map = _new_map(self._bytes(rows))
        self.array = self._view(rows)

    def reserve(self, rows: int, most: int | None = None) -> None:
        """Make room for at least that many rows, and replace `array`. It adds spare room, up to `most` rows in all.

        While a view of the old array is alive, the mapping cannot move, and growing takes a copy.
        """
        capacity = len(self.array)
        if rows <= capacity:
            return
        with_spare_room = capacity + capacity // 2
        new_capacity = max(rows, with_spare_room if most is None else min(with_spare_room, most))
        del self.array  # it is a view too
        try:
            self._grow_map(self._bytes(new_capacity))
            capacity = new_capacity
        finally:
            self.array = self._view(capacity)

    def _grow_map(self, size: int) -> None:
        try:
            self._map.resize(size)
        except (BufferError, SystemError, OSError):  # a view is alive, or the system cannot remap
            old = self._map
            self._map = _new_map(size)
            memoryview(self._map)[: len(old)] = memoryview(old)

    def _bytes(self, rows: int) -> int:
        """The size of a mapping for that many rows. A large one is whole huge pages, as only those survive a remap."""
        size = max(1, rows * self._row_elements * self._dtype.itemsize)
        page = _HUGE_PAGE if size > _HUGE_PAGE // 2 else mmap.PAGESIZE
        return (size + page - 1) // page * page

    def _view(self, rows: int) -> NDArray[Any]:
        return np.frombuffer(self._map, self._dtype, rows * self._row_elements).reshape(rows, *self._row_shape)


def _new_map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"no memory for {size:,} more bytes") from None
        raise
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # random access is bound by the TLB
    return pages


class Growing:
    """An array to append to. Clearing it keeps its memory, because mapping it again costs more than filling it."""

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._pages = Pages(dtype, 1, *row_shape)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def array(self) -> NDArray[Any]:
        """A view of the rows. Drop it before the next `extend`, which would otherwise have to copy them."""
        return self._pages.array[: self._length]

    def extend(self, rows: int) -> NDArray[Any]:
        """Append that many rows, and return a view of them for the caller to fill."""
        self._length += rows
        self._pages.reserve(self._length)
        return self._pages.array[self._length - rows : self._length]

    def take_last(self, rows: int) -> NDArray[Any]:
        """Remove that many rows from the end, or all if there are fewer, and return a copy of them."""
        stop = self._length
        self._length = max(0, stop - rows)
        return self._pages.array[self._length : stop].copy()

    def clear(self) -> None:
        self._length = 0


class Arena:
    """Fills one array after another. The memory of a finished array is used again once nothing refers to it."""

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype = dtype
        self._row_shape = row_shape
        self._free: deque[Growing] = deque(maxlen=1)  # any more goes back to the system
        self._current: Growing | None = None

    def __len__(self) -> int:
        return 0 if self._current is None else len(self._current)

    def extend(self, rows: int) -> NDArray[Any]:
        """Append that many rows to the current array. Fill the returned view, and drop it before the next call."""
        return self._begun().extend(rows)

    def finish(self) -> NDArray[Any]:
        """Return the current array, and begin an empty one."""
        growing = self._begun()
        self._current = None
        filled = growing.array
        # Every view of the result keeps this array alive. Without the memoryview, NumPy would skip it for its base.
        lent = np.frombuffer(filled.reshape(-1).data, filled.dtype)
        weakref.finalize(lent, self._free.append, growing)
        return lent.reshape(filled.shape)

    def _begun(self) -> Growing:
        if self._current is None:
            self._current = self._free.pop() if self._free else Growing(self._dtype, *self._row_shape)
            self._current.clear()
        return self._current

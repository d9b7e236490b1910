"""Arrays that grow without a copy and cost memory only where they have been written."""

import contextlib
import errno
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Pages:
    """A zero-filled array in a mapping of its own, so that the system takes it back when it is freed."""

    def __init__(self, dtype: DTypeLike, rows: int, *row_shape: int) -> None:
        self._dtype, self._row_shape = np.dtype(dtype), row_shape
        self._map = _new_map(self._bytes(rows))
        self.array = self._view(rows)

    def reserve(self, rows: int) -> None:
        """Make room for that many rows. `array` is replaced; views of the old one make this copy."""
        held = len(self.array)
        if rows <= held:
            return
        rows = max(rows, held + held // 2)
        del self.array
        try:
            try:
                self._map.resize(self._bytes(rows))
            except (BufferError, SystemError, OSError):  # a view is alive, or the system cannot remap
                old, self._map = self._map, _new_map(self._bytes(rows))
                memoryview(self._map)[: len(old)] = memoryview(old)
            held = rows
        finally:
            self.array = self._view(held)

    def _bytes(self, rows: int) -> int:
        size = max(1, rows * math.prod(self._row_shape) * self._dtype.itemsize)
        unit = 2 << 20 if size > 1 << 20 else mmap.PAGESIZE  # whole huge pages survive a remap
        return -(-size // unit) * unit

    def _view(self, rows: int) -> NDArray[Any]:
        return np.frombuffer(self._map, self._dtype, rows * math.prod(self._row_shape)).reshape(rows, *self._row_shape)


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
    """An array to append to. Clearing it keeps its memory, which is dearer to map again than to fill."""

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._pages, self._length = Pages(dtype, 1, *row_shape), 0

    def __len__(self) -> int:
        return self._length

    @property
    def array(self) -> NDArray[Any]:
        """Drop the view before the next `extend`."""
        return self._pages.array[: self._length]

    def extend(self, rows: int) -> NDArray[Any]:
        """The new rows, for the caller to fill."""
        self._length += rows
        self._pages.reserve(self._length)
        return self._pages.array[self._length - rows : self._length]

    def clear(self) -> None:
        self._length = 0

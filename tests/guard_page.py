"""Arrays that end at a page which may not be touched.

The kernels walk raw pointers, which numba's bounds checks do not see. With these arrays, a read or a write past the end
kills the test's process at once, and Python's fault handler names the kernel's caller.
"""

import contextlib
import ctypes
import math
import mmap
from unittest import mock

import numpy as np

_PROT_NONE = 0
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_zeros(shape, dtype=float):
    """Like `np.zeros`, with the guard page right behind the last element."""
    shape = tuple(int(size) for size in np.atleast_1d(shape))
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    usable = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + mmap.PAGESIZE)
    _protect(memory, usable)
    return np.frombuffer(memory, dtype, count, offset=usable - size).reshape(shape)


def guarded_text(data, padding=0):
    """The bytes as a uint8 array. Exactly `padding` bytes after it may be read."""
    buffer = guarded_zeros(len(data) + padding, np.uint8)
    buffer[: len(data)] = np.frombuffer(data, np.uint8)
    return buffer[: len(data)]


def text_behind_guard(data, padding):
    """The bytes as a uint8 array that has the guard page right before it instead."""
    memory = mmap.mmap(-1, mmap.PAGESIZE + len(data) + padding)
    memory[mmap.PAGESIZE : mmap.PAGESIZE + len(data)] = data
    _protect(memory, 0)
    return np.frombuffer(memory, np.uint8, len(data), offset=mmap.PAGESIZE)


def _protect(memory, offset):
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if _mprotect(address + offset, mmap.PAGESIZE, _PROT_NONE):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@contextlib.contextmanager
def guarded_allocations():
    """While it lasts, the arrays of numbers that `np.empty` and `np.zeros` make are guarded."""

    def guarding(allocate):
        def allocate_guarded(shape, dtype=float, *arguments, **options):
            if arguments or options or np.dtype(dtype).kind not in "biuf":
                return allocate(shape, dtype, *arguments, **options)
            return guarded_zeros(shape, dtype)

        return allocate_guarded

    with mock.patch("numpy.empty", guarding(np.empty)), mock.patch("numpy.zeros", guarding(np.zeros)):
        yield

"""Reading many pieces of files at once, past the page cache.

A disk is fast only with many requests in flight. Linux takes them in one call of its asynchronous I/O, which Python
does not wrap. Where that is missing or forbidden, they are read one after the other.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 4096  # of a request's offset, its size and its place in the buffer
BUFFER_BYTES = 4 << 20
MOST_REQUESTS = 256

# The columns of a request: the file's handle, the offset there, the size, and the offset in the buffer.
REQUEST_COLUMNS = 4
HANDLE, OFFSET, SIZE, TARGET = range(REQUEST_COLUMNS)

# The numbers of io_setup, io_submit and io_getevents.
_SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}
# Linux's `struct iocb` and `struct io_event`. An operation of 0 is a read.
_CONTROL_BLOCK = np.dtype(
    {
        "names": ["number", "handle", "address", "size", "offset"],
        "formats": ["i8", "i4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["number", "result"], "formats": ["i8", "i8"], "offsets": [0, 16], "itemsize": 32})

_libc = ctypes.CDLL(None, use_errno=True)
_idle_readers: list["Reader"] = []


def open_direct(path: str) -> int:
    """Return a handle for requests. On a file system without direct reads, they go through the page cache."""
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, os.O_RDONLY)


def release_page_cache(handle: int) -> None:
    """Start writing a file's new pages to the disk, and free those that are there already."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(handle, 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def borrowed_reader() -> Iterator["Reader"]:
    """Lend one that no other thread is using."""
    try:
        reader = _idle_readers.pop()
    except IndexError:
        reader = Reader()
    try:
        yield reader
    finally:
        _idle_readers.append(reader)


class Reader:
    """Fill in the first rows of `requests`, call `read`, and find the bytes in `buffer`."""

    def __init__(self, is_asynchronous: bool = True) -> None:
        self.buffer = np.frombuffer(mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        self.requests = np.zeros((MOST_REQUESTS, REQUEST_COLUMNS), np.int64)
        self._blocks = np.zeros(MOST_REQUESTS, _CONTROL_BLOCK)
        self._blocks["number"] = np.arange(MOST_REQUESTS)
        self._block_addresses = self._blocks.ctypes.data + _CONTROL_BLOCK.itemsize * np.arange(MOST_REQUESTS)
        self._events = np.zeros(MOST_REQUESTS, _EVENT)
        self._context = np.zeros(1, np.int64)  # it stays 0 without asynchronous I/O
        if is_asynchronous and sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS:
            setup, self._submit, self._get_events = _SYSTEM_CALLS[platform.machine()]
            _system_call(setup, MOST_REQUESTS, self._context.ctypes.data)

    def read(self, count: int) -> NDArray[np.int64]:
        """Carry out the first `count` requests. Returns for each the number of bytes read, or minus an errno."""
        results = np.empty(count, np.int64)
        submitted = self._read_together(count, results) if self._context[0] else 0
        for number in range(submitted, count):
            handle, offset, size, target = self.requests[number].tolist()
            try:
                results[number] = os.preadv(handle, [self.buffer[target : target + size].data], offset)
            except OSError as error:
                results[number] = -(error.errno or errno.EIO)
        return results

    def _read_together(self, count: int, results: NDArray[np.int64]) -> int:
        """Returns how many of the requests the system has taken."""
        requests = self.requests[:count]
        blocks = self._blocks[:count]
        blocks["handle"] = requests[:, HANDLE]
        blocks["address"] = requests[:, TARGET] + self.buffer.ctypes.data
        blocks["size"] = requests[:, SIZE]
        blocks["offset"] = requests[:, OFFSET]
        context = int(self._context[0])
        submitted = max(0, _system_call(self._submit, context, count, self._block_addresses.ctypes.data))
        waiting = submitted
        while waiting:
            arrived = _system_call(self._get_events, context, waiting, waiting, self._events.ctypes.data, 0)
            if arrived >= 0:
                results[self._events["number"][:arrived]] = self._events["result"][:arrived]
                waiting -= arrived
            elif ctypes.get_errno() != errno.EINTR:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return submitted


def _system_call(*arguments: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, arguments)))

"""Writing a remote file through outages, in bounded memory, so that it appears whole or not at all.

pyarrow can neither go on with an upload that has failed nor cancel one. So a file is first kept in a temporary file,
from which it can be sent any number of times. One that outgrows that is sent as it is written, and only the client's
own retries of single requests carry it through an outage.
"""

import contextlib
import ctypes
import io
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from psgpu.system.storage.outages import is_outage, outage_error, timeout_seconds
from psgpu.system.storage.stores import Store

KEPT_BYTES = 256 << 20  # the most of one file that waits in the temporary directory
_PART_BYTES = 10 << 20  # what pyarrow sends to S3 in one request
_UNCONFIRMED_BYTES = 6 * _PART_BYTES  # of all files together, though each may have one part on its way
_RETRIES_OF_A_PART = 3  # before a kept file is sent again from its start
_PAUSE_UNIT_SECONDS = 0.025  # the pauses of N retries by S3's client add up to 2**N - 2 of these
_MOST_RETRIES = 24


def send(store: Store, path: str, subject: object, size: int, read: Callable[[int, int], Any]) -> None:
    """Write a whole file. `read(count, offset)` gives its bytes."""

    def attempt() -> None:
        system = store.system(_RETRIES_OF_A_PART if size >= _PART_BYTES else 0)
        with contextlib.closing(_Transfer(system, path)) as transfer:
            for part in _parts(size, read):
                transfer.write(part)
            transfer.finish()

    store.patiently(subject, attempt)


class Upload(io.RawIOBase):
    """A file to write. It appears with `commit`, and is dropped if it is closed before."""

    def __init__(self, store: Store, path: str, subject: object) -> None:
        self._store = store
        self._path = path
        self._subject = subject
        self._kept: IO[bytes] | None = None
        self._size = 0
        self._transfer: _Transfer | None = None  # once it has outgrown the temporary file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError("write to a closed file")
        view = memoryview(data)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        if self._transfer or not self._keep(view):
            with self._without_second_chance():
                self._transfer = self._transfer or self._begin_transfer()
                self._transfer.write(view)
        self._size += len(view)
        return len(view)

    def commit(self) -> None:
        if self.closed:
            raise OSError("an earlier write has failed")
        if self._transfer:
            with self._without_second_chance():
                self._transfer.finish()
        else:
            send(self._store, self._path, self._subject, self._size, self._read_kept)

    def close(self) -> None:
        if self._kept:
            self._kept.close()
        if self._transfer:
            self._transfer.close()
        super().close()

    def _keep(self, data: memoryview) -> bool:
        """Add the bytes to the temporary file, and return whether there was room for them."""
        if self._size + len(data) > KEPT_BYTES:
            return False
        try:
            self._kept = self._kept or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            return self._kept.write(data) == len(data)
        except OSError:  # a full disk here must not cost a checkpoint there
            return False

    def _read_kept(self, count: int, offset: int) -> bytes:
        assert self._kept
        return os.pread(self._kept.fileno(), count, offset)

    def _begin_transfer(self) -> "_Transfer":
        """Send what has been kept, by a client whose pauses add up to the timeout at least."""
        retries = math.ceil(min(math.log2(timeout_seconds() / _PAUSE_UNIT_SECONDS + 2), _MOST_RETRIES))
        self._transfer = _Transfer(self._store.system(retries), self._path)
        for part in _parts(self._size, self._read_kept):
            self._transfer.write(part)
        if self._kept:
            self._kept.close()
        return self._transfer

    @contextlib.contextmanager
    def _without_second_chance(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and is_outage(error):
                raise outage_error(self._subject, error) from None
            raise


def _parts(size: int, read: Callable[[int, int], Any]) -> Iterable[Any]:
    return (read(min(_PART_BYTES, size - offset), offset) for offset in range(0, size, _PART_BYTES))


class _Transfer:
    """One attempt to send a file. pyarrow sends in the background, and would queue up any number of bytes."""

    _running: set["_Transfer"] = set()  # noqa: RUF012

    def __init__(self, system: Any, path: str) -> None:
        self._stream = system.open_output_stream(path, compression=None)
        # A stream that is garbage is closed, and its file then appears however little it holds. So one that is not
        # finished must never be freed, not even at exit. It holds one part at most.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._stream))
        self._unconfirmed = 0
        self._running.add(self)

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PART_BYTES):
            part = view[start : start + _PART_BYTES]
            self._stream.write(part)
            self._unconfirmed += len(part)
            if self._unconfirmed >= max(_PART_BYTES, _UNCONFIRMED_BYTES // len(self._running)):
                self._stream.flush()  # waits for the parts that are on their way
                self._unconfirmed = 0

    def finish(self) -> None:
        try:
            self._stream.close()
        finally:
            if self._stream.closed:
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._stream))

    def close(self) -> None:
        self._running.discard(self)

"""Reading a remote file through outages."""

import io
import os
from typing import Any

from psgpu.system.storage.outages import StoreError, cause_of
from psgpu.system.storage.stores import Store


class Download(io.RawIOBase):
    """Each read is a request for a range of bytes. Once the file is open, every failure is a StoreError."""

    def __init__(self, store: Store, path: str, subject: object) -> None:
        self._store = store
        self._path = path
        self._subject = subject
        self._position = 0
        self._file = None
        self._file = store.patiently(subject, self._open)
        self._size: int = self._file.size()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("a position before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        try:
            size = self._store.patiently(self._subject, lambda: self._read_once(buffer))
        except OSError as error:  # it was removed, or the credentials have expired
            raise StoreError(f"{self._subject}: the store refused to read on: {cause_of(error)}") from None
        self._position += size
        return size

    def readall(self) -> bytes:
        """The inherited method would make a request for every 8 KiB."""
        parts = []
        while part := self.read(max(0, self._size - self._position)):
            parts.append(part)
        return b"".join(parts)

    def close(self) -> None:
        self._file = None
        super().close()

    def _open(self) -> Any:
        return self._store.system().open_input_file(self._path)

    def _read_once(self, buffer: Any) -> int:
        # After a failure it is opened again, as a refusal that is longer than the range cannot be told from an outage.
        file = self._file if self._file is not None else self._open()
        self._file = None
        if file.size() != self._size:
            raise StoreError(f"{self._subject}: it was replaced while it was read")
        file.seek(self._position)
        size = int(file.readinto(buffer))
        self._file = file
        return size

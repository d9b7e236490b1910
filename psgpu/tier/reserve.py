"""Room on the disk that is kept back, so that a full disk can still be shrunk and compacted."""

import os
import tempfile
from typing import BinaryIO

from psgpu.system.storage import Local, writing


class Reserve:
    """A file without a name, which the system frees when the process ends."""

    def __init__(self, root: Local) -> None:
        self._root = root
        self._file: BinaryIO | None = None
        self.size = 0

    def grow_to(self, size: int) -> None:
        """Raises JobError if there is no room, and then stays as it was."""
        if size <= self.size:
            return
        with writing(self._root):
            self._file = self._file or tempfile.TemporaryFile(dir=self._root.path)  # noqa: SIM115
            try:
                os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError:
                self._file.truncate(self.size)
                raise
        self.size = size

    def cut_to(self, size: int) -> None:
        if self._file and size < self.size:
            with writing(self._root):
                self._file.truncate(size)
            self.size = size

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self.size = 0

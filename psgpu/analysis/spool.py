"""A place to put what a reading has found and memory may not hold, so that no second reading is needed."""

import contextlib
import os
import pickle
import tempfile
import weakref
from typing import IO, Generic, TypeVar

from psgpu.errors import JobError

Item = TypeVar("Item")

_BYTES_IN_MEMORY = 64 << 20


class Spool(Generic[Item]):
    """Items in memory, and once they are many in a temporary file, which has no name and goes with this object."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)

    def put(self, item: Item) -> int:
        """Store a copy, and return the place that `get` takes."""
        place = self._file.seek(0, os.SEEK_END)
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            problem = error.strerror or error
            raise JobError(f"cannot write a temporary file: {problem}. TMPDIR chooses its directory.") from None
        return place

    def get(self, place: int) -> Item:
        self._file.seek(place)
        item: Item = pickle.load(self._file)
        return item


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing repeats a write that has failed
        file.close()

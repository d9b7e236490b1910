"""Storing the values of a dump's keys beside it, ahead of the lines that have those keys."""

import itertools
from collections.abc import Collection

from psgpu.data.seen_values import Values
from psgpu.dump.key_values import values_file_name, write_key_values
from psgpu.system.storage import Location, writing


class ValuesWriter:
    """The newest file is written anew as values come. A checkpoint closes it, and later values go to the next.

    So a file that a checkpoint lists never changes, like the part of a dump that it lists.
    """

    def __init__(self, directory: Location, finished: Collection[str]) -> None:
        """`finished` are the names in that directory which the job's checkpoint lists."""
        self._directory = directory
        self._number = next(number for number in itertools.count() if values_file_name(number) not in finished)
        self._closed_counts: dict[str, int] = {}  # of each slot's values, in the closed files
        self._counts: dict[str, int] = {}  # with those in the newest

    def lacks(self, values: Values) -> bool:
        return _counts_of(values) != self._counts

    def write(self, values: Values) -> None:
        """Each slot's values must begin with those of the last call."""
        unclosed = {
            slot: dict(itertools.islice(texts.items(), self._closed_counts.get(slot, 0), None))
            for slot, texts in values.items()
        }
        write_key_values(self._directory / values_file_name(self._number), unclosed)
        self._counts = _counts_of(values)

    def finish(self) -> dict[str, int]:
        """Close the newest file, if there is one. Returns its size by its name."""
        if self._counts == self._closed_counts:
            return {}
        file = self._directory / values_file_name(self._number)
        self._number += 1
        self._closed_counts = self._counts
        with writing(file):
            status = file.status()
        return {file.name: status.size} if status else {}


def _counts_of(values: Values) -> dict[str, int]:
    return {slot: len(texts) for slot, texts in values.items()}

"""The files of one dump."""

import itertools
import os
from pathlib import Path
from typing import Any

from psgpu.checkpoint.files import writing


def file_count(total: int, machine: int, machines: int) -> int:
    """Paddle's number of files for one machine."""
    return 1 if total <= machines else total // machines + (machine < total % machines)


class DumpFiles:
    """One worker's share of its machine's files. Workers share a file only if there are too few."""

    def __init__(self, directory: Path, name: str, count: int, worker: int, workers: int) -> None:
        self._paths = [directory / f"part-{name}-{index:05d}" for index in range(worker % count, count, workers)]
        self._turns = itertools.cycle(self._paths)
        with writing(directory):
            directory.mkdir(parents=True, exist_ok=True)
            for path in self._paths:
                path.touch()

    def write(self, lines: Any) -> None:
        """Append whole lines in one call, which the system does not interleave with another worker's."""
        path, left = next(self._turns), memoryview(lines)
        with writing(path), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            while left:
                left = left[file.write(left) :]

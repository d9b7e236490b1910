"""The files of one dump."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from psgpu.errors import warn
from psgpu.system.shell import filtered
from psgpu.system.storage import Local, Location, writing

Sink = Callable[[Location], contextlib.AbstractContextManager[Callable[[Any], Any]]]


def file_count(total: int, machine: int, machines: int) -> int:
    """Paddle's number of files for one machine."""
    return 1 if total <= machines else total // machines + (machine < total % machines)


class AppendedFiles:
    """One worker's share of its machine's text files. Workers share a file only if there are too few."""

    def __init__(self, directory: Local, name: str, count: int, worker: int, workers: int) -> None:
        self._paths = [directory / f"part-{name}-{index:05d}" for index in range(worker % count, count, workers)]
        self._turns = itertools.cycle(self._paths)
        with writing(directory):
            directory.make_directory()
            for path in self._paths:
                os.close(os.open(path.path, os.O_WRONLY | os.O_CREAT, 0o666))

    def write(self, lines: Any) -> None:
        """Append whole lines in one call, which the system does not interleave with another worker's."""
        path, left = next(self._turns), memoryview(lines)
        with writing(path), open(os.open(path.path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            while left:
                left = left[file.write(left) :]

    def finish(self) -> dict[str, int]:
        """Make what has been written durable. Returns each file's size by name."""
        with writing(self._paths[0].parent):
            self._paths[0].parent.sync()
            return {path.name: path.sync() for path in self._paths}

    def go_on(self, finished: Mapping[str, int]) -> None:
        """`finished` names all workers' files in the directory."""


class WholeFiles:
    """Files that cannot be appended to once they are closed. After each checkpoint the numbering goes on."""

    def __init__(
        self, directory: Location, name: str, count: int, worker: int, workers: int, sink: Sink, suffix: str
    ) -> None:
        self._directory, self._prefix, self._suffix, self._sink = directory, f"part-{name}-", suffix, sink
        self._turns, self._first = itertools.cycle(range(worker, max(count, workers), workers)), 0
        self._open: dict[Location, Callable[[Any], Any]] = {}
        self._stack = contextlib.ExitStack()
        with writing(directory):
            directory.make_directory()

    def write(self, data: Any) -> None:
        path = self._directory / f"{self._prefix}{self._first + next(self._turns):05d}{self._suffix}"
        with writing(path):
            if path not in self._open:
                self._open[path] = self._stack.enter_context(self._sink(path))
            try:
                self._open[path](data)
            except BrokenPipeError:
                self._stack.close()  # the converter's own error says more
                raise

    def finish(self) -> dict[str, int]:
        paths, self._open = list(self._open), {}
        with writing(self._directory):
            self._stack.close()
            return {path.name: status.size for path in paths if (status := path.status())}

    def go_on(self, finished: Mapping[str, int]) -> None:
        numbers = (re.match(rf"{re.escape(self._prefix)}(\d+)", name) for name in finished)
        self._first = max((int(number[1]) + 1 for number in numbers if number), default=0)


@contextlib.contextmanager
def text_sink(converter: str | None, path: Location) -> Iterator[Callable[[Any], Any]]:
    with path.create() as file:
        if not converter:
            yield file.write
            return
        with (
            filtered(converter, str(path), lambda process: shutil.copyfileobj(process.stdout, file)) as process,
            process.stdin,
        ):
            yield process.stdin.write


@contextlib.contextmanager
def parquet_sink(path: Location) -> Iterator[Callable[[Any], Any]]:
    import pyarrow.parquet

    with path.create() as file, contextlib.ExitStack() as stack:
        writers: list[Any] = []

        def write(table: Any) -> None:
            if not writers:
                schema = table.schema.with_metadata({"psgpu-dump": "1"})
                writers.append(stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False)))
            writers[0].write(table)

        yield write


def cut_back(root: Location, finished: Mapping[str, int]) -> None:
    """Drop all that a checkpoint does not list."""
    with writing(root):
        present = root.files()
        for name, size in present.items():
            if name not in finished:
                (root / name).remove()
            elif size > finished[name]:
                os.truncate((root / name).path, finished[name])
    lost = [name for name, size in finished.items() if present.get(name, 0) < size]
    if lost:
        warn(
            f"{root / lost[0]} and {len(lost) - 1} other dump files have lost lines, which resuming does not bring back"
        )

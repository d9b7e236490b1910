"""The files that one worker writes for a dump, named part-NAME-00000 and so on, as Paddle names them.

`AppendedFiles` and `WholeFiles` have the same methods. Each is worker number `worker`'s share of the `count` files of
a machine with `workers` workers, and writes to its files in turn.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from psgpu.errors import warn
from psgpu.system.shell import filtered
from psgpu.system.storage import Local, Location, writing

Write = Callable[[Any], Any]  # takes bytes for a text file, and a record batch for Parquet
Sink = Callable[[Location], contextlib.AbstractContextManager[Write]]  # creates a file, and closes it on exit


def file_count(total: int, machine: int, machines: int) -> int:
    """One machine's number of files, as in Paddle: an even share of the total, and at least one."""
    if total <= machines:
        return 1
    share, rest = divmod(total, machines)
    return share + 1 if machine < rest else share


class AppendedFiles:
    """Local text files. Workers share a file only if there are fewer files than workers."""

    def __init__(self, directory: Local, name: str, count: int, worker: int, workers: int) -> None:
        self._directory = directory
        self._paths = [directory / f"part-{name}-{index:05d}" for index in range(worker % count, count, workers)]
        self._turns = itertools.cycle(self._paths)
        with writing(directory):
            directory.make_directory()
            for path in self._paths:
                os.close(os.open(path.path, os.O_WRONLY | os.O_CREAT, 0o666))

    def write(self, lines: Any) -> None:
        """Append whole lines in one call, which the system does not interleave with another worker's."""
        path = next(self._turns)
        unwritten = memoryview(lines)
        # Mode "ab" would create the file again if it has been removed meanwhile.
        with writing(path), open(os.open(path.path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            while unwritten:
                written = file.write(unwritten)
                unwritten = unwritten[written:]

    def finish(self) -> dict[str, int]:
        """Make what has been written durable. Returns each file's size by name."""
        with writing(self._directory):
            self._directory.sync()
            return {path.name: path.sync() for path in self._paths}

    def continue_after(self, finished: Mapping[str, int]) -> None:
        """After a checkpoint the same files are appended to, so there is nothing to do."""


class WholeFiles:
    """Files that appear when they are closed, and cannot be appended to. A checkpoint closes them; new ones follow."""

    def __init__(
        self, directory: Location, name: str, count: int, worker: int, workers: int, sink: Sink, suffix: str
    ) -> None:
        self._directory = directory
        self._prefix = f"part-{name}-"
        self._suffix = suffix
        self._sink = sink
        self._first_number = 0
        self._turns = itertools.cycle(range(worker, max(count, workers), workers))  # workers cannot share a file
        self._open: dict[Location, Write] = {}
        self._stack = contextlib.ExitStack()
        with writing(directory):
            directory.make_directory()

    def write(self, data: Any) -> None:
        number = self._first_number + next(self._turns)
        path = self._directory / f"{self._prefix}{number:05d}{self._suffix}"
        with writing(path), self._stack:  # an error drops all open files
            if path not in self._open:
                self._open[path] = self._stack.enter_context(self._sink(path))
            self._open[path](data)
            still_open = self._stack.pop_all()
        self._stack = still_open

    def finish(self) -> dict[str, int]:
        """Close the open files. Returns each one's size by name."""
        paths = list(self._open)
        self._open = {}
        with writing(self._directory):
            self._stack.close()
            statuses = {path.name: path.status() for path in paths}
        return {name: status.size for name, status in statuses.items() if status}

    def continue_after(self, finished: Mapping[str, int]) -> None:
        """Number the next files after the finished ones, which are those of all workers in the directory."""
        matches = (re.match(rf"{re.escape(self._prefix)}(\d+)", name) for name in finished)
        self._first_number = max((int(match[1]) + 1 for match in matches if match), default=0)


@contextlib.contextmanager
def text_sink(converter: str | None, timeout: float, path: Location) -> Iterator[Write]:
    """Write text to a new file, through the converter's shell command if there is one."""
    with path.create_whole() as file:
        if not converter:
            yield file.write
            return
        broken_pipe = None
        with filtered(file, converter, str(path), timeout) as write:
            try:
                yield write
            except BrokenPipeError as error:
                broken_pipe = error  # first, `filtered` raises the converter's own error, which says more
        if broken_pipe:
            raise broken_pipe


@contextlib.contextmanager
def parquet_sink(path: Location) -> Iterator[Write]:
    """Write record batches to a new file, whose schema is that of the first."""
    import pyarrow.parquet

    with path.create_whole() as file, contextlib.ExitStack() as stack:
        writer: Any = None

        def write(batch: Any) -> None:
            nonlocal writer
            if writer is None:
                schema = batch.schema.with_metadata({"psgpu-dump": "1"})
                writer = stack.enter_context(
                    pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True)
                )
            writer.write(batch)

        yield write


def truncate_to_checkpoint(root: Location, finished: Mapping[str, int]) -> None:
    """Drop the files and lines that were written after a checkpoint, which has the `finished` sizes by path."""
    with writing(root):
        present = root.files()
        for name in present:
            if name not in finished:
                (root / name).remove()
                continue
            if isinstance(root, Local):
                with (root / name).open() as file:  # only to open it makes NFS forget a size that it has cached
                    present[name] = file.seek(0, os.SEEK_END)
            if present[name] > finished[name]:
                os.truncate((root / name).path, finished[name])
    lost = [name for name, size in finished.items() if present.get(name, 0) < size]
    if lost:
        warn(
            f"{root / lost[0]} and {len(lost) - 1} other dump files have lost lines, which resuming does not bring back"
        )

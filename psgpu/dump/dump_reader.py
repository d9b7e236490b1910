"""Reading dumps, psgpu's and Paddle's, a block at a time."""

import os
from collections import deque
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from psgpu.data.file_watch import FileWatch
from psgpu.data.paths import DataFile, find_files
from psgpu.data.text_blocks import BadLine, Text, read_blocks
from psgpu.dump.block_parser import has_content, parse_block
from psgpu.dump.dump_block import DumpBlock
from psgpu.dump.key_values import read_key_values
from psgpu.dump.output_directory import MARKS
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError, listing, nearest, warn
from psgpu.system.machine import cpu_allowance

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MOST_THREADS = 8


class Dump:
    """The files of a dump, which can be read any number of times. `names` are the fields of a dump of values only."""

    def __init__(self, paths: Paths, names: Sequence[str] = ()) -> None:
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        listed = [os.fspath(path) for path in paths]
        self.name = " ".join(listed)
        self.files = find_files(listed)
        self.fields: dict[str, None] = {}  # the names seen so far, as an ordered set
        self.compared_with: Dump | None = None  # it may know values that this one lacks
        self._paths = listed
        self._value_names = names
        self._warned_paths: set[str] = set()
        self._watch = FileWatch()

        if any(os.path.basename(file.name) in MARKS for file in self.files):
            raise InputError(f"{self.name} is a job's output directory. Its dumps are in dump/train and dump/eval.")
        folders = dict.fromkeys(os.path.dirname(file.name) or "." for file in self.files)
        if len(folders) > 1:
            warn(f"{self.name}: reading several directories as one dump: {listing(folders, 12)}")

    def values_of(self, field: str, keys: Sequence[int]) -> list[str | None]:
        """The data's value of each of a hashed field's keys, as far as a job has stored it."""
        values = self._key_values.get(field, {})
        if self.compared_with and any(key not in values for key in keys):
            others = self.compared_with._key_values_for_others.get(field, {})
            if any(key in others for key in keys if key != 0):  # or else this field may hold plain numbers
                values = others | values
        return [values.get(key) for key in keys]

    @cached_property
    def first_fields(self) -> Sequence[str]:
        """The names of the first instances' fields."""
        return next((block.names for block in self.blocks(()) if len(block.lines)), ())

    @cached_property
    def _key_values(self) -> dict[str, dict[int, str]]:
        return read_key_values(self._paths)

    @cached_property
    def _key_values_for_others(self) -> dict[str, dict[int, str]]:
        return read_key_values(self._paths, for_another_job=True)

    def blocks(self, wanted: Container[str] | None = None) -> Iterator[DumpBlock]:
        """All instances in order, with line numbers that count from their file's start. `wanted` is `parse_block`'s."""
        threads = min(_MOST_THREADS, cpu_allowance())
        current_file = None
        lines_before = 0
        with ThreadPoolExecutor(threads, "dump") as pool:
            for file, future in self._parse_ahead(wanted, pool, blocks_ahead=2 * threads):
                if file is not current_file:
                    current_file = file
                    lines_before = 0
                try:
                    block = future.result()
                except BadLine as bad:
                    raise bad.at(file, lines_before) from None
                block.path = file.path
                block.lines = block.lines + lines_before
                lines_before += block.line_count
                self.fields |= dict.fromkeys(block.names)
                yield block

    def missing_field_error(self, name: str, block: DumpBlock, row: int = 0) -> InputError:
        suggestion = nearest(name, set(self.fields) - {name})
        fields = listing(self.fields) or "none; a dump of values only needs --names"
        return InputError(visible(f'{block.path}:{block.lines[row]}: no field "{name}".{suggestion} Fields: {fields}'))

    def _parse_ahead(
        self, wanted: Container[str] | None, pool: ThreadPoolExecutor, blocks_ahead: int
    ) -> Iterator[tuple[DataFile, Future[DumpBlock]]]:
        """Each block in order, while the pool works on those that follow it."""
        pending: deque[tuple[DataFile, Future[DumpBlock]]] = deque()
        for file in self.files:
            self._watch.check(file)
            submit = self._submit_table if file.container else self._submit_text
            for future in submit(file, wanted, pool):
                pending.append((file, future))
                if len(pending) > blocks_ahead:
                    yield pending.popleft()
        while pending:
            yield pending.popleft()

    def _submit_table(
        self, file: DataFile, wanted: Container[str] | None, pool: ThreadPoolExecutor
    ) -> Iterator[Future[DumpBlock]]:
        from psgpu.data.formats.tables.binary_tables import read_binary  # pyarrow is slow to import
        from psgpu.dump.arrow_tables import from_arrow

        for rows in read_binary(file, None, None):
            yield pool.submit(from_arrow, rows.table, wanted)

    def _submit_text(
        self, file: DataFile, wanted: Container[str] | None, pool: ThreadPoolExecutor
    ) -> Iterator[Future[DumpBlock]]:
        # The last block is what follows the file's last newline, and is not parsed. So each block waits for the next.
        previous = np.empty(0, np.uint8)
        content = False if self._value_names else None  # None until a block has an instance

        def submit(text: Text) -> Future[DumpBlock]:
            nonlocal content
            if content is None:
                content = has_content(text)
            return pool.submit(parse_block, text, bool(content), wanted, self._value_names)

        try:
            for text in read_blocks(file, 0, None):
                if len(previous):
                    yield submit(previous)
                previous = text
        except BadLine as bad:
            if len(previous):
                yield submit(previous)
            yield _failed(bad)
            return
        if previous.tobytes().strip() and file.path not in self._warned_paths:
            self._warned_paths.add(file.path)
            warn(f"{file.path}: its last line has no end, as if its writer had been killed, and is left out")


def share_values(a: Dump, b: Dump) -> None:
    """Let each of two runs' dumps name its keys by the other's values too."""
    a.compared_with = b
    b.compared_with = a


def _failed(bad: BadLine) -> Future[DumpBlock]:
    """The error waits for its turn among the blocks, when the number of lines before it is known."""
    future: Future[DumpBlock] = Future()
    future.set_exception(bad)
    return future


def read_dump(path: Paths, names: Sequence[str] = ()) -> Any:
    """An Arrow table with `ins_id`, `content` if the dump has any, and a column for each field.

    A field is uint64 if all its values are whole, else float64; and a list unless it always has one value.
    `names` are the fields of a dump that has values only.
    """
    import pyarrow

    from psgpu.dump.arrow_tables import schema_of, to_arrow

    blocks = list(Dump(path, names).blocks())
    schema = schema_of(blocks)
    return pyarrow.Table.from_batches([to_arrow(block, schema) for block in blocks], schema)

"""Reading dumps, psgpu's and Paddle's, a block at a time."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from psgpu.data.paths import DataFile, find_files
from psgpu.data.text_blocks import BadLine, read_blocks
from psgpu.dump.block_parser import Block, has_content, parse_block
from psgpu.errors import InputError, listing, nearest, warn
from psgpu.system.machine import cpu_allowance

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Dump:
    """It can be read again and again. `names` are the fields of a dump that has values only."""

    def __init__(self, paths: Paths, names: Sequence[str] = ()) -> None:
        listed = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self.name, self.files, self._plain = " ".join(listed), find_files(listed), names
        self.fields: dict[str, None] = {}  # those seen so far, in order
        self._cut: set[str] = set()
        folders = list(dict.fromkeys(os.path.dirname(file.name) for file in self.files))
        if any(os.path.basename(file.name) == "job.id" for file in self.files):
            raise InputError(f"{self.name} is a job's output directory. Its dumps are in dump/train and dump/eval.")
        if len(folders) > 1:
            warn(f"{self.name}: reading several directories as one dump: {listing([f or '.' for f in folders], 12)}")

    def blocks(self, wanted: Collection[str] | None = None) -> Iterator[Block]:
        """With all instances in order, and the wanted fields. See `parse_block`."""
        threads, lines, last = min(8, cpu_allowance()), 0, None
        with ThreadPoolExecutor(threads, "dump") as pool:
            ahead: deque[tuple[DataFile, Future[Block]]] = deque()
            jobs = ((file, future) for file in self.files for future in self._parse(file, wanted, pool))
            while True:
                while len(ahead) <= 2 * threads and (job := next(jobs, None)):
                    ahead.append(job)
                if not ahead:
                    return
                file, future = ahead.popleft()
                lines, last = lines if file is last else 0, file
                try:
                    block = future.result()
                except BadLine as bad:
                    raise bad.at(file, lines) from None
                block.lines, block.path, lines = block.lines + lines, file.path, lines + block.line_count
                self.fields |= dict.fromkeys(block.names)
                yield block

    def no_field(self, name: str, block: Block | None = None, row: int = 0) -> InputError:
        place = f"{block.path}:{block.lines[row]}" if block else self.name
        return InputError(
            f'{place}: no field "{name}".{nearest(name, set(self.fields) - {name})} Fields: '
            f"{listing(self.fields) or 'none; a dump of values only needs --names'}"
        )

    def _parse(
        self, file: DataFile, wanted: Collection[str] | None, pool: ThreadPoolExecutor
    ) -> Iterator[Future[Block]]:
        if file.container:
            from psgpu.data.formats.tabular import read_binary  # pyarrow is slow to import
            from psgpu.dump.arrow_tables import from_arrow

            yield from (pool.submit(from_arrow, rows.table, wanted) for rows in read_binary(file, None, None))
            return
        content, held = False if self._plain else None, np.empty(0, np.uint8)
        try:
            for text in read_blocks(file, 0, None):  # the last one is what follows the last newline
                if len(held):
                    content = has_content(held) if content is None else content
                    yield pool.submit(parse_block, held, bool(content), wanted, self._plain)
                held = text
        except BadLine as bad:
            failed: Future[Block] = Future()
            failed.set_exception(bad)
            yield failed
        if held.tobytes().strip() and file.path not in self._cut:
            self._cut.add(file.path)
            warn(f"{file.path}: its last line has no end, as if its writer had been killed, and is left out")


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

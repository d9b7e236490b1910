"""Paddle's saved sparse tables: a directory for each, and a line of text for each key."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psgpu.checkpoint.contents import rows_of, write_checkpoint
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.paddle.paddle_columns import field_order, field_views
from psgpu.checkpoint.paddle.paddle_reader import PaddleTableReader
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.paddle.table_parameter import RULES_NOT_IN_PADDLE
from psgpu.config.table_config import TableConfig
from psgpu.data.arrow_arrays import from_strings, to_array
from psgpu.data.paths import find_files
from psgpu.errors import InputError, warn
from psgpu.system.storage import Location, reading, writing
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.sharding import table_seed

_OPEN_FILES = 250  # the most at once; the table is read once for each group of that many files


def check_exportable(checkpoint: Checkpoint) -> None:
    """Raise if Paddle cannot hold one of the tables."""
    if problem := _what_paddle_lacks(checkpoint.descriptor()):
        raise InputError(f"{checkpoint.directory}: {problem}. --to parquet writes the weights of any table.")


def _what_paddle_lacks(descriptor: Descriptor) -> str | None:
    for table in descriptor.tables:
        for part, rule in (("embed_w", table.embed), ("embedx", table.embedx)):
            if rule and rule.name in RULES_NOT_IN_PADDLE:
                return f"table {table.id} has the rule {rule.name} for {part}, which Paddle's tables do not have"
    return None


def export_tables(checkpoint: Checkpoint, directory: Location) -> None:
    """Write the tables as Paddle saves them, with as many digits as it takes to read the numbers back exactly."""
    check_exportable(checkpoint)
    for table in checkpoint.descriptor().tables:
        folder = directory / f"{table.id:03d}"
        parts = range(_part_count(table))
        with writing(folder):
            folder.make_directory()
            for first in parts[::_OPEN_FILES]:
                _export_parts(checkpoint, table, folder, parts[first : first + _OPEN_FILES])


def _part_count(table: TableConfig) -> int:
    """The number of a table's files. Paddle looks for a key in the file of its remainder by this."""
    return max(1, table.shard_num)


def _export_parts(checkpoint: Checkpoint, table: TableConfig, folder: Location, parts: range) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / f"part-000-{part:05d}").create()) for part in parts]
        for batch in rows_of(checkpoint, table):
            part_of_row = (batch.keys % np.uint64(_part_count(table))).astype(np.int64)
            # Sorted by part, the rows give one text in which each file's lines lie together.
            places = np.flatnonzero((part_of_row >= parts.start) & (part_of_row < parts.stop))
            places = places[np.argsort(part_of_row[places], kind="stable")]
            lines = from_strings(_to_lines(table, batch.take(places)))
            first_lines = np.searchsorted(part_of_row[places], np.arange(parts.start, parts.stop + 1))
            bounds = lines.offsets[first_lines]
            for file, start, stop in zip(files, bounds[:-1], bounds[1:], strict=True):
                file.write(lines.data[start:stop].data)


def _to_lines(table: TableConfig, batch: StoredRows) -> pa.Array:
    """Format each row as a line, with its newline."""
    layout = Layout.of(table)
    views = field_views(layout, batch)
    order = field_order(table)

    def extended(lines: pa.Array, fields: list[str]) -> pa.Array:
        columns = [to_array(column).cast(pa.string()) for name in fields for column in views[name].T]
        return pc.binary_join_element_wise(lines, *columns, " ")  # the last argument is the separator

    lines = extended(to_array(batch.keys).cast(pa.string()), order.always)
    if order.with_embedx and layout.embedx_dim:
        has_embedx = pc.not_equal(to_array(batch.rows[:, layout.has_embedx]), 0)
        lines = pc.if_else(has_embedx, extended(lines, order.with_embedx), lines)
    before_newline = "" if table.embed else " "  # the lines of a table of plain vectors end in a space
    return pc.binary_join_element_wise(lines, "\n", before_newline)


def import_tables(source: Location, descriptor: Descriptor, output: Location, skip_other_widths: bool) -> Checkpoint:
    """Make a checkpoint of a saved model. With one table, `source` may also be that table's directory or files."""
    if problem := _what_paddle_lacks(descriptor):
        raise InputError(f"--fleet-desc: {problem}. Give the descriptor with which {source} was saved.")
    with reading(source):
        folders = {
            int(name): source / name
            for name in source.names()
            if name.isdecimal() and (source / name).kind == "directory"
        }
    if not folders and len(descriptor.tables) == 1:
        folders = {descriptor.tables[0].id: source}
    rows = {}
    for table in descriptor.tables:
        if table.id not in folders:
            raise InputError(f"{source} has no directory {table.id:03d} for the descriptor's sparse table {table.id}")
        folder = folders[table.id]
        files = find_files([str(folder)])
        with reading(folder):
            is_directory = folder.kind == "directory"
        rows[table.id] = PaddleTableReader(table, skip_other_widths).read(files, are_all=is_directory)
    seeds = {table.id: table_seed(0, table.id) for table in descriptor.tables}
    imported = write_checkpoint(output, descriptor, seeds=seeds, rows=rows)
    skipped = [str(folder) for table_id, folder in folders.items() if table_id not in rows]
    if skipped:
        warn(f"skipped, as they are dense tables or not in the descriptor: {', '.join(skipped)}")
    return imported

"""Paddle's saved sparse tables: a directory for each, and a line of text for each key."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from psgpu.checkpoint.contents import rows_of, write_checkpoint
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.data.arrow_arrays import from_strings, to_array, to_numbers
from psgpu.data.paths import DataFile, find_files
from psgpu.data.text_blocks import BadLine, Text, read_blocks
from psgpu.errors import InputError, warn
from psgpu.native.key_index import KeyIndex
from psgpu.system.storage import Location, reading, writing
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.sharding import table_seed
from psgpu.table.store.memory_table import Table

_OPEN_FILES = 250
_HEAD = "unseen_days delta_score show click embed_w embed_state"


def _order(table: TableConfig) -> tuple[list[str], list[str]]:
    """The columns after the key that every line has, and those that a line with embedx adds."""
    if not table.embed:
        return ["embedx"], []
    if table.accessor in ("CtrCommonAccessor", "SparseAccessor") or "Unit" in table.accessor:
        return ["slot", *_HEAD.split()], ["embedx", "embedx_state"]
    extra = ["slot", "mf_dim"] if "Dymf" in table.accessor else [] if "FeatureValue" in table.accessor else ["slot"]
    return [*_HEAD.split(), *extra], ["embedx_state", "embedx"]


def _views(layout: Layout, batch: StoredRows) -> dict[str, NDArray[Any]]:
    rows, counts = batch.rows, layout.counts(batch.rows)
    return {
        "slot": rows[:, layout.slot, None],
        "delta_score": batch.history[:, :1],
        "unseen_days": batch.history[:, 1:],
        "show": counts[:, :1],
        "click": counts[:, 1:],
        "embed_w": rows[:, layout.weights : layout.embedx],
        "embed_state": rows[:, layout.embed_state : layout.embedx_state],
        "embedx": rows[:, layout.embedx : layout.embed_state],
        "embedx_state": rows[:, layout.embedx_state : layout.end],
        "mf_dim": np.full((len(rows), 1), layout.embedx_dim, np.float32),
    }


def export_tables(checkpoint: Checkpoint, directory: Location) -> None:
    """Numbers have as many digits as it takes to read them back exactly."""
    for table in checkpoint.descriptor().tables:
        folder, count = directory / f"{table.id:03d}", max(1, table.shard_num)
        with writing(folder):
            folder.make_directory()
            for first in range(0, count, _OPEN_FILES):
                with contextlib.ExitStack() as stack:
                    shards = range(first, min(count, first + _OPEN_FILES))
                    files = [stack.enter_context((folder / f"part-000-{shard:05d}").create()) for shard in shards]
                    for batch in rows_of(checkpoint, table):
                        homes = (batch.keys % np.uint64(count)).astype(np.int64)
                        own = np.flatnonzero((homes >= first) & (homes < shards.stop))
                        own = own[np.argsort(homes[own], kind="stable")]
                        lines = from_strings(_lines(table, batch.take(own)))
                        cuts = lines.offsets[np.searchsorted(homes[own], np.arange(first, shards.stop + 1))]
                        for file, start, stop in zip(files, cuts[:-1], cuts[1:], strict=True):
                            file.write(lines.data[start:stop].data)


def _lines(table: TableConfig, batch: StoredRows) -> pa.Array:
    layout = Layout.of(table)
    views, (head, tail) = _views(layout, batch), _order(table)

    def texts(names: list[str]) -> list[pa.Array]:
        return [to_array(column).cast(pa.string()) for name in names for column in views[name].T]

    line = pc.binary_join_element_wise(to_array(batch.keys).cast(pa.string()), *texts(head), " ")
    if tail and layout.embedx_dim:
        has_embedx = pc.not_equal(to_array(batch.rows[:, layout.has_embedx]), 0)
        line = pc.if_else(has_embedx, pc.binary_join_element_wise(line, *texts(tail), " "), line)
    return pc.binary_join_element_wise(line, "\n", "" if tail else " ")


def import_tables(source: Location, descriptor: Descriptor, output: Location, skip_other_widths: bool) -> Checkpoint:
    """`source` is a saved model, or the directory or files of its one table."""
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
        rows[table.id] = _Importer(table, skip_other_widths).read(find_files([str(folders.pop(table.id))]))
    seeds = {table.id: table_seed(0, table.id) for table in descriptor.tables}
    imported = write_checkpoint(output, descriptor, seeds, rows, {})
    if folders:
        warn(f"skipped, as they are dense tables or not in the descriptor: {', '.join(map(str, folders.values()))}")
    return imported


class _Importer:
    def __init__(self, table: TableConfig, skip_other_widths: bool) -> None:
        self._table, self._fresh, self._seen = table, Table(table, 0), KeyIndex()
        self._skip, self._skipped, (head, tail) = skip_other_widths, 0, _order(table)
        forms = [head, head + (tail or ["embedx_state"])]
        if table.accessor == "CtrDoubleAccessor":  # older lines lack the slot
            forms = [*([name for name in form if name != "slot"] for form in forms), *forms]
        widths = {
            name: view.shape[1]
            for name, view in _views(self._fresh.layout, StoredRows.empty(self._fresh.layout)).items()
        }
        self._forms = {1 + sum(widths[name] for name in form): form for form in forms}
        self._short = 1 + sum(widths[name] for name in head)

    def read(self, files: list[DataFile]) -> Iterator[StoredRows]:
        for file in files:
            lines = 0
            try:
                for text in read_blocks(file, 0, None):
                    if not text.all():
                        raise BadLine(1, "not text")
                    batch, count = self._parse(text)
                    lines += count
                    yield batch
            except BadLine as bad:
                if re.search("not (UTF-8 )?text", str(bad)):
                    raise InputError(
                        f"{file.path} is binary, as SSDSparseTable saves in modes 0 to 3. Save it as text, "
                        "in modes 4 to 7."
                    ) from None
                raise bad.at(file, lines) from None
        if self._skipped:
            warn(f"table {self._table.id}: skipped {self._skipped:,} rows whose mf_dim is not {self._table.embedx_dim}")

    def _parse(self, text: Text) -> tuple[StoredRows, int]:
        lines = text.tobytes().decode(errors="replace").split("\n")[:-1]
        numbers = np.flatnonzero([bool(line.strip()) for line in lines]) + 1
        split = pc.ascii_split_whitespace(pa.array([lines[number - 1].strip() for number in numbers], pa.string()))
        starts, tokens = to_numbers(split.offsets, np.int32)[: len(split) + 1].astype(np.int64), split.flatten()
        starts, lengths = starts[:-1], np.diff(starts)
        try:
            keys = to_numbers(tokens.take(to_array(starts)).cast(pa.uint64()), np.uint64)
            values = to_numbers(tokens.cast(pa.float64()), np.float64)
            if not (np.abs(values) < 3.4028235e38).all():
                raise ValueError
        except ValueError:
            raise _first_unreadable(lines) from None

        kept = self._of_own_width(keys, values, starts, lengths, numbers)
        keys, starts, lengths, numbers = keys[kept], starts[kept], lengths[kept], numbers[kept]
        before = len(self._seen)
        for i in np.flatnonzero(self._seen.insert(keys) != before + np.arange(len(keys)))[:1]:
            raise BadLine(numbers[i], f"key {keys[i]} comes twice")
        layout, batch = (
            self._fresh.layout,
            StoredRows(keys, self._fresh.read(keys), np.zeros((len(keys), 2), np.float32)),
        )
        views = _views(layout, batch)
        for length in np.unique(lengths).tolist():
            rows, place = np.flatnonzero(lengths == length), 1
            if length not in self._forms:
                wanted = " or ".join(map(str, sorted(self._forms)))
                raise BadLine(
                    numbers[rows[0]],
                    f"the line has {length} columns; {self._table.accessor} with these rules has {wanted}",
                )
            for name in self._forms[length]:
                views[name][rows] = values[starts[rows, None] + place + np.arange(views[name].shape[1])]
                place += views[name].shape[1]
            batch.rows[rows, layout.has_embedx] = "embedx" in self._forms[length] and layout.embedx_dim > 0
        return batch, len(lines)

    def _of_own_width(self, keys: Any, values: Any, starts: Any, lengths: Any, numbers: Any) -> NDArray[np.int64]:
        other = np.zeros(len(keys), bool)
        if "Dymf" in self._table.accessor:
            widths = values[np.minimum(starts + self._short - 1, len(values) - 1)]
            other = (lengths > self._short) & (widths != self._table.embedx_dim)
            for i in np.flatnonzero(other)[: not self._skip]:
                raise BadLine(
                    numbers[i],
                    f"key {keys[i]} has mf_dim {widths[i]:g}, and the table's embedx_dim is {self._table.embedx_dim}. "
                    "A table has one width; --skip-other-widths leaves such rows out.",
                )
            self._skipped += int(other.sum())
        return np.flatnonzero(~other)


def _first_unreadable(lines: list[str]) -> BadLine:
    for number, line in enumerate(lines, 1):
        for i, token in enumerate(line.split()):
            form = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?" if i else r"\d+"
            if not re.fullmatch(form, token, re.ASCII) or (
                abs(float(token)) >= 3.4028235e38 if i else int(token) >> 64
            ):
                return BadLine(number, f"{token[:40]!r} is not {'a finite float32' if i else 'a 64-bit key'}")
    return BadLine(1, "this is not a saved table")

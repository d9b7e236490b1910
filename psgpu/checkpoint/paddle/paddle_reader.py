"""The reader of the text files of one of Paddle's saved sparse tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from psgpu.checkpoint.paddle.paddle_columns import field_order, field_views
from psgpu.checkpoint.paddle.paddle_parts import SavedParts, shard_of_file
from psgpu.config.table_config import TableConfig
from psgpu.data.arrow_arrays import to_array, to_numbers
from psgpu.data.file_watch import FileWatch
from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import BadLine, NotText, Text, read_blocks
from psgpu.errors import InputError, counted, warn
from psgpu.native.key_index import KeyIndex
from psgpu.system.storage import locate
from psgpu.table.layout import Keys, Layout, StoredRows
from psgpu.table.sparse_table import Table

_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # half a step above the largest float32: from here on, a number rounds to Inf
_MARK_BYTES = 2  # of a compressed file: with these, any cut is noticed
_TOKEN = re.compile(r"\S+", re.ASCII)  # as Arrow splits a line
_KEY = re.compile(r"0*(?P<digits>\d{1,20})", re.ASCII)  # int() refuses thousands of digits
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class _Lines:
    """Lines of a block as numbers. Line i has the columns `values[starts[i] : starts[i] + lengths[i]]`."""

    line_numbers: NDArray[np.int64]  # in the block, from 1
    keys: Keys  # the first column, which `values` holds only rounded
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    values: NDArray[np.float64]

    def take(self, places: NDArray[np.int64]) -> "_Lines":
        return _Lines(
            line_numbers=self.line_numbers[places],
            keys=self.keys[places],
            starts=self.starts[places],
            lengths=self.lengths[places],
            values=self.values,
        )


class PaddleTableReader:
    """Reads one table. A line's length tells which fields it has, and the others keep their initial value."""

    def __init__(self, table: TableConfig, skip_other_widths: bool) -> None:
        self._table = table
        self._layout = Layout.of(table)
        self._empty_table = Table(table, seed=0)  # gives the initial rows
        self._seen_keys = KeyIndex()
        self._skip_other_widths = skip_other_widths
        self._skipped = 0
        self._fields_by_length = {self._line_length(fields): fields for fields in _line_forms(table)}
        self._length_without_embedx = self._line_length(field_order(table).always)
        self._never_negative = _never_negative(table)
        self._odd_clicks = 0  # rows
        self._watch = FileWatch()

    def read(self, files: list[DataFile], are_all: bool = False) -> Iterator[StoredRows]:
        """Yield the rows in batches. A fault raises an InputError that names the file and the line.

        If the files `are_all` of a directory, a missing one is a fault too. Otherwise the user may have left it out.
        """
        parts = SavedParts(files)
        self._report_missing(parts.gap(), files, are_all)
        for file in files:
            for batch in self._read_file(file):
                parts.note_keys(file, batch.keys)
                yield batch
        self._report_missing(parts.lost_end(self._table.shard_num), files, are_all)
        if not len(self._seen_keys):
            warn(f"table {self._table.id} has no rows")
        if self._odd_clicks:
            warn(
                f"table {self._table.id}: clicks are below 0 or above the shows in {counted(self._odd_clicks, 'row')}. "
                f"Was it saved by {self._table.accessor}?"
            )
        if self._skipped:
            rows = counted(self._skipped, "row")
            warn(f"table {self._table.id}: skipped {rows} whose mf_dim is not {self._table.embedx_dim}")

    def _report_missing(self, problem: str | None, files: list[DataFile], are_all: bool) -> None:
        if problem is None:
            return
        message = f"{locate(files[0].path).parent}: table {self._table.id} is not whole: {problem}"
        if others := [file.name for file in files if shard_of_file(file) is None]:
            message += f". {others[0]} has not one of Paddle's names, and counts for no shard"
        if are_all:
            raise InputError(
                f"{message}. Paddle writes one for each shard, even if it is empty. "
                "To do without them, create empty ones without .gz, or give a single table's files as a glob in quotes."
            )
        warn(message)

    def _parse(self, text: Text) -> tuple[StoredRows, int]:
        """Return the rows of a block of whole lines, and its number of lines. A fault raises BadLine."""
        if not text.all():
            raise NotText(1, "not text")
        texts = text.tobytes().decode(errors="replace").split("\n")[:-1]
        lines = _to_numbers(texts)
        if "Dymf" in self._table.accessor:
            lines = self._of_own_width(lines)
        self._check_new_keys(lines)
        batch = self._to_rows(lines)
        self._check_values(batch, lines)
        return batch, len(texts)

    def _read_file(self, file: DataFile) -> Iterator[StoredRows]:
        if file.path.endswith((".gz", ".zst")) and file.size < _MARK_BYTES:
            raise InputError(f"{file.path}: the compressed data is truncated: the file has {file.size} bytes")
        lines_before = 0
        last_block_has_row = False
        try:
            for text in read_blocks(file, 0, None):
                batch, line_count = self._parse(text)
                lines_before += line_count
                last_block_has_row = line_count == 1 and bool(text.tobytes().strip())
                yield batch
        except NotText:
            raise InputError(
                f"{file.path} is binary, as SSDSparseTable saves in modes 0 to 3. Save it as text, in modes 4 to 7."
            ) from None
        except BadLine as bad:
            raise bad.at(file, lines_before) from None
        self._watch.check(file)  # Paddle may still be saving
        if last_block_has_row:  # that block is what follows the last newline
            _report_open_end(file, lines_before)

    def _line_length(self, fields: list[str]) -> int:
        """The number of columns in a line with the key and these fields."""
        views = field_views(self._layout, StoredRows.empty(self._layout))
        return 1 + sum(views[name].shape[1] for name in fields)

    def _of_own_width(self, lines: _Lines) -> _Lines:
        """Leave out, or refuse, the lines of a Dymf table whose embedx has another width than the descriptor's."""
        mf_dim_places = lines.starts + self._length_without_embedx - 1  # it is the last column before embedx
        mf_dims = lines.values[np.minimum(mf_dim_places, len(lines.values) - 1)]  # the last line may be too short
        has_embedx = lines.lengths > self._length_without_embedx
        other_width = has_embedx & (mf_dims != self._table.embedx_dim)
        if other_width.any() and not self._skip_other_widths:
            first = other_width.argmax()
            raise BadLine(
                lines.line_numbers[first],
                f"key {lines.keys[first]} has mf_dim {mf_dims[first]:g}, "
                f"and the table's embedx_dim is {self._table.embedx_dim}. "
                "A table has one width; --skip-other-widths leaves such rows out.",
            )
        self._skipped += int(other_width.sum())
        return lines.take(np.flatnonzero(~other_width))

    def _check_new_keys(self, lines: _Lines) -> None:
        # The index numbers new keys consecutively, so the first one that breaks the sequence was there before.
        numbers_if_new = len(self._seen_keys) + np.arange(len(lines.keys))
        out_of_sequence = self._seen_keys.insert(lines.keys) != numbers_if_new
        if out_of_sequence.any():
            first = out_of_sequence.argmax()
            raise BadLine(lines.line_numbers[first], f"key {lines.keys[first]} comes twice")

    def _check_values(self, batch: StoredRows, lines: _Lines) -> None:
        """Key 0 is passed over: Paddle's GPU tables save a meaningless row for it."""
        views = field_views(self._layout, batch)
        is_real = batch.keys != 0
        for name, meaning in self._never_negative.items():
            is_negative = (views[name] < 0).any(axis=1) & is_real
            if is_negative.any():
                first = is_negative.argmax()
                raise BadLine(
                    lines.line_numbers[first],
                    f"key {lines.keys[first]} has {views[name][first].min():g} as {meaning}, which cannot be negative. "
                    f"Was the table saved by {self._table.accessor} with these rules?",
                )
        clicks = views["click"][:, 0]
        self._odd_clicks += int((((clicks < 0) | (clicks > views["show"][:, 0])) & is_real).sum())

    def _to_rows(self, lines: _Lines) -> StoredRows:
        layout = self._layout
        history = np.zeros((len(lines.keys), 2), np.float32)
        batch = StoredRows(lines.keys, self._empty_table.read(lines.keys), history)
        views = field_views(layout, batch)
        for length in np.unique(lines.lengths).tolist():
            places = np.flatnonzero(lines.lengths == length)
            if length not in self._fields_by_length:
                wanted = " or ".join(map(str, sorted(self._fields_by_length)))
                raise BadLine(
                    lines.line_numbers[places[0]],
                    f"the line has {length} columns; {self._table.accessor} with these rules has {wanted}",
                )
            fields = self._fields_by_length[length]
            column = 1  # after the key
            for name in fields:
                width = views[name].shape[1]
                views[name][places] = lines.values[lines.starts[places, None] + column + np.arange(width)]
                column += width
            batch.rows[places, layout.has_embedx] = "embedx" in fields and layout.embedx_dim > 0
        return batch


def _never_negative(table: TableConfig) -> dict[str, str]:
    """Such fields, with their names in messages. Adagrad takes the root of its sums, so the row would become NaN."""
    fields = {"unseen_days": "unseen_days", "show": "show"}
    if table.embed and "adagrad" in table.embed.name:
        fields["embed_state"] = "embed_w's g2sum"
    if "adagrad" in table.embedx.name:
        fields["embedx_state"] = "embedx's g2sum"
    return fields


def _report_open_end(file: DataFile, line: int) -> None:
    """Paddle ends every line. An editor may not, so a file that somebody else has named gets only a warning."""
    message = f"{file.path}:{line}: the last line has no end, so the file may be cut within its last number"
    if shard_of_file(file) is not None and not file.path.endswith(".txt"):
        raise InputError(f"{message}. Copy it again, or if it is whole, add a newline.")
    warn(message)


def _line_forms(table: TableConfig) -> list[list[str]]:
    """The lists of fields that a line may have. Of two with the same number of columns, the later one counts."""
    order = field_order(table)
    optional = order.with_embedx or ["embedx_state"]  # a table of plain vectors is saved with or without its state
    forms = [order.always, order.always + optional]
    if table.accessor == "CtrDoubleAccessor":
        older_forms = [[name for name in form if name != "slot"] for form in forms]
        return older_forms + forms
    return forms


def _to_numbers(texts: list[str]) -> _Lines:
    """Convert the lines that are not blank, all at once."""
    line_numbers = np.flatnonzero([bool(text.strip()) for text in texts]) + 1
    stripped = pa.array([texts[number - 1].strip() for number in line_numbers], pa.string())
    token_lists = pc.ascii_split_whitespace(stripped)
    tokens = token_lists.flatten()
    offsets = to_numbers(token_lists.offsets, np.int32)[: len(token_lists) + 1].astype(np.int64)
    starts = offsets[:-1]
    try:
        keys = to_numbers(tokens.take(to_array(starts)).cast(pa.uint64()), np.uint64)
        values = to_numbers(tokens.cast(pa.float64()), np.float64)
    except ValueError:
        raise _first_unreadable(texts) from None
    if not (np.abs(values) < _FLOAT32_LIMIT).all():  # NaN fails this too
        raise _first_unreadable(texts)
    return _Lines(line_numbers=line_numbers, keys=keys, starts=starts, lengths=np.diff(offsets), values=values)


def _first_unreadable(texts: list[str]) -> BadLine:
    """Find the token that made the conversion fail, as Arrow does not tell its place."""
    for line_number, text in enumerate(texts, 1):
        for column, token in enumerate(_TOKEN.findall(text.strip())):
            if column == 0 and not _is_key(token):
                return BadLine(line_number, f"{token[:40]!r} is not a 64-bit key")
            if column > 0 and not _is_float32(token):
                return BadLine(line_number, f"{token[:40]!r} is not a finite float32")
    return BadLine(1, "this is not a saved table")


def _is_key(token: str) -> bool:
    match = _KEY.fullmatch(token)
    return match is not None and int(match["digits"]) < 2**64


def _is_float32(token: str) -> bool:
    return bool(_DECIMAL.fullmatch(token)) and abs(float(token)) < _FLOAT32_LIMIT

"""What each column of a table holds, judged from the text of its first rows, so that CSV and Parquet agree."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.detect.targets import label_names
from psgpu.data.formats import cells
from psgpu.data.formats.cell_kernels import MISSING_NUMBERS
from psgpu.data.formats.delimited import TableBlock, read_delimited, with_decimal_points
from psgpu.data.formats.delimited_header import read_header
from psgpu.data.formats.tabular import Tabular, read_binary
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError, warn
from psgpu.schema import plain

_MAX_ROWS = 20_000  # that are looked at
_MAX_BYTES = 1 << 28
_MIN_UNIQUE_ROWS = 50  # in fewer rows, a category may differ in each by chance
_MAX_CATEGORIES = 32  # whole numbers with no more distinct values than this are categories,
_MIN_ROWS_PER_CATEGORY = 5  # if the values repeat this often on average
_MIN_SHARE_OF_NUMBERS = 0.95  # in a dense column; its other cells are taken for bad lines

_NUMBER = r"(?i)^([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?|true|false)$"
_WHOLE_NUMBER = r"(?i)^(-?\d+(\.0+)?|true|false)$"
_LEADING_ZERO = r"^0\d"
_NINE_DIGITS = r"^-?\d{9}"
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|code|zip|hash)s?)$|[a-z]I[dD]s?$")  # such as user_id, zip or itemIds
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")  # a directory such as day=31/


class _FirstRows(NamedTuple):
    format: FormatName
    names: Sequence[str]
    columns: list[pa.Array]


def discover_table(files: Sequence[DataFile], config: JobOptions, needs_label: bool) -> Tabular:
    """Return the format with a slot for each named column of the first file that has rows."""
    # A header is known by one of these.
    header_names = (
        list(dict.fromkeys([config.label, *label_names(config.label)])) if config.label else ["label", "click"]
    )
    if config.init_from or not needs_label:
        header_names += config.sparse or ()
    for file in files:
        first = _first_rows(file, header_names)
        if first is not None:
            break
    else:
        raise no_samples(files)

    for partition in sorted(set(_PARTITION.findall(file.name)) - set(first.names)):
        warn(f'"{partition}" is only in the names of directories, as in {file.name}, and is not read as a column')
    if config.format:
        binary_was_given = config.format in ("parquet", "arrow")
        if binary_was_given != bool(file.container):
            raise InputError(f"--format {config.format}: {file.path} is {first.format} data")

    slots = _judge_columns(first, integers_are_keys=config.dense is not None)
    non_feature_names = {plain(name) for name in (*header_names, config.show, config.weight, config.ins_id) if name}
    has_sparse = any(
        slot.holds_keys and not slot.unique and plain(slot.name) not in non_feature_names for slot in slots
    )
    if not (has_sparse or config.bucketize):
        slots = _judge_columns(first, integers_are_keys=True)
    # Two columns of one name are refused later, and only if they are read.
    by_name = {plain(slot.name): slot for slot in slots}
    return Tabular(config.format or first.format, tuple(by_name.values()))


def _first_rows(file: DataFile, header_names: Sequence[str]) -> _FirstRows | None:
    """Return all columns of the file's first rows, or None if it has no rows."""
    if file.container:
        table = _join_first_blocks(file, read_binary(file, group=None, wanted=None))
        if table is None:
            return None
        names = [name.strip() for name in table.column_names]
        return _FirstRows(cast(FormatName, file.container), names, table.columns)

    header = read_header(file, header_names)
    table = _join_first_blocks(file, read_delimited(file, header, places=range(len(header.names)), start=0, stop=None))
    if table is None:
        return None
    columns = table.columns
    if header.decimal_comma:
        columns = [with_decimal_points(column, numeric=False) for column in columns]
    return _FirstRows("tsv" if header.delimiter == "\t" else "csv", header.names, columns)


def _join_first_blocks(file: DataFile, blocks: Iterator[TableBlock]) -> pa.Table | None:
    """Return up to _MAX_ROWS rows, or None if there are none. If all lines are bad, raise for the first."""
    parts = []
    row_count = 0
    size = 0
    lines = 0
    first_error: InputError | None = None
    try:
        for rows in blocks:
            if rows.bad and first_error is None:
                first_error = rows.bad[0].at(file, lines)
            part = pa.table(rows.table)
            parts.append(part)
            row_count += len(part)
            size += part.nbytes
            lines += rows.lines
            if row_count >= _MAX_ROWS or size > _MAX_BYTES:
                break
    except BadLine as bad:
        raise bad.at(file, lines) from None
    if row_count:
        return pa.concat_tables(parts).slice(0, _MAX_ROWS)
    if first_error:
        raise first_error
    return None


def _judge_columns(first: _FirstRows, integers_are_keys: bool) -> list[Slot]:
    named_columns = zip(first.names, first.columns, strict=True)
    return [_judge_column(name, column, integers_are_keys) for name, column in named_columns if name]


def _judge_column(name: str, column: pa.Array, integers_are_keys: bool) -> Slot:
    """Apply the rules that docs/data.md lists under "Roles"."""
    try:
        values, list_offsets = cells.flattened(column)
        texts = pc.utf8_trim_whitespace(cells.as_text(values).cast(pa.string())).drop_null()
    except pa.ArrowException:  # raw bytes, or a structure
        return Slot(name, holds_keys=True, used=cells.is_text(column.type), numeric=False)
    has_lists = len(list_offsets) > 0
    texts = texts.filter(pc.not_equal(texts, ""))
    given = texts.filter(pc.invert(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_NUMBERS))))
    numbers = _count_matches(given, _NUMBER)
    whole_numbers = _count_matches(given, _WHOLE_NUMBER)
    distinct = pc.count_distinct(texts).as_py()

    has_fractions = numbers > whole_numbers and numbers >= _MIN_SHARE_OF_NUMBERS * len(given)
    has_text = whole_numbers < len(given)
    has_few_values = distinct <= _MAX_CATEGORIES and len(given) >= _MIN_ROWS_PER_CATEGORY * distinct
    is_categorical = has_text or has_lists or has_few_values or integers_are_keys or _looks_like_ids(name, given)
    differs_in_every_row = distinct == len(column) and distinct >= _MIN_UNIQUE_ROWS
    return Slot(
        name,
        holds_keys=is_categorical and not has_fractions,
        width=int(np.diff(list_offsets).max(initial=1)),
        numeric=numbers >= len(given) / 2,
        unique=differs_in_every_row and not has_fractions and not has_lists,
        unsigned=pa.types.is_uint64(values.type),
        empty=len(given) == 0,
    )


def _looks_like_ids(name: str, texts: pa.Array) -> bool:
    if _ID_NAME.search(name):
        return True
    return _count_matches(texts, _LEADING_ZERO) > 0 or _count_matches(texts, _NINE_DIGITS) > 0


def _count_matches(texts: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(texts, pattern).true_count)

"""What each column of a table holds, judged from the text of its first rows, so that CSV and Parquet agree."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.data.formats import cells, delimited
from psgpu.data.formats.tabular import Tabular, read_binary
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError, warn
from psgpu.schema import plain

ROWS = 20_000
_LEAST_UNIQUE = 50  # in fewer rows, a category may differ in each by chance
_MOST_CATEGORIES = 32
_NUMBER = r"(?i)^([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?|true|false)$"
_WHOLE = r"(?i)^(-?\d+(\.0+)?|true|false)$"
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|code|zip|hash)s?)$|[a-z]I[dD]s?$")


def discover(files: Sequence[DataFile], config: JobOptions, needs_label: bool) -> Tabular:
    """The first file that has rows gives the columns."""
    wanted = [config.label] if config.label else ["label", "click"]
    wanted += config.sparse or () if config.init_from or not needs_label else ()
    for file in files:
        if found := _first_rows(file, wanted):
            break
    else:
        raise no_samples(files)
    name, names, columns = found
    for partition in set(re.findall(r"([^/=]+)=[^/]*/", file.name)).difference(names):
        warn(f'"{partition}" is only in the names of directories, as in {file.name}, and is not read as a column')
    if config.format and (config.format in ("parquet", "arrow")) != bool(file.container):
        raise InputError(f"--format {config.format}: {file.path} is {name} data")
    slots = [_slot(name, column, config.dense is not None) for name, column in zip(names, columns, strict=True) if name]
    others = {plain(name or "") for name in (*wanted, config.show, config.weight, config.ins_id)}
    if not config.bucketize and not any(s.holds_keys and not s.unique and plain(s.name) not in others for s in slots):
        slots = [_slot(name, column, True) for name, column in zip(names, columns, strict=True) if name]
    return Tabular(config.format or name, tuple({plain(slot.name): slot for slot in slots}.values()))  # type: ignore[arg-type]


def _first_rows(file: DataFile, wanted: Sequence[str]) -> tuple[str, Sequence[str], list[pa.Array]] | None:
    if file.container:
        header, blocks = None, read_binary(file, None, None)
    else:
        header = delimited.read_header(file, wanted)
        blocks = delimited.read_rows(file, header, range(len(header.names)), 0, None)
    parts, lines, faults = [], 0, list[InputError]()
    try:
        for rows in blocks:
            parts.append(pa.table(rows.table))
            faults, lines = faults or [fault.at(file, lines) for fault in rows.bad[:1]], lines + rows.lines
            if sum(map(len, parts)) >= ROWS or sum(part.nbytes for part in parts) > 1 << 28:
                break
    except BadLine as bad:
        raise bad.at(file, lines) from None
    if not any(map(len, parts)):
        if faults:
            raise faults[0]
        return None
    table = pa.concat_tables(parts).slice(0, ROWS)
    if not header:
        return str(file.container), [name.strip() for name in table.column_names], table.columns
    columns = [delimited.with_points(column, False) if header.decimal_comma else column for column in table.columns]
    return "tsv" if header.delimiter == "\t" else "csv", header.names, columns


def _slot(name: str, column: pa.Array, integers_are_keys: bool) -> Slot:
    try:
        values, rows = cells.flattened(column)
        texts = pc.utf8_trim_whitespace(cells.as_text(values).cast(pa.string())).drop_null()
    except pa.ArrowException:  # raw bytes, or a structure
        return Slot(name, True, used=cells.is_text(column.type), numeric=False)
    texts = texts.filter(pc.not_equal(texts, ""))
    given = texts.filter(pc.invert(pc.is_in(pc.utf8_lower(texts), pa.array(cells.MISSING_NUMBERS))))

    def count(pattern: str) -> int:
        return int(pc.match_substring_regex(given, pattern).true_count)

    numbers, whole, distinct = count(_NUMBER), count(_WHOLE), pc.count_distinct(texts).as_py()
    fractional = numbers > whole and numbers >= 0.95 * len(given)
    few = distinct <= _MOST_CATEGORIES and len(given) >= 5 * distinct
    like_ids = _ID_NAME.search(name) or count(r"^0\d") or count(r"^-?\d{9}") or len(rows)
    holds_keys = not fractional and bool(whole < len(given) or integers_are_keys or few or like_ids)
    unique = not fractional and not len(rows) and distinct == len(column) >= _LEAST_UNIQUE
    width = int((rows[1:] - rows[:-1]).max(initial=1)) if len(rows) else 1
    return Slot(
        name,
        holds_keys,
        True,
        width,
        2 * numbers >= len(given),
        unique,
        pa.types.is_uint64(values.type),
        not len(given),
    )

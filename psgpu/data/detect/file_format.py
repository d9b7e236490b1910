"""The format of the data, from the options and from its first rows, and how large a pass should be."""

import contextlib
from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.options import flag
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.data.detect.first_lines import BinaryData, first_line, first_lines
from psgpu.data.detect.line_shapes import criteo_cells, criteo_delimiter, format_of_lines
from psgpu.data.detect.pair_slots import discover_fields, discover_pairs
from psgpu.data.detect.targets import label_names
from psgpu.data.formats import criteo, fields, pairs
from psgpu.data.formats.multislot import MultiSlot
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, warn
from psgpu.schema import Schema, plain

_KEYS_IN_PASS = 16_000_000
_MIN_BATCHES_IN_PASS = 16
_TABLES = ("csv", "tsv", "parquet", "arrow")
_DIALECT_OPTIONS = ("delimiter", "quote", "escape", "decimal", "columns")
_CRITEO_DELIMITERS = {",": ",", "\t": "\t", r"\t": "\t", "tab": "\t"}  # by their spellings in --delimiter


def format_name(
    config: JobOptions, files: Sequence[DataFile], earlier: FormatName | None, has_ins_id: bool
) -> FormatName:
    """Return the format that the options give, or else the one that the data's first lines show.

    `earlier` is the format of the job that this one starts from. It decides where the data cannot.
    `has_ins_id` says whether text lines begin with an instance id.
    "parquet" and "csv" stand for any binary and any text table; `choose_format` tells which.
    """
    if config.format:
        return config.format
    if config.data_feed:
        return "multislot"
    if files and files[0].container:
        return "parquet"
    labels = {plain(name).encode() for name in label_names(config.label or "label,click")}
    dialect = _dialect_options(config)
    if dialect == ["delimiter"] and config.delimiter in _CRITEO_DELIMITERS:
        with contextlib.suppress(BinaryData):
            if criteo_delimiter(first_line(files), earlier, labels) == _CRITEO_DELIMITERS[config.delimiter]:
                return "criteo"
    if dialect:
        return "csv"
    with contextlib.closing(first_lines(files)) as lines:
        return format_of_lines(lines, files[0].path, earlier, has_ins_id, labels)


def choose_format(
    name: FormatName,
    config: JobOptions,
    feed: Feed | None,
    files: Sequence[DataFile],
    needs_label: bool,
    earlier: Schema | None = None,
) -> Format:
    """Return the named format with its slots, which come from the feed or from the first rows.

    `earlier` is the schema of the model that the job takes over.
    """
    if name != "multislot" and (feed or config.parse_content or config.parse_logkey):
        raise InputError(f"--data-feed, --parse-content and --parse-logkey are for MultiSlot text, not for {name}")
    if config.parse_ins_id and name in ("criteo", *_TABLES):
        raise InputError(
            f"--parse-ins-id is not for {name} data, and MultiSlot text needs --data-feed. --ins-id names a column."
        )
    if name in _TABLES:
        from psgpu.data.detect.column_kinds import discover_table  # pyarrow is slow to import

        not_empty = [file for file in files if file.size]
        return discover_table(not_empty or files, config, needs_label)
    _refuse_table_options(name, config, is_new_model=needs_label and earlier is None)
    if name in pairs.NAMES:
        return discover_pairs(name, files, config, earlier)
    if name in fields.NAMES:
        return discover_fields(name, files, config)
    line = first_line(files)
    if name == "criteo":
        return _criteo(line, config, files[0], needs_label)
    if feed is None:
        raise InputError("--format multislot needs --data-feed, which lists the slots")
    multislot = MultiSlot(
        name, feed.slots, has_id=config.parse_ins_id, has_content=config.parse_content, has_logkey=config.parse_logkey
    )
    return multislot.with_widths(line)


def default_pass_size(keys_per_sample: float, batch_size: int) -> int:
    """Return the number of samples in a pass where --pass-size is not given."""
    samples = int(_KEYS_IN_PASS / max(keys_per_sample, 1))
    return max(samples, _MIN_BATCHES_IN_PASS * batch_size)


def _dialect_options(config: JobOptions) -> list[str]:
    """Return the names of the options that are given and that describe a text table."""
    return [name for name in _DIALECT_OPTIONS if getattr(config, name) not in (None, ())]


def _refuse_table_options(name: FormatName, config: JobOptions, is_new_model: bool) -> None:
    given = _dialect_options(config)
    if name == "criteo" and config.delimiter in _CRITEO_DELIMITERS:
        given.remove("delimiter")
    if given:
        raise InputError(
            f"{flag(given[0])} is for text tables, and this is {name} data. Leave it out, or give --format csv."
        )
    if config.positive:
        message = f"--positive is for tables, and this is {name} data, whose labels are numbers"
        if is_new_model:
            raise InputError(message)
        warn(message)  # it may come from the checkpoint


def _criteo(line: bytes, config: JobOptions, file: DataFile, needs_label: bool) -> criteo.Criteo:
    if config.delimiter and _CRITEO_DELIMITERS[config.delimiter].encode() not in line:
        raise InputError(f"{file.path}: the first line does not have the --delimiter {config.delimiter!r}")
    unlabelled = not needs_label and len(criteo_cells(line)) == len(criteo.UNLABELLED_SLOTS)
    return criteo.Criteo(slots=criteo.UNLABELLED_SLOTS if unlabelled else criteo.SLOTS)

"""The format of the data, from the options and from its first rows, and how large a pass should be."""

import contextlib
from collections.abc import Sequence

from psgpu.config.characters import given_character
from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.data.detect.format_options import dialect_options
from psgpu.data.detect.lines.first_lines import BinaryData, first_line, first_lines
from psgpu.data.detect.lines.line_shapes import criteo_cells, criteo_delimiter, format_of_lines
from psgpu.data.detect.lines.pair_slots import discover_fields, discover_pairs
from psgpu.data.detect.targets import label_names
from psgpu.data.formats.lines import criteo, fields, pairs
from psgpu.data.formats.lines.multislot import MultiSlot
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile
from psgpu.errors import InputError
from psgpu.schema import Schema, plain

_KEYS_IN_PASS = 16_000_000
_MIN_BATCHES_IN_PASS = 16


def format_name(
    config: JobOptions, files: Sequence[DataFile], earlier: FormatName | None, has_ins_id: bool
) -> FormatName:
    """Return the format that the options give, or else the one that the data's first lines show.

    `earlier` is the format of the job that this one starts from. It decides where the data cannot.
    `has_ins_id` says whether text lines begin with an instance id.
    "parquet" and "csv" stand for any binary and any text table; `detect_tables` tells which.
    """
    if config.format:
        return config.format
    if config.data_feed:
        return "multislot"
    if files and files[0].container:
        return "parquet"
    labels = {plain(name).encode() for name in label_names(config.label or "label,click")}
    dialect = dialect_options(config)
    if dialect == ["delimiter"]:
        with contextlib.suppress(BinaryData):
            if criteo_delimiter(first_line(files), earlier, labels) == given_character("delimiter", config.delimiter):
                return "criteo"
    if dialect:
        return "csv"
    with contextlib.closing(first_lines(files)) as lines:
        return format_of_lines(lines, files[0].path, earlier, has_ins_id, labels)


def line_format(
    name: FormatName,
    config: JobOptions,
    feed: Feed | None,
    files: Sequence[DataFile],
    needs_label: bool,
    earlier: Schema | None = None,
) -> Format:
    """Return a format that has one sample on each line, with its slots from the feed or from the first rows.

    `earlier` is the schema of the model that the job takes over.
    """
    if name in pairs.NAMES:
        return discover_pairs(name, files, config, earlier, trains=needs_label)
    if name in fields.NAMES:
        return discover_fields(name, files, config, earlier)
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


def _criteo(line: bytes, config: JobOptions, file: DataFile, needs_label: bool) -> criteo.Criteo:
    delimiter = given_character("delimiter", config.delimiter)
    if delimiter and delimiter.encode() not in line:
        raise InputError(f"{file.path}: the first line does not have the --delimiter {config.delimiter!r}")
    unlabelled = not needs_label and len(criteo_cells(line)) == len(criteo.UNLABELLED_SLOTS)
    return criteo.Criteo(slots=criteo.UNLABELLED_SLOTS if unlabelled else criteo.SLOTS)

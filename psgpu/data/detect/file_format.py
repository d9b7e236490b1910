"""A look at the first rows of the data: its format, whether it parses, and how large a pass should be."""

import re
from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.data.detect.pair_slots import discover_pairs
from psgpu.data.first_samples import FIRST_ROWS
from psgpu.data.formats import criteo, pairs
from psgpu.data.formats.multislot import MultiSlot
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import first_text
from psgpu.errors import InputError

_FIRST_ROWS_BYTES = 1 << 22  # read from each file to find them
_FIRST_LINE_BYTES = 1 << 16
_KEYS_IN_PASS = 16_000_000
_MIN_BATCHES_IN_PASS = 16
_TABLES = ("csv", "tsv", "parquet", "arrow")

_PAIR = re.compile(rb"[^:,;]+:[^:,;]+")
_NUMBER = re.compile(rb"[-+\d.eE]+")
_LIBSVM_LABEL = re.compile(rb"[-+]?[01](\.\d*)?")
_NUMBERS_OR_NOTHING = re.compile(rb"[\d\s.+-]*")
_MULTISLOT_COUNT = re.compile(rb"\d+ ")


def format_name(
    config: JobOptions, files: Sequence[DataFile], earlier: FormatName | None, has_ins_id: bool
) -> FormatName:
    """Return the format that the options give, or else the one that the data's first line shows.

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
    line = _first_line(files)
    if line.lstrip().startswith((b'{"', b'[{"')):
        raise InputError(f"{files[0].path}: this is JSON, which is not read. Save it as Parquet or CSV.")
    if _looks_like_criteo(line, may_lack_label=earlier == "criteo"):
        return "criteo"
    before_comment, _, _ = line.partition(b"#")
    tokens = before_comment.split()
    if has_ins_id:
        tokens = tokens[1:]
    if len(tokens) > 1 and all(_PAIR.fullmatch(token) for token in tokens[1:]):  # the first may be a bare label
        return earlier if earlier in pairs.NAMES else _kind_of_pairs(tokens, files[0])
    if earlier == "multislot" and _MULTISLOT_COUNT.match(line):
        return "multislot"
    if earlier == "libsvm" and line.startswith(b"#"):
        return "libsvm"
    return "csv"


def _looks_like_criteo(line: bytes, may_lack_label: bool) -> bool:
    cells = line.split(b"\t")
    leading = b"".join(cells[: len(criteo.INTEGER_SLOTS)])  # these are numbers, with or without a label
    if not _NUMBERS_OR_NOTHING.fullmatch(leading):
        return False
    return len(cells) == len(criteo.SLOTS) or (may_lack_label and len(cells) == len(criteo.UNLABELLED_SLOTS))


def _kind_of_pairs(tokens: list[bytes], file: DataFile) -> FormatName:
    """Tell the formats of pairs apart by the side of the colon that has names, not numbers."""
    sides = [token.split(b":") for token in tokens if b":" in token and not token.startswith(b"qid:")]
    names_on_left = any(not _NUMBER.fullmatch(side[0]) for side in sides)
    names_on_right = any(not _NUMBER.fullmatch(side[1]) for side in sides)
    if names_on_left and names_on_right:
        raise InputError(
            f"{file.path}: both sides of its colons hold text. Keys must be integers here; text values need CSV."
        )
    if names_on_left:
        return "slot-value"
    if names_on_right:
        return "feasign-slot"
    if _LIBSVM_LABEL.fullmatch(tokens[0]):
        return "libsvm"
    example = tokens[-1].decode(errors="replace")[:60]
    raise InputError(
        f"{file.path}: {example!r} could be slot:value or feasign:slot. "
        "Give --format slot-value, feasign-slot or libsvm."
    )


def choose_format(
    name: FormatName, config: JobOptions, feed: Feed | None, files: Sequence[DataFile], needs_label: bool
) -> Format:
    """Return the named format with its slots, which come from the feed or from the first rows."""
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
    if name in pairs.NAMES:
        return discover_pairs(name, _first_lines(files, FIRST_ROWS, _FIRST_ROWS_BYTES), config)
    line = _first_line(files)
    if name == "criteo":
        unlabelled = not needs_label and len(line.split(b"\t")) == len(criteo.UNLABELLED_SLOTS)
        return criteo.Criteo(slots=criteo.UNLABELLED_SLOTS if unlabelled else criteo.SLOTS)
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


def _first_line(files: Sequence[DataFile]) -> bytes:
    return _first_lines(files, 1, _FIRST_LINE_BYTES)[0]


def _first_lines(files: Sequence[DataFile], count: int, bytes_per_file: int) -> list[bytes]:
    """Return from 1 to `count` lines that are not blank, from the starts of the first files."""
    lines: list[bytes] = []
    for file in files:
        if file.container:
            raise InputError(f"{file.path}: this is {file.container} data, not text")
        lines += [line for line in first_text(file, bytes_per_file).split(b"\n") if line.strip()]
        if len(lines) >= count:
            break
    if not lines:
        raise no_samples(files)
    return lines[:count]

"""A look at the first rows of the data: its format, whether it parses, and how large a pass should be."""

import re
from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Feed
from psgpu.config.sections import FormatName
from psgpu.data.formats import pairs
from psgpu.data.formats.criteo import SLOTS, Criteo
from psgpu.data.formats.multislot import MultiSlot
from psgpu.data.formats.parser import Format, Parser
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine, first_text
from psgpu.errors import InputError

FIRST_ROWS = 1000
_KEYS_IN_PASS = 16_000_000
_LEAST_BATCHES = 16
_TABLES = ("csv", "tsv", "parquet", "arrow")


def format_name(
    config: JobOptions, files: Sequence[DataFile], earlier: FormatName | None, has_ins_id: bool
) -> FormatName:
    """`earlier` is the format of the job that this one starts from. It decides where the data cannot.

    `has_ins_id` says whether text lines begin with an instance id.
    """
    if config.format or config.data_feed:
        return config.format or "multislot"
    if any(file.container for file in files[:1]):
        return "parquet"
    line = _first_lines(files, 1)[0]
    if line.lstrip().startswith((b'{"', b'[{"')):
        raise InputError(f"{files[0].path}: this is JSON, which is not read. Save it as Parquet or CSV.")
    tokens, cells = line.split(b"#")[0].split()[has_ins_id:], line.split(b"\t")
    if not re.search(rb"[^\d\s.+-]", b"".join(cells[:13])) and len(cells) + (earlier == "criteo") >= len(SLOTS) >= len(
        cells
    ):
        return "criteo"
    if len(tokens) > 1 and all(re.fullmatch(rb"[^:,;]+:[^:,;]+", token) for token in tokens[1:]):
        return earlier if earlier in pairs.NAMES else _kind_of_pairs(tokens, files[0])
    if earlier == "multislot" and re.match(rb"\d+ ", line):
        return earlier
    return "libsvm" if line.startswith(b"#") and earlier == "libsvm" else "csv"


def _kind_of_pairs(tokens: list[bytes], file: DataFile) -> FormatName:
    named = [
        any(
            not re.fullmatch(rb"[-+\d.eE]+", token.split(b":")[side])
            for token in tokens
            if b":" in token and token[:4] != b"qid:"
        )
        for side in (0, 1)
    ]
    if b":" not in tokens[0] and not any(named) and re.fullmatch(rb"[-+]?[01](\.\d*)?", tokens[0]):
        return "libsvm"
    if all(named):
        raise InputError(
            f"{file.path}: both sides of its colons hold text. Keys must be integers here; text values need CSV."
        )
    if any(named):
        return "slot-value" if named[0] else "feasign-slot"
    raise InputError(
        f"{file.path}: {tokens[-1].decode(errors='replace')[:60]!r} could be slot:value or feasign:slot. "
        "Give --format slot-value, feasign-slot or libsvm."
    )


def choose_format(
    name: FormatName, config: JobOptions, feed: Feed | None, files: Sequence[DataFile], needs_label: bool
) -> Format:
    if name != "multislot" and (feed or config.parse_content or config.parse_logkey):
        raise InputError(f"--data-feed, --parse-content and --parse-logkey are for MultiSlot text, not for {name}")
    if config.parse_ins_id and name in ("criteo", *_TABLES):
        raise InputError(
            f"--parse-ins-id is not for {name} data, and MultiSlot text needs --data-feed. --ins-id names a column."
        )
    if name in _TABLES:
        from psgpu.data.detect.column_kinds import discover  # pyarrow is slow to import

        return discover([file for file in files if file.size] or files, config, needs_label)
    if name in pairs.NAMES:
        return pairs.Pairs.discover(name, _first_lines(files, FIRST_ROWS), config)
    line = _first_lines(files, 1)[0]
    if name == "criteo":
        unlabelled = not needs_label and line.count(b"\t") == len(SLOTS) - 2
        return Criteo(slots=SLOTS[1:] if unlabelled else SLOTS)
    if feed is None:
        raise InputError("--format multislot needs --data-feed, which lists the slots")
    return MultiSlot(name, feed.slots, config.parse_ins_id, config.parse_content, config.parse_logkey).with_widths(line)


def first_samples(parser: Parser, files: Sequence[DataFile]) -> Samples:
    parts, bad, first = list[Samples](), 0, None
    for file in (file for file in files if file.size):
        lines = 0
        try:
            for parsed in parser.read(file, 0, None):
                if bad + len(parsed.bad) > parser.most_bad:
                    raise too_many(parsed.bad[parser.most_bad - bad], parser.most_bad)
                first = first or next((fault.at(file, lines) for fault in parsed.bad), None)
                parts, bad, lines = [*parts, parsed.samples], bad + len(parsed.bad), lines + parsed.lines
                if sum(map(len, parts)) >= FIRST_ROWS:
                    return Samples.concatenate(parts)[:FIRST_ROWS]
        except BadLine as fault:
            raise fault.at(file, lines) from None
    if not any(map(len, parts)):
        raise first or no_samples(files)
    return Samples.concatenate(parts)


def too_many(fault: BadLine, most: int) -> BadLine:
    return BadLine(fault.line, f"{fault} (bad line {most + 1}; --max-bad-lines is {most})") if most else fault


def default_pass_size(keys_per_sample: float, batch_size: int) -> int:
    return max(int(_KEYS_IN_PASS / max(keys_per_sample, 1)), _LEAST_BATCHES * batch_size)


def _first_lines(files: Sequence[DataFile], count: int) -> list[bytes]:
    lines: list[bytes] = []
    for file in files:
        if file.container:
            raise InputError(f"{file.path}: this is {file.container} data, not text")
        lines += [line for line in first_text(file, 1 << (16 if count == 1 else 22)).split(b"\n") if line.strip()]
        if len(lines) >= count:
            break
    if not lines:
        raise no_samples(files)
    return lines[:count]

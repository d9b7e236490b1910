"""A look at the first rows of the data: its format, whether it parses, and how large a pass should be."""

from collections.abc import Iterator, Sequence

from psgpu.config.feed import Feed
from psgpu.config.job import JobConfig
from psgpu.data.criteo import SLOTS, Criteo
from psgpu.data.files import DataFile
from psgpu.data.multislot import MultiSlot
from psgpu.data.parser import LineFormat, Parser
from psgpu.data.samples import Samples
from psgpu.data.text import BadLine, Text, count_lines, read_blocks
from psgpu.errors import InputError

FIRST_ROWS = 1000
_BLOCK_BYTES = 1 << 18
_KEYS_IN_PASS = 16_000_000
_LEAST_BATCHES = 16


def choose_format(config: JobConfig, feed: Feed | None, files: Sequence[DataFile]) -> LineFormat:
    file, line = _first_line(files)
    looks_like_criteo = line.count(b"\t") == len(SLOTS) - 1
    name = config.format or ("multislot" if feed else "criteo" if looks_like_criteo else None)
    if name == "criteo":
        if feed or config.parse_ins_id or config.parse_content:
            raise InputError("--data-feed, --parse-ins-id and --parse-content are for MultiSlot text, not for Criteo")
        return Criteo()
    if name is None:
        raise InputError(
            f"{file.path}: cannot tell the format. MultiSlot text needs --data-feed; "
            f"raw Criteo has {len(SLOTS)} columns, separated by tabs."
        )
    if feed is None:
        raise InputError("--format multislot needs --data-feed, which lists the slots")
    return MultiSlot(feed.slots, config.parse_ins_id, config.parse_content).with_widths(line)


def first_samples(parser: Parser, files: Sequence[DataFile]) -> Samples:
    parts = []
    for file, lines_before, text in _blocks(files):
        try:
            parts.append(parser.parse(text)[0])
        except BadLine as bad:
            raise bad.at(file, lines_before) from None
        if sum(map(len, parts)) >= FIRST_ROWS:
            break
    if not any(map(len, parts)):
        raise _no_samples(files)
    return Samples.concatenate(parts)[:FIRST_ROWS]


def default_pass_size(keys_per_sample: float, batch_size: int) -> int:
    return max(int(_KEYS_IN_PASS / max(keys_per_sample, 1)), _LEAST_BATCHES * batch_size)


def _first_line(files: Sequence[DataFile]) -> tuple[DataFile, bytes]:
    for file, _, text in _blocks(files):
        for line in text.tobytes().split(b"\n"):
            if line.strip():
                return file, line
    raise _no_samples(files)


def _no_samples(files: Sequence[DataFile]) -> InputError:
    others = f" or in the {len(files) - 1} files after it" if len(files) > 1 else ""
    return InputError(f"no samples in {files[0].path}{others}")


def _blocks(files: Sequence[DataFile]) -> Iterator[tuple[DataFile, int, Text]]:
    for file in files:
        lines = 0
        try:
            for start in [0] if file.compression else range(0, file.size, _BLOCK_BYTES):
                for text in read_blocks(file, start, start + _BLOCK_BYTES, _BLOCK_BYTES):
                    yield file, lines, text
                    lines += count_lines(text)
        except BadLine as bad:
            raise bad.at(file, lines) from None

"""The first samples of some files, parsed as a job would parse them."""

from collections.abc import Sequence

from psgpu.data.formats.parser import Parser
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError

FIRST_ROWS = 1000
SAMPLED_ROWS = 20_000  # from which formats and roles are detected


def first_samples(
    parser: Parser, files: Sequence[DataFile], count: int = FIRST_ROWS, may_be_empty: bool = False
) -> Samples:
    """Return the first `count` samples, or all if there are fewer. Raise for none, or for too many bad lines."""
    parts = []
    sample_count = 0
    bad_count = 0
    first_error: InputError | None = None
    for file in files:
        if not file.size:
            continue
        lines = 0
        try:
            for parsed in parser.read(file, 0, None):
                allowed = parser.most_bad - bad_count
                if len(parsed.bad) > allowed:
                    raise too_many(parsed.bad[allowed], parser.most_bad)
                if parsed.bad and first_error is None:
                    first_error = parsed.bad[0].at(file, lines)
                parts.append(parsed.samples)
                sample_count += len(parsed.samples)
                bad_count += len(parsed.bad)
                lines += parsed.lines
                if sample_count >= count:
                    return Samples.concatenate(parts)[:count]
        except BadLine as fault:
            raise fault.at(file, lines) from None
    if sample_count == 0 and not may_be_empty:
        raise first_error or no_samples(files)
    return Samples.concatenate(parts or [parser.empty()])


def too_many(fault: BadLine, most: int) -> BadLine:
    """Return the fault to raise for the bad line that comes after the `most` that may be skipped."""
    if most == 0:
        return fault
    return BadLine(fault.line, f"{fault} (bad line {most + 1}; --max-bad-lines is {most})")

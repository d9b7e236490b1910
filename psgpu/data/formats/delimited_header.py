"""The header of a CSV or TSV file, with the file's delimiter and decimal mark. Each file has its own."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psgpu.data.paths import DataFile
from psgpu.data.text_blocks import BadLine, first_text
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import plain

DECIMAL_COMMA_NUMBER = r"^\s*([-+]?\d*),(\d+([eE][-+]?\d+)?)\s*$"  # its groups are what lies on each side of the comma

_DELIMITERS = ",\t;|"
_READ_BYTES = 1 << 18
_READ_LINES = 1100
_MAX_TITLE_LINES = 100
_MAX_TITLE_BYTES = 16_000  # so that the header begins within the smallest byte range that the reader cuts


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    lines: int  # the header's own line and those above it
    decimal_comma: bool


class _Candidate(NamedTuple):
    """A line that, split at a delimiter, has one of the wanted columns."""

    line: int  # from 0
    delimiter: str
    names: tuple[str, ...]
    rows: list[list[str]]  # the cells of the lines after it

    @property
    def fits(self) -> bool:
        """Whether it has several cells, and as many as most rows have."""
        if len(self.names) < 2:
            return False
        if not self.rows:
            return True
        usual_length, _ = Counter(map(len, self.rows)).most_common(1)[0]
        return usual_length == len(self.names)

    def rank(self) -> tuple[object, ...]:
        """Return a sort key. The best candidate fits, comes early and has many columns; the rest breaks ties."""
        return not self.fits, self.line, -len(self.names), self.names, self.delimiter


def read_header(file: DataFile, wanted: Sequence[str]) -> Header:
    """Find the first line that has one of the wanted columns, and as many cells as the lines after it.

    If none has as many, it is the first with a wanted column.
    """
    raw_lines = first_text(file, _READ_BYTES).split(b"\n")
    lines = [line.decode(errors="replace").strip("\r") for line in raw_lines[:_READ_LINES]]
    candidates: list[_Candidate] = []
    title_bytes = 0
    for number in range(min(len(lines), _MAX_TITLE_LINES)):
        found = list(_candidates_at(number, lines, wanted))
        candidates += found
        title_bytes += len(raw_lines[number]) + 1
        if title_bytes >= _MAX_TITLE_BYTES or any(candidate.fits for candidate in found):
            break
    if not candidates:
        raise _no_header(file, lines, wanted[0])
    best = min(candidates, key=_Candidate.rank)
    if not is_utf8(raw_lines[best.line]):
        raise not_utf8(best.line + 1).at(file, 0)
    return Header(best.names, best.delimiter, lines=best.line + 1, decimal_comma=_has_decimal_commas(best))


def is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def not_utf8(line: int) -> BadLine:
    return BadLine(line, "the text is not UTF-8. Give its --encoding, such as cp1252.")


def _candidates_at(number: int, lines: Sequence[str], wanted: Sequence[str]) -> Iterator[_Candidate]:
    wanted_names = {plain(name) for name in wanted}
    for delimiter in _DELIMITERS:
        cells = next(_split([lines[number]], delimiter), [])
        names = tuple(cell.strip() for cell in cells)
        if any(plain(name) in wanted_names for name in names):
            rows = [row for row in _split(lines[number + 1 :], delimiter) if any(row)]
            yield _Candidate(line=number, delimiter=delimiter, names=names, rows=rows)


def _split(lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each record, up to the first that is malformed."""
    try:
        yield from csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return


def _has_decimal_commas(header: _Candidate) -> bool:
    if header.delimiter == ",":
        return False
    matches = (re.match(DECIMAL_COMMA_NUMBER, cell) for row in header.rows for cell in row if "," in cell)
    fractions = [match[2] for match in matches if match]
    if header.delimiter == ";":  # spreadsheets choose it where the comma is the decimal mark
        return bool(fractions)
    return any(len(fraction) != 3 for fraction in fractions)  # in 1,234 the comma may group thousands


def _no_header(file: DataFile, lines: Sequence[str], wanted: str) -> InputError:
    first_rows = [re.split(f"[{_DELIMITERS}]", line) for line in lines[:5]]
    cells = max(first_rows, key=len)
    return InputError(
        f'{file.path}: no header line has the column "{wanted}".{nearest(wanted, cells)} '
        "A table needs a header and --label, and MultiSlot text needs --data-feed. It begins: "
        f"{listing(cells, 12)[:200]}"
    )

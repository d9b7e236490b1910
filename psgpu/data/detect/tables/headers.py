"""The header and the delimiter of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psgpu.data.containers import too_many_columns
from psgpu.data.formats.cells.cell_kernels import MISSING_NUMBERS
from psgpu.data.formats.tables.delimited import not_utf8
from psgpu.data.formats.tables.text_records import single_byte
from psgpu.data.paths import DataFile, shared_names
from psgpu.data.text_blocks import NOT_TEXT
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import MAX_SLOTS, plain
from psgpu.system.decoding import is_utf8

_DELIMITERS = (",", "\t", ";", "|")
_COMPARED_LINES = 200  # at a file's start
_COMPARED_BYTES = 1 << 18
_MAX_TITLE_LINES = 100
_MAX_TITLE_BYTES = 16_000  # so that the header begins within the smallest byte range that the reader cuts
_SHOWN_CHARACTERS = 200
_MIN_ROWS_FOR_TYPE = 5
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_NO_NAMES = ("", "?", *MISSING_NUMBERS)


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    lines: int  # the header's own line and those above it; 0 if the names come from --columns


class _Candidate(NamedTuple):
    header: Header
    usual_length: int  # of the rows after it; its own if there are none

    @property
    def fits(self) -> bool:
        """Whether it has several cells, and as many as most rows have."""
        return 1 < len(self.header.names) == self.usual_length

    def rank(self) -> tuple[object, ...]:
        """Return a sort key. The best candidate fits, comes early and has many columns; the rest breaks ties."""
        return not self.fits, self.header.lines, -len(self.header.names), self.header


class HeaderFinder:
    """Finds the headers of one job's files. Safe from any thread."""

    def __init__(self, wanted: Sequence[str], delimiter: str | None, quote: str, columns: Sequence[str]) -> None:
        """A header is known by one of the `wanted` names. With `columns`, files have those and need no header."""
        self._wanted = wanted
        self._known_names = set(map(plain, wanted))
        self._delimiters = (delimiter,) if delimiter else _DELIMITERS
        self._quote = quote
        self._columns = tuple(columns)
        self._by_first_line: dict[bytes, Header] = {}  # most files begin alike

    def find(self, file: DataFile, head: bytes) -> Header:
        """`head` is the file's first lines, which are not all blank."""
        first_line = head[: head.index(b"\n")]
        if known := self._by_first_line.get(first_line):
            return known
        raw_lines = head[: head.find(b"\n", _COMPARED_BYTES) + 1 or None].split(b"\n")[:_COMPARED_LINES]
        lines = [line.decode(errors="replace").strip("\r") for line in raw_lines]
        header = self._given_header(file, lines) if self._columns else self._own_header(file, lines, raw_lines)
        if header.lines == 1:
            self._by_first_line[first_line] = header
        return header

    def also_know(self, names: Sequence[str]) -> None:
        """Later files may lack the names that the first was known by."""
        self._known_names = self._known_names | {plain(name) for name in names if name}

    def _own_header(self, file: DataFile, lines: Sequence[str], raw_lines: Sequence[bytes]) -> Header:
        """Find the first line that has a known name, and as many cells as the lines after it.

        If none has as many, it is the first with a known name.
        """
        candidates: list[_Candidate] = []
        title_bytes = 0
        for number in range(min(len(lines), _MAX_TITLE_LINES)):
            if not candidates:
                self._check_width(file, lines[number])
            found = list(self._candidates_at(number, lines, file))
            candidates += found
            title_bytes += len(raw_lines[number]) + 1
            if title_bytes >= _MAX_TITLE_BYTES or any(candidate.fits for candidate in found):
                break
        if not candidates:
            raise self._no_header(file, lines, raw_lines)
        header = min(candidates, key=_Candidate.rank).header
        if not is_utf8(raw_lines[header.lines - 1]):
            raise not_utf8(header.lines).at(file, 0)
        return header

    def _given_header(self, file: DataFile, lines: Sequence[str]) -> Header:
        """Choose the delimiter that gives as many cells as --columns has. A first line with those names is no row."""
        lengths = {delimiter: self._usual_length(lines, delimiter) or 0 for delimiter in self._delimiters}
        for delimiter, length in reversed(lengths.items()):  # the comma last, as text has those by chance
            if length == len(self._columns):
                first_cells = next(self._split(lines[:1], delimiter), [])
                has_header = list(map(plain, first_cells)) == list(map(plain, self._columns))
                if not has_header and self._begins_with_names(lines, delimiter):
                    raise InputError(
                        f"{file.path}:1: this looks like a header with other names than --columns has. "
                        "Leave --columns out, or remove the line."
                    )
                return Header(self._columns, delimiter, lines=int(has_header))
        raise InputError(
            f"{file.path}: --columns has {len(self._columns)} names, and most lines have "
            f"{max(lengths.values())} cells. Is --delimiter right?"
        )

    def _begins_with_names(self, lines: Sequence[str], delimiter: str) -> bool:
        """Whether the first line has only words, and some column has only numbers after it."""
        first, *rows = [row for row in self._split(lines, delimiter) if len(row) == len(self._columns)]
        if len(rows) < _MIN_ROWS_FOR_TYPE or any(_NUMBER.fullmatch(cell) or plain(cell) in _NO_NAMES for cell in first):
            return False
        return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))

    def _check_width(self, file: DataFile, line: str) -> None:
        """A spreadsheet may write any number of empty cells after the last column."""
        for delimiter in self._delimiters:
            count = line.rstrip(delimiter).count(delimiter) + 1
            if count > MAX_SLOTS:
                raise too_many_columns(file.path, f"{count:,}")

    def _candidates_at(self, number: int, lines: Sequence[str], file: DataFile) -> Iterator[_Candidate]:
        label_is_a_partition = any(plain(name) == plain(self._wanted[0]) for name, _ in file.partitions)
        for delimiter in self._delimiters:
            names = tuple(cell.strip() for cell in next(self._split([lines[number]], delimiter), []))
            if (label_is_a_partition and any(names)) or not self._known_names.isdisjoint(map(plain, names)):
                header = Header(shared_names(names), delimiter, lines=number + 1)
                yield _Candidate(header, self._usual_length(lines[number + 1 :], delimiter) or len(names))

    def _usual_length(self, lines: Sequence[str], delimiter: str) -> int | None:
        lengths = Counter(len(row) for row in self._split(lines, delimiter) if any(row))
        return lengths.most_common(1)[0][0] if lengths else None

    def _split(self, lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
        """Yield the cells of each record, up to the first that is malformed."""
        stand_in = single_byte(delimiter)
        text = io.StringIO("\n".join(lines).replace(delimiter, stand_in))
        try:
            yield from csv.reader(
                text,
                delimiter=stand_in,
                quotechar=self._quote or None,
                quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE,
                skipinitialspace=delimiter != " ",
            )
        except csv.Error:
            return

    def _no_header(self, file: DataFile, lines: Sequence[str], raw_lines: Sequence[bytes]) -> InputError:
        if not all(is_utf8(line) and b"\0" not in line for line in raw_lines[:5]):
            return InputError(f"{file.path}: {NOT_TEXT}")
        any_delimiter = "|".join(map(re.escape, self._delimiters))
        cells = max((re.split(any_delimiter, line[:_MAX_TITLE_BYTES]) for line in lines[:5]), key=len)
        return InputError(
            f'{file.path}: no header line has the column "{self._wanted[0]}".{nearest(self._wanted[0], cells)} '
            f"It begins: {listing(cells, 12)[:_SHOWN_CHARACTERS]!r}. A table needs --label if its label has another "
            "name, --columns if it has no header, and --delimiter if that is no comma, tab, semicolon or bar. "
            "--format also reads criteo, libsvm, libffm, slot-value, feasign-slot and, with --data-feed, multislot."
        )

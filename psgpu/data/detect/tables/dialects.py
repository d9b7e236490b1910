"""The dialect of each of a job's text tables, from the options and from the files' first lines.

A file's own lines decide. Where they leave a choice open, the other files with its delimiter do.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from psgpu.config.characters import given_character
from psgpu.config.job import JobOptions
from psgpu.data.detect.tables.decimal_marks import agreed, find_marks, with_other_files
from psgpu.data.detect.tables.headers import Header, HeaderFinder
from psgpu.data.dialect import Dialect, Mark, Marks, Quoting
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.formats.tables.text_records import (
    CELLS,
    USUAL_QUOTINGS,
    Join,
    doubtful_joins,
    find_records,
    flags_for,
    single_byte,
    with_single_byte,
)
from psgpu.data.paths import HEAD_BYTES, OPENING_THREADS, DataFile
from psgpu.data.text_blocks import Text, after_lines, head_lines
from psgpu.errors import warn
from psgpu.schema import plain

_SAMPLED_BYTES = 8 << 20  # of one file. Files after the sampled rows are judged by their heads


class _Faults(NamedTuple):
    """What speaks against one quoting. The least is the best."""

    wrong_rows: int = 0
    odd_cells: int = 0


class _Survey(NamedTuple):
    """What one file's first lines show."""

    header: Header
    lines: int
    faults: dict[Quoting, _Faults]
    join: Join | None  # the first under the standard's quoting
    marks: Marks
    may_break_lines: bool  # within a cell, to judge by its head


def with_dialects(files: Sequence[DataFile], options: JobOptions, header_names: Sequence[str]) -> list[DataFile]:
    """Return the files with their dialects. A header is known by one of the `header_names`."""
    surveyor = _Surveyor(options, header_names)
    surveys: list[_Survey | None] = []
    lines = 0
    while len(surveys) < len(files) and lines < SAMPLED_ROWS:
        surveys.append(survey := surveyor.survey(files[len(surveys)], _SAMPLED_BYTES))
        lines += survey.lines if survey else 0
    with ThreadPoolExecutor(OPENING_THREADS) as pool:
        surveys += pool.map(lambda file: surveyor.survey(file, HEAD_BYTES), files[len(surveys) :])

    by_delimiter: dict[str, list[_Survey]] = {}
    for survey in filter(None, surveys):
        by_delimiter.setdefault(survey.header.delimiter, []).append(survey)
    preferred = {delimiter: _by_total_faults(alike) for delimiter, alike in by_delimiter.items()}
    agreed_marks = {delimiter: agreed([own.marks for own in alike]) for delimiter, alike in by_delimiter.items()}

    def detected(file: DataFile, survey: _Survey) -> DataFile:
        names, delimiter, header_lines = survey.header
        dialect = Dialect(
            names=names,
            delimiter=delimiter,
            header_lines=header_lines,
            quoting=min(preferred[delimiter], key=survey.faults.__getitem__),
            trusts_quotes=options.quote is not None,
            marks=with_other_files(survey.marks, agreed_marks[delimiter]),
        )
        return replace(file, dialect=dialect, quoted=survey.may_break_lines and any(dialect.quoting))

    files = [detected(file, survey) if survey else file for file, survey in zip(files, surveys, strict=True)]
    _warn_of_first_join(files, surveys)
    return files


class _Surveyor:
    def __init__(self, options: JobOptions, header_names: Sequence[str]) -> None:
        self._options = options
        self._quotings = _allowed_quotings(options)
        delimiter = given_character("delimiter", options.delimiter)
        self._headers = HeaderFinder(header_names, delimiter, self._quotings[0].quote, options.columns)
        self._knows_names = False

    def survey(self, file: DataFile, most_bytes: int) -> _Survey | None:
        """Return None for a file that is blank, or no text."""
        head = b"" if file.container else head_lines(file, SAMPLED_ROWS, most_bytes)
        if not head.strip():
            return None
        header = self._headers.find(file, head)
        if not self._knows_names:
            self._knows_names = True
            self._headers.also_know(header.names)
        text = np.frombuffer(bytearray(head), np.uint8)
        from_header = with_single_byte(text[after_lines(text, max(0, header.lines - 1)) :], header.delimiter)

        faults = dict.fromkeys(self._quotings, _Faults())
        join = None
        if len(faults) > 1 and any(
            character.encode() in head for quoting in faults for character in quoting if character
        ):
            faults, join = _compare_quotings(from_header, header, self._quotings)
        quoting = min(faults, key=faults.__getitem__)
        dialect = Dialect(names=header.names, delimiter=header.delimiter, quoting=quoting, trusts_quotes=True)
        quote, escape = self._quotings[0].quote, quoting.escape
        signs = [quote.encode()] * bool(quote) + [f"{escape}\n".encode()] * bool(escape)
        return _Survey(
            header=header,
            lines=head.count(b"\n"),
            faults=faults,
            join=join,
            marks=self._marks(text[after_lines(text, header.lines) :], dialect),
            may_break_lines=any(sign in head[:HEAD_BYTES] for sign in signs),
        )

    def _marks(self, rows: Text, dialect: Dialect) -> Marks:
        options = self._options
        if options.decimal:
            return Marks(usual=Mark(options.decimal), has_decimal_commas=options.decimal == "comma")
        lists = {plain(name) for name, separator in options.lists.items() if "," in separator}
        if "," in (options.list_separator or ""):
            lists |= set(map(plain, dialect.names)) - set(map(plain, options.dense or ()))
        return find_marks(rows, dialect, lists)


def _allowed_quotings(options: JobOptions) -> list[Quoting]:
    """Return those that the options leave open, the most usual first."""
    quote = given_character("quote", options.quote)
    escape = given_character("escape", options.escape)
    given = {name: value for name, value in (("quote", quote), ("escape", escape)) if value is not None}
    return list(dict.fromkeys(quoting._replace(**given) for quoting in USUAL_QUOTINGS))


def _compare_quotings(
    text: Text, header: Header, quotings: Sequence[Quoting]
) -> tuple[dict[Quoting, _Faults], Join | None]:
    """`text` begins with the header's own line. Return each quoting's faults, and the first one's first join."""
    delimiter = single_byte(header.delimiter)
    width = len(header.names)
    faults = {}
    first_join = None
    quoted_cells = 0
    for quoting in quotings:
        records = find_records(text, delimiter, quoting)
        joins = doubtful_joins(text, records, delimiter, quoting, width)
        if quoting == quotings[0]:
            quoted_cells = records.quoted_cells
            first_join = joins[0] if joins else None
        wrong_rows = int(np.count_nonzero(records.found[:, CELLS] != width)) + len(joins)
        # Without a quote, the cells that are neatly quoted would keep their quotes.
        faults[quoting] = _Faults(wrong_rows, odd_cells=records.odd_quotes if quoting.quote else quoted_cells)
    if first_join:
        title_lines = max(0, header.lines - 1)
        first_join = Join(first_join.first_line + title_lines, first_join.last_line + title_lines, first_join.rival)
    return faults, first_join


def _by_total_faults(surveys: Sequence[_Survey]) -> list[Quoting]:
    """Return the quotings, first the one that suits all these files best."""
    totals = {
        quoting: np.sum([own.faults[quoting] for own in surveys], axis=0).tolist() for quoting in surveys[0].faults
    }
    return sorted(totals, key=totals.__getitem__)


def _warn_of_first_join(files: Sequence[DataFile], surveys: Sequence[_Survey | None]) -> None:
    """If the standard's quoting has been kept in spite of a join, the parser refuses that."""
    for file, survey in zip(files, surveys, strict=True):
        if survey is None or survey.join is None or file.dialect is None:
            continue
        standard = next(iter(survey.faults))
        first_line, last_line, _ = survey.join
        if file.dialect.quoting != standard:
            warn(
                f"{file.path}: a quote would make one row of lines {first_line} to {last_line}. "
                f"They look like rows of their own, and are read so, as with {flags_for(file.dialect.quoting)}. "
                f"To join them, give --quote '{standard.quote}' --escape none."
            )
            return

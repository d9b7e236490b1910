"""The dialect of each of a job's text tables, from the options and from the files' first lines.

A file's own lines decide. Where they leave a choice open, the other files with its delimiter do.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from psgpu.config.characters import given_character
from psgpu.config.job import JobOptions
from psgpu.data.detect.names import Names
from psgpu.data.detect.tables.decimal_marks import agreed, find_marks, with_other_files
from psgpu.data.detect.tables.headers import Header, HeaderFinder
from psgpu.data.detect.tables.quotings import QuoteEvidence, allowed_quotings, by_total_faults, compare_quotings
from psgpu.data.dialect import Dialect, Mark, Marks
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.globs import side_by_side
from psgpu.data.paths import HEAD_BYTES, DataFile
from psgpu.data.text_blocks import Text, after_lines, head_lines
from psgpu.errors import warn

_SAMPLED_BYTES = 8 << 20  # of one file. Files after the sampled rows are judged by their heads
_MOST_WARNINGS = 10
_NO_ROWS = Dialect(names=(), delimiter=",")


class _Survey(NamedTuple):
    """What one file's first lines show."""

    header: Header
    lines: int
    quotes: QuoteEvidence
    marks: Marks
    may_break_lines: bool  # within a cell, to judge by its head


def with_dialects(files: Sequence[DataFile], options: JobOptions, header_names: Sequence[str]) -> list[DataFile]:
    """Return the files with their dialects. A header is known by one of the `header_names`."""
    surveys = _Surveyor(options, header_names).survey_all(files)
    by_delimiter: dict[str, list[_Survey]] = {}
    for of_text in filter(None, surveys):
        by_delimiter.setdefault(of_text.header.delimiter, []).append(of_text)
    preferred = {delimiter: by_total_faults([own.quotes for own in alike]) for delimiter, alike in by_delimiter.items()}
    agreed_marks = {delimiter: agreed([own.marks for own in alike]) for delimiter, alike in by_delimiter.items()}

    detected = []
    warnings = []
    for file, survey in zip(files, surveys, strict=True):
        if survey is None:
            detected.append(file if file.container else replace(file, dialect=_NO_ROWS))
            continue
        names, delimiter, header_lines = survey.header
        quoting = survey.quotes.best(preferred[delimiter])
        dialect = Dialect(
            names=names,
            delimiter=delimiter,
            header_lines=header_lines,
            quoting=quoting,
            trusts_quotes=options.quote is not None or survey.quotes.join_is_likely,
            marks=with_other_files(survey.marks, agreed_marks[delimiter]),
        )
        detected.append(replace(file, dialect=dialect, quoted=survey.may_break_lines and any(quoting)))
        if options.quote is None and (warning := survey.quotes.warning(quoting)):
            warnings.append(f"{file.path}: {warning}")
    for warning in warnings[:_MOST_WARNINGS]:
        warn(warning)
    if len(warnings) > _MOST_WARNINGS:
        warn(f"{len(warnings) - _MOST_WARNINGS:,} more files have such quotes")
    return detected


class _Surveyor:
    def __init__(self, options: JobOptions, header_names: Sequence[str]) -> None:
        self._options = options
        self._quotings = allowed_quotings(options)
        delimiter = given_character("delimiter", options.delimiter)
        self._headers = HeaderFinder(header_names, delimiter, self._quotings[0].quote, options.columns)

    def survey_all(self, files: Sequence[DataFile]) -> list[_Survey | None]:
        """None stands for a file that is no text, or has no rows."""
        surveys: list[_Survey | None] = []
        lines = 0
        while len(surveys) < len(files) and lines < SAMPLED_ROWS:
            survey = self._survey(files[len(surveys)], _SAMPLED_BYTES)
            surveys.append(survey)
            if survey and not lines:
                self._headers.also_know(survey.header.names)
            lines += survey.lines if survey else 0
        return surveys + side_by_side(lambda file: self._survey(file, HEAD_BYTES), files[len(surveys) :])

    def _survey(self, file: DataFile, most_bytes: int) -> _Survey | None:
        head = b"" if file.container else head_lines(file, SAMPLED_ROWS, most_bytes)
        lines = head.count(b"\n")
        is_whole_file = len(head) < most_bytes and lines < SAMPLED_ROWS
        if is_whole_file and not head.strip():
            return None
        header = self._headers.find(file, head)
        text = np.frombuffer(bytearray(head), np.uint8)
        rows_begin = after_lines(text, header.lines)
        if is_whole_file and not head[rows_begin:].strip():
            return None

        quotes = compare_quotings(text, header, self._quotings)
        quoting = quotes.best()
        has_quote = quotes.standard.quote != "" and quotes.standard.quote.encode() in head[:HEAD_BYTES]
        has_escaped_newline = quoting.escape != "" and f"{quoting.escape}\n".encode() in head[:HEAD_BYTES]
        dialect = Dialect(names=header.names, delimiter=header.delimiter, quoting=quoting, trusts_quotes=True)
        marks = self._marks(text[rows_begin:], dialect)
        return _Survey(header, lines, quotes, marks, may_break_lines=has_quote or has_escaped_newline)

    def _marks(self, rows: Text, dialect: Dialect) -> Marks:
        options = self._options
        if options.decimal:
            return Marks(usual=Mark(options.decimal), has_decimal_commas=options.decimal == "comma")
        split_at_commas = [pattern for pattern, separator in options.lists.items() if "," in separator]
        splits_all = "," in (options.list_separator or "")
        lists: set[str] = set()
        if split_at_commas or splits_all:
            names = Names.of(name for name in dialect.names if name)
            if splits_all:
                lists = set(names.slots) - set(names.matching(options.dense or ()))
            lists.update(names.matching(split_at_commas))
        return find_marks(rows, dialect, lists)

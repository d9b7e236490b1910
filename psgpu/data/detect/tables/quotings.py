"""Which reading of the quotes suits a text table's first lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psgpu.config.characters import given_character
from psgpu.config.job import JobOptions
from psgpu.data.detect.tables.headers import Header
from psgpu.data.dialect import Quoting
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
from psgpu.data.text_blocks import Text, after_lines


class Faults(NamedTuple):
    """What speaks against one quoting. The least is the best."""

    wrong_rows: int = 0
    odd_cells: int = 0


class QuoteEvidence(NamedTuple):
    faults: dict[Quoting, Faults]  # of each quoting that the options allow, the standard's first
    join: Join | None = None  # the first that the standard's makes of lines that look like rows
    join_is_likely: bool = False  # the file quotes many other cells, and all as the standard says

    @property
    def standard(self) -> Quoting:
        return next(iter(self.faults))

    def best(self, preferred: Sequence[Quoting] = ()) -> Quoting:
        """Of equally good ones, return the first among the `preferred`."""
        return min(preferred or self.faults, key=self.faults.__getitem__)

    def warning(self, chosen: Quoting) -> str | None:
        """Tell of a choice between two readings that give different rows. The parser refuses an unlikely join."""
        if self.join is None:
            return None
        lines = f"lines {self.join.first_line} to {self.join.last_line}"
        if chosen != self.standard:
            return (
                f"a quote would make one row of {lines}. They look like rows of their own, and are read so, as with "
                f"{flags_for(chosen)}. To join them, give {flags_for(self.standard)} --escape none."
            )
        if self.join_is_likely:
            return (
                f"a quote makes one row of {lines}, which also look like rows of their own. If they are, give "
                f"{flags_for(self.join.rival)}; {flags_for(chosen)} confirms this reading."
            )
        return None


def allowed_quotings(options: JobOptions) -> list[Quoting]:
    """Return those that the options leave open, the most usual first."""
    quote = given_character("quote", options.quote)
    escape = given_character("escape", options.escape)
    given = {name: value for name, value in (("quote", quote), ("escape", escape)) if value is not None}
    return list(dict.fromkeys(quoting._replace(**given) for quoting in USUAL_QUOTINGS))


def compare_quotings(head: Text, header: Header, quotings: Sequence[Quoting]) -> QuoteEvidence:
    """`head` is a file's first lines."""
    special = [ord(character) for quoting in quotings for character in quoting if character]
    if len(quotings) == 1 or not any((head == byte).any() for byte in set(special)):
        return QuoteEvidence(dict.fromkeys(quotings, Faults()))
    title_lines = max(0, header.lines - 1)
    text = with_single_byte(head[after_lines(head, title_lines) :], header.delimiter)
    delimiter = single_byte(header.delimiter)
    width = len(header.names)

    evidence = QuoteEvidence({})
    quoted_cells = 0
    for quoting in quotings:
        records = find_records(text, delimiter, quoting)
        misfits = int(np.count_nonzero(records.found[:, CELLS] != width))
        joins = doubtful_joins(text, records, delimiter, quoting, width, with_unfinished=True)
        if quoting == quotings[0]:
            quoted_cells = records.quoted_cells
            if joins:
                is_neat = not (misfits or records.odd_quotes) and joins[-1].last_line <= records.whole_lines
                first_line, last_line, rival = joins[0]
                join = Join(first_line + title_lines, last_line + title_lines, rival)
                evidence = QuoteEvidence({}, join, join_is_likely=is_neat and quoted_cells > 2 * len(joins))
            if evidence.join_is_likely:
                joins = []
        # Without a quote, the cells that are neatly quoted would keep their quotes.
        odd_cells = records.odd_quotes if quoting.quote else quoted_cells
        evidence.faults[quoting] = Faults(wrong_rows=misfits + len(joins), odd_cells=odd_cells)
    return evidence


def by_total_faults(of_files: Sequence[QuoteEvidence]) -> list[Quoting]:
    """Return the quotings, first the one that suits all these files best."""

    def total(quoting: Quoting) -> tuple[int, ...]:
        return tuple(map(sum, zip(*(evidence.faults[quoting] for evidence in of_files), strict=True)))

    return sorted(of_files[0].faults, key=total)

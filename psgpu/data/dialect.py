"""How the cells of one CSV or TSV file are written. The detector decides it, and the parser only follows it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from psgpu.schema import plain


class Mark(enum.Enum):
    """What is known of a column's decimal mark. It decides what 1.234 and 1,234 mean."""

    POINT = "point"  # 1.234 and 1234
    COMMA = "comma"  # 1234 and 1.234
    UNKNOWN = "unknown"  # 1.234, and no number
    LIKELY_COMMA = "likely comma"  # no number, and 1.234: only the column's surroundings speak for the comma

    @property
    def is_comma(self) -> bool:
        return self in (Mark.COMMA, Mark.LIKELY_COMMA)


@dataclass(frozen=True, kw_only=True)
class Marks:
    """The decimal marks of a file's columns."""

    usual: Mark = Mark.UNKNOWN
    others: Mapping[str, Mark] = field(default_factory=dict)  # by the column's plain name
    # Some cell is a number with a decimal comma. Features with the spelling "original" then give 1,5 the key of 1.5.
    has_decimal_commas: bool = False

    def of(self, name: str) -> Mark:
        return self.others.get(plain(name), self.usual)


class Quoting(NamedTuple):
    """An empty text means that there is no such character."""

    quote: str = '"'  # within a quoted cell, two of them stand for one
    escape: str = ""  # before a quote, a delimiter, a line break or itself, it makes that plain text


@dataclass(frozen=True, kw_only=True)
class Dialect:
    names: tuple[str, ...]  # of the columns
    delimiter: str
    header_lines: int = 1  # the header's own line and those above it
    quoting: Quoting = field(default_factory=Quoting)
    trusts_quotes: bool = False  # they may join lines that would also be rows by themselves
    marks: Marks = field(default_factory=Marks)

"""A slot as the data or its description shows it, before it has a role."""

import enum
from dataclasses import dataclass

from psgpu.schema import Spelling


class LeftOut(enum.Enum):
    """Why slots are no features unless they are named. A value goes on from "not used, as"."""

    EXCLUDED = "--exclude names them"
    UNIQUE = "they differ in every row"
    TIMES = "they are times that do not come again (--time takes their hour and weekday)"
    INDEX = "they are the index of a data frame"
    NESTED = "their cells are neither values nor lists of values"
    RAGGED = "they are lists of numbers with different lengths"
    INEXACT = "they are floats that have lost the last digits of their ids"
    ABSENT = "some file lacks them"
    REPEATED = "a file has several columns of their name"
    TIME_PARTITION = "they are directories by time"
    ONE_PARTITION = "they are directories with one value"


@dataclass(frozen=True)
class Slot:
    """A slot of a feed description, or a column that was found in data of another format."""

    name: str
    holds_keys: bool
    used: bool = True  # or else no glob, range or usual name chooses it
    width: int | None = None  # values in a line, where that is declared
    numeric: bool = True  # it may be read as numbers
    left_out: LeftOut | None = None
    detail: str = ""  # of that reason, such as a type or a file
    spelling: Spelling = "original"  # that suits its values
    has_lists: bool = False  # a table's column of lists, or of text in brackets
    separator: str | None = None  # at which a table's column was split
    is_partition: bool = False  # its values are the names of directories
    unsigned: bool = False  # a table's uint64 column
    empty: bool = False  # a table's column without a value in the first rows

    @property
    def described(self) -> str:
        return f"{self.name} ({self.detail})" if self.detail else self.name

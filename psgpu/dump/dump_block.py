"""A block of a dump in memory: consecutive instances as columns, and the parameter lines among them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.ragged import Offsets, Ragged, offsets_of

# What a reader may ask for besides fields.
ID, CONTENT, PARAMETERS = "ins_id", "content", "(parameters)"

ABSENT = -1  # the count of a field in an instance that lacks it


@dataclass(frozen=True)
class AllFields:
    """Asks a reader for the fields whose names have one of the prefixes, and for what is named `besides`."""

    besides: Collection[str]
    prefixes: tuple[str, ...] = ("",)

    def __contains__(self, name: object) -> bool:
        is_field = name not in (ID, CONTENT, PARAMETERS)
        return name in self.besides or (is_field and str(name).startswith(self.prefixes))


class Column(NamedTuple):
    """One field's values, instance after instance."""

    values: NDArray[np.float64]
    exact: NDArray[np.uint64]  # a whole number as it was written; any other value as its float64 bits
    counts: NDArray[np.int64]  # [instances]: the number of values, or ABSENT
    whole: bool  # all values are unsigned whole numbers

    @property
    def offsets(self) -> Offsets:
        return offsets_of(np.maximum(self.counts, 0))


class Parameter(NamedTuple):
    """A dense parameter's values at one batch."""

    name: str
    batch: int
    values: NDArray[np.float64]


@dataclass
class DumpBlock:
    lines: NDArray[np.int64]  # [instances]: the line number of each, from 1
    ids: Ragged | None  # None if the dump has none, or they were not asked for; likewise the content
    content: Ragged | None
    fields: dict[str, Column]  # those that were asked for
    names: list[str]  # of all fields
    parameters: list[Parameter]
    line_count: int  # with parameter lines and blank lines
    path: str = ""


def text_of(texts: Ragged, row: int) -> str:
    """One instance's id or content. Bytes that are not UTF-8 become escapes."""
    return texts[row : row + 1].data.tobytes().decode(errors="backslashreplace")

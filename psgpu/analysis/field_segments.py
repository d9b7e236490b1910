"""A dump's instances, divided by the values of one field."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.group_auc import distinct_pairs
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import CONTENT, ID, Column, DumpBlock, text_of
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.native.pages import Growing
from psgpu.table.sharding import group_by

MAX_SEGMENTS = 10_000  # if they are named


class FieldSegments:
    """One segment for each value of a field, or of the id or the content, numbered in order of appearance.

    An instance is in the segment of each value that it has. Only `named` segments have `headings`.
    """

    def __init__(self, dump: Dump, field: str, named: bool) -> None:
        self.field = field
        self._dump = dump
        self._names: list[str] = []
        self._named = named
        self._index = KeyIndex()
        self._rows = Growing(np.int64)
        self._numbers = Growing(np.int32)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def members(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """For each pair of an instance and a segment that it is in, the instance's row and the segment's number."""
        return self._rows.array, self._numbers.array

    @property
    def keys(self) -> NDArray[np.uint64]:
        """Each segment's value: a whole number as it is, another number as its bits, and a text as its hash."""
        return self._index.keys

    def headings(self) -> list[dict[str, str | None]]:
        """For each: as "segment" what the dump has, and as "value" the data's value for that key, if it is known."""
        values = self._dump.values_of(self.field, self.keys.tolist())
        return [{"segment": name, "value": value} for name, value in zip(self._names, values, strict=True)]

    def split(self) -> list[NDArray[np.int64]]:
        """The rows of each segment's instances."""
        if not len(self):
            return []
        rows, numbers = self.members
        order, sizes = group_by(numbers, len(self))
        return np.split(rows[order], np.cumsum(sizes)[:-1])

    def add(self, block: DumpBlock, first_row: int, kept: NDArray[np.bool_] | None = None) -> None:
        """Add a block's instances, or those that are `kept`. The first of them is row `first_row` of the dump."""
        texts = {ID: block.ids, CONTENT: block.content}.get(self.field)
        name_at: Callable[[int], str]
        if self.field in block.fields:
            column = block.fields[self.field]
            rows = np.repeat(np.arange(len(block.lines)), np.maximum(column.counts, 0))
            values = column.exact
            name_at = partial(_value_name, column)
            has_lists = column.counts.max(initial=0) > 1
        elif texts is not None:
            rows = np.arange(len(texts))
            values = hash_texts(texts)
            name_at = partial(text_of, texts)
            has_lists = False
        else:
            raise self._dump.missing_field_error(self.field, block)

        places: Any = range(len(values))  # in the block, of the values that count
        if kept is not None:
            places = np.flatnonzero(kept[rows])
            values = values[places]
            rows = (np.cumsum(kept) - 1)[rows[places]]
        numbers = self._index.insert(values)
        self._names += [name_at(places[i]) for i in self._first_of_unnamed(numbers)]
        if has_lists:
            rows, numbers = distinct_pairs(rows, numbers)
        self._rows.extend(len(rows))[:] = rows + first_row
        self._numbers.extend(len(rows))[:] = numbers

    def _first_of_unnamed(self, numbers: NDArray[np.int32]) -> list[int]:
        """For each segment that still needs a name, its first position among these numbers."""
        if not self._named or len(self) == len(self._names):
            return []
        if len(self) > MAX_SEGMENTS:
            raise InputError(
                f'--by: "{self.field}" has more than {MAX_SEGMENTS:,} values, the limit. --group takes any number.'
            )
        distinct, firsts = np.unique(numbers, return_index=True)
        return firsts[distinct >= len(self._names)].tolist()


def _value_name(column: Column, i: int) -> str:
    value = float(column.values[i])
    is_whole = float(column.exact[i]) == value
    return str(column.exact[i]) if is_whole else f"{value:.7g}"

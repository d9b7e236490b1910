"""A dump's instances, divided by the values of one field."""

import numpy as np
from numpy.typing import NDArray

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

    An instance is in the segment of each value that it has. If `named`, `names` has each segment's value as text.
    """

    def __init__(self, field: str, named: bool) -> None:
        self.field = field
        self.names: list[str] = []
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

    def split(self) -> list[NDArray[np.int64]]:
        """The rows of each segment's instances."""
        if not len(self):
            return []
        rows, numbers = self.members
        order, sizes = group_by(numbers, len(self))
        return np.split(rows[order], np.cumsum(sizes)[:-1])

    def add(self, dump: Dump, block: DumpBlock, first_row: int) -> None:
        """Add a block, whose first instance is row `first_row` of the dump."""
        texts = {ID: block.ids, CONTENT: block.content}.get(self.field)
        if self.field in block.fields:
            column = block.fields[self.field]
            rows = np.repeat(np.arange(len(block.lines)), np.maximum(column.counts, 0))
            numbers = self._index.insert(column.exact)
            self.names += [_value_name(column, i) for i in self._first_of_unnamed(numbers)]
            if column.counts.max(initial=0) > 1:
                rows, numbers = _distinct_pairs(rows, numbers)  # a value that an instance has twice counts once
        elif texts is not None:
            rows = np.arange(len(texts))
            numbers = self._index.insert(hash_texts(texts))
            self.names += [text_of(texts, i) for i in self._first_of_unnamed(numbers)]
        else:
            raise dump.missing_field_error(self.field, block)
        self._rows.extend(len(rows))[:] = rows + first_row
        self._numbers.extend(len(rows))[:] = numbers

    def _first_of_unnamed(self, numbers: NDArray[np.int32]) -> list[int]:
        """For each segment that still needs a name, its first position among these numbers."""
        if not self._named or len(self) == len(self.names):
            return []
        if len(self) > MAX_SEGMENTS:
            raise InputError(
                f'--by: "{self.field}" has more than {MAX_SEGMENTS:,} values, the limit. --group takes any number.'
            )
        distinct, firsts = np.unique(numbers, return_index=True)
        return firsts[distinct >= len(self.names)].tolist()


def _value_name(column: Column, i: int) -> str:
    value = float(column.values[i])
    is_whole = float(column.exact[i]) == value
    return str(column.exact[i]) if is_whole else f"{value:.7g}"


def _distinct_pairs(rows: NDArray[np.int64], numbers: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    pairs = np.unique(rows << 32 | numbers)  # one word for each pair sorts much faster than two columns
    return pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)

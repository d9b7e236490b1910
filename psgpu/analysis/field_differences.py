"""The fields in which the same instances of two dumps differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.scores import Floats
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import ABSENT, Column, DumpBlock, text_of
from psgpu.dump.dump_reader import Dump
from psgpu.native.key_index import KeyIndex
from psgpu.native.ragged import Offsets, Ragged, offsets_of

RowNumbers = NDArray[np.int64]

_VALUES_IN_MEMORY = 1 << 25


@dataclass
class FieldDifference:
    different: int = 0  # instances
    largest: float = 0.0  # of the finite differences
    example: str | None = None  # the id of an instance that differs


class Matches(NamedTuple):
    """The instances of a block whose hashed ids are in an index."""

    block: DumpBlock
    ids: Ragged  # of all the block's instances
    rows: RowNumbers  # in the block
    numbers: NDArray[np.int32]  # in the index


def matches_in(dump: Dump, index: KeyIndex) -> Iterator[Matches]:
    for block in dump.blocks():
        if block.ids is not None and len(block.ids):
            numbers = index.find(hash_texts(block.ids))
            yield Matches(block, block.ids, np.flatnonzero(numbers >= 0), numbers[numbers >= 0])


def compare_fields(
    a: Dump, b: Dump, ids: NDArray[np.uint64], tolerance: float, value_count: int
) -> dict[str, FieldDifference]:
    """Compare the fields that both dumps have shown. Whole numbers must be equal, and others within the tolerance.

    `ids` are hashed, and each dump has each of them once. `value_count` is the number of values in a dump. If those
    do not fit in memory, the dumps are read several times, each time for a share of the ids.
    """
    differences = {name: FieldDifference() for name in a.fields if name in b.fields}
    for share in np.array_split(ids, 1 + value_count // _VALUES_IN_MEMORY):
        index = KeyIndex(len(share))
        index.insert(share)
        columns, rows_by_number = _load_fields(a, index, list(differences))
        offsets = {name: column.offsets for name, column in columns.items()}
        for matches in matches_in(b, index):
            for name, difference in differences.items():
                in_a = _take(columns[name], rows_by_number[matches.numbers], offsets[name])
                gaps = _gaps(in_a, _matched_field(matches, name))
                different = np.flatnonzero(gaps > tolerance)
                difference.different += len(different)
                difference.largest = max(difference.largest, float(gaps[np.isfinite(gaps)].max(initial=0)))
                if len(different) and difference.example is None:
                    difference.example = text_of(matches.ids, matches.rows[different[0]])
    return differences


def _load_fields(dump: Dump, index: KeyIndex, names: list[str]) -> tuple[dict[str, Column], RowNumbers]:
    """These fields of the instances in the index, and each instance's row in them by its number in the index."""
    parts: dict[str, list[Column]] = {name: [] for name in names}
    rows_by_number = np.empty(len(index), np.int64)
    loaded = 0
    for matches in matches_in(dump, index):
        rows_by_number[matches.numbers] = loaded + np.arange(len(matches.rows))
        loaded += len(matches.rows)
        for name in names:
            parts[name].append(_matched_field(matches, name))
    return {name: _concatenate(parts[name]) for name in names}, rows_by_number


def _matched_field(matches: Matches, name: str) -> Column:
    column = matches.block.fields.get(name)
    if column is None:
        return Column(np.empty(0), np.empty(0, np.uint64), np.full(len(matches.rows), ABSENT), whole=True)
    return _take(column, matches.rows, column.offsets)


def _concatenate(parts: list[Column]) -> Column:
    return Column(
        values=np.concatenate([part.values for part in parts]),
        exact=np.concatenate([part.exact for part in parts]),
        counts=np.concatenate([part.counts for part in parts]),
        whole=all(part.whole for part in parts),
    )


def _take(column: Column, rows: RowNumbers, offsets: Offsets) -> Column:
    """`offsets` are the column's, which take a pass over all of it to compute."""
    return Column(
        values=Ragged(column.values, offsets)[rows].data,
        exact=Ragged(column.exact, offsets)[rows].data,
        counts=column.counts[rows],
        whole=column.whole,
    )


def _gaps(a: Column, b: Column) -> Floats:
    """Each instance's largest difference. It is infinite for other lengths, other keys, or NaN on one side."""
    same_length = a.counts == b.counts
    gaps = np.where(same_length, 0, np.inf)
    compared = np.flatnonzero(same_length & (a.counts > 0))
    if not len(compared):
        return gaps
    a = _take(a, compared, a.offsets)
    b = _take(b, compared, b.offsets)
    if a.whole and b.whole:
        value_gaps = np.full(len(a.values), np.inf)
    else:
        with np.errstate(invalid="ignore"):
            value_gaps = np.nan_to_num(np.abs(a.values - b.values), nan=np.inf, posinf=np.inf)
    equal = (a.exact == b.exact) | (np.isnan(a.values) & np.isnan(b.values))
    value_gaps[equal] = 0
    gaps[compared] = np.maximum.reduceat(value_gaps, offsets_of(a.counts)[:-1])
    return gaps

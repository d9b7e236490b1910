"""The form of rows in a segment: those of `packed_rows.py`, with the key in front and a checksum in place of the link.

    key  checksum  the rest of the head  the tail, if the row has embedx

A record has the rows without embedx, and then those with it. So it is two *blocks* of rows of one size each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.checkpoint.records import PackedRowsEntry, WriteOrigin
from psgpu.native.jit import Pointer, at, copy, inline, load, prefetch, specialised, store
from psgpu.table.layout import WORD_BYTES, Keys, Layout
from psgpu.table.sharding import SPLITMIX_STEP, mix
from psgpu.table.store import packed_rows
from psgpu.table.store.packed_rows import Floats, Found, Packed

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

_CHECKSUM = 8  # the offsets in a row
_VALUES = 12
_ROWS_AHEAD = 8  # how far ahead rows are prefetched
_FIRST_FACTOR = 0x9E3779B1  # odd
_FACTOR_STEP = 0x85EBCA6A  # even


class Encoded(NamedTuple):
    entry: PackedRowsEntry
    data: memoryview
    places: Numbers  # of each given row among the record's


def row_bytes(layout: Layout, has_embedx: bool) -> int:
    return _CHECKSUM + packed_rows.nbytes(layout, keys=1, with_embedx=has_embedx)


def total_bytes(layout: Layout, without_embedx: int, with_embedx: int) -> int:
    return without_embedx * row_bytes(layout, False) + with_embedx * row_bytes(layout, True)


def encode(table_id: int, layout: Layout, keys: Keys, packed: Packed, origin: WriteOrigin | None = None) -> Encoded:
    with_embedx = int(np.count_nonzero(packed.have_tails()))
    without_embedx = len(keys) - with_embedx
    data = np.empty(total_bytes(layout, without_embedx, with_embedx), np.uint8)
    places = np.empty(len(keys), np.int64)
    run = _encode(packed_rows.head_words(layout), packed_rows.tail_words(layout))
    run(np.require(keys, requirements=["C", "W"]), *packed, without_embedx, data, places)
    entry = PackedRowsEntry(table=table_id, without_embedx=without_embedx, with_embedx=with_embedx, origin=origin)
    return Encoded(entry, data.data, places)


def keys_in(layout: Layout, data: memoryview, without_embedx: int, with_embedx: int) -> Keys:
    """The keys of a record's rows."""
    first_block = np.ndarray(without_embedx, np.uint64, data, offset=0, strides=row_bytes(layout, False))
    second_start = total_bytes(layout, without_embedx, 0)
    second_block = np.ndarray(with_embedx, np.uint64, data, offset=second_start, strides=row_bytes(layout, True))
    return np.concatenate([first_block, second_block])


@inline
def _checksum(row: Pointer, size: int) -> np.uint32:
    """Each word has another odd factor, so a change to any one changes the sum. Unlike a hash's loop, it vectorises."""
    total = np.uint64(SPLITMIX_STEP)  # so that a row of zeros is not sound
    for i in range((size - _VALUES) // WORD_BYTES):
        factor = np.uint32(_FIRST_FACTOR + i * _FACTOR_STEP)
        total += np.uint64(load(at(row, _VALUES + WORD_BYTES * i), np.uint32)) * np.uint64(factor)
    return np.uint32(mix(total ^ mix(load(row, np.uint64))))


@specialised
def _encode(head_size: int, tail_size: int) -> Callable[..., None]:
    short_size = _CHECKSUM + WORD_BYTES * head_size
    long_size = short_size + WORD_BYTES * tail_size

    def run(
        keys: Keys, heads: Floats, tails: Floats, found: Found, without_embedx: int, data: Bytes, places: Numbers
    ) -> None:
        short_rows = 0
        long_rows = 0
        for i in range(len(keys)):
            head = at(heads, found[i] * head_size)
            link = np.int64(load(head, np.uint32))
            if link:
                places[i] = without_embedx + long_rows
                row = at(data, without_embedx * short_size + long_rows * long_size)
                long_rows += 1
                copy(at(row, short_size), at(tails, (link - 1) * tail_size), long_size - short_size)
            else:
                places[i] = short_rows
                row = at(data, short_rows * short_size)
                short_rows += 1
            store(row, keys[i])
            copy(at(row, _VALUES), at(head, 1), short_size - _VALUES)
        # In a loop of their own, the checksums do not wait for the stores just before them.
        for i in range(short_rows):
            row = at(data, i * short_size)
            store(at(row, _CHECKSUM), _checksum(row, short_size))
        for i in range(long_rows):
            row = at(data, short_rows * short_size + i * long_size)
            store(at(row, _CHECKSUM), _checksum(row, long_size))

    return run


def decode(
    data: Bytes, offsets: Numbers, sizes: Numbers, keys: Keys, heads: Floats, tails: Floats, first_row: int
) -> int:
    """Row i of the data gives `keys[i]`, and the head and the tail with the number `first_row + i`.

    Returns the first i whose checksum is wrong, or -1.
    """
    return _decode(heads.shape[1], tails.shape[1])(data, offsets, sizes, keys, heads, tails, first_row)


@specialised
def _decode(head_size: int, tail_size: int) -> Callable[..., int]:
    short_size = _CHECKSUM + WORD_BYTES * head_size
    long_size = short_size + WORD_BYTES * tail_size

    def run(
        data: Bytes, offsets: Numbers, sizes: Numbers, keys: Keys, heads: Floats, tails: Floats, first_row: int
    ) -> int:
        for i in range(len(offsets)):
            if i + _ROWS_AHEAD < len(offsets):
                prefetch(at(data, offsets[i + _ROWS_AHEAD]))
                prefetch(at(data, offsets[i + _ROWS_AHEAD] + short_size))
            row = at(data, offsets[i])
            has_tail = sizes[i] > short_size
            checksum = _checksum(row, long_size) if has_tail else _checksum(row, short_size)
            if load(at(row, _CHECKSUM), np.uint32) != checksum:
                return i
            number = first_row + i
            head = at(heads, number * head_size)
            keys[i] = load(row, np.uint64)
            copy(at(head, 1), at(row, _VALUES), head_size - 1)
            store(head, np.uint32(number + 1 if has_tail else 0))
            if has_tail:
                copy(at(tails, number * tail_size), at(row, short_size), tail_size)
        return -1

    return run

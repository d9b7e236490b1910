"""Merging the duplicates of a push."""

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, kernel
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import CLICK, COUNT_COLUMNS, SHOW, SLOT, Keys

Floats = NDArray[np.float32]


def merge_pushes(keys: Keys, counts: Floats, grads: Floats) -> tuple[Keys, Floats, Floats]:
    """The distinct keys, with their merged counts [distinct, 3] and their summed gradients [distinct, width].

    Sums are taken in float64. One that overflows float32 becomes infinite, for the caller to refuse.
    """
    index = KeyIndex(len(keys))
    rows = index.insert(keys)
    if len(index) == len(keys):
        return keys, counts, grads
    sums = np.zeros((len(index), grads.shape[1]), np.float64)
    _add_rows(rows, grads, sums)
    with np.errstate(over="ignore"):
        return index.keys, merge_counts(rows, counts, len(index)), sums.astype(np.float32)


def merge_counts(rows: NDArray[np.int32], counts: Floats, distinct: int) -> Floats:
    """Merge `counts[i]` into row `rows[i]`: sum show and click, and take the smallest slot. A negative slot is none."""
    merged = np.zeros((distinct, COUNT_COLUMNS), np.float64)
    merged[:, SLOT] = -1
    _merge_counts(rows, counts, merged)
    with np.errstate(over="ignore"):
        return merged.astype(np.float32)


@inline
def _merge_count(total: Pointer, count: Pointer) -> None:
    total[SHOW] += count[SHOW]
    total[CLICK] += count[CLICK]
    if total[SLOT] < 0 or 0 <= count[SLOT] < total[SLOT]:
        total[SLOT] = count[SLOT]


@kernel
def _merge_counts(rows: NDArray[np.int32], counts: Floats, merged: NDArray[np.float64]) -> None:
    for i in range(len(rows)):
        _merge_count(at(merged, COUNT_COLUMNS * rows[i]), at(counts, COUNT_COLUMNS * i))


@kernel
def _add_rows(rows: NDArray[np.int32], values: Floats, sums: NDArray[np.float64]) -> None:
    width = values.shape[1]
    for i in range(len(rows)):
        total = at(sums, rows[i] * width)
        value = at(values, i * width)
        for column in range(width):
            total[column] += value[column]

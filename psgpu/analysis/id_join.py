"""Which instances of two runs, A and B, are the same."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.key_index import KeyIndex

Ids = NDArray[np.uint64]  # hashed
RowNumbers = NDArray[np.int64]


class Join(NamedTuple):
    """The instances whose id each run has once, in A's order."""

    rows_in_a: RowNumbers
    rows_in_b: RowNumbers
    left_out: dict[str, Ids]  # the other ids, by the reason


def join_ids(ids_a: Ids, ids_b: Ids) -> Join:
    index = KeyIndex(len(ids_a))
    numbers_a = index.insert(ids_a)
    numbers_b = index.insert(ids_b)
    times_in_a = np.bincount(numbers_a, minlength=len(index))
    times_in_b = np.bincount(numbers_b, minlength=len(index))
    once_in_each = (times_in_a == 1) & (times_in_b == 1)
    rows_in_a = np.flatnonzero(once_in_each[numbers_a])
    row_in_b_by_number = np.empty(len(index), np.int64)
    row_in_b_by_number[numbers_b] = np.arange(len(ids_b))
    left_out = {
        "only_in_a": index.keys[times_in_b == 0],
        "only_in_b": index.keys[times_in_a == 0],
        "repeated_in_a": index.keys[times_in_a > 1],
        "repeated_in_b": index.keys[times_in_b > 1],
    }
    return Join(rows_in_a, row_in_b_by_number[numbers_a[rows_in_a]], left_out)

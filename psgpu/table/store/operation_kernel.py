"""Applying `RowOperation`s to rows, in the float32 arithmetic of `lifecycle.py`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, kernel, load, store
from psgpu.table.layout import CLICK_COEFF, DELTA_SCORE, NONCLK_COEFF, UNSEEN_DAYS, Layout, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.rules import score
from psgpu.table.store.packed_rows import COUNTS, HISTORY, Floats

# The columns of an encoded operation. The two coefficients come first, where `score` looks for them.
_COLUMNS = 7
_KIND, _RATE, _LEAST_SCORE, _MOST_UNSEEN_DAYS, _LEAST_DELTA_SCORE = range(2, _COLUMNS)
_KINDS = ("decay", "age", "publish")
_DECAY, _AGE, _PUBLISH = range(len(_KINDS))

_NONE_HAD = np.empty(0, np.int64)


def encode(operations: Sequence[RowOperation]) -> Floats:
    encoded = np.empty((len(operations), _COLUMNS), np.float32)
    for numbers, operation in zip(encoded, operations, strict=True):
        numbers[NONCLK_COEFF] = operation.nonclk_coeff
        numbers[CLICK_COEFF] = operation.click_coeff
        numbers[_KIND] = _KINDS.index(operation.kind)
        numbers[_RATE] = operation.rate
        numbers[_LEAST_SCORE] = operation.least_score
        numbers[_MOST_UNSEEN_DAYS] = operation.most_unseen_days
        numbers[_LEAST_DELTA_SCORE] = operation.least_delta_score
    return encoded


def apply_to_heads(layout: Layout, operations: Floats, heads: Floats, had: NDArray[np.int64] = _NONE_HAD) -> None:
    """Apply the encoded operations in order. With `had`, head i skips the first `had[i]` of them."""
    assert not layout.serving
    _apply(operations, had, layout.count_words == 2, heads, COUNTS, heads, HISTORY)


def apply_to_rows(layout: Layout, operations: Sequence[RowOperation], stored: StoredRows) -> None:
    if operations:
        _apply(encode(operations), _NONE_HAD, layout.count_words == 2, stored.rows, 0, stored.history, 0)


@kernel
def _apply(
    operations: Floats,
    had: NDArray[np.int64],
    has_double_counts: bool,
    with_counts: Floats,
    counts_word: int,
    with_history: Floats,
    history_word: int,
) -> None:
    """Each row's show and click begin at `counts_word` of one array, and its history at `history_word` of another."""
    for i in range(len(with_counts)):
        counts = at(with_counts, i * with_counts.shape[1] + counts_word)
        history = at(with_history, i * with_history.shape[1] + history_word)
        for number in range(had[i] if len(had) else 0, len(operations)):
            operation = at(operations, number * _COLUMNS)
            show = load(counts, np.float64) if has_double_counts else np.float64(counts[0])
            click = load(at(counts, 2), np.float64) if has_double_counts else np.float64(counts[1])
            if operation[_KIND] == _AGE:
                history[UNSEEN_DAYS] += 1
            elif operation[_KIND] == _PUBLISH:
                if (
                    score(operation, show, click) >= operation[_LEAST_SCORE]
                    and history[UNSEEN_DAYS] <= operation[_MOST_UNSEEN_DAYS]
                    and history[DELTA_SCORE] >= operation[_LEAST_DELTA_SCORE]
                ):
                    history[DELTA_SCORE] = 0
            elif has_double_counts:
                store(counts, show * operation[_RATE])
                store(at(counts, 2), click * operation[_RATE])
            else:
                counts[0] *= operation[_RATE]
                counts[1] *= operation[_RATE]

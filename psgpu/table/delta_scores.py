"""What a write of a trained row adds to its delta_score.

A key's *scores* are its stored show, click and delta_score, as a row of a float64 array [n, 3]. A worker that keeps
rows for several passes advances their scores after each, and writes the last delta_score along with the row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig
from psgpu.native.jit import Pointer, at, inline, kernel
from psgpu.table.layout import CLICK, SCORE_COLUMNS, SHOW, STORED_DELTA_SCORE, Scores, settings
from psgpu.table.rules import score


@inline
def score_of_change(settings: Pointer, old_show: Any, old_click: Any, show: Any, click: Any) -> np.float32:
    """What is added to delta_score, in float32, when a row with these float64 counts replaces one with the old."""
    return score(settings, show - old_show, click - old_click)


def advance_scores(table: TableConfig, scores: Scores, rows: NDArray[np.int32], counts: NDArray[np.floating]) -> None:
    """Change `scores[rows]` as a server would on a write of rows with the show and click `counts` [n, 2].

    `table` has the lease holder's coefficients. A row whose counts are unchanged gains nothing.
    """
    assert len(rows) == len(counts) and rows.max(initial=-1) < len(scores)
    _advance(settings(table), scores, rows, np.ascontiguousarray(counts, np.float64))


@kernel
def _advance(
    settings: NDArray[np.float32], scores: Scores, rows: NDArray[np.int32], counts: NDArray[np.float64]
) -> None:
    for i in range(len(rows)):
        stored = at(scores, SCORE_COLUMNS * rows[i])
        new = at(counts, 2 * i)
        gain = score_of_change(at(settings, 0), stored[SHOW], stored[CLICK], new[SHOW], new[CLICK])
        stored[STORED_DELTA_SCORE] = np.float32(stored[STORED_DELTA_SCORE]) + gain
        stored[SHOW] = new[SHOW]
        stored[CLICK] = new[CLICK]

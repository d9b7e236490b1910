"""Which rows a shrink deletes and a publication takes. Every comparison is in float32, as in Paddle."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig

Selection = Literal["all", "eligible", "base", "delta"]
Counts = NDArray[Any]  # [n, 2]: show, click
History = NDArray[np.float32]  # [n, 2]: delta_score, unseen_days
_f32 = np.float32


def scores(table: TableConfig, counts: Counts) -> NDArray[np.float32]:
    show, click = counts.T
    return np.asarray(_f32(table.nonclk_coeff) * _f32(show - click) + _f32(table.click_coeff) * _f32(click))


def decayed(table: TableConfig, counts: Counts) -> Counts:
    return counts * _f32(table.show_click_decay_rate)


def stale(table: TableConfig, counts: Counts, history: History) -> NDArray[np.bool_]:
    """`counts` have decayed already."""
    return (scores(table, counts) < _f32(table.delete_threshold)) | (
        history[:, 1] > _f32(table.delete_after_unseen_days)
    )


def selected(table: TableConfig, selection: Selection, counts: Counts, history: History) -> NDArray[np.bool_]:
    eligible = (scores(table, counts) >= _f32(table.base_threshold)) & (history[:, 1] <= _f32(table.delta_keep_days))
    if selection == "eligible":
        return eligible
    return eligible & (history[:, 0] >= _f32(table.delta_threshold if selection == "delta" else 0))

"""Which rows a shrink deletes and a publication takes. Every comparison is in float32, as in Paddle."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig
from psgpu.table.layout import DELTA_SCORE, UNSEEN_DAYS

Selection = Literal["all", "eligible", "base", "delta"]
Counts = NDArray[Any]  # [n, 2]: show, click
History = NDArray[np.float32]  # [n, 2]: delta_score, unseen_days


def scores(table: TableConfig, counts: Counts) -> NDArray[np.float32]:
    show, click = counts.T
    of_nonclicks = np.float32(table.nonclk_coeff) * np.float32(show - click)
    of_clicks = np.float32(table.click_coeff) * np.float32(click)
    return np.asarray(of_nonclicks + of_clicks)


def decayed(table: TableConfig, counts: Counts) -> Counts:
    """The counts as a shrink leaves them."""
    return counts * np.float32(table.show_click_decay_rate)


def stale(table: TableConfig, counts: Counts, history: History) -> NDArray[np.bool_]:
    """Which rows a shrink deletes. `counts` have decayed already."""
    scores_too_low = scores(table, counts) < np.float32(table.delete_threshold)
    unseen_too_long = history[:, UNSEEN_DAYS] > np.float32(table.delete_after_unseen_days)
    return scores_too_low | unseen_too_long


def selected(table: TableConfig, selection: Selection, counts: Counts, history: History) -> NDArray[np.bool_]:
    """Which rows are eligible for publishing, or belong in a base or in a delta. Callers handle "all" themselves."""
    scores_enough = scores(table, counts) >= np.float32(table.base_threshold)
    seen_recently = history[:, UNSEEN_DAYS] <= np.float32(table.delta_keep_days)
    eligible = scores_enough & seen_recently
    if selection == "eligible":
        return eligible
    least_delta_score = table.delta_threshold if selection == "delta" else 0
    return eligible & (history[:, DELTA_SCORE] >= np.float32(least_delta_score))

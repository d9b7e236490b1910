"""What a table holds, from a stream of its rows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.table import lifecycle
from psgpu.table.layout import UNSEEN_DAYS, Layout, StoredRows
from psgpu.table.store.packed_rows import nbytes

SCORE_RANGES = ("<1", "1-10", "10-100", "100-1000", "1000+")
_SCORE_EDGES = (1, 10, 100, 1000)
AGE_RANGES = ("0", "1", "2-6", "7-29", "30+")
_AGE_EDGES = (1, 2, 7, 30)
_KEY_BYTES = 8


@dataclass
class _Tally:
    """Numbers of keys."""

    with_embedx: int = 0
    by_score: NDArray[np.int64] = field(default_factory=lambda: np.zeros(len(SCORE_RANGES), np.int64))
    by_age: NDArray[np.int64] = field(default_factory=lambda: np.zeros(len(AGE_RANGES), np.int64))

    def add(self, other: "_Tally") -> None:
        self.with_embedx += other.with_embedx
        self.by_score += other.by_score
        self.by_age += other.by_age

    def describe(self, layout: Layout) -> dict[str, Any]:
        keys = int(self.by_score.sum())
        return {
            "keys": keys,
            "keys_with_embedx": self.with_embedx,
            "bytes": keys * _KEY_BYTES + nbytes(layout, keys, self.with_embedx),
            "score": dict(zip(SCORE_RANGES, self.by_score.tolist(), strict=True)),
            "unseen_days": dict(zip(AGE_RANGES, self.by_age.tolist(), strict=True)),
        }


def survey(
    table: TableConfig, batches: Iterable[StoredRows], serving_precision: RowPrecision | None = None
) -> dict[str, Any]:
    """Count the keys of the table and of each slot.

    `bytes` is that of keys and rows in a server, without the index. A replica's rows have a `serving_precision`.
    """
    layout = Layout.of(table, serving_precision)
    slots: defaultdict[int, _Tally] = defaultdict(_Tally)
    for batch in batches:
        slot_numbers, slot_of_row = np.unique(batch.rows[:, layout.slot], return_inverse=True)
        scores = lifecycle.scores(table, layout.counts(batch.rows))
        has_embedx = batch.rows[:, layout.has_embedx] != 0
        with_embedx = np.bincount(slot_of_row[has_embedx], minlength=len(slot_numbers))
        by_score = _histograms(scores, _SCORE_EDGES, slot_of_row, len(slot_numbers))
        by_age = _histograms(batch.history[:, UNSEEN_DAYS], _AGE_EDGES, slot_of_row, len(slot_numbers))
        for i, slot in enumerate(slot_numbers.tolist()):
            slots[int(slot)].add(_Tally(int(with_embedx[i]), by_score[i], by_age[i]))

    total = _Tally()
    for tally in slots.values():
        total.add(tally)
    return total.describe(layout) | {"slots": {str(slot): slots[slot].describe(layout) for slot in sorted(slots)}}


def _histograms(
    values: NDArray[np.float32], edges: tuple[int, ...], group_of_value: NDArray[np.intp], groups: int
) -> NDArray[np.int64]:
    """How many of each group's values lie in each range between the edges: [groups, len(edges) + 1]."""
    ranges = len(edges) + 1
    cells = group_of_value * ranges + np.digitize(values, edges)
    return np.bincount(cells, minlength=groups * ranges).reshape(groups, ranges)


def look_up(table: TableConfig, batches: Iterable[StoredRows], keys: list[int]) -> dict[str, Any]:
    """Map each key, as text, to its row's fields, or to None if the table does not hold it."""
    layout = Layout.of(table)
    wanted = np.array(keys, np.uint64)
    found = dict.fromkeys(map(str, keys))
    for batch in batches:
        matches = batch.take(np.flatnonzero(np.isin(batch.keys, wanted)))
        counts = layout.counts(matches.rows)
        scores = lifecycle.scores(table, counts)
        for i, row in enumerate(matches.rows.tolist()):
            show, click = counts[i].tolist()
            delta_score, unseen_days = matches.history[i].tolist()
            found[str(matches.keys[i])] = {
                "slot": int(row[layout.slot]),
                "show": show,
                "click": click,
                "delta_score": delta_score,
                "unseen_days": unseen_days,
                "score": float(scores[i]),
                "embed_w": row[layout.weights] if layout.embed_dim else None,
                "embedx": row[layout.embedx : layout.embed_state] if row[layout.has_embedx] else None,
            }
    return found

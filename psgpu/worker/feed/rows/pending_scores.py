"""The delta_score of rows that have been trained and not yet written back.

At each write, a server adds the score of the row's new counts to its delta_score, and rounds. If a row is trained in
several passes and written once, that sum is made here instead, pass by pass, so that it has the same bits.
"""

import numpy as np
from numpy.typing import NDArray

from psgpu.client.connection import Shards
from psgpu.client.row_transfer import read_scores
from psgpu.config.table_config import TableConfig
from psgpu.embedding.bags import Integers
from psgpu.native.pages import Pages
from psgpu.table.delta_scores import advance_scores
from psgpu.table.layout import SCORE_COLUMNS, STORED_DELTA_SCORE, Keys


class PendingScores:
    """One table's. Rows are named by their places in the cache, and only those that were started mean anything."""

    def __init__(self, table: TableConfig, shards: Shards) -> None:
        self._table = table
        self._shards = shards
        self._scores = Pages(np.float64, 0, SCORE_COLUMNS)

    def start(self, rows: Integers, keys: Keys) -> None:
        """Begin from what the servers hold."""
        self._make_room(rows)
        self._scores.array[rows] = read_scores(self._shards, self._table.id, keys)

    def add_pass(self, rows: Integers, counts: NDArray[np.floating]) -> None:
        """`counts` [n, 2] are the shows and clicks that a pass has left these rows with."""
        advance_scores(self._table, self._scores.array, rows, counts)

    def renumber(self, old_rows: Integers, new_rows: Integers) -> None:
        self._make_room(new_rows)
        self._scores.array[new_rows] = self._scores.array.take(old_rows, axis=0)

    def of(self, rows: Integers) -> NDArray[np.float64]:
        return self._scores.array[:, STORED_DELTA_SCORE][rows]

    def _make_room(self, rows: Integers) -> None:
        self._scores.reserve(int(rows.max(initial=0)) + 1)

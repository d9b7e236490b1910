"""The delta_score of rows that have been trained and not yet written back.

At each write, a server adds the score of the row's new counts to its delta_score, and rounds. If a row is trained in
several passes and written once, that sum is made here instead, pass by pass, so that it has the same bits.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from psgpu.client.row_transfer import read_scores
from psgpu.client.shards import Shards
from psgpu.config.table_config import TableConfig
from psgpu.embedding.bags import Integers
from psgpu.native.pages import Pages
from psgpu.native.threads import Threads
from psgpu.table.delta_scores import advance_scores
from psgpu.table.layout import CLICK, SCORE_COLUMNS, SHOW, STORED_DELTA_SCORE, Keys, Scores

_LEAST_ROWS_PER_THREAD = 1 << 15


class PendingScores:
    """One table's. Rows are named by their places in the cache, and only those that were started mean anything."""

    def __init__(self, table: TableConfig, shards: Shards, threads: Threads) -> None:
        self._table = table
        self._shards = shards
        self._threads = threads
        self._scores = Pages(np.float64, 0, SCORE_COLUMNS)

    def start(self, rows: Integers, keys: Keys) -> None:
        """Begin from what the servers hold."""
        self._make_room(rows)
        self._store(rows, read_scores(self._shards, self._table.id, keys))

    def add_pass(self, rows: Integers, counts: NDArray[np.floating]) -> None:
        """`counts` [n, 2] are the shows and clicks that a pass has left these rows with."""
        self._in_parts(
            lambda part: advance_scores(self._table, self._scores.array, rows[part], counts[part]), len(rows)
        )

    def renumber(self, old_rows: Integers, new_rows: Integers) -> None:
        self._make_room(new_rows)
        moved = np.empty((len(old_rows), SCORE_COLUMNS))

        def take(part: slice) -> None:
            moved[part] = self._scores.array.take(old_rows[part], axis=0)

        self._in_parts(take, len(old_rows))
        self._store(new_rows, moved)

    def of(self, rows: Integers) -> NDArray[np.float64]:
        return self._scores.array[:, STORED_DELTA_SCORE][rows]

    def counts(self, rows: Integers) -> NDArray[np.float64]:
        """Return what `add_pass` has last got for these rows."""
        return self._scores.array[rows][:, [SHOW, CLICK]]

    def _store(self, rows: Integers, scores: Scores) -> None:
        def store(part: slice) -> None:
            self._scores.array[rows[part]] = scores[part]

        self._in_parts(store, len(rows))

    def _in_parts(self, work: Callable[[slice], None], rows: int) -> None:
        self._threads.map(work, self._threads.ranges(rows, _LEAST_ROWS_PER_THREAD))

    def _make_room(self, rows: Integers) -> None:
        self._scores.reserve(int(rows.max(initial=0)) + 1)

"""How many keys requests have had in each slot, and how many of them the tables held."""

import threading
from collections.abc import Iterator

import numpy as np

from psgpu.data.columns import Columns
from psgpu.scoring.pooling import ASKED, FOUND, KeyCounts


class SlotCounts:
    """Safe from any thread. The counts begin again when a publication brings another schema."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._columns: Columns | None = None
        self._totals: KeyCounts = np.zeros((2, 0), np.int64)

    def add(self, columns: Columns, counts: KeyCounts) -> None:
        with self._lock:
            if columns is not self._columns:
                self._columns = columns
                self._totals = np.zeros_like(counts)
            self._totals += counts

    def by_slot(self) -> Iterator[tuple[str, int, int]]:
        """Return each slot's name, the keys that were looked up, and those that were found."""
        with self._lock:
            names = self._columns.keys if self._columns else ()
            return zip(names, self._totals[ASKED].tolist(), self._totals[FOUND].tolist(), strict=True)

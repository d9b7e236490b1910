"""Labels beside their predictions, and the samples that they stand for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_RATE_ERROR = 5.2e-6  # relative: at most what a rate has lost as a float32 that is written with six digits


@dataclass(frozen=True)
class ScoredRows:
    """A label y is y of a click and 1 - y of none. With `shows` it is a rate, and a row is that many samples."""

    labels: Floats  # [rows], like the others
    predictions: Floats
    shows: Floats | None = None

    def take(self, rows: NDArray[Any]) -> "ScoredRows":
        return ScoredRows(self.labels[rows], self.predictions[rows], None if self.shows is None else self.shows[rows])

    @cached_property
    def are_single_samples(self) -> bool:
        """Whether each row is one whole sample, with a click or without."""
        return self.shows is None and bool(((self.labels == 0) | (self.labels == 1)).all())

    def by_class(self) -> tuple[Floats, Floats]:
        """Return each row's samples without a click, and those with one. A whole count of clicks comes back whole."""
        if self.shows is None:
            return 1 - self.labels, self.labels
        clicks = self.labels * self.shows
        whole = np.minimum(np.rint(clicks), self.shows)
        clicks = np.where(np.abs(clicks - whole) <= _RATE_ERROR * clicks, whole, clicks)
        return self.shows - clicks, clicks

"""From predictions with a feature shuffled to its importance, with a 95% interval.

A sample counts twice in a shuffle: with its label, and as the *donor* of another sample's value. So the samples'
changes are not independent, and their plain standard error would be wrong. Here values move only within small *blocks*
of samples. Blocks are independent, so their spread covers both the choice of the samples and that of the donors.
"""

import math

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.importance_file import Estimate
from psgpu.analysis.metric_changes import Z_95, placements
from psgpu.analysis.quality import losses
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.schema import Loss

Rows = NDArray[np.int64]

_LEAST_BLOCKS = 30  # with the label, or with each class of a binary one. Fewer give no interval


class Blocks:
    """Divides samples that are in a random order. A block has `repeats` + 1 of them, and the last also the rest."""

    def __init__(self, samples: int, repeats: int) -> None:
        assert 0 < repeats < samples
        self.repeats = repeats
        self.of_sample: Rows = np.minimum(np.arange(samples) // (repeats + 1), samples // (repeats + 1) - 1)

    def donors(self, repeat: int) -> Rows:
        """Return for each sample the one whose value it gets. It is never itself, and another in each repeat."""
        starts = self.of_sample * (self.repeats + 1)
        sizes = np.bincount(self.of_sample)[self.of_sample]
        places = np.arange(len(starts)) - starts
        return starts + (places + repeat + 1) % sizes


class Baseline:
    """One label's loss and AUC with nothing shuffled, to compare shuffles with."""

    def __init__(self, loss: Loss, rows: ScoredRows, blocks: Blocks) -> None:
        """`rows` has all samples of the blocks. Their label is NaN where it is missing, which not all are."""
        self._loss = loss
        self._labelled = np.flatnonzero(~np.isnan(rows.labels))
        self._rows = rows.take(self._labelled)
        self._block_of_row = blocks.of_sample[self._labelled]
        self._weights = np.ones(len(self._labelled)) if self._rows.shows is None else self._rows.shows
        self._classes = list(self._rows.by_class()) if loss == "binary" else [self._weights]
        self._has_interval = all(len(np.unique(self._block_of_row[own > 0])) >= _LEAST_BLOCKS for own in self._classes)

        self.samples = len(self._labelled)
        self._losses = self._losses_of(self._rows.predictions)
        self.loss = float(np.average(self._losses, weights=self._weights))
        self.auc = None
        if loss == "binary" and all(own.any() for own in self._classes):
            self._others_below, self._clicks_below = placements(self._rows.predictions, *self._classes)
            self.auc = float(np.average(self._others_below, weights=self._classes[1]))

    def loss_rise(self, shuffled: Floats) -> Estimate:
        """`shuffled` has the predictions [repeats, samples]."""
        rises = np.mean([self._losses_of(own[self._labelled]) - self._losses for own in shuffled], axis=0)
        return self._estimate(*_mean_and_influences(rises, self._weights))

    def auc_fall(self, shuffled: Floats) -> Estimate | None:
        """As in DeLong's method, AUC is the clicks' mean share of others below them, and the other way round."""
        if self.auc is None:
            return None
        others, clicks = self._classes
        falls_of_clicks = np.zeros(self.samples)
        falls_of_others = np.zeros(self.samples)
        for own in shuffled:
            others_below, clicks_below = placements(own[self._labelled], others, clicks)
            falls_of_clicks += (self._others_below - others_below) / len(shuffled)
            falls_of_others += (clicks_below - self._clicks_below) / len(shuffled)
        fall, influences_as_clicks = _mean_and_influences(falls_of_clicks, clicks)
        _, influences_as_others = _mean_and_influences(falls_of_others, others)
        return self._estimate(fall, influences_as_clicks + influences_as_others)

    def _losses_of(self, predictions: Floats) -> Floats:
        if self._loss == "binary":
            return losses(self._rows.labels, predictions)
        return np.square(predictions - self._rows.labels)

    def _estimate(self, value: float, influences: Floats) -> Estimate:
        if not self._has_interval:
            return Estimate(value=value, interval=None)
        blocks = len(np.unique(self._block_of_row))
        variance = np.square(np.bincount(self._block_of_row, influences)).sum() * blocks / (blocks - 1)
        margin = Z_95 * math.sqrt(variance)
        return Estimate(value=value, interval=(value - margin, value + margin))


def _mean_and_influences(values: Floats, weights: Floats) -> tuple[float, Floats]:
    """A row's influence is what it adds to the error of the mean."""
    mean = float(np.average(values, weights=weights))
    return mean, weights * (values - mean) / weights.sum()

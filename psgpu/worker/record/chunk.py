"""What some consecutive steps have computed, on the host, and for which samples."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.samples import Samples
from psgpu.embedding.bags import SampleNumbers


class Chunk(NamedTuple):
    """`samples` and `orders` have an item for each batch. Every array has the batches as its first dimension."""

    samples: list[Samples]  # those of the batch's window
    orders: list[SampleNumbers]  # into those
    predictions: NDArray[np.float32]  # [batches, rows, targets]
    captured: list[NDArray[Any]]  # for each captured module, and then for each parameter

    def part(self, batches: slice) -> "Chunk":
        captured = [values[batches] for values in self.captured]
        return Chunk(self.samples[batches], self.orders[batches], self.predictions[batches], captured)

    def predictions_at(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return [rows, targets], for places that `real_samples` gave."""
        return self.predictions.reshape(-1, self.predictions.shape[2]).take(rows, axis=0)

    def real_samples(self) -> tuple[Samples, NDArray[np.int64]]:
        """Return the samples in their order, and their places among the batches' rows. The other rows are padding."""
        parts = []
        for _, run in itertools.groupby(range(len(self.orders)), lambda batch: id(self.samples[batch])):
            batches = list(run)  # of one window, whose samples are taken at once
            order = np.concatenate([self.orders[batch] for batch in batches])
            parts.append(self.samples[batches[0]][order[order >= 0]])
        return Samples.concatenate(parts), np.flatnonzero(np.concatenate(self.orders) >= 0)

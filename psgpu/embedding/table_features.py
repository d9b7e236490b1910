"""How one table's features become the bags that the kernels sum.

A pooled feature is one bag. A sequence is a bag for each position, with one key or none, so the kernels, the plans and
the exchange between workers need to know nothing of it. A mean is a sum in which each key has the weight 1/n.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import Columns
from psgpu.data.samples import Samples
from psgpu.native.jit import kernel
from psgpu.native.ragged import Ragged
from psgpu.schema import TableSchema


@dataclass(frozen=True)
class TableFeatures:
    positions: Sequence[int]  # of the features among a sample's slots: the pooled ones, and then the sequences
    lengths: Sequence[int] = ()  # of the sequences
    means: Sequence[int] = ()  # the places in `positions` of the features that are pooled by their mean
    is_weighted: bool = False

    @classmethod
    def of(cls, columns: Columns, table: TableSchema) -> Self:
        by_name = {feature.name: feature for feature in columns.schema.features}
        position_of = {name: position for position, name in enumerate(columns.keys)}
        sequences = [feature for feature in columns.schema.sequences if feature.table == table.id]
        features = [by_name[name] for name in table.slots] + sequences
        return cls(
            positions=[position_of[feature.name] for feature in features],
            lengths=[feature.length for feature in sequences],
            means=[place for place, feature in enumerate(features) if feature.pooling == "mean"],
            is_weighted=any(feature.is_weighted for feature in features),
        )

    @property
    def pooled(self) -> int:
        """The number of pooled features."""
        return len(self.positions) - len(self.lengths)

    @property
    def bags(self) -> int:
        """The number of bags in a sample."""
        return self.pooled + sum(self.lengths)

    def bag_positions(self) -> list[int]:
        """Return the position of each bag's feature among a sample's slots."""
        positions: list[int] = np.repeat(self.positions, [1] * self.pooled + list(self.lengths)).tolist()
        return positions

    def as_bags(self, samples: Samples) -> Samples:
        """Return the samples with a slot for each bag, and with weights if and only if the table `is_weighted`."""
        if samples.weights is not None and not self.is_weighted:
            samples = replace(samples, weights=None)
        own = samples.with_slots(self.positions)
        if self.means:
            own = replace(own, weights=self._weights_for_means(own))
        if not self.lengths:
            return own
        sizes: list[NDArray[Any]] = [own.sizes[:, : self.pooled]]
        for place, length in enumerate(self.lengths, self.pooled):
            sizes.append(np.arange(length, dtype=np.uint16) < own.sizes[:, place, None])
        return replace(own, sizes=np.ascontiguousarray(np.hstack(sizes), np.uint16))

    def split(self, sums: Tensor) -> list[Tensor]:
        """Turn the sums [samples, bags, width] into the pooled embeddings, followed by those of each sequence."""
        if not self.lengths:
            return [sums]
        return [part.contiguous() for part in sums.split([self.pooled, *self.lengths], dim=1)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """Undo `split`."""
        return torch.cat(parts, dim=1) if self.lengths else parts[0]

    def _weights_for_means(self, own: Samples) -> Ragged:
        weights = np.ones(len(own.keys.data), np.float32) if own.weights is None else own.weights.data.copy()
        is_mean = np.isin(np.arange(len(self.positions)), self.means)
        _divide_by_sums(weights, own.sizes, is_mean)
        return Ragged(weights, own.keys.offsets)


@kernel
def _divide_by_sums(weights: NDArray[np.float32], sizes: NDArray[np.uint16], is_mean: NDArray[np.bool_]) -> None:
    """Make the weights of each bag of the chosen slots add up to 1. If they add up to 0, all become 0."""
    start = 0
    for sample in range(sizes.shape[0]):
        for slot in range(sizes.shape[1]):
            stop = start + sizes[sample, slot]
            if is_mean[slot]:
                total = 0.0
                for i in range(start, stop):
                    total += weights[i]
                for i in range(start, stop):
                    weights[i] = weights[i] / total if total != 0 else 0
            start = stop

"""A random choice among more samples than memory holds."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from psgpu.data.samples import Samples

# Made-up data often comes from a small seed, and a choice by the same numbers would go by one of its columns.
_SEED = int.from_bytes(b"importance")
_LEAST_SAMPLES = 2  # however large they are


class Reservoir:
    """Gives each sample a seeded random rank, and keeps those of the lowest ranks.

    The choice depends on the samples and their order, and not on the blocks in which they come.
    """

    def __init__(self, most_samples: int, most_items: float = math.inf) -> None:
        """A sample's items are its keys, slots and numbers. Until it is `drawn`, it holds up to twice as much."""
        self.offered = 0
        self._most_samples = most_samples
        self._most_items = most_items
        self._random = np.random.default_rng(_SEED)
        self._parts: list[Samples] = []
        self._ranks: list[NDArray[np.float64]] = []
        self._held_samples = 0
        self._held_items = 0
        self._lowest_dropped_rank = math.inf

    def offer(self, samples: Samples, rows: NDArray[np.int64]) -> None:
        """Take part in the choice with these rows. Those that are kept are copied."""
        self.offered += len(rows)
        ranks = self._random.random(len(rows))
        has_chance = ranks < self._lowest_dropped_rank
        if not has_chance.any():
            return
        self._add(replace(samples, ids=None, content=None)[rows[has_chance]], ranks[has_chance])
        if self._held_samples > 2 * self._most_samples or self._held_items > 2 * self._most_items:
            self._drop_surplus()

    def drawn(self) -> Samples:
        """Return the chosen samples, in a random order. At least one has been offered."""
        self._drop_surplus()
        return self._parts[0]

    def _add(self, samples: Samples, ranks: NDArray[np.float64]) -> None:
        self._parts.append(samples)
        self._ranks.append(ranks)
        self._held_samples += len(samples)
        self._held_items += int(_items(samples).sum())

    def _drop_surplus(self) -> None:
        samples = Samples.concatenate(self._parts)
        ranks = np.concatenate(self._ranks)
        order = np.argsort(ranks)
        fitting = int((np.cumsum(_items(samples)[order]) <= self._most_items).sum())
        count = min(max(fitting, _LEAST_SAMPLES), self._most_samples)
        if count < len(order):
            self._lowest_dropped_rank = ranks[order[count]]
        self._parts = []
        self._ranks = []
        self._held_samples = 0
        self._held_items = 0
        self._add(samples[order[:count]], ranks[order[:count]])


def _items(samples: Samples) -> NDArray[np.int64]:
    return samples.keys.lengths + samples.sizes.shape[1] + samples.values.shape[1]

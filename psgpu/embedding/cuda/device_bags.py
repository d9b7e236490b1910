"""One table's keys in some samples, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class DeviceBags(NamedTuple):
    numbers: Tensor  # int32: sample after sample, slot after slot
    sizes: Tensor | None  # int32 [samples, slots]; may be None if there are slots, and every bag holds exactly one key
    slots: int
    weights: Tensor | None = None  # float32: a factor for each of the numbers

    def keys_in_samples(self) -> Tensor:
        """Return how many keys each sample has."""
        if self.sizes is None:
            return torch.full((len(self.numbers) // self.slots,), self.slots, device=self.numbers.device)
        return self.sizes.sum(1)

    def reordered(self, order: Tensor) -> "DeviceBags":
        """Return a copy of all samples, in this order."""
        if self.sizes is None:
            return self.with_keys_moved(lambda flat: flat.view(-1, self.slots).index_select(0, order).view(-1))
        lengths = self.keys_in_samples()
        old_starts = offsets_of(lengths)[order]
        positions = take_spans(old_starts, offsets_of(lengths[order]), len(self.numbers))
        return self.with_keys_moved(lambda flat: flat[positions])._replace(sizes=self.sizes.index_select(0, order))

    def with_keys_moved(self, move: Callable[[Tensor], Tensor]) -> "DeviceBags":
        """Return the bags with that done to their numbers, and likewise to their weights."""
        return self._replace(numbers=move(self.numbers), weights=None if self.weights is None else move(self.weights))


def offsets_of(lengths: Tensor) -> Tensor:
    """Return the [n + 1] running sums of n lengths, beginning with 0, as int64."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def take_spans(starts: Tensor, offsets: Tensor, count: int) -> Tensor:
    """Return the old positions of `count` items, if the span that begins at `starts[i]` moves to `offsets[i]`.

    The spans lie one after another then, up to `offsets[-1]`. Items beyond that get position 0.
    """
    items = torch.arange(count, device=starts.device)
    is_used = items < offsets[-1]
    spans = torch.searchsorted(offsets[1:-1], items, right=True)
    shifts = starts - offsets[:-1]
    return (items + shifts.index_select(0, spans)) * is_used

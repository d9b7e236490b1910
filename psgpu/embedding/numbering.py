"""Giving the keys of a pass consecutive numbers, so that nothing later has to hash them."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.embedding.bags import Bags, Floats, Integers, Sizes
from psgpu.embedding.table_features import TableFeatures
from psgpu.errors import InputError
from psgpu.native.key_index import MAX_KEYS, KeyIndex, Keys
from psgpu.native.pages import Arena
from psgpu.native.ragged import Offsets, offsets_of
from psgpu.native.threads import Threads

_SPARE_KEYS = 1 << 19  # an index with room to spare seldom grows, and has more of its keys at their home


class Numbered(NamedTuple):
    """One table's keys in the samples that a worker has read. All fields but the first are those of `Bags`."""

    keys: Tensor  # int64, by number, with the bits of the uint64 keys
    numbers: Tensor  # int32
    sizes: Sizes
    offsets: Offsets
    weights: Floats | None = None

    @property
    def one_key_each(self) -> bool:
        return len(self.offsets) == 0

    def bags(self, downloaded_numbers: Integers | None = None) -> Bags:
        """Unless the tensors are on the host, it needs the `downloaded_numbers`."""
        numbers = self.numbers.numpy() if downloaded_numbers is None else downloaded_numbers
        return Bags(numbers, self.sizes, self.offsets, self.weights)


class Numbering(abc.ABC):
    """Numbers one table's keys, pass after pass. Call `add` for all samples of a pass, and then `finish`."""

    def __init__(self, features: TableFeatures) -> None:
        self._features = features
        self._weights = Arena(np.float32) if features.is_weighted else None
        self._samples = 0
        self._occurrences = 0
        # These two stay empty as long as every bag has held exactly one key.
        self._sizes = Arena(np.uint16, features.bags)
        self._offsets = Arena(np.int64)

    def add(self, pieces: Sequence[Samples], threads: Threads) -> None:
        """A thread takes a piece at a time."""

        def own_slots(piece: Samples) -> tuple[Samples, bool]:
            own = self._features.as_bags(piece)
            return own, _has_one_key_each(own)

        pieces, one_key_each = zip(*threads.map(own_slots, pieces), strict=True)
        occurrences = self._occurrences + sum(len(piece.keys.data) for piece in pieces)
        if occurrences > MAX_KEYS:
            raise InputError(
                f"a worker's share of a pass holds more than {MAX_KEYS:,} keys, the limit. Lower --pass-size."
            )
        if len(self._offsets) or not all(one_key_each):
            self._add_sizes(pieces, threads)
        if self._weights is not None:
            weights = [piece.weights.data for piece in pieces if piece.weights is not None]
            np.concatenate(weights, out=self._weights.extend(occurrences - self._occurrences))
        self._samples += sum(map(len, pieces))
        self._occurrences = occurrences
        self._add_keys([piece.keys.data for piece in pieces], threads)

    def finish(self) -> Numbered:
        """Return the added samples' keys, and begin the next pass."""
        self._samples = 0
        self._occurrences = 0
        keys, numbers = self._finish_keys()
        weights = None if self._weights is None else self._weights.finish()
        if len(self._offsets):
            return Numbered(keys, numbers, self._sizes.finish(), self._offsets.finish(), weights)
        return Numbered(keys, numbers, np.empty((0, self._features.bags), np.uint16), np.empty(0, np.int64), weights)

    @abc.abstractmethod
    def _add_keys(self, pieces: Sequence[Keys], threads: Threads) -> None: ...

    @abc.abstractmethod
    def _finish_keys(self) -> tuple[Tensor, Tensor]:
        """Return the distinct keys, and the number of each key that was added."""

    def _add_sizes(self, pieces: Sequence[Samples], threads: Threads) -> None:
        if not len(self._offsets):  # make up for the samples so far
            self._sizes.extend(self._samples)[:] = 1
            self._offsets.extend(self._samples + 1)[:] = np.arange(self._samples + 1) * self._features.bags
        starts = offsets_of([len(piece) for piece in pieces])
        keys_before = self._occurrences + offsets_of([len(piece.keys.data) for piece in pieces])
        sizes = self._sizes.extend(int(starts[-1]))
        ends = self._offsets.extend(int(starts[-1]))

        def fill(piece: int) -> None:
            own = slice(starts[piece], starts[piece + 1])
            sizes[own] = pieces[piece].sizes
            np.add(pieces[piece].keys.offsets[1:], keys_before[piece], out=ends[own])

        threads.map(fill, range(len(pieces)))


class HostNumbering(Numbering):
    """Numbers the keys in order of first appearance, by a hash table.

    Most keys have been seen before, and all threads look those up. The others are then inserted in their order,
    so the numbers do not depend on the threads.
    """

    def __init__(self, features: TableFeatures) -> None:
        super().__init__(features)
        self._index = KeyIndex()
        self._numbers = Arena(np.int32)

    def _add_keys(self, pieces: Sequence[Keys], threads: Threads) -> None:
        starts = offsets_of([len(keys) for keys in pieces])
        self._index.reserve(min(len(self._index) + min(int(starts[-1]), _SPARE_KEYS), MAX_KEYS))
        numbers = np.split(self._numbers.extend(int(starts[-1])), starts[1:-1])

        def look_up(piece: int) -> tuple[Integers, Keys]:
            missed = self._index.find_at_home(pieces[piece], out=numbers[piece])
            return missed, pieces[piece].take(missed)

        for out, (missed, missed_keys) in zip(numbers, threads.map(look_up, range(len(pieces))), strict=True):
            out.put(missed, self._index.insert(missed_keys))

    def _finish_keys(self) -> tuple[Tensor, Tensor]:
        keys = self._index.keys.copy()
        self._index = KeyIndex(expected=len(keys))
        return torch.from_numpy(keys.view(np.int64)), torch.from_numpy(self._numbers.finish())


def _has_one_key_each(samples: Samples) -> bool:
    return len(samples.keys.data) == samples.sizes.size and bool(samples.sizes.max(initial=1) == 1)

"""Parsed samples, as columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Ragged, offsets_of

LINE_BITS = 40  # the low bits of a sample's origin, which hold its line
MAX_KEYS_IN_SLOT = 65535  # sizes are uint16


@dataclass(frozen=True)
class Samples:
    """n samples. `Columns` says which slot lies where in `values` and `sizes`."""

    values: NDArray[np.float32]  # [n, numbers]
    origin: NDArray[np.int64]  # [n]: the file's number above LINE_BITS, the line below
    sizes: NDArray[np.uint16]  # [n, slots]: the number of keys in each slot
    keys: Ragged  # n rows of uint64: a sample's keys, slot after slot
    ids: Ragged | None = None  # n rows of bytes: instance ids, if the data has them
    content: Ragged | None = None  # n rows of bytes: MultiSlot's content field, if the data has it
    weights: Ragged | None = None  # like `keys`, with a float32 factor for each, if any feature has key weights

    def __len__(self) -> int:
        return len(self.values)

    def columns(self) -> dict[str, Any]:
        """Return the fields that are not None, by name."""
        return {name: column for name, column in vars(self).items() if column is not None}

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "Samples":
        """A slice shares its memory with these samples; an array of row numbers makes a copy."""
        return Samples(**{name: _select(column, rows) for name, column in self.columns().items()})

    @classmethod
    def concatenate(cls, parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        joined: dict[str, Any] = {}
        for name, first in parts[0].columns().items():
            columns = [getattr(part, name) for part in parts]
            joined[name] = Ragged.concatenate(columns) if isinstance(first, Ragged) else np.concatenate(columns)
        return cls(**joined)

    def with_slots(self, slots: Sequence[int]) -> "Samples":
        """Return the same samples with only these slots' keys, in this order."""
        slot_count = self.sizes.shape[1]
        if list(slots) == list(range(slot_count)):
            return self
        if not slots:
            no_keys = Ragged(np.empty(0, np.uint64), np.zeros(len(self) + 1, np.int64))
            return replace(self, sizes=np.empty((len(self), 0), np.uint16), keys=no_keys, weights=None)
        chosen = np.array(slots, np.int64)
        sizes = self.sizes.take(chosen, axis=1)
        offsets = offsets_of(sizes.sum(axis=1, dtype=np.int64))
        starts = np.empty(slot_count, np.int64)

        def copied(column: Ragged) -> Ragged:
            out = np.empty(offsets[-1], column.data.dtype)
            _copy_slots(column.data, self.sizes, chosen, starts, out)
            return Ragged(out, offsets)

        weights = None if self.weights is None else copied(self.weights)
        return replace(self, sizes=sizes, keys=copied(self.keys), weights=weights)

    def with_more_slots(self, sizes: NDArray[Any], keys: Ragged) -> "Samples":
        """Return the samples with these slots [n, more] after their own. The new keys have the weight 1."""
        weights = self.weights
        if weights is not None:
            weights = Ragged.join([weights, Ragged(np.ones(len(keys.data), np.float32), keys.offsets)])
        all_sizes = np.ascontiguousarray(np.hstack([self.sizes, sizes]), np.uint16)
        return replace(self, sizes=all_sizes, keys=Ragged.join([self.keys, keys]), weights=weights)


class Refused(NamedTuple):
    """Samples that are to become bad lines."""

    rows: NDArray[np.bool_]  # true for each of them
    explain: Callable[[int], str]  # gives the reason for one such row


def _select(column: Any, rows: slice | NDArray[np.integer]) -> Any:
    if isinstance(column, Ragged) or isinstance(rows, slice):
        return column[rows]
    return column.take(rows, axis=0)  # faster than indexing with an array


@kernel
def _copy_slots(
    keys: NDArray[Any],
    sizes: NDArray[np.uint16],
    chosen: NDArray[np.int64],
    starts: NDArray[np.int64],
    out: NDArray[Any],
) -> None:
    """Copy each sample's keys or weights in the chosen slots to `out`. `starts` [slots] is scratch space."""
    slot_count = len(starts)
    read = 0
    written = 0
    for sample in range(len(sizes)):
        size = at(sizes, sample * slot_count)
        for slot in range(slot_count):
            starts[slot] = read
            read += size[slot]
        for i in range(len(chosen)):
            source = at(keys, starts[chosen[i]])
            for j in range(size[chosen[i]]):
                at(out, written)[0] = source[j]
                written += 1

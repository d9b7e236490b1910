"""Parsed samples, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, LABEL
from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Ragged

LINE_BITS = 40
MAX_KEYS_IN_SLOT = 65535


@dataclass(frozen=True)
class Samples:
    values: NDArray[np.float32]  # [n, label, show, weight, dense features, other dumped numbers]
    origin: NDArray[np.int64]  # [n]: the file's number above LINE_BITS, the line below
    sizes: NDArray[np.uint16]  # [n, slots]: keys in each slot
    keys: Ragged  # a sample's keys, slot after slot
    ids: Ragged | None = None
    content: Ragged | None = None

    def __len__(self) -> int:
        return len(self.values)

    def columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "Samples":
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
        """The same samples with only these slots' keys, in this order."""
        if list(slots) == list(range(self.sizes.shape[1])):
            return self
        chosen = np.array(slots, np.int64)
        sizes = self.sizes.take(chosen, axis=1)
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(sizes.sum(axis=1, dtype=np.int64), out=offsets[1:])
        keys, starts = np.empty(offsets[-1], np.uint64), np.empty(self.sizes.shape[1], np.int64)
        _copy_slots(self.keys.data, self.sizes, chosen, starts, keys)
        return replace(self, sizes=sizes, keys=Ragged(keys, offsets))


def value_columns(label: NDArray[Any], dense: NDArray[Any]) -> NDArray[np.float32]:
    """`values` of samples whose show and weight are 1."""
    values = np.ones((len(label), DENSE + dense.shape[1]), np.float32)
    values[:, LABEL], values[:, DENSE:] = label, dense
    return values


def _select(column: Any, rows: slice | NDArray[np.integer]) -> Any:
    return column[rows] if isinstance(column, Ragged) or isinstance(rows, slice) else column.take(rows, axis=0)


@kernel
def _copy_slots(
    keys: NDArray[np.uint64],
    sizes: NDArray[np.uint16],
    chosen: NDArray[np.int64],
    starts: NDArray[np.int64],
    out: NDArray[np.uint64],
) -> None:
    read = written = 0
    for sample in range(len(sizes)):
        size = at(sizes, sample * len(starts))
        for slot in range(len(starts)):
            starts[slot] = read
            read += size[slot]
        for i in range(len(chosen)):
            source = at(keys, starts[chosen[i]])
            for j in range(size[chosen[i]]):
                at(out, written)[0] = source[j]
                written += 1

"""Rows of varying length in one flat array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, copy, kernel, prefetch

Offsets = NDArray[np.int64]


def offsets_of(lengths: NDArray[np.integer] | Sequence[int]) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Ragged:
    """Row i is `data[offsets[i] : offsets[i + 1]]`. Offsets begin at 0 and end at the data's length."""

    data: NDArray[Any]
    offsets: Offsets

    @classmethod
    def of_texts(cls, texts: Sequence[bytes]) -> "Ragged":
        return cls(np.frombuffer(b"".join(texts), np.uint8), offsets_of([len(text) for text in texts]))

    @classmethod
    def repeated(cls, text: bytes, rows: int) -> "Ragged":
        return cls(np.frombuffer(text * rows, np.uint8), np.arange(rows + 1) * len(text))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.data for part in parts]), offsets_of(lengths))

    @classmethod
    def join(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """Row i is the columns' rows i, one after another."""
        lengths = [column.lengths for column in columns]
        offsets = offsets_of(np.sum(lengths, axis=0))
        data, starts = np.empty(offsets[-1], columns[0].data.dtype), offsets[:-1].copy()
        for column, length in zip(columns, lengths, strict=True):
            _copy_spans(data.view(np.uint8), starts, column.data.view(np.uint8), column.offsets, length, data.itemsize)
            starts += length
        return cls(data, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "Ragged":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Ragged(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[rows]
        return self.spans(starts, self.offsets[rows + 1] - starts)

    def spans(self, starts: Offsets, lengths: Offsets) -> "Ragged":
        """A row for each given stretch of the data."""
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], self.data.dtype)
        _copy_spans(data.view(np.uint8), offsets, self.data.view(np.uint8), starts, lengths, data.itemsize)
        return Ragged(data, offsets)


@kernel
def _copy_spans(
    target: NDArray[np.uint8],
    places: Offsets,
    source: NDArray[np.uint8],
    starts: Offsets,
    lengths: Offsets,
    size: int,
) -> None:
    for i in range(len(lengths)):
        if i + 8 < len(lengths):
            prefetch(at(source, starts[i + 8] * size))
        copy(at(target, places[i] * size), at(source, starts[i] * size), lengths[i] * size)

"""Rows of varying length in one flat array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, copy, kernel, prefetch

Offsets = NDArray[np.int64]

_SPANS_AHEAD = 8  # spans lie anywhere in the source, so each is prefetched this many copies before its own


def offsets_of(lengths: NDArray[np.integer] | Sequence[int]) -> Offsets:
    """The [n + 1] running sums of n lengths, beginning with 0."""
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
        """That many rows which all hold the same text."""
        return cls(np.frombuffer(text * rows, np.uint8), np.arange(rows + 1) * len(text))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The rows of all parts, in order. A single part is not copied."""
        if len(parts) == 1:
            return parts[0]
        if not any(len(part.data) for part in parts):
            return cls(parts[0].data, np.zeros(sum(map(len, parts)) + 1, np.int64))
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.data for part in parts]), offsets_of(lengths))

    @classmethod
    def join(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """Row i is the columns' rows i, one after another."""
        lengths = [column.lengths for column in columns]
        offsets = offsets_of(np.sum(lengths, axis=0))
        data = np.empty(offsets[-1], columns[0].data.dtype)
        row_ends = offsets[:-1].copy()  # how far each row has been filled
        for column, column_lengths in zip(columns, lengths, strict=True):
            source = column.data.view(np.uint8)
            _copy_spans(data.view(np.uint8), row_ends, source, column.offsets, column_lengths, data.itemsize)
            row_ends += column_lengths
        return cls(data, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "Ragged":
        """The rows of a slice without a step, which share the data, or a copy of the rows with the given numbers."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Ragged(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[rows]
        return self.spans(starts, self.offsets[rows + 1] - starts)

    def spans(self, starts: Offsets, lengths: Offsets) -> "Ragged":
        """Row i is a copy of `data[starts[i] : starts[i] + lengths[i]]`, which must lie within the data."""
        offsets = offsets_of(lengths)
        data = np.empty(offsets[-1], self.data.dtype)
        _copy_spans(data.view(np.uint8), offsets, self.data.view(np.uint8), starts, lengths, data.itemsize)
        return Ragged(data, offsets)


@kernel
def _copy_spans(
    target: NDArray[np.uint8],
    target_starts: Offsets,
    source: NDArray[np.uint8],
    source_starts: Offsets,
    lengths: Offsets,
    itemsize: int,
) -> None:
    """Starts and lengths count elements. The arrays come as bytes, so that one compiled form serves every dtype."""
    for i in range(len(lengths)):
        if i + _SPANS_AHEAD < len(lengths):
            prefetch(at(source, source_starts[i + _SPANS_AHEAD] * itemsize))
        copy(at(target, target_starts[i] * itemsize), at(source, source_starts[i] * itemsize), lengths[i] * itemsize)

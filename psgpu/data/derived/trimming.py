"""Dropping the keys that are padding, and all but the last keys of a sequence."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns, length_columns
from psgpu.data.samples import MAX_KEYS_IN_SLOT, Samples
from psgpu.native.jit import kernel
from psgpu.native.ragged import Ragged, offsets_of


class Trimming:
    def __init__(self, columns: Columns) -> None:
        features = columns.parsed_features()
        self._has_padding = np.array([feature.padding_key is not None for feature in features])
        self._padding = np.array([feature.padding_key or 0 for feature in features], np.uint64)
        self._limits = np.array([feature.length or MAX_KEYS_IN_SLOT for feature in features], np.int64)
        self._sequence_slots = [columns.keys.index(feature.name) for feature in columns.schema.sequences]
        self._length_columns = length_columns(columns.schema)

    def apply(self, samples: Samples) -> Samples:
        """Return the trimmed samples. The sequences' lengths are written into their values, in place."""
        sizes = samples.sizes.copy()
        is_kept = np.empty(len(samples.keys.data), np.bool_)
        _mark_kept(samples.keys.data, self._has_padding, self._padding, self._limits, sizes, is_kept)
        samples.values[:, self._length_columns.start : self._length_columns.stop] = sizes[:, self._sequence_slots]
        if is_kept.all():
            return samples
        offsets = offsets_of(sizes.sum(axis=1, dtype=np.int64))
        weights = None if samples.weights is None else Ragged(samples.weights.data[is_kept], offsets)
        return replace(samples, sizes=sizes, keys=Ragged(samples.keys.data[is_kept], offsets), weights=weights)


@kernel
def _mark_kept(
    keys: NDArray[np.uint64],
    has_padding: NDArray[np.bool_],
    padding: NDArray[np.uint64],
    limits: NDArray[np.int64],
    sizes: NDArray[np.uint16],
    is_kept: NDArray[np.bool_],
) -> None:
    """Fill `is_kept`, and lower `sizes` to match. The slots after those that have a limit keep all their keys."""
    is_kept[:] = True
    start = 0
    for sample in range(sizes.shape[0]):
        for slot in range(sizes.shape[1]):
            stop = start + sizes[sample, slot]
            if slot < len(limits):
                kept = 0
                for i in range(stop - 1, start - 1, -1):
                    is_padding = has_padding[slot] and keys[i] == padding[slot]
                    is_kept[i] = kept < limits[slot] and not is_padding
                    kept += is_kept[i]
                sizes[sample, slot] = kept
            start = stop

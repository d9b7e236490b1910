"""Keys for the combinations of several features' keys. Stored tables depend on them, so they must never change.

A combination's key begins as the seed of the cross's name. Each feature's key, as 8 bytes with the lowest first, is
then hashed by XXH64 with the key so far as the seed.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.data.key_hash import column_seed
from psgpu.data.samples import MAX_KEYS_IN_SLOT, Refused, Samples
from psgpu.data.xxh64 import xxh64
from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Offsets, Ragged, offsets_of

_KEY_BYTES = 8


class Crosses:
    def __init__(self, columns: Columns) -> None:
        self._slots = {
            feature.name: [columns.keys.index(name) for name in feature.sources]
            for feature in columns.schema.features
            if feature.key_mode == "cross"
        }

    def too_large(self, samples: Samples) -> Refused | None:
        """Return the samples in which a cross would have more keys than a slot may, if there are any."""
        sizes = self.sizes(samples)
        if sizes.max(initial=0) <= MAX_KEYS_IN_SLOT:
            return None

        def explain(row: int) -> str:
            name = list(self._slots)[sizes[row].argmax()]
            return f'the cross "{name}" has {sizes[row].max():.0f} keys; the limit is {MAX_KEYS_IN_SLOT}'

        return Refused(sizes.max(axis=1) > MAX_KEYS_IN_SLOT, explain)

    def add_keys(self, samples: Samples) -> Samples:
        """Return the samples with a slot for each cross after their other slots."""
        unweighted = replace(samples, weights=None)
        sources = {slot: unweighted.with_slots([slot]).keys for slots in self._slots.values() for slot in slots}
        sizes = self.sizes(samples)
        crosses = []
        for (name, slots), own_sizes in zip(self._slots.items(), sizes.T, strict=True):
            offsets = offsets_of(own_sizes > 0)  # a sample that lacks one of the features has no combination at all
            keys = Ragged(np.full(offsets[-1], column_seed(name), np.uint64), offsets)
            for slot in slots:
                keys = _combined(keys, sources[slot])
            crosses.append(keys)
        return samples.with_more_slots(sizes, Ragged.join(crosses))

    def sizes(self, samples: Samples) -> NDArray[np.float64]:
        """Return [samples, crosses]. A product of sizes may be too large for an integer."""
        return np.stack([samples.sizes[:, slots].prod(axis=1, dtype=np.float64) for slots in self._slots.values()], 1)


def _combined(seeds: Ragged, keys: Ragged) -> Ragged:
    offsets = offsets_of(seeds.lengths * keys.lengths)
    out = np.empty(offsets[-1], np.uint64)
    _combine(seeds.data, seeds.offsets, keys.data.view(np.uint8), keys.offsets, out)
    return Ragged(out, offsets)


@kernel
def _combine(
    seeds: NDArray[np.uint64],
    seed_offsets: Offsets,
    key_bytes: NDArray[np.uint8],
    key_offsets: Offsets,
    out: NDArray[np.uint64],
) -> None:
    written = 0
    for sample in range(len(seed_offsets) - 1):
        for seed in range(seed_offsets[sample], seed_offsets[sample + 1]):
            for key in range(key_offsets[sample], key_offsets[sample + 1]):
                out[written] = xxh64(at(key_bytes, key * _KEY_BYTES), _KEY_BYTES, seeds[seed])
                written += 1

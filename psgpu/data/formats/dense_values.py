"""What is made of dense values after parsing: their buckets' keys, their logarithm, and 0 for a missing one."""

from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, Columns
from psgpu.data.key_hash import column_seed
from psgpu.data.samples import Samples
from psgpu.native.jit import at, inline, kernel
from psgpu.native.ragged import Ragged, offsets_of

_MAX_BUCKET = 256  # a float32 is below 2^128
_TILE_ROWS = 64
_FRACTION_BITS = 52  # of a float64; its exponent lies above them
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD  # the float64 nearest to sqrt(1/2)
_LN_2 = 0.6931471805599453


class Buckets:
    """Makes keys of the bucketized dense features. The bucket of x is sign(x) * floor(2 * log2(1 + |x|))."""

    def __init__(self, columns: Columns) -> None:
        schema = columns.schema
        self._value_columns = [column for name in schema.bucketized for column in columns.values[name]]
        texts = [str(bucket).encode() for bucket in range(-_MAX_BUCKET, _MAX_BUCKET + 1)]
        seeds = [column_seed(name) for name in schema.with_mode("bucket")]
        keys = [[xxhash.xxh64_intdigest(text, seed) for text in texts] for seed in seeds]
        self._keys = np.array(keys, np.uint64)  # [bucket slots, _MAX_BUCKET + bucket]

    def add_keys(self, samples: Samples) -> Samples:
        """Return the samples with the bucket slots after their other slots. A missing value (NaN) gives no key."""
        values = samples.values[:, self._value_columns].astype(np.float64)
        present = ~np.isnan(values)
        # frexp's exponent is floor(log2) + 1 exactly, where a computed logarithm could round across a bucket's edge.
        _, exponents = np.frexp((1 + np.abs(values)) ** 2)
        buckets = (exponents - 1) * np.where(values < 0, -1, 1)
        _, slots = np.nonzero(present)
        keys = Ragged(self._keys[slots, _MAX_BUCKET + buckets[present]], offsets_of(present.sum(axis=1)))
        sizes = np.ascontiguousarray(np.hstack([samples.sizes, present]), np.uint16)
        return replace(samples, sizes=sizes, keys=Ragged.join([samples.keys, keys]))


def transform_dense(values: NDArray[np.float32], width: int, take_logarithm: bool) -> None:
    """In the `width` dense columns of `Samples.values`, replace NaN by 0, and if asked x by sign(x) * ln(1 + |x|)."""
    if not width:
        return
    is_dense = np.zeros((_TILE_ROWS, values.shape[1]), np.uint8)
    is_dense[:, DENSE : DENSE + width] = 1
    _transform(values, is_dense, take_logarithm)


@kernel
def _transform(values: NDArray[np.float32], is_dense: NDArray[np.uint8], take_logarithm: bool) -> None:
    """Go through tiles of rows as flat arrays, other columns included. One row is too short to vectorise well."""
    chosen = at(is_dense, 0)
    for start in range(0, values.size, is_dense.size):
        tile = at(values, start)
        for i in range(min(is_dense.size, values.size - start)):
            old = tile[i]
            value = np.float64(0 if np.isnan(old) else old)
            new = np.float32(np.copysign(_log1p(abs(value)), value) if take_logarithm else value)
            tile[i] = new if chosen[i] else old


@inline
def _log1p(x: float) -> float:
    """Return ln(1 + x) for x >= 0, to float32's precision.

    Unlike a call to the C library, this gives the same bits on every platform, and the loop around it vectorises.
    It writes 1 + x as factor * 2^power, with the factor between sqrt(1/2) and sqrt(2). Then ln(factor) is
    2 * atanh(ratio) with ratio = (factor - 1) / (factor + 1). As |ratio| < 0.18, six terms of the series are enough.
    """
    # Positive floats are ordered like their bits, and doubling one adds 1 to its exponent.
    bits = np.float64(1 + x).view(np.int64)
    power = (bits - _ROOT_OF_HALF_BITS) >> _FRACTION_BITS
    factor = np.int64(bits - (power << _FRACTION_BITS)).view(np.float64)
    # With a power of 0, factor - 1 is x, but has lost the digits of a tiny x.
    factor_minus_one = factor - 1 if power else x
    ratio = factor_minus_one / (factor + 1)
    square = ratio * ratio
    series = 1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11)))))
    # AVX2 converts vectors of 32-bit integers to floats, but not those of 64-bit ones.
    return float(np.int32(power) * _LN_2 + 2 * ratio * series)

"""What a model is given of dense values: their logarithm, and 0 for a missing one."""

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import DENSE
from psgpu.native.jit import at, inline, kernel

_TILE_ROWS = 64
_FRACTION_BITS = 52  # of a float64; its exponent lies above them
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD  # the float64 nearest to sqrt(1/2)
_LN_2 = 0.6931471805599453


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

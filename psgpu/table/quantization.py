"""A row's embedx in each precision: the words that publications store and that replicas hold.

    fp32: the floats
    fp16: IEEE half floats, rounded to the nearest, ties to even
    int8: a float32 scale, and a code from -127 to 127 for each weight, which stands for `code * scale`

Zeros fill the last word. Encoding what `decode` gave returns the same words, so rows may travel as float32 from a
file to a replica without being rounded twice.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.half_floats import from_halves, to_half
from psgpu.native.jit import Pointer, at, copy, inline, kernel, load, recast
from psgpu.table.layout import FP16, FP32

_LARGEST_CODE = 127
_LEAST_SCALE = 2.0**-126  # a smaller float32 lacks digits
# A scale keeps 17 significant bits and a code has 7, so their product is exact in float32's 24. Decoding therefore
# does not round, and the largest weight divided by 127 is the scale again. This mask is for the bits of a float64.
_SCALE_BITS = -1 << (53 - 17)
_WITHOUT_SIGN = 0x7FFFFFFF  # a mask for the bits of a float32

Floats = NDArray[np.float32]


def encoded_words(precision: int, weights: int) -> int:
    """The size of an embedx with that many weights."""
    if precision == FP32 or weights == 0:
        return weights
    if precision == FP16:
        return (weights + 1) // 2
    return 1 + (weights + 3) // 4


def encode_rows(precision: int, weights: Floats) -> Floats:
    """Return the words [n, encoded_words] of finite weights [n, embedx_dim]."""
    words = np.empty((len(weights), encoded_words(precision, weights.shape[1])), np.float32)
    if weights.size:
        _encode_rows(precision, np.require(weights, requirements=["C", "W"]), words)
    return words


def decode_rows(precision: int, words: Floats, embedx_dim: int) -> Floats:
    """Return the weights [n, embedx_dim] that the words stand for."""
    weights = np.empty((len(words), embedx_dim), np.float32)
    if weights.size:
        _decode_rows(precision, words, weights)
    return weights


def codes_of(precision: int, words: Floats, embedx_dim: int) -> NDArray[Any]:
    """A view [n, embedx_dim] of the half floats, or of the int8 codes."""
    codes = words.view(np.float16) if precision == FP16 else words[:, 1:].view(np.int8)
    return codes[:, :embedx_dim]


def scales_of(words: Floats) -> Floats:
    """A view [n] of the scales of int8 rows."""
    return words[:, 0]


@kernel
def _encode_rows(precision: int, weights: Floats, words: Floats) -> None:
    for i in range(len(weights)):
        encode(precision, at(words, i * words.shape[1]), at(weights, i * weights.shape[1]), weights.shape[1])


@kernel
def _decode_rows(precision: int, words: Floats, weights: Floats) -> None:
    for i in range(len(weights)):
        decode(precision, at(weights, i * weights.shape[1]), at(words, i * words.shape[1]), weights.shape[1])


@inline
def encode(precision: int, words: Pointer, weights: Pointer, n: int) -> None:
    """Write the words of n > 0 finite weights. In fp16, one that is too large becomes the largest of its sign."""
    if precision == FP32:
        copy(words, weights, n)
    elif precision == FP16:
        words[(n - 1) // 2] = 0
        halves = recast(words, np.uint16)
        for i in range(n):
            halves[i] = to_half(weights[i])
    else:
        scale = _scale_of(weights, n)
        words[0] = scale
        words[1 + (n - 1) // 4] = 0
        codes = recast(at(words, 1), np.int8)
        divisor = scale if scale else np.float32(1)
        for i in range(n):
            codes[i] = np.int32(np.rint(weights[i] / divisor))


@inline
def decode(precision: int, weights: Pointer, words: Pointer, n: int) -> None:
    if precision == FP32:
        copy(weights, words, n)
    elif precision == FP16:
        from_halves(weights, recast(words, np.uint16), n)
    else:
        scale = words[0]
        codes = recast(at(words, 1), np.int8)
        for i in range(n):
            weights[i] = np.float32(codes[i]) * scale


@inline
def _scale_of(weights: Pointer, n: int) -> np.float32:
    """The scale at which the largest weight has the largest code, or 0 if all are next to nothing."""
    largest_bits = np.int32(0)  # they are in the order of the floats, and an integer maximum vectorises
    for i in range(n):
        largest_bits = max(largest_bits, np.int32(load(at(weights, i), np.int32) & _WITHOUT_SIGN))
    exact = np.float64(np.int32(largest_bits).view(np.float32)) / _LARGEST_CODE
    scale = np.int64(np.float64(exact).view(np.int64) & _SCALE_BITS).view(np.float64)
    return np.float32(scale if scale >= _LEAST_SCALE else 0)

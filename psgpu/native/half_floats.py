"""float32 to and from IEEE half floats, which kernels hold as uint16.

numba has no half floats, and on a processor without them LLVM's own would call a library that may be missing.
Nothing here computes with a subnormal float32, which is slow, and zero if a program has asked to flush those.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from psgpu.native.jit import Pointer, at, inline

LARGEST_HALF = 65504.0
_LEAST_NORMAL = 2.0**-14
_SMALL_STEP = 2.0**-24  # between the half floats below that
_SIGN = 0x8000
_EXPONENT = 0x7C00
_EXTRA_BITS = 13  # that a float32's mantissa has
_EXPONENT_OFFSET = (127 - 15) << 23  # the difference of the two biases, at a float32's exponent
_LANES = 8


@inline
def to_half(value: np.float32) -> np.uint16:
    """Round a finite value to the nearest, ties to even. One that is too large becomes the largest of its sign."""
    sign = (np.float32(value).view(np.int32) >> 16) & _SIGN
    size = np.float32(min(abs(value), np.float32(LARGEST_HALF)))
    if size < np.float32(_LEAST_NORMAL):
        return np.uint16(sign | np.int32(np.rint(size * np.float32(1 / _SMALL_STEP))))
    bits = np.float32(size).view(np.int32) - _EXPONENT_OFFSET
    is_odd = (bits >> _EXTRA_BITS) & 1
    just_below_a_tie = (1 << (_EXTRA_BITS - 1)) - 1
    return np.uint16(sign | ((bits + just_below_a_tie + is_odd) >> _EXTRA_BITS))


@inline
def from_halves(floats: Pointer, halves: Pointer, n: int) -> None:
    """Widen n finite half floats. The bits of Inf and NaN give floats beyond LARGEST_HALF."""
    if n < _LANES:
        for i in range(n):
            _widen(at(floats, i), at(halves, i), 1)
        return
    for i in range((n + _LANES - 1) // _LANES):
        start = min(i * _LANES, n - _LANES)  # the last vector may overlap the one before it
        _widen(at(floats, start), at(halves, start), _LANES)


@intrinsic(prefer_literal=True)
def _widen(_: Any, floats: Any, halves: Any, count: Any) -> Any:
    """A constant number of them, as one vector. LLVM would leave a short loop scalar, as the two might overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = count.literal_value
        half_vector = ir.VectorType(ir.IntType(16), lanes)
        int_vector = ir.VectorType(ir.IntType(32), lanes)
        float_vector = ir.VectorType(ir.FloatType(), lanes)

        def ints(value: int) -> Any:
            return int_vector([value] * lanes)

        bits = builder.zext(builder.load(builder.bitcast(args[1], half_vector.as_pointer()), align=2), int_vector)
        size = builder.and_(bits, ints(_SIGN - 1))
        sign = builder.shl(builder.and_(bits, ints(_SIGN)), ints(16))
        is_normal = builder.icmp_unsigned("!=", builder.and_(bits, ints(_EXPONENT)), ints(0))
        if_normal = builder.add(builder.shl(size, ints(_EXTRA_BITS)), ints(_EXPONENT_OFFSET))
        if_small = builder.fmul(builder.sitofp(size, float_vector), float_vector([_SMALL_STEP] * lanes))
        widened = builder.select(is_normal, if_normal, builder.bitcast(if_small, int_vector))
        builder.store(builder.or_(widened, sign), builder.bitcast(args[0], int_vector.as_pointer()), align=4)

    if not isinstance(count, types.IntegerLiteral):
        return None
    return types.void(floats, halves, count), generate

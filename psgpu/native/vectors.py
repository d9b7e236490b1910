"""The two inner loops of the adagrads, eight weights at a time.

LLVM leaves them scalar: it cannot tell that weights and gradients do not overlap, and may not reorder a sum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from psgpu.native.jit import Pointer, at, inline

_LANES = 8
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), _LANES)


def _load_doubles(builder: Any, pointer: Any) -> Any:
    """Load eight float32 and widen them to float64."""
    floats = builder.load(builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)
    return builder.fpext(floats, _DOUBLES)


def _take_lanes(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _broadcast(builder: Any, value: Any) -> Any:
    """A vector with the value in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, ir.IntType(32)(0))
    return _take_lanes(builder, vector, [0] * _LANES)


@intrinsic
def _sum_of_eight_squares(_: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _load_doubles(builder, args[0])
        vector = builder.fmul(vector, vector)
        for half in (4, 2, 1):  # the order of the sum is fixed, so every machine gets the same bits
            lower = _take_lanes(builder, vector, range(half))
            upper = _take_lanes(builder, vector, range(half, 2 * half))
            vector = builder.fadd(lower, upper)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float64(values), generate


@intrinsic
def _descend_eight(_: Any, weights: Any, grads: Any, rate: Any, low: Any, high: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rates = _broadcast(builder, args[2])
        lows = _broadcast(builder, args[3])
        highs = _broadcast(builder, args[4])
        step = builder.fmul(rates, _load_doubles(builder, args[1]))
        new = builder.fptrunc(builder.fsub(_load_doubles(builder, args[0]), step), _FLOATS)
        # An ordered comparison is false for NaN, so clipping does not hide a NaN from the later checks.
        new = builder.select(builder.fcmp_ordered(">", lows, new), lows, new)
        new = builder.select(builder.fcmp_ordered("<", highs, new), highs, new)
        builder.store(new, builder.bitcast(args[0], _FLOATS.as_pointer()), align=4)

    return types.void(weights, grads, types.float64, types.float32, types.float32), generate


@inline
def sum_of_squares(values: Pointer, n: int) -> float:
    """The sum of the squares of n float32 values, computed in float64."""
    total = 0.0
    for i in range(n // _LANES):
        total += _sum_of_eight_squares(at(values, i * _LANES))
    for i in range(n - n % _LANES, n):
        total += np.float64(values[i]) * values[i]
    return total


@inline
def descend(weights: Pointer, grads: Pointer, rate: Any, low: np.float32, high: np.float32, n: int) -> None:
    """Compute `weights -= rate * grads` for n weights in float64, then round to float32 and clip to [low, high]."""
    for i in range(n // _LANES):
        _descend_eight(at(weights, i * _LANES), at(grads, i * _LANES), rate, low, high)
    for i in range(n - n % _LANES, n):
        weights[i] = min(max(np.float32(weights[i] - rate * grads[i]), low), high)

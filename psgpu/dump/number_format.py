"""Numbers as the text of Paddle's dumps and saved tables: C's %g for floats, unsigned decimals for keys."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, copy, inline, kernel, signed
from psgpu.native.number_text import write_unsigned
from psgpu.native.ragged import Offsets, Ragged

_ZERO, _POINT, _MINUS, _PLUS, _E, _COMMA, _COLON = b"0.-+e,:"
_POWERS = np.array([float(f"1e{power}") for power in range(64)])
_NAN, _INF = np.frombuffer(b"nan", np.uint8), np.frombuffer(b"inf", np.uint8)
Bytes = NDArray[np.uint8]


def format_floats(prefix: bytes, values: NDArray[np.float32], decimals: int = -1) -> Ragged:
    """Each row of [n, width] as `prefix v,v,...`; with that many decimals, if they are given."""
    text, ends = (
        np.empty(len(values) * (len(prefix) + (13 if decimals < 0 else 23 + decimals) * values.shape[1]) + 8, np.uint8),
        np.zeros(len(values) + 1, np.int64),
    )
    _format_floats(np.frombuffer(prefix, np.uint8), np.ascontiguousarray(values, np.float32), decimals, text, ends)
    return Ragged(text[: ends[-1]], ends)


def format_keys(prefix: bytes, keys: Ragged, counted: bool) -> Ragged:
    """Each row as `prefix k,k,...`, with `count:` after the prefix if `counted`. An empty row is one 0."""
    text = np.empty(len(keys) * (len(prefix) + 23) + 21 * len(keys.data) + 8, np.uint8)
    ends = np.zeros(len(keys) + 1, np.int64)
    _format_keys(np.frombuffer(prefix, np.uint8), keys.data, keys.offsets, counted, text, ends)
    return Ragged(text[: ends[-1]], ends)


@inline
def _write_digits(text: Pointer, i: int, value: Any, digits: int) -> int:
    rest = np.uint64(value)
    for place in range(digits):
        text[i + digits - 1 - place] = np.uint64(_ZERO) + rest % np.uint64(10)
        rest //= np.uint64(10)
    return i + digits


@inline
def _six_digits(size: float, exponent: int) -> int:
    return signed(np.rint(size * _POWERS[5 - exponent] if exponent <= 5 else size / _POWERS[exponent - 5]))


@inline
def write_float(text: Pointer, i: int, value: np.float32) -> int:
    if math.isnan(value):
        copy(at(text, i), at(_NAN, 0), 3)
        return i + 3
    if math.copysign(1.0, value) < 0:
        text[i] = _MINUS
        i += 1
    size = abs(np.float64(value))
    if math.isinf(size):
        copy(at(text, i), at(_INF, 0), 3)
        return i + 3
    if size < 10 and size == math.floor(size):
        return _write_digits(text, i, size, 1)

    exponent = ((math.frexp(size)[1] - 1) * 78913) >> 18  # log10(2); right, or one too small
    mantissa = _six_digits(size, exponent)
    while mantissa >= 1_000_000:
        exponent += 1
        mantissa = _six_digits(size, exponent)
    scientific = not -4 <= exponent < 6
    decimals = 5 if scientific else 5 - exponent
    while decimals and mantissa % 10 == 0:
        mantissa, decimals = mantissa // 10, decimals - 1
    whole = mantissa // np.int64(_POWERS[decimals])
    i = write_unsigned(text, i, np.uint64(whole))
    if decimals:
        text[i] = _POINT
        i = _write_digits(text, i + 1, mantissa, decimals)
    if scientific:
        text[i], text[i + 1] = _E, _MINUS if exponent < 0 else _PLUS
        i = _write_digits(text, i + 2, abs(exponent), 2)
    return i


@inline
def _write_fixed(text: Pointer, i: int, value: np.float32, decimals: int) -> int:
    """C's %.Nf, which is exact up to 12 decimals. Paddle prints what is below 1e-8 as 0."""
    size = abs(np.float64(value))
    if size < 1e-8:
        return _write_digits(text, i, 0, 1)
    text[i] = _MINUS
    whole = np.floor(size) if decimals else np.rint(size)
    fraction = np.rint((size - whole) * _POWERS[decimals])
    i = write_unsigned(text, i + signed(value < 0), np.uint64(whole + (fraction == _POWERS[decimals])))
    text[i] = _POINT
    return _write_digits(text, i + 1, fraction, decimals) if decimals else i


@kernel
def _format_floats(prefix: Bytes, values: NDArray[np.float32], decimals: int, out: Bytes, ends: Offsets) -> None:
    text, i = at(out, 0), 0
    for row in range(len(values)):
        copy(at(text, i), at(prefix, 0), len(prefix))
        i += len(prefix)
        for column in range(values.shape[1]):
            if column:
                text[i] = _COMMA
                i += 1
            value = values[row, column]
            i = (
                _write_fixed(text, i, value, decimals)
                if decimals >= 0 and abs(value) < 1e19
                else write_float(text, i, value)
            )
        ends[row + 1] = i


@kernel
def _format_keys(
    prefix: Bytes, keys: NDArray[np.uint64], offsets: Offsets, counted: bool, out: Bytes, ends: Offsets
) -> None:
    text, i = at(out, 0), 0
    for row in range(len(offsets) - 1):
        copy(at(text, i), at(prefix, 0), len(prefix))
        i += len(prefix)
        first, count = offsets[row], offsets[row + 1] - offsets[row]
        if counted:
            i = write_unsigned(text, i, np.uint64(max(count, 1)))
            text[i] = _COLON
            i += 1
        i = write_unsigned(text, i, keys[first] if count else np.uint64(0))
        for j in range(1, count):
            text[i] = _COMMA
            i = write_unsigned(text, i + 1, keys[first + j])
        ends[row + 1] = i

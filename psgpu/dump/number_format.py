"""Numbers as the text of Paddle's dumps: C's %g or %.Nf for floats, unsigned decimals for keys.

Each writer takes a position in the text and returns the position after what it wrote. Nothing checks bounds: the
buffers are sized for the longest text of every value.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, copy, inline, kernel, signed
from psgpu.native.number_text import write_unsigned
from psgpu.native.ragged import Offsets, Ragged

Bytes = NDArray[np.uint8]

_ZERO, _POINT, _MINUS, _PLUS, _E, _COMMA, _COLON = b"0.-+e,:"
_NAN = np.frombuffer(b"nan", np.uint8)
_INF = np.frombuffer(b"inf", np.uint8)
_POWERS = np.array([float(f"1e{power}") for power in range(64)])  # the smallest float32, 1e-45, needs 1e50

_GENERAL = -1  # in place of a number of decimals: %g
_FIXED_LIMIT = 1e19  # from here on %g is used anyway, as the whole part must fit a uint64

# The most bytes that a value takes, with the separator after it.
_GENERAL_BYTES = len("-1.23457e+38,")
_KEY_BYTES = len("18446744073709551615,")
_FIXED_BYTES = _KEY_BYTES + len("-.")  # and the decimals
_SLACK_BYTES = 8  # write_unsigned stores eight bytes at a time


def format_floats(prefix: bytes, values: NDArray[np.float32], decimals: int | None = None) -> Ragged:
    """Each row of [n, width] as `prefix v,v,...`: as %g, or with from 0 to 12 decimals."""
    rows, width = values.shape
    value_bytes = _GENERAL_BYTES if decimals is None else _FIXED_BYTES + decimals
    text = np.empty(rows * (len(prefix) + width * value_bytes) + _SLACK_BYTES, np.uint8)
    ends = np.zeros(rows + 1, np.int64)
    values = np.ascontiguousarray(values, np.float32)
    _format_floats(np.frombuffer(prefix, np.uint8), values, _GENERAL if decimals is None else decimals, text, ends)
    return Ragged(text[: ends[-1]], ends)


def format_keys(prefix: bytes, keys: Ragged, counted: bool) -> Ragged:
    """Each row as `prefix k,k,...`, with `count:` after the prefix if `counted`. An empty row is one 0."""
    row_bytes = len(prefix) + _KEY_BYTES + len("0,")  # the count is at most as long as a key
    text = np.empty(len(keys) * row_bytes + len(keys.data) * _KEY_BYTES + _SLACK_BYTES, np.uint8)
    ends = np.zeros(len(keys) + 1, np.int64)
    _format_keys(np.frombuffer(prefix, np.uint8), keys.data, keys.offsets, counted, text, ends)
    return Ragged(text[: ends[-1]], ends)


def as_written(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """The numbers that a reader gets back from the %g text of these values [n]."""
    numbers = values.astype(np.float64)
    _round_to_six_digits(numbers)
    return numbers


@inline
def _write_digits(text: Pointer, i: int, value: Any, digits: int) -> int:
    """Write the last `digits` digits of a whole number, with leading zeros."""
    rest = np.uint64(value)
    for place in range(digits):
        text[i + digits - 1 - place] = np.uint64(_ZERO) + rest % np.uint64(10)
        rest //= np.uint64(10)
    return i + digits


@inline
def _six_digits(size: float, exponent: int) -> int:
    """size / 10**(exponent - 5), rounded half to even."""
    if exponent <= 5:
        return signed(np.rint(size * _POWERS[5 - exponent]))
    return signed(np.rint(size / _POWERS[exponent - 5]))  # a negative power of ten is not exact, and would break ties


@inline
def _rounded(size: float) -> tuple[int, int]:
    """The six significant digits of a finite number above 0, and the power of ten of the first."""
    # 78913 / 2**18 is log10(2). The estimate is right or one too small, and rounding may carry into one more digit.
    binary_exponent = math.frexp(size)[1] - 1
    exponent = (binary_exponent * 78913) >> 18
    mantissa = _six_digits(size, exponent)
    while mantissa >= 1_000_000:
        exponent += 1
        mantissa = _six_digits(size, exponent)
    return mantissa, exponent


@inline
def _write_general(text: Pointer, i: int, value: np.float32) -> int:
    """C's %g: six significant digits without trailing zeros, and an exponent below 1e-4 and from 1e6."""
    if math.isnan(value):
        copy(at(text, i), at(_NAN, 0), 3)
        return i + 3
    if math.copysign(1.0, value) < 0:  # also for -0
        text[i] = _MINUS
        i += 1
    size = abs(np.float64(value))
    if math.isinf(size):
        copy(at(text, i), at(_INF, 0), 3)
        return i + 3
    if size < 10 and size == math.floor(size):  # labels, and 0, which has no exponent
        return _write_digits(text, i, size, 1)

    mantissa, exponent = _rounded(size)
    scientific = not -4 <= exponent < 6
    decimals = 5 if scientific else 5 - exponent
    while decimals and mantissa % 10 == 0:
        mantissa //= 10
        decimals -= 1
    whole = mantissa // np.int64(_POWERS[decimals])
    i = write_unsigned(text, i, np.uint64(whole))
    if decimals:
        text[i] = _POINT
        i = _write_digits(text, i + 1, mantissa, decimals)
    if scientific:
        text[i] = _E
        text[i + 1] = _MINUS if exponent < 0 else _PLUS
        i = _write_digits(text, i + 2, abs(exponent), 2)
    return i


@inline
def _write_fixed(text: Pointer, i: int, value: np.float32, decimals: int) -> int:
    """C's %.Nf, except that what is below 1e-8 is written as 0, as Paddle does.

    It is exact up to 12 decimals: the 24 bits of a float32 times the 28 of 5**12 fit a float64.
    """
    size = abs(np.float64(value))
    if size < 1e-8:
        return _write_digits(text, i, 0, 1)
    # Signs are hard to predict, so there is no branch: the digits of a positive value overwrite the minus.
    text[i] = _MINUS
    i += signed(value < 0)
    if not decimals:
        return write_unsigned(text, i, np.uint64(np.rint(size)))
    whole = np.floor(size)
    fraction = np.rint((size - whole) * _POWERS[decimals])
    if fraction == _POWERS[decimals]:  # it was rounded up to 1, whose last digits are the right zeros
        whole += 1
    i = write_unsigned(text, i, np.uint64(whole))
    text[i] = _POINT
    return _write_digits(text, i + 1, fraction, decimals)


@kernel
def _format_floats(prefix: Bytes, values: NDArray[np.float32], decimals: int, out: Bytes, ends: Offsets) -> None:
    text = at(out, 0)
    i = 0
    for row in range(len(values)):
        copy(at(text, i), at(prefix, 0), len(prefix))
        i += len(prefix)
        for column in range(values.shape[1]):
            if column:
                text[i] = _COMMA
                i += 1
            value = values[row, column]
            if decimals != _GENERAL and abs(value) < _FIXED_LIMIT:  # false for NaN
                i = _write_fixed(text, i, value, decimals)
            else:
                i = _write_general(text, i, value)
        ends[row + 1] = i


@kernel
def _round_to_six_digits(numbers: NDArray[np.float64]) -> None:
    for i in range(len(numbers)):
        if numbers[i] != 0 and math.isfinite(numbers[i]):
            mantissa, exponent = _rounded(abs(numbers[i]))
            size = mantissa / _POWERS[5 - exponent] if exponent <= 5 else mantissa * _POWERS[exponent - 5]
            numbers[i] = math.copysign(size, numbers[i])


@kernel
def _format_keys(
    prefix: Bytes, keys: NDArray[np.uint64], offsets: Offsets, counted: bool, out: Bytes, ends: Offsets
) -> None:
    text = at(out, 0)
    i = 0
    for row in range(len(offsets) - 1):
        copy(at(text, i), at(prefix, 0), len(prefix))
        i += len(prefix)
        first = offsets[row]
        count = offsets[row + 1] - first
        if counted:
            i = write_unsigned(text, i, np.uint64(max(count, 1)))
            text[i] = _COLON
            i += 1
        i = write_unsigned(text, i, keys[first] if count else np.uint64(0))
        for j in range(1, count):
            text[i] = _COMMA
            i = write_unsigned(text, i + 1, keys[first + j])
        ends[row + 1] = i

"""Decimal text to numbers and back, inside kernels.

Each reader takes a position and returns the value and the position after it, or -1 for no valid number.
The text must end in a newline followed by PADDING readable bytes.
"""

import numpy as np

from psgpu.native.jit import Pointer, at, inline, load, signed, store, trailing_zeros

PADDING = 16
NEWLINE, SPACE, TAB, RETURN = b"\n \t\r"
_ZERO, _POINT, _MINUS, _PLUS, _E = b"0.-+e"
_TENS = 10 ** np.arange(9, dtype=np.uint64)
_POWERS = np.array([float(f"1e{power}") for power in range(309)])
_LARGEST_KEY = np.uint64(2**64 - 1)
_MOST_BEFORE = _LARGEST_KEY // _TENS


@inline
def _digits(text: Pointer, i: int) -> tuple[np.uint64, int]:
    """The value and the number of the digits, up to eight, that begin here."""
    word = load(at(text, i), np.uint64) ^ np.uint64(0x3030303030303030)
    others = ((word + np.uint64(0x7676767676767676)) | word) & np.uint64(0x8080808080808080)
    count = 8
    if others:  # a branch, so that the next load need not wait for this one
        count = trailing_zeros(others) >> 3
        word = (word << np.uint64(8)) << np.uint64(56 - 8 * count)
    word = (word * np.uint64(2561) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    word = (word * np.uint64(6553601) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return word * np.uint64(42949672960001) >> np.uint64(32), count


@inline
def read_unsigned(text: Pointer, start: int) -> tuple[np.uint64, int]:
    value, count = _digits(text, start)
    if count == 0:
        return value, -1
    i = start + count
    while count == 8:
        more, count = _digits(text, i)
        near_the_limit = value >= at(_MOST_BEFORE, count)[0]  # rare, so the division is too
        if near_the_limit and value > (_LARGEST_KEY - more) // at(_TENS, count)[0]:
            return value, -1
        value = value * at(_TENS, count)[0] + more
        i += count
    return value, i


@inline
def read_key(text: Pointer, start: int) -> tuple[np.uint64, int]:
    """A uint64, or a negative int64, which stands for the key with the same bits."""
    negative = text[start] == _MINUS
    value, end = read_unsigned(text, start + 1 if negative else start)
    if negative:
        return np.uint64(0) - value, end if value <= np.uint64(2**63) else -1
    return value, end


@inline
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@inline
def read_float(text: Pointer, i: int) -> tuple[np.float32, int]:
    """A finite float32."""
    wide, end = read_double(text, i)
    return np.float32(wide), end if abs(np.float32(wide)) < np.inf else -1


@inline
def read_double(text: Pointer, i: int) -> tuple[float, int]:
    """C's decimal syntax. It is correctly rounded up to 15 digits and a power of 22."""
    negative = text[i] == _MINUS
    if negative or text[i] == _PLUS:
        i += 1
    start, mantissa, exponent = i, 0, 0
    while _is_digit(text[i]):
        if mantissa < 10**17:
            mantissa = mantissa * 10 + (text[i] - _ZERO)
        else:
            exponent += 1
        i += 1
    if text[i] == _POINT:
        start, i, count = start + 1, i + 1, 8
        while count == 8 and mantissa < 10**10:
            more, count = _digits(text, i)
            mantissa = mantissa * signed(at(_TENS, count)[0]) + signed(more)
            exponent -= count
            i += count
        while _is_digit(text[i]):
            if mantissa < 10**17:
                mantissa = mantissa * 10 + (text[i] - _ZERO)
                exponent -= 1
            i += 1
    if i == start:
        return 0.0, -1
    if text[i] | 32 == _E:
        below = text[i + 1] == _MINUS
        power, i = read_unsigned(text, i + 2 if below or text[i + 1] == _PLUS else i + 1)
        exponent += signed(min(power, np.uint64(10**9))) * (-1 if below else 1)
    scale = at(_POWERS, min(abs(exponent), len(_POWERS) - 1))[0]
    value = mantissa / scale if exponent < 0 else mantissa * scale
    return -value if negative else value, i


@inline
def _eight_digits(value: np.uint64) -> np.uint64:
    """One digit in each byte, the first in the lowest."""
    high = value // np.uint64(10_000)
    word = high | (value - high * np.uint64(10_000)) << np.uint64(32)
    high = (word * np.uint64(10486) >> np.uint64(20)) & np.uint64(0x0000007F0000007F)
    word = high | (word - high * np.uint64(100)) << np.uint64(16)
    high = (word * np.uint64(103) >> np.uint64(10)) & np.uint64(0x000F000F000F000F)
    return high | (word - high * np.uint64(10)) << np.uint64(8)


@inline
def write_unsigned(text: Pointer, i: int, value: np.uint64) -> int:
    """Returns the position after the digits. It may write up to seven bytes beyond it."""
    unit, zeros = np.uint64(10**8), np.uint64(0x3030303030303030)
    upper = value // unit
    first = _eight_digits(upper // unit if upper >= unit else upper if upper else value)
    blank = min(7, trailing_zeros(first) >> 3)
    store(at(text, i), (first | zeros) >> np.uint64(8 * blank))
    i += 8 - blank
    if upper >= unit:
        store(at(text, i), _eight_digits(upper % unit) | zeros)
        i += 8
    if upper:
        store(at(text, i), _eight_digits(value - upper * unit) | zeros)
        i += 8
    return i


@inline
def skip_space(text: Pointer, i: int) -> int:
    while text[i] <= SPACE and text[i] != NEWLINE:
        i += 1
    return i


@inline
def skip_token(text: Pointer, i: int) -> int:
    while text[i] > SPACE:
        i += 1
    return i

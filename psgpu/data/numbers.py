"""Decimal text to numbers, inside kernels.

Each reader takes a position and returns the value and the position after it, or -1 for no valid number.
The text must end in a newline followed by PADDING readable bytes.
"""

import numpy as np

from psgpu.jit import Pointer, at, inline, load, signed, trailing_zeros

PADDING = 16
NEWLINE, SPACE, TAB, RETURN = b"\n \t\r"
_ZERO, _POINT, _MINUS, _PLUS, _E = b"0.-+e"
_TENS = 10 ** np.arange(9, dtype=np.uint64)
_POWERS = np.array([float(f"1e{power}") for power in range(100)])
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
    """A finite float32 in C's decimal syntax."""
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
        return np.float32(0), -1
    if text[i] | 32 == _E:
        below = text[i + 1] == _MINUS
        power, i = read_unsigned(text, i + 2 if below or text[i + 1] == _PLUS else i + 1)
        exponent += signed(min(power, np.uint64(10**9))) * (-1 if below else 1)
    scale = at(_POWERS, min(abs(exponent), 99))[0]
    value = np.float32(mantissa / scale if exponent < 0 else mantissa * scale)
    return -value if negative else value, i if value < np.inf else -1

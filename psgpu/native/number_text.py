"""Decimal text to numbers and back, inside kernels.

Each reader takes a position, and returns the value and the position after it. That position is -1 if no valid number
begins there. The text must end in a newline, which stops every loop, followed by PADDING readable bytes, because
digits are loaded eight at a time.

Eight digits are handled at once as the bytes of a little-endian uint64, so the first digit is the lowest byte.
"""

import numpy as np

from psgpu.native.jit import Pointer, at, inline, load, signed, store, trailing_zeros

PADDING = 64  # `separators` loads that many bytes at a time
NEWLINE = ord("\n")
SPACE = ord(" ")
TAB = ord("\t")
RETURN = ord("\r")
_ZERO = ord("0")
_POINT = ord(".")
_MINUS = ord("-")
_PLUS = ord("+")
_E = ord("e")
_LOWER_CASE_BIT = 0x20

_EIGHT_ZEROS = np.uint64(0x3030303030303030)  # the text "00000000"
_TENS = 10 ** np.arange(9, dtype=np.uint64)
_MAX_POWER = 308  # of ten in a float64
_POWERS = np.array([float(f"1e{power}") for power in range(_MAX_POWER + 1)])
_LARGEST_KEY = np.uint64(2**64 - 1)
_OVERFLOW_FROM = _LARGEST_KEY // _TENS  # [n]: a smaller value can take any n more digits
_ROOM_FOR_ONE_DIGIT = 10**17  # a mantissa keeps 18 digits, which fit an int64
_ROOM_FOR_EIGHT_DIGITS = 10**10


@inline
def _read_digits(text: Pointer, i: int) -> tuple[np.uint64, int]:
    """The value and the number of the digits, up to eight, that begin here."""
    word = load(at(text, i), np.uint64) ^ _EIGHT_ZEROS  # digits become 0 to 9, and other bytes 10 or more
    # Adding 0x76 sets the top bit of a byte from 10 to 127, and the OR keeps that of a larger one. A carry out of a
    # byte spoils only the bytes after the first non-digit, which are not used.
    non_digits = ((word + np.uint64(0x7676767676767676)) | word) & np.uint64(0x8080808080808080)
    count = 8
    if non_digits:  # a branch, so that the next load need not wait for this one
        count = trailing_zeros(non_digits) >> 3
        # Shift the other bytes out and leading zeros in. It takes two steps, as a shift by 64 is undefined.
        word = (word << np.uint64(8)) << np.uint64(56 - 8 * count)
    # Each product joins neighbours, as 10 * first + second: digits into pairs, pairs into fours, fours into the value.
    pairs = (word * np.uint64(10 * 2**8 + 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    fours = (pairs * np.uint64(100 * 2**16 + 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return fours * np.uint64(10_000 * 2**32 + 1) >> np.uint64(32), count


@inline
def read_unsigned(text: Pointer, start: int) -> tuple[np.uint64, int]:
    """Read digits without a sign, whose value fits a uint64."""
    value, count = _read_digits(text, start)
    if count == 0:
        return value, -1
    i = start + count
    while count == 8:
        more, count = _read_digits(text, i)
        near_the_limit = value >= at(_OVERFLOW_FROM, count)[0]  # rare, so the division is too
        if near_the_limit and value > (_LARGEST_KEY - more) // at(_TENS, count)[0]:
            return value, -1
        value = value * at(_TENS, count)[0] + more
        i += count
    return value, i


@inline
def read_key(text: Pointer, start: int) -> tuple[np.uint64, int]:
    """Read a uint64, or a negative int64, which stands for the key with the same bits."""
    negative = text[start] == _MINUS
    value, end = read_unsigned(text, start + 1 if negative else start)
    if not negative:
        return value, end
    fits_int64 = value <= np.uint64(2**63)
    return np.uint64(0) - value, (end if fits_int64 else -1)


@inline
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@inline
def read_float(text: Pointer, i: int) -> tuple[np.float32, int]:
    """Read a number as `read_double` does. It is valid only if it is finite as a float32."""
    double, end = read_double(text, i)
    value = np.float32(double)
    is_finite = abs(value) < np.inf
    return value, (end if is_finite else -1)


@inline
def read_double(text: Pointer, i: int) -> tuple[float, int]:
    """Read a number in C's decimal syntax, such as -1.5e3. The words "inf" and "nan" are not numbers.

    The value is mantissa * 10**exponent. It is correctly rounded if the mantissa has at most 15 digits and the exponent
    is within ±22, because both factors are then exact. Otherwise its last two bits may be wrong.
    """
    negative = text[i] == _MINUS
    if negative or text[i] == _PLUS:
        i += 1
    end_without_digits = i
    mantissa = 0
    exponent = 0
    while _is_digit(text[i]):
        if mantissa < _ROOM_FOR_ONE_DIGIT:
            mantissa = mantissa * 10 + (text[i] - _ZERO)
        else:
            exponent += 1
        i += 1
    if text[i] == _POINT:
        end_without_digits += 1
        i += 1
        count = 8
        while count == 8 and mantissa < _ROOM_FOR_EIGHT_DIGITS:  # fractions tend to be long
            more, count = _read_digits(text, i)
            mantissa = mantissa * signed(at(_TENS, count)[0]) + signed(more)
            exponent -= count
            i += count
        while _is_digit(text[i]):
            if mantissa < _ROOM_FOR_ONE_DIGIT:
                mantissa = mantissa * 10 + (text[i] - _ZERO)
                exponent -= 1
            i += 1
    if i == end_without_digits:
        return 0.0, -1
    if (text[i] | _LOWER_CASE_BIT) == _E:
        power, i = _read_exponent(text, i + 1)
        exponent += power
    value = _times_power_of_ten(mantissa, exponent)
    return (-value if negative else value), i


@inline
def _times_power_of_ten(mantissa: int, exponent: int) -> float:
    # A negative power of ten is never exact, so it divides by the positive one.
    power = abs(exponent)
    if power <= _MAX_POWER:
        scale: float = at(_POWERS, power)[0]
        return mantissa / scale if exponent < 0 else mantissa * scale
    if exponent > 0:
        return np.inf if mantissa else 0.0
    rest: float = at(_POWERS, min(power - _MAX_POWER, _MAX_POWER))[0]
    return mantissa / rest / 1e308


@inline
def _read_exponent(text: Pointer, i: int) -> tuple[int, int]:
    """Read the signed integer after an "e". Its size is capped, so that sums with it cannot overflow."""
    negative = text[i] == _MINUS
    if negative or text[i] == _PLUS:
        i += 1
    digits, end = read_unsigned(text, i)
    size = signed(min(digits, np.uint64(10**9)))
    return (-size if negative else size), end


@inline
def _eight_digits(value: np.uint64) -> np.uint64:
    """The digits of a value below 10**8, with leading zeros, as bytes from 0 to 9."""
    # Each step halves all groups of digits at once. A product and a shift divide every group: x * 10486 >> 20 is
    # x // 100 for x below 10,000, and x * 103 >> 10 is x // 10 for x below 100.
    high = value // np.uint64(10_000)
    fours = high | (value - high * np.uint64(10_000)) << np.uint64(32)
    high = (fours * np.uint64(10486) >> np.uint64(20)) & np.uint64(0x0000007F0000007F)
    pairs = high | (fours - high * np.uint64(100)) << np.uint64(16)
    high = (pairs * np.uint64(103) >> np.uint64(10)) & np.uint64(0x000F000F000F000F)
    return high | (pairs - high * np.uint64(10)) << np.uint64(8)


@inline
def write_unsigned(text: Pointer, i: int, value: np.uint64) -> int:
    """Write the value's digits, and return the position after them. It may write up to seven bytes beyond that."""
    # The digits are written in up to three groups of eight. Only the first group loses its leading zeros.
    group = np.uint64(10**8)
    upper = value // group
    if upper >= group:
        first_group = upper // group
    elif upper:
        first_group = upper
    else:
        first_group = value
    digits = _eight_digits(first_group)
    leading_zeros = min(7, trailing_zeros(digits) >> 3)  # the value 0 keeps one
    store(at(text, i), (digits | _EIGHT_ZEROS) >> np.uint64(8 * leading_zeros))
    i += 8 - leading_zeros
    if upper >= group:
        store(at(text, i), _eight_digits(upper % group) | _EIGHT_ZEROS)
        i += 8
    if upper:
        store(at(text, i), _eight_digits(value - upper * group) | _EIGHT_ZEROS)
        i += 8
    return i


@inline
def skip_space(text: Pointer, i: int) -> int:
    """The position of the next token, or of the line's newline. Every control character counts as space."""
    while text[i] <= SPACE and text[i] != NEWLINE:
        i += 1
    return i


@inline
def skip_token(text: Pointer, i: int) -> int:
    """The position of the next space or control character."""
    while text[i] > SPACE:
        i += 1
    return i

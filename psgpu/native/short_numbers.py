"""Quick readers for the numbers that most text holds. They read LANES at a time, one in each lane of a vector.

A reader takes the positions of 1 to MOST_AT_ONCE numbers from `separators`. It returns a mask with bit k set if it
refuses number k, whose value is then undefined. A refusal does not mean that the text is bad: the readers of
`number_text` decide that, and where both give a value it has the same bits.

It loads a fixed number of bytes that end with the number, so every digit's weight is known, and takes those
before the number's start as zeros. So it has no loop, and no branch on a length. It refuses numbers so close to the
text's start that a load would begin before it.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from psgpu.native.jit import Pointer, at, inline, signed
from psgpu.native.vector_code import BYTE, INT16, INT32, INT64, LANES, Vector, load_spans

MOST_AT_ONCE = 64  # the bits of a mask

_ZERO = ord("0")
_LOADED_KEY_WORDS = 4  # three would do, but a vector of four is one load
_KEY_BYTES = 24
_RISK_OF_OVERFLOW = 2**64 // 10**16  # from here on, the digits above a key's last 16 may be too many
_FLOAT_BYTES = 8


@inline
def lowest_bits(count: int) -> np.uint64:
    """Return the mask of the first 1 to 64 items."""
    return ~np.uint64(0) >> np.uint64(64 - count)


@inline
def small_number(text: Pointer, ends: Pointer) -> int:
    """Return the value of the item after `ends[0]` if it is just one or two digits, or else -1."""
    start = ends[0] + 1
    length = ends[1] - start
    first = np.uint8(text[start] - _ZERO)  # of an empty item, its separator
    last = np.uint8(text[start + (length > 1)] - _ZERO)
    if (length > 2) | (first > 9) | (last > 9):
        return -1
    return signed((length - 1) * 10 * first + last)


def _in_each_byte(lengths: Vector) -> Vector:
    """Return each lane's lowest byte eight times."""
    return lengths.view(BYTE).take(byte - byte % 8 for byte in range(8 * LANES))


def _places(text: Vector, bytes_after: int) -> Vector:
    """Return each byte's place from its number's end, counting from 1, in a word that `bytes_after` bytes follow."""
    return text.like([bytes_after + 8 - byte % 8 for byte in range(8 * LANES)])


def _join_digits(digits: Vector) -> Vector:
    """Return the value of each eight bytes from 0 to 9. It joins them into pairs, then fours, then the whole."""
    # The upper half of a product is the first of two neighbours times 10 or 100, plus the second.
    pairs = digits.view(INT16) * (10 * 2**8 + 1) >> 8
    fours = (pairs.view(INT32) * (100 * 2**16 + 1) >> 16).view(INT64)
    return (fours & 0xFFFFFFFF) * 10_000 + (fours >> 32)  # many machines cannot multiply vectors of 64 bits


@intrinsic(prefer_literal=True)
def _read_keys(_: Any, text: Any, ends: Any, step: Any, keys: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths, words = load_spans(builder, args[0], args[1], step.literal_value, _LOADED_KEY_WORDS)
        byte_lengths = _in_each_byte(lengths)
        groups = []
        non_digits = []
        for word, bytes_after in zip(words[1:], (16, 8, 0), strict=True):
            text = word.view(BYTE)
            digits = (text - _ZERO).where(_places(text, bytes_after) <= byte_lengths, 0)
            non_digits.append(digits > 9)
            groups.append(_join_digits(digits))
        high, middle, low = groups
        values = high * 10**16 + middle * 10**8 + low
        values.store(args[3])
        has_non_digit = (non_digits[0] | non_digits[1] | non_digits[2]).any_in_word()
        refused = has_non_digit | (lengths - 1 >= _KEY_BYTES) | (high >= _RISK_OF_OVERFLOW)
        return context.make_tuple(builder, signature.return_type, [refused.as_bits(), values.equals(0).as_bits()])

    if not isinstance(step, types.IntegerLiteral):
        return None
    return types.UniTuple(types.uint64, 2)(text, ends, step, keys), generate


@inline
def read_short_keys(
    text: Pointer, ends: Pointer, every_other: bool, count: int, keys: Pointer
) -> tuple[np.uint64, np.uint64]:
    """Read unsigned keys: the first `count` tokens after `ends[0]`, or the first, the third and so on.

    Return the mask of the refused ones, and that of the others which are 0. Up to LANES - 1 places after the keys are
    overwritten.
    """
    wanted = lowest_bits(count)
    refused = zeros = np.uint64(0)
    if ends[1] < 8 * _LOADED_KEY_WORDS:
        return wanted, zeros
    for first in range(0, count, LANES):
        if every_other:
            group_refused, group_zeros = _read_keys(text, at(ends, 2 * first), 2, at(keys, first))
        else:
            group_refused, group_zeros = _read_keys(text, at(ends, first), 1, at(keys, first))
        refused |= group_refused << np.uint64(first)
        zeros |= group_zeros << np.uint64(first)
    return refused & wanted, zeros & wanted & ~refused


@intrinsic
def _read_floats(_: Any, text: Any, ends: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths, [word] = load_spans(builder, args[0], args[1], step=1, words=1)
        text = word.view(BYTE)
        places = _places(text, bytes_after=0)
        byte_lengths = _in_each_byte(lengths)
        in_number = places <= byte_lengths
        is_point = in_number & text.equals(ord("."))
        is_minus = places.equals(byte_lengths) & text.equals(ord("-"))
        must_be_digit = in_number & ~(is_point | is_minus)
        byte_digits = (text - _ZERO).where(must_be_digit, 0)

        # The digits before the point move up by one byte, over it.
        digits = byte_digits.view(INT64)
        point = is_point.convert("zext", BYTE).view(INT64)
        has_point = point.differs(0)
        before_point = (point - 1).where(has_point, 0)
        mantissa = _join_digits((digits & before_point) << 8 | digits & ~before_point)
        # Read as digits, a 1 in the point's place and zeros elsewhere are the power of ten to divide by.
        divisor = _join_digits(point).where(has_point, 1)
        magnitudes = (_as_doubles(mantissa) / _as_doubles(divisor)).convert("fptrunc", ir.FloatType())
        values = (magnitudes / -1.0).where(is_minus.any_in_word(), magnitudes)
        values.where(lengths.differs(0), math.nan).store(args[2])

        has_other_byte = (byte_digits > 9).any_in_word()
        has_two_points = (point & before_point).differs(0)
        refused = has_other_byte | has_two_points | ~must_be_digit.any_in_word() | (lengths > _FLOAT_BYTES)
        return (refused & lengths.differs(0)).as_bits()

    return types.uint64(text, ends, values), generate


def _as_doubles(values: Vector) -> Vector:
    # AVX2 converts vectors of 32-bit integers to floats, but not those of 64-bit ones.
    return values.convert("trunc", INT32).convert("sitofp", ir.DoubleType())


@inline
def read_short_floats(text: Pointer, ends: Pointer, count: int, values: Pointer) -> np.uint64:
    """Read the `count` items after `ends[0]`, and write exactly that many float32.

    An item may have up to eight bytes: perhaps a minus, and then digits, among which may be one point. An empty one
    gives NaN. Fewer than LANES are all refused.
    """
    if count < LANES or ends[1] < _FLOAT_BYTES:
        return lowest_bits(count)
    refused = np.uint64(0)
    for group in range(0, count, LANES):
        first = min(group, count - LANES)  # the last group overlaps the one before, so as not to go beyond the end
        refused |= _read_floats(text, at(ends, first), at(values, first)) << np.uint64(first)
    return refused

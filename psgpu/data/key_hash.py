"""The one way in which a column's text value becomes a key. Stored tables depend on it, so it must never change."""

from typing import Any

import numpy as np
import xxhash
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from psgpu.data.xxh64 import xxh64, xxh64_of_words
from psgpu.native.jit import Pointer, at, inline, kernel, load
from psgpu.native.ragged import Ragged
from psgpu.native.short_numbers import lowest_bits
from psgpu.native.vector_code import BYTE, INT16, INT64, LANES, Vector, load_spans
from psgpu.schema import plain

_ZERO, _NINE, _POINT, _MINUS, _PLUS, _COLON, _E = b"09.-+:e"
_LOWER_CASE = 0x20  # the bit that makes an ASCII letter lower case
_LOWER_CASE_4 = 0x20202020  # the same for four letters at once

# Texts as the integers that one load gives, so that one comparison checks several bytes.
_TRUE = int.from_bytes(b"true", "little")
_FALS = int.from_bytes(b"fals", "little")
_MIDNIGHT = int.from_bytes(b"00:00:00", "little")

_TRUE_FALSE = np.frombuffer(b"truefalse", np.uint8)
_WORD_BYTES = 8
_DATE_LENGTH = len("2026-01-31")
_TIME_LENGTH = len("2026-01-31 09:30:00")
_ZONE_LENGTH = len("+01:00")


def column_seed(name: str) -> int:
    """Return the seed of a column's keys. Case and surrounding space in its name do not count."""
    return xxhash.xxh64_intdigest(plain(name).encode())


def hash_texts(texts: Ragged, seed: int = 0) -> NDArray[np.uint64]:
    """Return XXH64 of each row of bytes, as it is spelled."""
    hashes = np.empty(len(texts), np.uint64)
    _hash_texts(texts.data, texts.offsets, np.uint64(seed), hashes)
    return hashes


@kernel
def _hash_texts(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], seed: np.uint64, hashes: NDArray[np.uint64]
) -> None:
    for i in range(len(hashes)):
        hashes[i] = xxh64(at(data, offsets[i]), offsets[i + 1] - offsets[i], seed)


@inline
def value_key(text: Pointer, length: int, seed: np.uint64) -> np.uint64:
    """Return the key of a trimmed value: XXH64 of its standard spelling, under its column's seed.

    The spelling makes a value's key the same in CSV and in a typed column; docs/data.md defines it. Except for
    booleans it is a prefix of the text, so nothing is copied. No byte beyond `length` is read.
    """
    if _is_boolean(text, length):
        return xxh64(at(_TRUE_FALSE, 4 * (length - 4)), length, seed)  # "true" is at 0, "false" at 4
    kept = _time_length(text, length) if _is_time(text, length) else _number_length(text, length)
    return xxh64(text, kept, seed)


@inline
def word_keys(text: Pointer, ends: Pointer, count: int, seeds: Pointer, keys: Pointer, sizes: Pointer) -> np.uint64:
    """Hash the `count` cells after `ends[0]`, LANES at a time, in the manner of the readers of `short_numbers`.

    Cell k has the seed `seeds[k]`, and gives `keys[k]` and the size 1, or if it is empty only the size 0. Return the
    mask of those that are refused: all but the empty ones, and those of eight bytes that are their own spelling.
    """
    if count < LANES or ends[1] < _WORD_BYTES:
        return lowest_bits(count)
    refused = np.uint64(0)
    for group in range(0, count, LANES):
        k = min(group, count - LANES)  # the last group overlaps the one before, so as not to go beyond the end
        refused |= _word_keys(text, at(ends, k), at(seeds, k), at(keys, k), at(sizes, k)) << np.uint64(k)
    return refused


@intrinsic
def _word_keys(_: Any, text: Any, ends: Any, seeds: Any, keys: Any, sizes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text, ends, seeds, keys, sizes = args
        lengths, [words] = load_spans(builder, text, ends, step=1, words=1)
        xxh64_of_words(words, Vector.load(builder, seeds, INT64, LANES)).store(keys)
        has_value = lengths.differs(0)
        has_value.convert("zext", INT16).store(sizes)
        # Eight bytes are too many for a boolean and too few for a time. Only white space or a point could change them.
        may_change = (words.view(BYTE) <= _POINT).any_in_word()
        return (has_value & (lengths.differs(_WORD_BYTES) | may_change)).as_bits()

    return types.uint64(text, ends, seeds, keys, sizes), generate


@inline
def _is_boolean(text: Pointer, length: int) -> bool:
    """Whether the text is "true" or "false", in any case."""
    if not 4 <= length <= 5:
        return False
    first_four = load(text, np.uint32) | _LOWER_CASE_4
    last = text[length - 1] | _LOWER_CASE
    return bool(first_four == (_TRUE if length == 4 else _FALS) and last == _E)


@inline
def _is_time(text: Pointer, length: int) -> bool:
    """Whether the text has the dashes and colons of 2026-01-31 09:30:00."""
    if length < _TIME_LENGTH:
        return False
    return bool(text[4] == _MINUS and text[7] == _MINUS and text[13] == _COLON and text[16] == _COLON)


@inline
def _time_length(text: Pointer, length: int) -> int:
    """Return a time's length without the trailing zeros of its fraction, and at midnight that of its date."""
    if length > _TIME_LENGTH and text[_TIME_LENGTH] == _POINT:
        zone_sign = text[length - _ZONE_LENGTH]
        if zone_sign != _MINUS and zone_sign != _PLUS:
            length = _without_trailing_zeros(text, length)
            if length == _TIME_LENGTH + 1:  # only the point is left
                length = _TIME_LENGTH
    if length == _TIME_LENGTH and load(at(text, _DATE_LENGTH + 1), np.int64) == _MIDNIGHT:
        return _DATE_LENGTH
    return length


@inline
def _number_length(text: Pointer, length: int) -> int:
    """Return the length of a whole number such as -260.00 without its point and zeros. Other text keeps its length."""
    point = _without_trailing_zeros(text, length) - 1
    if not 0 < point < length - 1 or text[point] != _POINT:
        return length
    first_digit = 1 if text[0] == _MINUS else 0
    if first_digit == point:
        return length
    for i in range(first_digit, point):
        if not _ZERO <= text[i] <= _NINE:
            return length
    return point


@inline
def _without_trailing_zeros(text: Pointer, length: int) -> int:
    while length > 0 and text[length - 1] == _ZERO:
        length -= 1
    return length

"""The kernels that make numbers and keys of a column's cells.

Text cells are given as in Arrow: cell i is `data[offsets[i] : offsets[i + 1]]`, and no padding follows the data.
`states` comes in as MISSING for a null and GOOD for any other cell, and is updated in place.
"""

import numpy as np
from numpy.typing import NDArray

from psgpu.data.key_hash import value_key
from psgpu.data.xxh64 import xxh64
from psgpu.native.jit import Pointer, at, inline, kernel, signed
from psgpu.native.number_text import NEWLINE, PADDING, SPACE, read_float, read_key, write_unsigned
from psgpu.native.ragged import Offsets, Ragged

MISSING, GOOD, BAD = range(3)  # the state of a cell; the first two are the values of Arrow's validity bit
MISSING_NUMBERS = ("na", "n/a", "#n/a", "nan", "null", "none", "\\n")  # in lower case

# The forms of a text. Those that a program gives a plain number come first, and then those that need a closer look.
EMPTY, DIGITS, PADDED_DIGITS, FRACTION, SYMBOLS, WORD = range(6)

States = NDArray[np.uint8]
Bytes = NDArray[np.uint8]

# The words that may stand for a number. Each is packed into an integer, to be compared in one step.
_WORD_VALUES = {"false": 0.0, "true": 1.0} | dict.fromkeys(MISSING_NUMBERS, np.nan)
_PACKED_WORDS = np.array([int.from_bytes(word.encode()) for word in _WORD_VALUES])
_PACKED_WORD_VALUES = np.array(list(_WORD_VALUES.values()), np.float32)
_MAX_WORD_BYTES = 7  # so that it fits a positive int64

_MAX_NUMBER_BYTES = 400
_ZERO, _NINE, _POINT, _MINUS, _UPPER_A, _UPPER_Z, _UPPER_E = b"09.-AZE"
_LOWER_CASE = 0x20  # the bit that makes an ASCII letter lower case

_RECENT_BITS = 12
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # a product with it has well-mixed upper bits
_SPELLED_AT_ONCE = 16
_SPELLING_BYTES = 32  # a sign and 20 digits, the 7 bytes that write_unsigned may write beyond them, and the length
_LENGTH_AT = _SPELLING_BYTES - 1


def read_numbers(texts: Ragged, states: States) -> NDArray[np.float32]:
    """Return each cell's number, or NaN. A cell that is neither a number, nor a boolean, nor missing becomes BAD."""
    numbers = np.empty(len(texts), np.float32)
    read_numbers_into(texts.data, texts.offsets, number_scratch(), states, numbers)
    return numbers


def checked_numbers(values: NDArray[np.number], states: States) -> NDArray[np.float32]:
    """Return the values as float32, with NaN for each null. One that is then infinite becomes BAD."""
    with np.errstate(all="ignore"):
        numbers = values.astype(np.float32)
    _check_numbers(numbers, states)
    return numbers


def read_keys(texts: Ragged, states: States, raw: bool, seed: np.uint64) -> NDArray[np.uint64]:
    """Return each cell's key: its hash, or if `raw` the integer that it spells. Only a GOOD cell's key is defined.

    An empty cell becomes MISSING, and a raw one that is no 64-bit integer BAD.
    """
    keys = np.empty(len(texts), np.uint64)
    read_keys_into(texts.data, texts.offsets, number_scratch(), raw, seed, states, keys)
    return keys


def cell_forms(texts: Ragged) -> Bytes:
    """Return the form of each cell without its surrounding space.

    DIGITS are such as -260 and 260.00, PADDED_DIGITS such as 007, and a FRACTION is such as 0.5. Any other text is a
    WORD if it has an ASCII letter that cannot begin an exponent, and else SYMBOLS, such as 5e-05, $1,204 or ?.
    """
    forms = np.empty(len(texts), np.uint8)
    _cell_forms(texts.data, texts.offsets, forms)
    return forms


def hash_integers(values: NDArray[np.uint64], is_signed: bool, seed: np.uint64) -> NDArray[np.uint64]:
    """Return the key of each value's decimal text. If `is_signed`, the values are the bits of int64s."""
    distinct = np.empty(len(values), np.uint64)
    places = np.empty(len(values), np.int64)
    count = _drop_repeats(values, np.zeros(2**_RECENT_BITS, np.int64), distinct, places)
    keys = np.empty(count, np.uint64)
    hash_integers_into(distinct, is_signed, seed, spelling_scratch(), keys)
    return keys.take(places)


def look_up(
    entry_keys: NDArray[np.uint64], entry_states: States, indices: NDArray[np.int32], states: States
) -> NDArray[np.uint64] | None:
    """Give each cell that is not null the key and the state of its entry in a dictionary. None if there is no such."""
    keys = np.empty(len(indices), np.uint64)
    return keys if _look_up(entry_keys, entry_states, indices, states, keys) else None


def number_scratch() -> Bytes:
    return np.empty(_MAX_NUMBER_BYTES + 1 + PADDING, np.uint8)


def spelling_scratch() -> Bytes:
    return np.empty((_SPELLED_AT_ONCE, _SPELLING_BYTES), np.uint8)


@inline
def _trim(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    """Return the start and the length of `text[start:stop]` without the white space around it."""
    while start < stop and text[start] <= SPACE:
        start += 1
    while start < stop and text[stop - 1] <= SPACE:
        stop -= 1
    return start, stop - start


@inline
def _copy_with_newline(cell: Pointer, length: int, scratch: Pointer) -> None:
    """Copy a cell to where the readers of numbers find the newline and the padding that they need.

    A cell that is too long is cut. Its number then ends before `length`, which makes it bad.
    """
    length = min(length, _MAX_NUMBER_BYTES)
    for i in range(length):
        scratch[i] = cell[i]
    scratch[length] = NEWLINE


@inline
def _find_word(cell: Pointer, length: int) -> int:
    """Return the position in _PACKED_WORDS of the word in the cell, whatever its case, or -1."""
    if length > _MAX_WORD_BYTES:
        return -1
    packed = 0
    for i in range(length):
        packed = packed << 8 | cell[i]
        if _UPPER_A <= cell[i] <= _UPPER_Z:
            packed |= _LOWER_CASE
    for word in range(len(_PACKED_WORDS)):
        if packed == _PACKED_WORDS[word]:
            return word
    return -1


@kernel
def read_numbers_into(data: Bytes, offsets: Offsets, scratch: Bytes, states: States, out: NDArray[np.float32]) -> None:
    cell = at(scratch, 0)
    for i in range(len(out)):
        start, length = _trim(at(data, 0), offsets[i], offsets[i + 1])
        out[i] = np.nan
        if length == 0 or states[i] == MISSING:
            continue
        _copy_with_newline(at(data, start), length, cell)
        value, end = read_float(cell, 0)
        if end == length:
            out[i] = value
            continue
        word = _find_word(cell, length)
        if word >= 0:
            out[i] = _PACKED_WORD_VALUES[word]
        else:
            states[i] = BAD


@inline
def _after_digits(text: Pointer, i: int, stop: int) -> int:
    while i < stop and _ZERO <= text[i] <= _NINE:
        i += 1
    return i


@inline
def _form_of(cell: Pointer, length: int) -> int:
    if length == 0:
        return EMPTY
    first_digit = 1 if cell[0] == _MINUS else 0
    point = _after_digits(cell, first_digit, length)
    end = point
    if point + 1 < length and cell[point] == _POINT:
        end = _after_digits(cell, point + 1, length)
    if point > first_digit and end == length:
        for i in range(point + 1, length):
            if cell[i] != _ZERO:
                return FRACTION
        return PADDED_DIGITS if cell[0] == _ZERO and point > 1 else DIGITS
    for i in range(length):
        upper = cell[i] & ~_LOWER_CASE
        if _UPPER_A <= upper <= _UPPER_Z and (upper != _UPPER_E or i == 0):
            return WORD
    return SYMBOLS


@kernel
def _cell_forms(data: Bytes, offsets: Offsets, out: Bytes) -> None:
    for i in range(len(out)):
        start, length = _trim(at(data, 0), offsets[i], offsets[i + 1])
        out[i] = _form_of(at(data, start), length)


@kernel
def _check_numbers(numbers: NDArray[np.float32], states: States) -> None:
    number = at(numbers, 0)
    state = at(states, 0)
    for i in range(len(numbers)):
        value = number[i] if state[i] == GOOD else np.float32(np.nan)
        number[i] = value
        state[i] = BAD if abs(value) == np.inf else state[i]


@kernel
def read_keys_into(
    data: Bytes, offsets: Offsets, scratch: Bytes, raw: bool, seed: np.uint64, states: States, out: NDArray[np.uint64]
) -> None:
    cell = at(scratch, 0)
    for i in range(len(out)):
        start, length = _trim(at(data, 0), offsets[i], offsets[i + 1])
        if length == 0:
            states[i] = MISSING
        elif not raw:
            out[i] = value_key(at(data, start), length, seed)
        elif states[i] != MISSING:
            _copy_with_newline(at(data, start), length, cell)
            out[i], end = read_key(cell, 0)
            if end >= 0 and cell[end] == _POINT:  # 260.0 is 260
                end += 1
                while cell[end] == _ZERO:
                    end += 1
            if end != length:
                states[i] = BAD


@kernel
def _look_up(
    entry_keys: NDArray[np.uint64],
    entry_states: States,
    indices: NDArray[np.int32],
    states: States,
    out: NDArray[np.uint64],
) -> bool:
    """There must be an entry 0. A null's index is undefined and becomes that, without a branch."""
    state = at(states, 0)
    for i in range(len(out)):
        entry = at(indices, i)[0] * signed(state[i])
        if not 0 <= entry < len(entry_keys):
            return False
        at(out, i)[0] = at(entry_keys, entry)[0]
        state[i] *= at(entry_states, entry)[0]
    return True


@kernel
def _drop_repeats(
    values: NDArray[np.uint64], recent: NDArray[np.int64], kept: NDArray[np.uint64], places: NDArray[np.int64]
) -> int:
    """Copy the values to `kept`, less most repeats, note the place of each there, and return how many are kept.

    `recent` starts as zeros. It remembers one place for each hash of a value, so a collision only lets a repeat
    through. Every value is stored and only a new one counted, because a branch on that could not be predicted.
    """
    count = 0
    for i in range(len(values)):
        value = at(values, i)[0]
        remembered = at(recent, signed(value * _GOLDEN_RATIO >> np.uint64(64 - _RECENT_BITS)))
        at(kept, count)[0] = value
        is_new = (at(kept, remembered[0])[0] != value) | (i == 0)
        place = count if is_new else remembered[0]
        remembered[0] = place
        at(places, i)[0] = place
        count += is_new
    return count


@kernel
def hash_integers_into(
    values: NDArray[np.uint64], is_signed: bool, seed: np.uint64, spellings: Bytes, out: NDArray[np.uint64]
) -> None:
    """Spell several values, each in a row of `spellings`, and only then hash them. `out` may be `values`.

    Hashing a text right after writing it would stall until those stores have reached the cache.
    """
    for first in range(0, len(out), len(spellings)):
        count = min(len(spellings), len(out) - first)
        for i in range(count):
            text = at(spellings, _SPELLING_BYTES * i)
            value = at(values, first + i)[0]
            is_negative = is_signed and signed(value) < 0
            magnitude = np.uint64(0) - value if is_negative else value
            text[0] = _MINUS  # the digits of a value that is not negative overwrite it
            text[_LENGTH_AT] = write_unsigned(text, signed(is_negative), magnitude)
        for i in range(count):
            text = at(spellings, _SPELLING_BYTES * i)
            at(out, first + i)[0] = xxh64(text, signed(text[_LENGTH_AT]), seed)

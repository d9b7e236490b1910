"""One Arrow column to numbers, keys or texts."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings, to_array, to_numbers
from psgpu.data.key_hash import column_seed, value_key, xxh64
from psgpu.errors import InputError
from psgpu.native.jit import Pointer, at, inline, kernel, signed
from psgpu.native.number_text import NEWLINE, SPACE, read_float, read_key, write_unsigned
from psgpu.native.ragged import Offsets

MISSING, GOOD, BAD = range(3)
MISSING_NUMBERS = ("na", "n/a", "#n/a", "nan", "null", "none", "\\n")
_WORDS = np.array([int.from_bytes(word.encode()) for word in ("false", "true", *MISSING_NUMBERS)])
_LONGEST_NUMBER = 400
_ZERO, _POINT, _MINUS = b"0.-"
States = NDArray[np.uint8]
Bytes = NDArray[np.uint8]


class Cells(NamedTuple):
    values: NDArray[Any]
    states: States
    rows: Offsets  # into them, if a row holds a list; else empty


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_binary(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def flattened(column: pa.Array, separator: str | None = None) -> tuple[pa.Array, Offsets]:
    """The values, and each row's offset among them if the column holds lists."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if separator and not is_list(column.type):
        import pyarrow.compute

        column = pyarrow.compute.split_pattern(as_text(column), separator)
    if not is_list(column.type):
        return column, np.empty(0, np.int64)
    lengths = to_numbers(column.value_lengths().cast(pa.int64()), np.int64) * validity(column)
    return flattened(column.flatten())[0], np.concatenate([[0], np.cumsum(lengths)])


def as_text(column: pa.Array) -> pa.Array:
    """A whole float has no point. NaN becomes null."""
    if is_text(column.type):
        return column
    if pa.types.is_floating(column.type):
        import pyarrow.compute as pc

        wide = column.cast(pa.float64())
        whole = pc.and_(pc.equal(wide, pc.floor(wide)), pc.less(pc.abs(wide), 2.0**63))
        integers = pc.if_else(whole, wide, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.if_else(pc.is_nan(wide), None, pc.if_else(whole, integers, column.cast(pa.string())))
    return column.cast(pa.binary() if "binary" in str(column.type) else pa.string())


def validity(column: pa.Array) -> States:
    if not column.null_count:
        return np.ones(len(column), np.uint8)
    bits = np.frombuffer(column.buffers()[0] or bytes(column.offset + len(column)), np.uint8)
    return np.unpackbits(bits, bitorder="little")[column.offset : column.offset + len(column)]


def _texts(column: pa.Array) -> tuple[Bytes, Offsets, Bytes]:
    texts = from_strings(as_text(column))
    return texts.data, texts.offsets, np.empty(_LONGEST_NUMBER + 32, np.uint8)


def numbers_of(column: pa.Array) -> Cells:
    """A missing value is NaN."""
    column, rows = flattened(column)
    states = validity(column)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type):
        values = to_numbers(column if column.type == pa.float32() else column.cast(pa.float32(), safe=False))
        values = np.where(states, values, np.float32(np.nan)) if column.null_count else values
        states[np.isinf(values)] = BAD
    else:
        values = np.empty(len(column), np.float32)
        _read_numbers(*_texts(column), states, values)
    return Cells(values, states, rows)


def keys_of(column: pa.Array, name: str, raw: bool = False, separator: str | None = None) -> Cells:
    column, rows = flattened(column, separator)
    states, keys, seed = validity(column), np.empty(len(column), np.uint64), np.uint64(column_seed(name))
    if pa.types.is_integer(column.type):
        wide = column if column.type.bit_width == 64 else column.cast(pa.int64())
        if raw:
            return Cells(to_numbers(wide, np.uint64), states, rows)
        _hash_integers(
            to_numbers(wide, np.uint64), pa.types.is_signed_integer(wide.type), seed, np.empty((16, 32), np.uint8), keys
        )
        return Cells(keys, states, rows)
    if pa.types.is_floating(column.type):  # beyond this size a float has lost an id's last digits
        sizes = np.abs(to_numbers(column.cast(pa.float64()), np.float64))
        states[(sizes > 2.0 ** (53 if column.type.bit_width == 64 else 24)) & (states == GOOD)] = BAD
    _read_keys(*_texts(column), raw, seed, states, keys)
    return Cells(keys, states, rows)


def hash_keys(column: str, values: Any) -> NDArray[np.uint64]:
    """The keys that training makes of a column's values: a sequence of texts or integers, none of them missing."""
    if isinstance(values, str | bytes | int):
        values = [values]
    if isinstance(values, list | tuple):
        values = [value if value is None or isinstance(value, str | bytes) else _spelled(value) for value in values]
    cells = keys_of(values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values), column)
    for i in np.flatnonzero(cells.states != GOOD)[:1]:
        raise InputError(f"value {i} is missing, or a float too large to be exact; it has no key")
    return cells.values


def _spelled(value: Any) -> str | None:
    if isinstance(value, float | np.floating):
        return None if not abs(float(value)) <= 2**53 else str(as_text(to_array(np.array([value])))[0].as_py())
    return str(value)


@inline
def _trimmed(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[start] <= SPACE:
        start += 1
    while start < stop and text[stop - 1] <= SPACE:
        stop -= 1
    return start, stop - start


@inline
def _set_apart(text: Pointer, length: int, scratch: Pointer) -> None:
    """The readers of numbers need a byte that ends the number, and cells follow each other without one."""
    for i in range(min(length, _LONGEST_NUMBER)):
        scratch[i] = text[i]
    scratch[min(length, _LONGEST_NUMBER)] = NEWLINE


@kernel
def _read_numbers(data: Bytes, offsets: Offsets, scratch: Bytes, states: States, out: NDArray[np.float32]) -> None:
    for i in range(len(out)):
        start, length = _trimmed(at(data, 0), offsets[i], offsets[i + 1])
        out[i] = np.nan
        if not (length and states[i]):
            continue
        _set_apart(at(data, start), length, at(scratch, 0))
        value, end = read_float(at(scratch, 0), 0)
        if end == length:
            out[i] = value
            continue
        word, states[i] = 0, BAD
        for j in range(length if length < 8 else 0):
            word = word << 8 | scratch[j] | (32 if 65 <= scratch[j] <= 90 else 0)
        for j in range(len(_WORDS)):
            if word == _WORDS[j]:
                out[i], states[i] = j if j < 2 else np.nan, GOOD


@kernel
def _read_keys(
    data: Bytes, offsets: Offsets, scratch: Bytes, raw: bool, seed: np.uint64, states: States, out: NDArray[np.uint64]
) -> None:
    for i in range(len(out)):
        start, length = _trimmed(at(data, 0), offsets[i], offsets[i + 1])
        if not length:
            states[i] = MISSING
        elif not raw:
            out[i] = value_key(at(data, start), length, seed)
        elif states[i]:
            _set_apart(at(data, start), length, at(scratch, 0))
            out[i], end = read_key(at(scratch, 0), 0)
            if end >= 0 and scratch[end] == _POINT:
                end += 1
                while scratch[end] == _ZERO:
                    end += 1
            if end != length:
                states[i] = BAD


@kernel
def _hash_integers(
    values: NDArray[np.uint64], has_sign: bool, seed: np.uint64, scratch: Bytes, out: NDArray[np.uint64]
) -> None:
    """Several are spelled before any is hashed: a load right after the stores that it spans would stall."""
    for first in range(0, len(out), len(scratch)):
        count = min(len(scratch), len(out) - first)
        for i in range(count):
            text, value = at(scratch, 32 * i), at(values, first + i)[0]
            negative = signed(has_sign and signed(value) < 0)
            text[0] = _MINUS
            text[31] = write_unsigned(text, negative, np.uint64(0) - value if negative else value)
        for i in range(count):
            text = at(scratch, 32 * i)
            at(out, first + i)[0] = xxh64(text, signed(text[31]), seed)

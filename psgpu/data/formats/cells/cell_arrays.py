"""One Arrow column of any type to numbers, keys or texts."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings, numpy_type, to_array, to_numbers
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.cell_kernels import (
    BAD,
    GOOD,
    MISSING,
    MISSING_NUMBERS,
    SYMBOLS,
    States,
    cell_forms,
    checked_numbers,
    hash_integers,
    read_keys,
    read_numbers,
)
from psgpu.data.formats.cells.number_forms import MAX_EXACT_FLOAT64, spelled_in_full
from psgpu.data.key_hash import column_seed, hash_texts
from psgpu.errors import InputError
from psgpu.native.ragged import Offsets, Ragged
from psgpu.schema import Spelling

MAX_EXACT_FLOAT32 = 2.0**24
_TRIMMED = "".join(map(chr, range(ord(" ") + 1)))  # what the kernels take for white space
_BINARY_TYPES = {kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))}
_LIST_TYPES = {make(pa.null()).id for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)}
_LIST_TYPES.add(pa.list_(pa.null(), 1).id)


class Cells(NamedTuple):
    """A converted column. It has one value for each row, or if the rows hold lists, for each of their items."""

    values: NDArray[Any]
    states: States  # of each value: MISSING, GOOD or BAD
    list_offsets: Offsets  # [rows + 1]: where each row's values begin; empty unless the rows hold lists

    @property
    def has_lists(self) -> bool:
        return len(self.list_offsets) > 0

    @property
    def has_bad(self) -> bool:
        return bool(self.states.max(initial=MISSING) == BAD)  # BAD is the largest state

    def bad_rows(self) -> NDArray[np.int64]:
        if not self.has_bad:
            return np.empty(0, np.int64)
        places = np.flatnonzero(self.states == BAD)
        return np.unique(np.searchsorted(self.list_offsets, places, side="right") - 1) if self.has_lists else places


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_binary(kind))


def is_binary(kind: pa.DataType) -> bool:
    return kind.id in _BINARY_TYPES


def is_list(kind: pa.DataType) -> bool:
    return kind.id in _LIST_TYPES


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def plain_column(column: pa.Array) -> pa.Array:
    """Return the column in one piece, and without a dictionary or another encoding. A UUID becomes its usual text."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.StringArray):  # all of CSV
        return column
    if isinstance(column, pa.DictionaryArray):
        return plain_column(column.dictionary_decode())
    if isinstance(column, pa.RunEndEncodedArray):
        import pyarrow.compute as pc  # slow to import

        return plain_column(pc.run_end_decode(column))
    if isinstance(column, pa.UuidArray):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if isinstance(column, pa.ExtensionArray):
        return plain_column(column.storage)
    return column


def flattened(column: pa.Array) -> tuple[pa.Array, Offsets]:
    """Return the column's values as one plain array, and `Cells.list_offsets`. A null list has no values."""
    column = plain_column(column)
    if not column.type.num_fields:
        return column, np.empty(0, np.int64)
    items = plain_column(column.flatten()) if is_list(column.type) else column
    if items.type.num_fields:
        raise pa.ArrowNotImplementedError("a cell must be a value or a list of values")
    lengths = to_numbers(column.value_lengths().cast(pa.int64()), np.int64)
    lengths = lengths * validity(column)  # a null's length is undefined
    return items, np.concatenate([[0], np.cumsum(lengths)])


def as_text(column: pa.Array) -> pa.Array:
    """Return the column as a string or binary array with 32-bit offsets."""
    if is_text(column.type):
        return column
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    return column.cast(pa.binary() if is_binary(column.type) else pa.string())


def distinct_texts(texts: pa.Array, places: NDArray[np.int64]) -> tuple[list[str], NDArray[np.int32]]:
    """Return the different texts at these places, trimmed, and which of them each place has. None may be null."""
    encoded = texts.take(to_array(places)).view(pa.binary()).dictionary_encode()
    distinct = [text.decode(errors="replace").strip(_TRIMMED) for text in encoded.dictionary.to_pylist()]
    return distinct, to_numbers(encoded.indices, np.int32)


def _floats_as_text(column: pa.Array) -> pa.Array:
    """Spell whole floats as integers, without a point or an exponent. NaN becomes null."""
    import pyarrow.compute as pc  # slow to import

    wide = column.cast(pa.float64())
    fits_int64 = pc.and_(pc.equal(wide, pc.floor(wide)), pc.less(pc.abs(wide), 2.0**63))
    integers = pc.if_else(fits_int64, wide, 0.0).cast(pa.int64(), safe=False)
    texts = pc.if_else(fits_int64, integers.cast(pa.string()), column.cast(pa.string()))
    return pc.if_else(pc.is_nan(wide), None, texts)


def validity(column: pa.Array) -> States:
    """Return a new array with 0 (MISSING) for each null and 1 (GOOD) for each other value."""
    if not column.null_count:
        return np.ones(len(column), np.uint8)
    end = column.offset + len(column)
    bitmap = column.buffers()[0] or bytes(end)  # a column of type null has none
    return np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")[column.offset : end]


def numbers_of(column: pa.Array) -> Cells:
    """Convert to float32. A missing value is NaN, and one that is not a finite number is BAD."""
    column, list_offsets = flattened(column)
    states = validity(column)
    kind = column.type
    if not is_number(kind):
        return Cells(read_numbers(from_strings(as_text(column)), states), states, list_offsets)
    if pa.types.is_boolean(kind):
        column = column.cast(pa.uint8())
    values = to_numbers(column, numpy_type(column.type))
    return Cells(checked_numbers(values, states), states, list_offsets)


def keys_of(
    column: pa.Array, name: str, raw: bool = False, spelling: Spelling = "original", mark: Mark = Mark.UNKNOWN
) -> Cells:
    """Convert to uint64 keys: hashes under the column's `name`, or if `raw` the values themselves."""
    column, list_offsets = flattened(column)
    states = validity(column)
    seed = np.uint64(column_seed(name))
    if pa.types.is_integer(column.type):
        wide = column if column.type.bit_width == 64 else column.cast(pa.int64())
        bits = to_numbers(wide, np.uint64)
        keys = bits if raw else hash_integers(bits, pa.types.is_signed_integer(wide.type), seed)
        return Cells(keys, states, list_offsets)
    if pa.types.is_floating(column.type):
        limit = MAX_EXACT_FLOAT64 if column.type.bit_width == 64 else MAX_EXACT_FLOAT32
        magnitudes = np.abs(to_numbers(column.cast(pa.float64()), np.float64))
        states[(magnitudes > limit) & (states == GOOD)] = BAD
        if spelling != "original":  # which gives NaN a key
            states[np.isnan(magnitudes)] = MISSING
    texts = as_text(column)
    if spelling == "bytes" and is_binary(column.type) and not raw:
        values = from_strings(texts)
        states[np.diff(values.offsets) == 0] = MISSING
        return Cells(hash_texts(values, int(seed)), states, list_offsets)
    if spelling == "number" and not pa.types.is_boolean(column.type):
        return Cells(_number_keys(texts, states, raw, seed, mark), states, list_offsets)
    return Cells(read_keys(from_strings(texts), states, raw, seed), states, list_offsets)


def _number_keys(texts: pa.Array, states: States, raw: bool, seed: np.uint64, mark: Mark) -> NDArray[np.uint64]:
    """Like `read_keys`, for numbers: a word for a missing one gives no key, and a printed float is spelled in full."""
    cells = from_strings(texts)
    was_given = states == GOOD
    keys = read_keys(cells, states, raw, seed)
    has_letters = cells.data.max(initial=0) > ord("9")
    if not (has_letters or (mark.is_comma and (cells.data == ord(",")).any())):
        return keys
    places = np.flatnonzero((cell_forms(cells) >= SYMBOLS) & was_given)
    if not len(places):
        return keys
    distinct, indices = distinct_texts(texts, places)
    spelled = ["" if text.lower() in MISSING_NUMBERS else spelled_in_full(text, mark) for text in distinct]
    new_states = np.full(len(spelled), GOOD, np.uint8)
    new_keys = read_keys(Ragged.of_texts([(text or "").encode() for text in spelled]), new_states, raw, seed)
    new_states[[text is None for text in spelled]] = BAD
    has_changed = np.array([new != old for new, old in zip(spelled, distinct, strict=True)])[indices]
    keys[places[has_changed]] = new_keys[indices[has_changed]]
    states[places[has_changed]] = new_states[indices[has_changed]]
    return keys


def hash_keys(column: str, values: Any) -> NDArray[np.uint64]:
    """Return the keys that training makes of a column's values: a sequence of texts or integers, none missing."""
    if isinstance(values, str | bytes | int):
        values = [values]
    if isinstance(values, list | tuple):
        values = [spelled(value) for value in values]  # Arrow takes no list of mixed types
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values)
    cells = keys_of(values, column)
    without_key = np.flatnonzero(cells.states != GOOD)
    if len(without_key):
        raise InputError(f"value {without_key[0]} is missing, or a float too large to be exact; it has no key")
    return cells.values


def spelled(value: Any) -> str | bytes | None:
    """Return the text that a column of the value's type would give, or None if the value has no key."""
    if value is None or isinstance(value, str | bytes):
        return value
    if not isinstance(value, float | np.floating):
        return str(value)
    is_exact = abs(float(value)) <= MAX_EXACT_FLOAT64  # false for NaN
    if not is_exact:
        return None
    return str(as_text(to_array(np.array([value])))[0].as_py())

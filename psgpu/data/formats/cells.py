"""One Arrow column of any type to numbers, keys or texts."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings, numpy_type, to_array, to_numbers
from psgpu.data.formats.cell_kernels import BAD, GOOD, States, checked_numbers, hash_integers, read_keys, read_numbers
from psgpu.data.key_hash import column_seed
from psgpu.errors import InputError
from psgpu.native.ragged import Offsets

# Beyond these sizes a float has lost an integer's last digits.
_MAX_EXACT_FLOAT64 = 2.0**53
_MAX_EXACT_FLOAT32 = 2.0**24
_PRINTED_LIST = r"^\s*\[([^\[\]]*)\]\s*$"
_OUTER_SPACES = r"^\s+|\s+$"
_QUOTED_ITEM = r"""'([^']*)'|"([^"]*)\""""


class Cells(NamedTuple):
    """A converted column. It has one value for each row, or if the rows hold lists, for each of their items."""

    values: NDArray[Any]
    states: States  # of each value: MISSING, GOOD or BAD
    list_offsets: Offsets  # [rows + 1]: where each row's values begin; empty unless the rows hold lists

    @property
    def has_lists(self) -> bool:
        return len(self.list_offsets) > 0


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_binary(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def flattened(column: pa.Array, separator: str | None = None) -> tuple[pa.Array, Offsets]:
    """Return the column's values as one plain array, and `Cells.list_offsets`. A null list has no values.

    With a `separator`, a column that holds no lists is made text and split into lists.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if separator and not is_list(column.type):
        import pyarrow.compute as pc  # slow to import

        column = pc.split_pattern(as_text(column), separator)
    if not is_list(column.type):
        return column, np.empty(0, np.int64)
    lengths = to_numbers(column.value_lengths().cast(pa.int64()), np.int64)
    lengths = lengths * validity(column)  # a null's length is undefined
    items, _ = flattened(column.flatten())
    return items, np.concatenate([[0], np.cumsum(lengths)])


def split_into_lists(column: pa.Array, separator: str) -> pa.Array:
    """Return a column as lists. Text that is a list as Python, JSON or NumPy print it loses its brackets and quotes."""
    import pyarrow.compute as pc  # slow to import

    if is_list(column.type):
        return column
    values, _ = flattened(column)
    texts = as_text(values)
    if separator.strip() in (",", ""):
        inside = pc.replace_substring_regex(texts, _PRINTED_LIST, r"\1")
        was_printed = pc.not_equal(pc.binary_length(inside), pc.binary_length(texts))
        if was_printed.true_count:
            inside = pc.replace_substring_regex(inside, _OUTER_SPACES, "")  # NumPy pads its items and wraps its lines
            if separator == " ":
                inside = pc.replace_substring_regex(inside, r"\s+", " ")
            texts = pc.if_else(was_printed, pc.replace_substring_regex(inside, _QUOTED_ITEM, r"\1\2"), texts)
    return pc.split_pattern(texts, separator)


def as_text(column: pa.Array) -> pa.Array:
    """Return the column as a string or binary array with 32-bit offsets."""
    if is_text(column.type):
        return column
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    return column.cast(pa.binary() if "binary" in str(column.type) else pa.string())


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
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return Cells(read_numbers(from_strings(as_text(column)), states), states, list_offsets)
    if pa.types.is_boolean(kind):
        column = column.cast(pa.uint8())
    values = to_numbers(column, numpy_type(column.type))
    return Cells(checked_numbers(values, states), states, list_offsets)


def keys_of(column: pa.Array, name: str, raw: bool = False, separator: str | None = None) -> Cells:
    """Convert to uint64 keys: hashes under the column's `name`, or if `raw` the values themselves."""
    column, list_offsets = flattened(column, separator)
    states = validity(column)
    seed = np.uint64(column_seed(name))
    if pa.types.is_integer(column.type):
        wide = column if column.type.bit_width == 64 else column.cast(pa.int64())
        bits = to_numbers(wide, np.uint64)
        keys = bits if raw else hash_integers(bits, pa.types.is_signed_integer(wide.type), seed)
        return Cells(keys, states, list_offsets)
    if pa.types.is_floating(column.type):
        limit = _MAX_EXACT_FLOAT64 if column.type.bit_width == 64 else _MAX_EXACT_FLOAT32
        magnitudes = np.abs(to_numbers(column.cast(pa.float64()), np.float64))
        states[(magnitudes > limit) & (states == GOOD)] = BAD
    return Cells(read_keys(from_strings(as_text(column)), states, raw, seed), states, list_offsets)


def hash_keys(column: str, values: Any) -> NDArray[np.uint64]:
    """Return the keys that training makes of a column's values: a sequence of texts or integers, none missing."""
    if isinstance(values, str | bytes | int):
        values = [values]
    if isinstance(values, list | tuple):
        values = [_spelled(value) for value in values]  # Arrow takes no list of mixed types
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values)
    cells = keys_of(values, column)
    without_key = np.flatnonzero(cells.states != GOOD)
    if len(without_key):
        raise InputError(f"value {without_key[0]} is missing, or a float too large to be exact; it has no key")
    return cells.values


def _spelled(value: Any) -> str | bytes | None:
    """Return the text that a column of the value's type would give, or None if the value has no key."""
    if value is None or isinstance(value, str | bytes):
        return value
    if not isinstance(value, float | np.floating):
        return str(value)
    is_exact = abs(float(value)) <= _MAX_EXACT_FLOAT64  # false for NaN
    if not is_exact:
        return None
    return str(as_text(to_array(np.array([value])))[0].as_py())

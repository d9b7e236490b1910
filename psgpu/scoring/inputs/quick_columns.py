"""The usual request, read by two kernels for all its columns, where the parser of training takes many calls for each.

They make keys and numbers with that parser's own kernels. At anything else, be it a fault or only unusual, they give
up, and that parser reads the request instead. So they never decide what is an error.
"""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.data.formats.cells import cell_kernels as cells
from psgpu.data.formats.cells.cell_kernels import BAD, GOOD, Bytes, States
from psgpu.data.key_hash import column_seed
from psgpu.data.samples import MAX_KEYS_IN_SLOT, Samples
from psgpu.native.jit import Pointer, at, inline, kernel, load, signed
from psgpu.native.ragged import Offsets, Ragged
from psgpu.schema import Feature, Schema
from psgpu.scoring.inputs.model_inputs import ModelInputs
from psgpu.scoring.inputs.quick_plan import (
    COUNT,
    FP32,
    FP64,
    INT32,
    KIND,
    LENGTHS,
    LENGTHS_KIND,
    LIST_SIZE,
    MAY_HAVE_NAN,
    NONE,
    ROWS,
    TENSOR,
    TEXT_KIND,
    UINT64,
    Integers,
    Plan,
    Planner,
)
from psgpu.scoring.inputs.tensors import TEXT, Tensors, unpack_texts

Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]

_COLUMN, _FIRST_VALUE, _WIDTH = range(3)  # of a dense feature: its row of a plan, and its place in `Samples.values`
_INTEGER_BYTES = list(b"-0123456789")


class QuickColumns:
    """Safe from any thread."""

    def __init__(self, columns: Columns, inputs: ModelInputs, most_rows: int) -> None:
        schema = columns.schema
        self.planner = Planner(inputs, most_rows, self._is_usual)
        column_of = self.planner.column_of
        self._suits_schema = not any(
            feature.weights or feature.spelling == "bytes" or feature.key_mode in ("hour", "weekday")
            for feature in schema.features
        )

        features = columns.parsed_features()
        self._slot_of = {feature.name: slot for slot, feature in enumerate(features)}
        self._slot_columns = np.array([column_of[feature.name] for feature in features], np.int64)
        self._seeds = np.array([column_seed(feature.key_space) for feature in features], np.uint64)
        self._is_raw = np.array([feature.key_mode == "raw" for feature in features], np.bool_)
        unusual_bytes = [_unusual_bytes(feature, schema) for feature in features]
        self._is_unusual = np.array(unusual_bytes, np.bool_).reshape(len(features), 256)

        self._dense_features = {feature.name: feature for feature in schema.dense_features}
        dense = [[column_of[own.name], columns.values[own.name].start, own.width] for own in schema.dense_features]
        self._dense = np.array(dense, np.int64).reshape(len(dense), _WIDTH + 1)

    def read(self, plan: Plan, tensors: Tensors, values: Floats) -> Samples | None:
        """Fill in the dense `values`, and return the samples as a parser has them before its last steps, or None."""
        data = np.frombuffer(b"".join(tensors.contents), np.uint8)
        starts = np.array(list(accumulate(map(len, tensors.contents), initial=0)), np.int64)
        texts = np.empty(len(data), np.uint8)
        text_offsets = np.empty(plan.cells + 1, np.int64)
        scratch = cells.number_scratch()
        states = np.empty(plan.cells, np.uint8)
        lengths = np.empty(plan.rows, np.int64)

        numbers = np.empty(plan.cells, np.float32)
        if not _read_dense(
            plan.columns, self._dense, data, starts, texts, text_offsets, scratch, states, lengths, numbers, values
        ):
            return None

        sizes = np.empty((plan.rows, len(self._seeds)), np.uint16)
        keys = np.empty(plan.values, np.uint64)
        offsets = np.empty(plan.rows + 1, np.int64)
        count = _read_slots(
            plan=plan.columns,
            slot_columns=self._slot_columns,
            seeds=self._seeds,
            is_raw=self._is_raw,
            is_unusual=self._is_unusual,
            data=data,
            starts=starts,
            texts=texts,
            text_offsets=text_offsets,
            scratch=scratch,
            spellings=cells.spelling_scratch(),
            states=states,
            lengths=lengths,
            slot_keys=np.empty(plan.cells, np.uint64),
            next_key=np.empty(len(self._seeds), np.int64),
            sizes=sizes,
            keys=keys,
            offsets=offsets,
        )
        if count < 0:
            return None
        return Samples(values=values, origin=np.arange(plan.rows), sizes=sizes, keys=Ragged(keys[:count], offsets))

    def _is_usual(self, name: str, datatype: str, has_lists: bool) -> bool:
        """Whether the kernels read a column of this type as the parser of training does."""
        if not self._suits_schema:
            return False
        if name in self._slot_of and datatype != TEXT:
            may_split_integers = self._is_unusual[self._slot_of[name], _INTEGER_BYTES].any()
            if datatype.startswith("FP") or may_split_integers:
                return False
        if dense := self._dense_features.get(name):
            return datatype != "UINT64" and (has_lists or not dense.separator)
        return True


def _unusual_bytes(feature: Feature, schema: Schema) -> NDArray[np.bool_]:
    """Mark the bytes with which a text may be a list, or a number that is spelled in another way."""
    is_unusual = np.zeros(256, np.bool_)
    if separator := feature.separator or schema.list_separator:
        is_unusual[separator.encode()[0]] = True
    if feature.separator or feature.printed_lists:
        is_unusual[ord("[")] = True
    if feature.spelling == "number":
        is_unusual[ord("9") + 1 :] = True
    return is_unusual


@inline
def _item_bytes(kind: int) -> int:
    return 4 if kind in (INT32, FP32) else 8


@inline
def _integer_at(content: Pointer, kind: int, i: int) -> int:
    """A UINT64 keeps its bits."""
    if kind == INT32:
        return signed(load(at(content, 4 * i), np.int32))
    return signed(load(at(content, 8 * i), np.int64))


@inline
def _number_at(content: Pointer, kind: int, i: int) -> np.float32:
    if kind == FP32:
        return np.float32(load(at(content, 4 * i), np.float32))
    if kind == FP64:
        return np.float32(load(at(content, 8 * i), np.float64))
    return np.float32(_integer_at(content, kind, i))


@inline
def _read_lengths(column: Integers, data: Bytes, starts: Offsets, lengths: Integers) -> bool:
    """Write the number of values in each of a column's rows. Return false unless they add up to its values."""
    tensor = column[LENGTHS]
    kind = column[LENGTHS_KIND]
    if tensor != NONE and starts[tensor + 1] - starts[tensor] != column[ROWS] * _item_bytes(kind):
        return False
    total = 0
    for row in range(column[ROWS]):
        length = column[LIST_SIZE] if tensor == NONE else _integer_at(at(data, starts[tensor]), kind, row)
        if not 0 <= length <= MAX_KEYS_IN_SLOT:
            return False
        lengths[row] = length
        total += length
    return bool(total == column[COUNT])


@inline
def _has_its_values(column: Integers, data: Bytes, starts: Offsets, texts: Bytes, text_offsets: Offsets) -> bool:
    """Whether a column's tensor holds as many values as its shape says. If they are texts, they are unpacked."""
    start = starts[column[TENSOR]]
    size = starts[column[TENSOR] + 1] - start
    if column[KIND] == TEXT_KIND:
        return unpack_texts(at(data, start), size, column[COUNT], texts, text_offsets)
    return bool(size == column[COUNT] * _item_bytes(column[KIND]))


@kernel
def _read_dense(
    plan: Integers,
    features: Integers,
    data: Bytes,
    starts: Offsets,
    texts: Bytes,
    text_offsets: Offsets,
    scratch: Bytes,
    states: States,
    lengths: Integers,
    numbers: Floats,
    values: Floats,
) -> bool:
    """Write the dense columns of `values`, with NaN for what is missing. Tensor i begins at `data[starts[i]]`.

    The arrays between those and `values` are scratch space.
    """
    for feature in features:
        column = plan[feature[_COLUMN]]
        count = column[COUNT]
        if not _has_its_values(column, data, starts, texts, text_offsets):
            return False
        if not _read_lengths(column, data, starts, lengths):
            return False
        if column[KIND] == TEXT_KIND:
            states[:count] = GOOD
            cells.read_numbers_into(texts, text_offsets, scratch, states, numbers[:count])
            for i in range(count):
                if states[i] == BAD:
                    return False
        else:
            for i in range(count):
                numbers[i] = _number_at(at(data, starts[column[TENSOR]]), column[KIND], i)
                if np.isinf(numbers[i]) or (np.isnan(numbers[i]) and not column[MAY_HAVE_NAN]):
                    return False

        is_broadcast = column[ROWS] == 1
        read = 0
        for row in range(len(values)):
            length = lengths[0 if is_broadcast else row]
            if length != 0 and length != feature[_WIDTH]:
                return False
            for i in range(feature[_WIDTH]):
                values[row, feature[_FIRST_VALUE] + i] = numbers[read + i] if length else np.nan
            if not is_broadcast:
                read += length
    return True


@kernel
def _read_slots(
    plan: Integers,
    slot_columns: Integers,
    seeds: Keys,
    is_raw: NDArray[np.bool_],
    is_unusual: NDArray[np.bool_],
    data: Bytes,
    starts: Offsets,
    texts: Bytes,
    text_offsets: Offsets,
    scratch: Bytes,
    spellings: Bytes,
    states: States,
    lengths: Integers,
    slot_keys: Keys,
    next_key: Integers,
    sizes: NDArray[np.uint16],
    keys: Keys,
    offsets: Offsets,
) -> int:
    """Write the last three arrays as `Samples` has them, and return the number of keys, or -1 to give up.

    The keys first go into `slot_keys`, one slot after another, so a column of one row is hashed once.
    """
    first = 0
    for slot in range(len(slot_columns)):
        column = plan[slot_columns[slot]]
        count = column[COUNT]
        if not _has_its_values(column, data, starts, texts, text_offsets):
            return -1
        if not _read_lengths(column, data, starts, lengths):
            return -1
        own_keys = slot_keys[first : first + count]
        states[:count] = GOOD
        if column[KIND] == TEXT_KIND:
            for i in range(text_offsets[count]):
                if is_unusual[slot, texts[i]]:
                    return -1
            cells.read_keys_into(texts, text_offsets, scratch, is_raw[slot], seeds[slot], states, own_keys)
        else:
            for i in range(count):
                own_keys[i] = _integer_at(at(data, starts[column[TENSOR]]), column[KIND], i)
            if not is_raw[slot]:
                cells.hash_integers_into(own_keys, column[KIND] != UINT64, seeds[slot], spellings, own_keys)

        next_key[slot] = first
        cell = 0
        for row in range(column[ROWS]):
            row_start = first
            for _ in range(lengths[row]):
                if states[cell] == BAD:
                    return -1
                if states[cell] == GOOD:
                    slot_keys[first] = own_keys[cell]
                    first += 1
                cell += 1
            sizes[row, slot] = first - row_start
    return _interleave(plan, slot_columns, slot_keys, next_key, sizes, keys, offsets)


@inline
def _interleave(
    plan: Integers,
    slot_columns: Integers,
    slot_keys: Keys,
    next_key: Integers,
    sizes: NDArray[np.uint16],
    keys: Keys,
    offsets: Offsets,
) -> int:
    """Copy the keys row by row. `next_key` says where each slot's begin."""
    written = 0
    offsets[0] = 0
    for row in range(len(sizes)):
        for slot in range(len(slot_columns)):
            is_broadcast = plan[slot_columns[slot], ROWS] == 1
            size = signed(sizes[0 if is_broadcast else row, slot])
            sizes[row, slot] = size
            for i in range(size):
                at(keys, written + i)[0] = at(slot_keys, next_key[slot] + i)[0]
            written += size
            if not is_broadcast:
                next_key[slot] += size
        offsets[row + 1] = written
    return written

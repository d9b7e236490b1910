"""The usual request, read by two kernels for all its columns, where the parser of training takes many calls for each.

They make keys and numbers with that parser's own kernels. At anything else, be it a fault or only unusual, they give
up, and that parser reads the request instead. So they never decide what is an error.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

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
from psgpu.scoring.inputs.model_inputs import Arrangement, Source
from psgpu.scoring.inputs.tensors import Header, Tensors, unpack_texts

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]

_TEXT, _INT32, _INT64, _UINT64, _FP32, _FP64 = range(6)
_KEY_KINDS = {"BYTES": _TEXT, "INT32": _INT32, "INT64": _INT64, "UINT64": _UINT64}
_DENSE_KINDS = {"BYTES": _TEXT, "INT32": _INT32, "INT64": _INT64, "FP32": _FP32, "FP64": _FP64}
_LENGTH_KINDS = {"INT32": _INT32, "INT64": _INT64}

# A plan has a row for each column, with these fields. The last three are for dense columns alone.
_TENSOR, _KIND, _COUNT, _ROWS, _LENGTHS, _LENGTHS_KIND, _LIST_SIZE, _FIRST_VALUE, _WIDTH, _MAY_HAVE_NAN = range(10)
_NO_LENGTHS = -1
_INTEGER_BYTES = list(b"-0123456789")


class Plan(NamedTuple):
    """How the requests of one arrangement are read."""

    rows: int
    slots: Integers
    dense: Integers
    cells: int  # the number of values in all tensors
    most_keys: int


class QuickColumns:
    """Safe from any thread."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        schema = columns.schema
        self._features = columns.parsed_features()
        self._seeds = np.array([column_seed(feature.key_space) for feature in self._features], np.uint64)
        self._is_raw = np.array([feature.key_mode == "raw" for feature in self._features], np.bool_)
        unusual_bytes = [_unusual_bytes(feature, schema) for feature in self._features]
        self._is_unusual = np.array(unusual_bytes, np.bool_).reshape(len(self._features), 256)
        self._suits_schema = not any(
            feature.weights or feature.spelling == "bytes" or feature.key_mode in ("hour", "weekday")
            for feature in schema.features
        )

    def plan(self, arrangement: Arrangement, headers: Sequence[Header]) -> Plan | None:
        """Return None if no request with these headers can be read here."""
        if not self._suits_schema:
            return None
        slots = []
        for slot, feature in enumerate(self._features):
            source = arrangement.sources[feature.name]
            may_split_integers = self._is_unusual[slot, _INTEGER_BYTES].any() and source.header.datatype != "BYTES"
            fields = _fields(source, headers, _KEY_KINDS)
            if fields is None or may_split_integers:
                return None
            slots.append(fields)
        dense = []
        for dense_feature in self._columns.schema.dense_features:
            source = arrangement.sources[dense_feature.name]
            fields = _fields(source, headers, _DENSE_KINDS)
            if fields is None or (dense_feature.separator and not source.has_lists):
                return None
            first_value = self._columns.values[dense_feature.name].start
            dense.append([*fields, first_value, dense_feature.width, source.header.nan_is_missing])
        return Plan(
            rows=arrangement.rows,
            slots=np.array(slots, np.int64).reshape(len(slots), _LIST_SIZE + 1),
            dense=np.array(dense, np.int64).reshape(len(dense), _MAY_HAVE_NAN + 1),
            cells=sum(source.header.size for source in arrangement.sources.values()),
            most_keys=arrangement.values,
        )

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
        if not _read_dense(plan.dense, data, starts, texts, text_offsets, scratch, states, lengths, numbers, values):
            return None

        sizes = np.empty((plan.rows, len(plan.slots)), np.uint16)
        keys = np.empty(plan.most_keys, np.uint64)
        offsets = np.empty(plan.rows + 1, np.int64)
        count = _read_slots(
            plan=plan.slots,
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
            next_key=np.empty(len(plan.slots), np.int64),
            sizes=sizes,
            keys=keys,
            offsets=offsets,
        )
        if count < 0:
            return None
        return Samples(values=values, origin=np.arange(plan.rows), sizes=sizes, keys=Ragged(keys[:count], offsets))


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


def _fields(source: Source, headers: Sequence[Header], kinds: dict[str, int]) -> list[int] | None:
    """Return the fields that all columns have in a plan, or None if the column's types are unusual."""
    kind = kinds.get(source.header.datatype)
    lengths = _NO_LENGTHS if source.lengths is None else source.lengths
    lengths_kind = _INT64 if source.lengths is None else _LENGTH_KINDS.get(headers[lengths].datatype)
    if kind is None or lengths_kind is None:
        return None
    list_size = 1 if source.list_size is None else source.list_size
    return [source.position, kind, source.header.size, source.rows, lengths, lengths_kind, list_size]


@inline
def _item_bytes(kind: int) -> int:
    return 4 if kind in (_INT32, _FP32) else 8


@inline
def _integer_at(content: Pointer, kind: int, i: int) -> int:
    """A UINT64 keeps its bits."""
    if kind == _INT32:
        return signed(load(at(content, 4 * i), np.int32))
    return signed(load(at(content, 8 * i), np.int64))


@inline
def _number_at(content: Pointer, kind: int, i: int) -> np.float32:
    if kind == _FP32:
        return np.float32(load(at(content, 4 * i), np.float32))
    if kind == _FP64:
        return np.float32(load(at(content, 8 * i), np.float64))
    return np.float32(_integer_at(content, kind, i))


@inline
def _read_lengths(column: Integers, data: Bytes, starts: Offsets, lengths: Integers) -> bool:
    """Write the number of values in each of a column's rows. Return false unless they add up to its values."""
    tensor = column[_LENGTHS]
    kind = column[_LENGTHS_KIND]
    if tensor != _NO_LENGTHS and starts[tensor + 1] - starts[tensor] != column[_ROWS] * _item_bytes(kind):
        return False
    total = 0
    for row in range(column[_ROWS]):
        length = column[_LIST_SIZE] if tensor == _NO_LENGTHS else _integer_at(at(data, starts[tensor]), kind, row)
        if not 0 <= length <= MAX_KEYS_IN_SLOT:
            return False
        lengths[row] = length
        total += length
    return bool(total == column[_COUNT])


@inline
def _has_its_values(column: Integers, data: Bytes, starts: Offsets, texts: Bytes, text_offsets: Offsets) -> bool:
    """Whether a column's tensor holds as many values as its shape says. If they are texts, they are unpacked."""
    start = starts[column[_TENSOR]]
    size = starts[column[_TENSOR] + 1] - start
    if column[_KIND] == _TEXT:
        return unpack_texts(at(data, start), size, column[_COUNT], texts, text_offsets)
    return bool(size == column[_COUNT] * _item_bytes(column[_KIND]))


@kernel
def _read_dense(
    plan: Integers,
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
    for column in plan:
        count = column[_COUNT]
        if not _has_its_values(column, data, starts, texts, text_offsets):
            return False
        if not _read_lengths(column, data, starts, lengths):
            return False
        if column[_KIND] == _TEXT:
            states[:count] = GOOD
            cells.read_numbers_into(texts, text_offsets, scratch, states, numbers[:count])
            for i in range(count):
                if states[i] == BAD:
                    return False
        else:
            for i in range(count):
                numbers[i] = _number_at(at(data, starts[column[_TENSOR]]), column[_KIND], i)
                if np.isinf(numbers[i]) or (np.isnan(numbers[i]) and not column[_MAY_HAVE_NAN]):
                    return False

        is_broadcast = column[_ROWS] == 1
        read = 0
        for row in range(len(values)):
            length = lengths[0 if is_broadcast else row]
            if length != 0 and length != column[_WIDTH]:
                return False
            for i in range(column[_WIDTH]):
                values[row, column[_FIRST_VALUE] + i] = numbers[read + i] if length else np.nan
            if not is_broadcast:
                read += length
    return True


@kernel
def _read_slots(
    plan: Integers,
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
    for slot in range(len(plan)):
        column = plan[slot]
        count = column[_COUNT]
        if not _has_its_values(column, data, starts, texts, text_offsets):
            return -1
        if not _read_lengths(column, data, starts, lengths):
            return -1
        own_keys = slot_keys[first : first + count]
        states[:count] = GOOD
        if column[_KIND] == _TEXT:
            for i in range(text_offsets[count]):
                if is_unusual[slot, texts[i]]:
                    return -1
            cells.read_keys_into(texts, text_offsets, scratch, is_raw[slot], seeds[slot], states, own_keys)
        else:
            for i in range(count):
                own_keys[i] = _integer_at(at(data, starts[column[_TENSOR]]), column[_KIND], i)
            if not is_raw[slot]:
                cells.hash_integers_into(own_keys, column[_KIND] != _UINT64, seeds[slot], spellings, own_keys)

        next_key[slot] = first
        cell = 0
        for row in range(column[_ROWS]):
            row_start = first
            for _ in range(lengths[row]):
                if states[cell] == BAD:
                    return -1
                if states[cell] == GOOD:
                    slot_keys[first] = own_keys[cell]
                    first += 1
                cell += 1
            sizes[row, slot] = first - row_start
    return _interleave(plan, slot_keys, next_key, sizes, keys, offsets)


@inline
def _interleave(
    plan: Integers, slot_keys: Keys, next_key: Integers, sizes: NDArray[np.uint16], keys: Keys, offsets: Offsets
) -> int:
    """Copy the keys row by row. `next_key` says where each slot's begin."""
    written = 0
    offsets[0] = 0
    for row in range(len(sizes)):
        for slot in range(len(plan)):
            is_broadcast = plan[slot, _ROWS] == 1
            size = signed(sizes[0 if is_broadcast else row, slot])
            sizes[row, slot] = size
            for i in range(size):
                at(keys, written + i)[0] = at(slot_keys, next_key[slot] + i)[0]
            written += size
            if not is_broadcast:
                next_key[slot] += size
        offsets[row + 1] = written
    return written

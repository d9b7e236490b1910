"""The columns of one block of a table, to the arrays of `Samples`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings
from psgpu.data.formats import cells
from psgpu.data.formats.cell_kernels import BAD, GOOD, MISSING, States
from psgpu.data.formats.cells import Cells
from psgpu.data.formats.delimited import TableBlock, with_decimal_points
from psgpu.data.formats.dictionary_keys import DictionaryKeys
from psgpu.data.formats.times import TIME_FORMS, Times, read_times
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError
from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Offsets, Ragged, offsets_of
from psgpu.schema import Feature

# More places in each slot's row, so that the rows do not all compete for the same sets of the CPU's cache.
_STAGGER = 72
_QUOTED_CHARACTERS = 60  # of a bad cell, in its message
_GROUPED_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"


class SlotKeys(NamedTuple):
    """The fields of `Samples` with these names."""

    sizes: NDArray[np.uint16]
    keys: Ragged
    weights: Ragged | None = None


class ColumnConverter:
    """Converts a block's columns by name, and notes the rows that have a bad cell. Those stay in its results."""

    def __init__(
        self, rows: TableBlock, names: Sequence[str], most_bad: int, source: str, dictionaries: DictionaryKeys
    ) -> None:
        """`names` are those of the rows' columns, in order. `source` says in errors where the rows are from."""
        self._dictionaries = dictionaries
        self._rows = rows
        self._columns = dict(zip(names, rows.table.columns, strict=True))
        self._most_bad = most_bad
        self._source = source
        self._times: dict[str, Times] = {}  # by column
        self.is_bad = np.zeros(len(rows.origin), bool)  # for each row
        self.bad: list[BadLine] = []  # not in order, and for each check no more than it takes to exceed `most_bad`

    def numbers(self, name: str, width: int) -> NDArray[np.float32]:
        """Return a column as [rows, width] numbers, with NaN for the missing ones."""
        with self._naming_unreadable_type(name):
            found = cells.numbers_of(self._column(name, numeric=True))
        if self._rows.decimal_comma:
            self._refuse_bad_cells(name, found, "a number with a decimal comma, like the file's others")
        else:
            self._refuse_bad_cells(name, found, "a finite number")
        if not found.has_lists and width == 1:
            return found.values[:, None]

        lengths = np.diff(found.list_offsets) if found.has_lists else np.where(found.states == MISSING, 0, 1)
        self._refuse(name, np.flatnonzero((lengths != width) & (lengths != 0)), f"a list of {width} numbers")
        values = np.full((len(lengths), width), np.nan, np.float32)
        complete = np.flatnonzero(lengths == width)
        values[complete] = found.values[found.list_offsets[complete, None] + np.arange(width)]
        return values

    def keys(self, features: Sequence[Feature], list_separator: str | None) -> SlotKeys:
        """Return a slot for each of these features."""
        slots = [self._feature_keys(feature, list_separator) for feature in features]
        has_weights = any(feature.weights for feature in features)
        if not has_weights and not any(found.has_lists for found in slots):
            return SlotKeys(*_single_keys(slots, len(self.is_bad)))
        sizes = np.empty((len(slots), len(self.is_bad)), np.uint16)  # transposed, so that a slot's are contiguous
        for slot, feature in enumerate(features):
            sizes[slot] = self._count_keys(feature.name, slots[slot])
        offsets = offsets_of(sizes.sum(axis=0, dtype=np.uint32))
        weights = None
        if has_weights:
            pairs = zip(features, slots, strict=True)
            weight_slots = [keys._replace(values=self._weights(own, keys, list_separator)) for own, keys in pairs]
            weights = _row_by_row(weight_slots, offsets)
        return SlotKeys(np.ascontiguousarray(sizes.T), _row_by_row(slots, offsets), weights)

    def ids(self, name: str) -> Ragged:
        """Return a column as `Samples.ids`."""
        column = self._columns[name]
        if cells.is_list(column.type):
            raise InputError(f'{self._source}: column "{name}" holds lists, and cannot be the instance id')
        values, _ = cells.flattened(column)
        return from_strings(cells.as_text(values))

    def _column(self, name: str, numeric: bool) -> pa.Array:
        column = self._columns[name]
        return with_decimal_points(column, numeric) if self._rows.decimal_comma else column

    def _feature_keys(self, feature: Feature, list_separator: str | None) -> Cells:
        if feature.key_mode in ("hour", "weekday"):
            times = self._column_times(feature.sources[0])
            return times.keys(feature.name, times.hours if feature.key_mode == "hour" else times.weekdays)
        name = feature.name
        raw = feature.key_mode == "raw"
        with self._naming_unreadable_type(name):
            if feature.separator:
                column = cells.split_into_lists(self._columns[name], feature.separator)
            else:
                column = self._column(name, numeric=False)
            found = self._dictionaries.keys_of(column, name, raw, list_separator, feature.key_space)
        if feature.length and not found.has_lists and found.states.any():
            raise InputError(
                f'{self._source}: column "{name}" is a sequence, and holds no lists. '
                f"Text such as 1|2|3 is split only for a model that is trained with --lists '{name}=|'."
            )
        expected = "a 64-bit key" if raw else "exact: a float this large has lost its last digits"
        self._refuse_bad_cells(name, found, expected)
        return found

    def _column_times(self, name: str) -> Times:
        if name not in self._times:
            with self._naming_unreadable_type(name):
                self._times[name] = read_times(self._column(name, numeric=False))
            self._refuse(name, np.flatnonzero(self._times[name].states == BAD), TIME_FORMS)
        return self._times[name]

    def _weights(self, feature: Feature, keys: Cells, list_separator: str | None) -> NDArray[np.float32]:
        """Return a weight for each of the values of `keys`. A key's weight has the same place in its row's list."""
        weights = np.ones(len(keys.values), np.float32)
        name = feature.weights
        if name is None:
            return weights
        separator = feature.separator or list_separator
        with self._naming_unreadable_type(name):
            column = self._columns[name]
            if separator and not cells.is_list(column.type):
                column = cells.split_into_lists(column, separator)
            if self._rows.decimal_comma:  # only text has these
                column = _lists_with_decimal_points(column) if separator else with_decimal_points(column, numeric=True)
            found = cells.numbers_of(column)

        one_each = np.arange(len(self.is_bad) + 1)
        key_offsets = keys.list_offsets if keys.has_lists else one_each
        weight_offsets = found.list_offsets if found.has_lists else one_each
        places = np.flatnonzero(keys.states == GOOD)
        rows = np.repeat(one_each[:-1], np.diff(key_offsets))[places]
        fits = (np.diff(key_offsets) == np.diff(weight_offsets))[rows]
        sources = (places + weight_offsets[rows] - key_offsets[rows])[fits]
        weights[places[fits]] = found.values[sources]
        is_number = (found.states[sources] != BAD) & ~np.isnan(found.values[sources])
        wrong_rows = np.union1d(rows[~fits], rows[fits][~is_number])
        number = "a number with a decimal comma" if self._rows.decimal_comma else "a finite number"
        advice = "" if separator or keys.has_lists else ", which no --lists splits"
        self._refuse(name, wrong_rows, f'{number} for each value of "{feature.name}"{advice}')
        return weights

    def _count_keys(self, name: str, found: Cells) -> NDArray[np.integer] | NDArray[np.bool_]:
        """Return each row's number of keys. A row with too many is refused, and its keys are marked BAD."""
        is_key: NDArray[np.bool_] = found.states == GOOD
        if not found.has_lists:
            return is_key
        keys_before = offsets_of(is_key.view(np.uint8))
        counts = np.diff(keys_before[found.list_offsets])
        too_many = counts > MAX_KEYS_IN_SLOT
        self._refuse(name, np.flatnonzero(too_many), f"a list of at most {MAX_KEYS_IN_SLOT}")
        found.states[np.repeat(too_many, np.diff(found.list_offsets))] = BAD
        return np.where(too_many, 0, counts)

    @contextlib.contextmanager
    def _naming_unreadable_type(self, name: str) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f'{self._source}: column "{name}" has type {self._columns[name].type}, which cannot be read ({error})'
            ) from None

    def _refuse_bad_cells(self, name: str, found: Cells, expected: str) -> None:
        if found.states.max(initial=MISSING) != BAD:  # BAD is the largest state
            return
        bad_values = np.flatnonzero(found.states == BAD)
        if found.has_lists:
            rows = np.unique(np.searchsorted(found.list_offsets, bad_values, side="right") - 1)
        else:
            rows = bad_values
        self._refuse(name, rows, expected)

    def _refuse(self, name: str, rows: NDArray[np.int64], expected: str) -> None:
        newly_bad = rows[~self.is_bad[rows]]
        for row in newly_bad[: self._most_bad + 1].tolist():
            cell = repr(self._columns[name][row].as_py())[:_QUOTED_CHARACTERS]
            self.bad.append(BadLine(self._rows.origin[row], f'column "{name}" holds {cell}, which is not {expected}'))
        self.is_bad[rows] = True


def _lists_with_decimal_points(lists: pa.Array) -> pa.Array:
    """A spreadsheet leaves the points in a list alone, as that is text. One that may group thousands is refused."""
    import pyarrow.compute as pc  # slow to import

    items = pc.replace_substring_regex(lists.values, _GROUPED_THOUSANDS, "?")
    return pa.ListArray.from_arrays(lists.offsets, with_decimal_points(items, numeric=False))


def _row_by_row(slots: Sequence[Cells], offsets: Offsets) -> Ragged:
    """Return each row's GOOD values, slot after slot."""
    out = np.empty(offsets[-1], slots[0].values.dtype)
    next_place = offsets[:-1].copy()
    for found in slots:
        _append_slot(found.values, found.states, found.list_offsets, next_place, out)
    return Ragged(out, offsets)


def _single_keys(slots: Sequence[Cells], rows: int) -> tuple[NDArray[np.uint16], Ragged]:
    """Return `Samples.sizes` and `Samples.keys` for columns without lists."""
    keys_by_slot = np.empty((len(slots), rows + _STAGGER), np.uint64)
    states_by_slot = np.empty(keys_by_slot.shape, np.uint8)
    for slot, found in enumerate(slots):
        keys_by_slot[slot, :rows] = found.values
        states_by_slot[slot, :rows] = found.states
    sizes = np.empty((rows, len(slots)), np.uint16)
    keys = np.empty(sizes.size, np.uint64)
    offsets = np.empty(rows + 1, np.int64)
    _interleave(keys_by_slot, states_by_slot, sizes, keys, offsets)
    used = keys[: offsets[-1]]
    return sizes, Ragged(used if 2 * len(used) > len(keys) else used.copy(), offsets)  # a view keeps all alive


@kernel
def _interleave(
    keys_by_slot: NDArray[np.uint64],
    states_by_slot: States,
    sizes: NDArray[np.uint16],
    out: NDArray[np.uint64],
    offsets: Offsets,
) -> None:
    """Write the GOOD keys row by row. All are stored and only those counted, as a branch could not be predicted."""
    rows, slots = sizes.shape
    stride = keys_by_slot.shape[1]
    written = offsets[0] = 0
    for row in range(rows):
        size = at(sizes, row * slots)
        for slot in range(slots):
            is_key = at(states_by_slot, slot * stride + row)[0] == GOOD
            at(out, written)[0] = at(keys_by_slot, slot * stride + row)[0]
            size[slot] = is_key
            written += is_key
        offsets[row + 1] = written


@kernel
def _append_slot(
    keys: NDArray[Any], states: States, list_offsets: Offsets, next_key: Offsets, out: NDArray[Any]
) -> None:
    """Copy each row's GOOD keys or weights, as in `Cells`, to `out` at `next_key[row]`, and move that on."""
    has_lists = len(list_offsets) > 0
    key = at(keys, 0)
    state = at(states, 0)
    place = at(next_key, 0)
    for row in range(len(next_key)):
        start = list_offsets[row] if has_lists else row
        stop = list_offsets[row + 1] if has_lists else row + 1
        for i in range(start, stop):
            if state[i] == GOOD:
                at(out, place[row])[0] = key[i]
                place[row] += 1

"""The columns of one block of a table, to the arrays of `Samples`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells import cell_arrays
from psgpu.data.formats.cells.cell_arrays import Cells
from psgpu.data.formats.cells.cell_kernels import BAD, GOOD
from psgpu.data.formats.cells.dictionary_keys import DictionaryKeys
from psgpu.data.formats.cells.list_cells import as_lists, rows_with_more_items, without_rows
from psgpu.data.formats.cells.number_forms import DECIMAL_COMMA_NUMBER, is_ambiguous
from psgpu.data.formats.cells.times import TIME_FORMS, Times, read_times
from psgpu.data.formats.cells.written_numbers import LABEL_FORMS, chosen_labels, written_labels, written_numbers
from psgpu.data.formats.tables.bad_cells import BadCells
from psgpu.data.formats.tables.slot_keys import SlotKeys, join_slots
from psgpu.data.formats.tables.table_block import TableBlock
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.seen_values import WrittenValues
from psgpu.errors import InputError
from psgpu.native.ragged import Ragged
from psgpu.schema import DenseFeature, Feature

_NUMBER_FORMS = {
    Mark.UNKNOWN: "a finite number",
    Mark.POINT: "a finite number",
    Mark.COMMA: "a number with a decimal comma, like the column's others",
    Mark.LIKELY_COMMA: "a number with a decimal comma, like the file's others",
}


class ColumnConverter:
    """Converts a block's columns by name, and notes the rows that have a bad cell. Those stay in its results."""

    def __init__(
        self, rows: TableBlock, names: Sequence[str], most_bad: int, source: str, dictionaries: DictionaryKeys
    ) -> None:
        """`names` are those of the rows' columns, in order. `source` says in errors where the rows are from."""
        self._dictionaries = dictionaries
        self._marks = rows.marks
        self._row_count = len(rows.origin)
        self._columns = dict(zip(names, rows.table.columns, strict=True))
        self._times: dict[str, Times] = {}  # by column
        self._key_cells: dict[str, tuple[pa.Array, Cells]] = {}  # by column: as it was split, and its keys
        self.bad = BadCells(self._columns, rows.origin, most_bad, source)

    def numbers(self, feature: DenseFeature) -> NDArray[np.float32]:
        """Return a column as [rows, width] numbers, with NaN for the missing ones."""
        name = feature.name
        with self.bad.naming_unreadable_type(name):
            column = as_lists(self._columns[name], feature.separator, printed=feature.width > 1)
            found = written_numbers(column, self._marks.of(name))
        report = self.bad.coerce if feature.coerced else self.bad.refuse
        if found.has_bad:
            bad_rows = found.bad_rows()
            report(name, bad_rows, self._number_form(name, int(bad_rows[0])))
            found.values[found.states == BAD] = np.nan
        if not found.has_lists and feature.width == 1:
            return found.values[:, None]
        values, wrong_rows = _as_vectors(found, feature.width)
        report(name, wrong_rows, f"a list of {feature.width} numbers")
        return values

    def labels(self, name: str, positive: Sequence[str], are_optional: bool) -> NDArray[np.float32]:
        """Return a column as [rows, 1] labels, with NaN for the missing ones. An optional one is never bad."""
        column = self._columns[name]
        mark = self._marks.of(name)
        with self.bad.naming_unreadable_type(name):
            found = chosen_labels(column, positive, mark) if positive else written_labels(column, mark)
        found.values[found.states == BAD] = np.nan
        values, wrong_rows = _as_vectors(found, 1) if found.has_lists else (found.values[:, None], found.bad_rows())
        if not are_optional:
            self.bad.refuse(name, wrong_rows, LABEL_FORMS)
        return values

    def keys(self, features: Sequence[Feature], list_separator: str | None) -> SlotKeys:
        """Return a slot for each of these features."""
        slots = [self._feature_keys(feature, list_separator) for feature in features]
        weights = None
        if any(feature.weights for feature in features):
            weights = [self._weights(own, keys, list_separator) for own, keys in zip(features, slots, strict=True)]
        return join_slots(slots, weights, self._row_count)

    def written_values(self, name: str) -> WrittenValues:
        """Return the values of a column that `keys` has hashed."""
        column, found = self._key_cells[name]
        items, _ = cell_arrays.flattened(column)
        places = np.flatnonzero(found.states == GOOD)
        return WrittenValues(found.values[places], from_strings(cell_arrays.as_text(items))[places])

    def ids(self, name: str) -> Ragged:
        """Return a column as `Samples.ids`."""
        with self.bad.naming_unreadable_type(name):
            values, list_offsets = cell_arrays.flattened(self._columns[name])
            texts = cell_arrays.as_text(values)
        if len(list_offsets):
            raise InputError(f'{self.bad.source}: column "{name}" holds lists, and cannot be the instance id')
        return from_strings(texts)

    def _number_form(self, name: str, row: int) -> str:
        """Say what the cell in that row should have been."""
        if is_ambiguous(self.bad.text_of(name, row).strip("'")):
            return "one number until --decimal says whether the decimal mark is a point or a comma"
        return _NUMBER_FORMS[self._marks.of(name)]

    def _feature_keys(self, feature: Feature, list_separator: str | None) -> Cells:
        if feature.key_mode in ("hour", "weekday"):
            times = self._column_times(feature.sources[0])
            return times.keys(feature.name, times.hours if feature.key_mode == "hour" else times.weekdays)
        name = feature.name
        with self.bad.naming_unreadable_type(name):
            column = self._key_column(feature, list_separator)
            found = self._dictionaries.keys_of(column, feature, self._marks.of(name))
        self._key_cells[name] = column, found
        if feature.length and not (found.has_lists or feature.printed_lists) and found.states.any():
            raise InputError(
                f'{self.bad.source}: column "{name}" is a sequence, and holds no lists. '
                f"Text such as 1|2|3 is split only for a model that is trained with --lists '{name}=|'."
            )
        if found.has_bad:
            expected = (
                "a 64-bit key" if feature.key_mode == "raw" else "exact: a float this large has lost its last digits"
            )
            report = self.bad.coerce if feature.coerced else self.bad.refuse
            report(name, found.bad_rows(), expected)
        return found

    def _key_column(self, feature: Feature, list_separator: str | None) -> pa.Array:
        """Return the feature's column, split into lists if it is to be. A list that is too long is never split."""
        column = self._columns[feature.name]
        if feature.spelling == "original" and self._marks.has_decimal_commas and not feature.separator:
            column = _with_decimal_points(column)
        if feature.spelling == "original" and isinstance(column.type, pa.UuidType):
            column = column.cast(column.type.storage_type)
        separator = feature.separator or list_separator
        printed = _may_be_printed(feature)
        too_long = rows_with_more_items(column, separator, printed, MAX_KEYS_IN_SLOT)
        if len(too_long):
            self.bad.refuse(feature.name, too_long, f"a list of at most {MAX_KEYS_IN_SLOT}")
        return as_lists(without_rows(column, too_long), separator, printed)

    def _column_times(self, name: str) -> Times:
        if name not in self._times:
            column = self._columns[name]
            with self.bad.naming_unreadable_type(name):
                self._times[name] = read_times(
                    _with_decimal_points(column) if self._marks.of(name).is_comma else column
                )
            self.bad.refuse(name, np.flatnonzero(self._times[name].states == BAD), TIME_FORMS)
        return self._times[name]

    def _weights(self, feature: Feature, keys: Cells, list_separator: str | None) -> NDArray[np.float32]:
        """Return a weight for each of the values of `keys`. A key's weight has the same place in its row's list."""
        weights = np.ones(len(keys.values), np.float32)
        name = feature.weights
        if name is None:
            return weights
        separator = feature.separator or list_separator
        mark = self._marks.of(name)
        if separator and mark.is_comma:  # a spreadsheet leaves the points in a list alone, as that is text
            mark = Mark.LIKELY_COMMA
        with self.bad.naming_unreadable_type(name):
            found = written_numbers(as_lists(self._columns[name], separator, _may_be_printed(feature)), mark)

        one_each = np.arange(self._row_count + 1)
        key_offsets = keys.list_offsets if keys.has_lists else one_each
        weight_offsets = found.list_offsets if found.has_lists else one_each
        places = np.flatnonzero(keys.states == GOOD)
        rows = np.repeat(one_each[:-1], np.diff(key_offsets))[places]
        fits = (np.diff(key_offsets) == np.diff(weight_offsets))[rows]
        sources = (places + weight_offsets[rows] - key_offsets[rows])[fits]
        weights[places[fits]] = found.values[sources]
        is_number = (found.states[sources] != BAD) & ~np.isnan(found.values[sources])
        wrong_rows = np.union1d(rows[~fits], rows[fits][~is_number])
        number = "a number with a decimal comma" if mark.is_comma else "a finite number"
        advice = "" if separator or keys.has_lists else ", which no --lists splits"
        self.bad.refuse(name, wrong_rows, f'{number} for each value of "{feature.name}"{advice}')
        return weights


def _may_be_printed(feature: Feature) -> bool:
    """Whether text in brackets is a list. It is wherever --lists gives a comma or a space."""
    return feature.printed_lists or (feature.separator is not None and feature.separator.strip() in (",", ""))


def _as_vectors(found: Cells, width: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return [rows, width] numbers, and the rows that have another number of them. Those are NaN, like empty ones."""
    offsets = found.list_offsets if found.has_lists else np.arange(len(found.values) + 1)
    lengths = np.diff(offsets)
    single_rows = np.flatnonzero(lengths == 1)
    is_empty = np.isnan(found.values[offsets[single_rows]]) & (found.states[offsets[single_rows]] != BAD)
    lengths[single_rows[is_empty]] = 0  # an empty text splits into one empty item
    values = np.full((len(lengths), width), np.nan, np.float32)
    complete = np.flatnonzero(lengths == width)
    values[complete] = found.values[offsets[complete, None] + np.arange(width)]
    return values, np.flatnonzero((lengths != width) & (lengths != 0))


def _with_decimal_points(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc  # slow to import

    if not cell_arrays.is_text(column.type):
        return column
    return pc.replace_substring_regex(column, DECIMAL_COMMA_NUMBER, r"\1.\2")

"""A column of times, to hours and weekdays. A time with a zone counts as its clock shows it, and a number as UTC."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.derived.buckets import number_keys
from psgpu.data.formats.cells.cell_arrays import Cells, as_text, flattened, validity
from psgpu.data.formats.cells.cell_kernels import BAD, GOOD, MISSING, MISSING_NUMBERS, States

TIME_FORMS = "a time such as 2026-01-31 09:30, or the seconds or milliseconds from 1970 to a time from 1974 to 2099"

_WRITTEN = (
    r"^(?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)"
    r"(?:[ T](?P<hour>\d\d?)(?::\d\d(?::\d\d(?:[.,]\d+)?)?)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?$"
)
_NUMBER = r"^\d+(\.\d*)?([eE]\+?\d\d?)?$"
# These ranges do not overlap for seconds, milliseconds, microseconds and nanoseconds, so the size tells the unit.
# They leave out most dates that are written as one number, such as 20260131 and 20260131093000.
_FIRST_SECOND = 1e8
_LAST_SECOND = 4.11e9
_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_HOUR = 3600
_DAY = 24 * _HOUR
_THURSDAY = 3  # 1970-01-01; Monday is 0


class Times(NamedTuple):
    seconds: NDArray[np.int64]  # from 1970 to the time on the clock; any value where the state is not GOOD
    states: States

    @property
    def hours(self) -> NDArray[np.int64]:
        return self.seconds // _HOUR % 24

    @property
    def weekdays(self) -> NDArray[np.int64]:
        return (self.seconds // _DAY + _THURSDAY) % 7

    def keys(self, slot: str, numbers: NDArray[np.int64]) -> Cells:
        """Return the keys that these hours or weekdays have as values of that slot."""
        return Cells(number_keys(slot, range(24))[numbers], self.states, np.empty(0, np.int64))


def read_times(column: pa.Array) -> Times:
    import pyarrow.compute as pc  # slow to import

    column, list_offsets = flattened(column)
    if len(list_offsets):
        raise pa.ArrowInvalid("a list is no time")
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        clock = pc.local_timestamp(column).to_numpy(zero_copy_only=False)
        return Times(clock.astype("datetime64[s]").view(np.int64), validity(column))
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _from_numbers(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    texts = pc.utf8_trim_whitespace(as_text(column).cast(pa.string())).fill_null("")
    numbers = pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None)
    counted = _from_numbers(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))
    written = _from_fields(pc.extract_regex(texts, _WRITTEN))
    states = np.where((counted.states == GOOD) | (written.states == GOOD), GOOD, BAD).astype(np.uint8)
    is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(["", "nat", *MISSING_NUMBERS]))
    states[is_missing.to_numpy(zero_copy_only=False)] = MISSING
    return Times(np.where(counted.states == GOOD, counted.seconds, written.seconds), states)


def _from_numbers(numbers: NDArray[np.float64]) -> Times:
    """A missing one is NaN."""
    seconds = np.zeros(len(numbers), np.int64)
    states = np.where(np.isnan(numbers), MISSING, BAD).astype(np.uint8)
    for units in _UNITS_PER_SECOND:
        fits = (numbers >= _FIRST_SECOND * units) & (numbers < _LAST_SECOND * units)
        seconds[fits] = numbers[fits] // units
        states[fits] = GOOD
    return Times(seconds, states)


def _from_fields(fields: pa.StructArray) -> Times:
    """`fields` has the groups of _WRITTEN, and is null where a text does not match."""
    import pyarrow.compute as pc  # slow to import

    year, month, day, hour = (
        pc.utf8_lpad(field.fill_null(""), 1, "0").cast(pa.int64()).to_numpy() for field in fields.flatten()
    )
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1)
    exists = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months) & (hour < 24)
    return Times(dates.view(np.int64) * _DAY + hour * _HOUR, np.where(exists, GOOD, BAD).astype(np.uint8))

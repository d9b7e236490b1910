"""The values behind some slots' keys, noted while the data is parsed, so that people can read a dump.

Only a key that is new costs more than a look-up, and a slot that has passed the limit costs nothing. A text comes from
the parser that hashed it.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.data.derived.buckets import bucket_ranges, number_keys
from psgpu.data.samples import Samples
from psgpu.native.key_index import KeyIndex
from psgpu.native.ragged import Ragged
from psgpu.schema import Feature

MAX_VALUES = 10_000  # of a slot; as many as a dump's segments may have
_MAX_CHARACTERS = 200
_SPACE = bytes(range(ord(" ") + 1))
_HOURS = {hour: f"{hour:02d}:00-{hour:02d}:59" for hour in range(24)}
_WEEKDAYS = dict(enumerate(("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")))

Values = dict[str, dict[int, str]]  # by slot, and then by key


class WrittenValues(NamedTuple):
    """Values of one hashed slot, perhaps with repeats."""

    keys: NDArray[np.uint64]
    texts: Ragged  # a row of bytes for each key, as the data has it


# Gives at least the values that a hashed feature has in these lines of one block. They count from 1, and ascend.
ValuesInLines = Callable[[Feature, NDArray[np.int64]], WrittenValues]


class SeenValues:
    """The first MAX_VALUES values of each of the slots. Several threads may add at once."""

    def __init__(self, columns: Columns, slots: Sequence[str]) -> None:
        self._positions = {name: position for position, name in enumerate(columns.keys)}
        self._features = {feature.name: feature for feature in (*columns.parsed_features(), *columns.schema.features)}
        self._locks = {slot: threading.Lock() for slot in slots}  # each guards its slot's entries in the next two
        self._indexes = {slot: KeyIndex() for slot in slots}
        self._values: Values = {slot: {} for slot in slots}  # a slot's texts are replaced, and never changed
        self._reported_in_full: set[str] = set()

    def add(self, samples: Samples, values_in: ValuesInLines) -> None:
        """Take in one block's samples, which have all their slots."""
        for slot, index in self._indexes.items():
            if len(index) > MAX_VALUES:
                continue
            keys = self._keys_of(slot, samples).data
            with self._locks[slot]:
                known = len(index)
                numbers = index.insert(keys)
                if len(index) == known or known >= MAX_VALUES:
                    continue
                new_places = np.flatnonzero((numbers >= known) & (numbers < MAX_VALUES))
                _, firsts = np.unique(numbers[new_places], return_index=True)
                places = new_places[firsts]
                texts = self._texts_at(slot, places, samples, values_in)
                self._values[slot] = self._values[slot] | dict(zip(keys[places].tolist(), texts, strict=True))

    def report(self) -> Values:
        """Return all values so far. A slot that has passed the limit is left out of later reports. For one thread."""
        values = {}
        for slot, index in self._indexes.items():
            if slot not in self._reported_in_full:
                with self._locks[slot]:
                    values[slot] = self._values[slot]
                    if len(index) > MAX_VALUES:
                        self._reported_in_full.add(slot)
        return values

    def _keys_of(self, slot: str, samples: Samples) -> Ragged:
        return samples.with_slots([self._positions[slot]]).keys

    def _texts_at(self, slot: str, places: NDArray[np.int64], samples: Samples, values_in: ValuesInLines) -> list[str]:
        """Return the texts of the keys at these places among all the samples' keys in that slot."""
        feature = self._features[slot]
        slot_keys = self._keys_of(slot, samples)
        rows = np.searchsorted(slot_keys.offsets, places, side="right") - 1
        if feature.key_mode == "cross":
            return self._cross_texts(feature, rows, places - slot_keys.offsets[rows], samples, values_in)
        keys = slot_keys.data[places]
        if feature.key_mode == "raw":  # it is a part of a cross
            return [str(key) for key in keys.tolist()]
        if feature.key_mode == "hashed":
            texts = _written_texts(feature, keys, values_in(feature, np.unique(samples.origin[rows])))
        else:
            texts = _made_texts(feature)
        return [texts[key] for key in keys.tolist()]

    def _cross_texts(
        self,
        cross: Feature,
        rows: NDArray[np.int64],
        combinations: NDArray[np.int64],
        samples: Samples,
        values_in: ValuesInLines,
    ) -> list[str]:
        """`combinations` count within their rows, where the last part's keys change fastest."""
        parts = []
        for part in reversed(cross.sources):
            keys = self._keys_of(part, samples)
            combinations, place_in_row = np.divmod(combinations, keys.lengths[rows])
            parts.append(self._texts_at(part, keys.offsets[rows] + place_in_row, samples, values_in))
        return [" \N{MULTIPLICATION SIGN} ".join(texts) for texts in zip(*reversed(parts), strict=True)]


def _made_texts(feature: Feature) -> dict[int, str]:
    """Return a text for every key that a feature of hours, weekdays or buckets can have."""
    by_number = {"hour": _HOURS, "weekday": _WEEKDAYS}.get(feature.key_mode) or bucket_ranges(feature)
    return dict(zip(number_keys(feature.name, by_number).tolist(), by_number.values(), strict=True))


def _written_texts(feature: Feature, wanted: NDArray[np.uint64], written: WrittenValues) -> dict[int, str]:
    """Return each wanted key's text where it first stands."""
    places = np.flatnonzero(np.isin(written.keys, wanted))
    keys, firsts = np.unique(written.keys[places], return_index=True)
    cells = written.texts[places[firsts]]
    content = cells.data.tobytes()
    offsets = cells.offsets.tolist()
    return {key: _readable(feature, content[offsets[i] : offsets[i + 1]], key) for i, key in enumerate(keys.tolist())}


def _readable(feature: Feature, cell: bytes, key: int) -> str:
    if feature.spelling == "bytes":
        is_text = cell.isascii() and cell.decode().isprintable()
        text = cell.decode() if is_text else f"0x{cell.hex()}"
    else:
        text = cell.strip(_SPACE).decode(errors="backslashreplace")
    if len(text) > _MAX_CHARACTERS:  # the key tells apart those that begin alike
        return f"{text[:_MAX_CHARACTERS]}... (key {key})"
    return text

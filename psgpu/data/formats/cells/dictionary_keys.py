"""The keys of columns that come as a dictionary and an index into it for each row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psgpu.data.arrow_arrays import to_numbers
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.cell_arrays import Cells, is_text, keys_of, validity
from psgpu.data.formats.cells.cell_kernels import look_up
from psgpu.schema import Feature


@dataclass
class _Dictionary:
    entries: pa.Array
    converted: Cells | None = None


class DictionaryKeys:
    """Converts a dictionary's entries once for all the consecutive blocks that share it. For one thread."""

    def __init__(self) -> None:
        self._latest: dict[str, _Dictionary] = {}  # by column

    def keys_of(self, column: pa.Array, feature: Feature, mark: Mark = Mark.UNKNOWN) -> Cells:
        """Return the feature's keys as `cell_arrays.keys_of` does, from a column of any type."""
        if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1:
            column = column.chunk(0)
        entries = self._converted_entries(column, feature, mark)
        if entries is not None:
            indices = column.indices
            states = validity(indices)
            if indices.type != pa.int32():
                indices = indices.cast(pa.int32())
            keys = look_up(entries.values, entries.states, to_numbers(indices, np.int32), states)
            if keys is not None:  # or else Arrow will say what is wrong with the indices
                return Cells(keys, states, entries.list_offsets)
        return _keys_of(column, feature, mark)

    def _converted_entries(self, column: pa.Array, feature: Feature, mark: Mark) -> Cells | None:
        """Return the keys of the column's dictionary, or None if it is better converted cell by cell."""
        if not isinstance(column, pa.DictionaryArray):
            return None
        entries = column.dictionary
        kind = entries.type
        if not len(entries) or not (is_text(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)):
            return None
        latest = self._latest.get(feature.name)
        if latest is None or not latest.entries.equals(entries):
            latest = self._latest[feature.name] = _Dictionary(entries)
            if len(entries) > len(column):  # that pays only if it comes again
                return None
        if latest.converted is None:
            latest.converted = _keys_of(entries, feature, mark)
        return latest.converted


def _keys_of(column: pa.Array, feature: Feature, mark: Mark) -> Cells:
    return keys_of(column, feature.key_space, feature.key_mode == "raw", feature.spelling, mark)

"""The keys of columns that come as a dictionary and an index into it for each row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psgpu.data.arrow_arrays import to_numbers
from psgpu.data.formats.cell_kernels import look_up
from psgpu.data.formats.cells import Cells, is_text, keys_of, validity


@dataclass
class _Dictionary:
    entries: pa.Array
    converted: Cells | None = None


class DictionaryKeys:
    """Converts a dictionary's entries once for all the consecutive blocks that share it. For one thread."""

    def __init__(self) -> None:
        self._latest: dict[str, _Dictionary] = {}  # by column

    def keys_of(self, column: pa.Array, name: str, raw: bool, separator: str | None, key_space: str = "") -> Cells:
        """Return what `cells.keys_of` does, for a column of any type. It hashes under `key_space`, or else `name`."""
        key_space = key_space or name
        if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1:
            column = column.chunk(0)
        entries = None if separator else self._converted_entries(column, name, raw, key_space)
        if entries is not None:
            indices = column.indices
            states = validity(indices)
            if indices.type != pa.int32():
                indices = indices.cast(pa.int32())
            keys = look_up(entries.values, entries.states, to_numbers(indices, np.int32), states)
            if keys is not None:  # or else Arrow will say what is wrong with the indices
                return Cells(keys, states, entries.list_offsets)
        return keys_of(column, key_space, raw, separator)

    def _converted_entries(self, column: pa.Array, name: str, raw: bool, key_space: str) -> Cells | None:
        """Return the keys of the column's dictionary, or None if it is better converted cell by cell."""
        if not isinstance(column, pa.DictionaryArray):
            return None
        entries = column.dictionary
        kind = entries.type
        if not len(entries) or not (is_text(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)):
            return None
        latest = self._latest.get(name)
        if latest is None or not latest.entries.equals(entries):
            latest = self._latest[name] = _Dictionary(entries)
            if len(entries) > len(column):  # that pays only if it comes again
                return None
        if latest.converted is None:
            latest.converted = keys_of(entries, key_space, raw)
        return latest.converted

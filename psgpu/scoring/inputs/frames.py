"""A caller's Arrow table, data frame or dict of columns, to samples."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from psgpu.data.formats.tables.binary_tables import BATCH_ROWS
from psgpu.data.formats.tables.table_block import places_of
from psgpu.data.frame_columns import as_array, column_labels
from psgpu.data.samples import Samples
from psgpu.errors import InputError
from psgpu.schema import Schema
from psgpu.scoring.inputs.caller_parser import CallerParser
from psgpu.scoring.inputs.few_rows import MOST_ROWS, FewRows
from psgpu.scoring.inputs.request_parser import RequestParser


class FrameParser:
    """Reads the schema's features with the parser that training uses for tables. Safe from any thread."""

    def __init__(self, schema: Schema) -> None:
        self._parser = CallerParser(schema)
        self.columns = self._parser.columns
        self._few_rows = FewRows(self.columns, self._parser.wanted)
        self._request_parser = RequestParser(schema, MOST_ROWS)

    def parse(self, frame: Any) -> Iterator[Samples]:
        """Yield the rows in order, a bounded number at a time. A bad row is raised by its number, from 0."""
        samples = self.parse_if_few(frame)
        return self.parse_as_table(frame) if samples is None else iter([samples])

    def parse_if_few(self, frame: Any) -> Samples | None:
        """Return None for many rows, and for anything unusual or wrong, which `parse_as_table` then names."""
        try:
            tensors = self._few_rows.tensors_of(frame)
            return None if tensors is None else self._request_parser.parse_if_usual(tensors)
        except (ValueError, OverflowError, struct.error, pa.ArrowException):
            return None

    def parse_as_table(self, frame: Any) -> Iterator[Samples]:
        table = _wanted_columns(frame, self._parser.wanted)
        for start in range(0, len(table), BATCH_ROWS):
            yield self._parser.parse_table(table.slice(start, BATCH_ROWS), "the table", first_row=start)


def _wanted_columns(frame: Any, wanted: Sequence[str]) -> pa.Table:
    labels = column_labels(frame)
    places = places_of(wanted, [str(label) for label in labels], "the table")
    arrays = [as_array(name, frame[labels[place]]) for name, place in zip(wanted, places, strict=True)]
    for name, array in zip(wanted, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise InputError(f'column "{name}" has {len(array)} rows, and "{wanted[0]}" has {len(arrays[0])}')
    return pa.Table.from_arrays(arrays, list(wanted))

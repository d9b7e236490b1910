"""Tables of data, whether CSV, TSV, Parquet or Arrow, to samples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psgpu.data.columns import Columns
from psgpu.data.dialect import Mark, Marks
from psgpu.data.formats.cells.dictionary_keys import DictionaryKeys
from psgpu.data.formats.parser import Format, Parsed, Parser, read_slots
from psgpu.data.formats.tables.binary_tables import read_binary
from psgpu.data.formats.tables.column_converter import ColumnConverter
from psgpu.data.formats.tables.delimited import read_delimited
from psgpu.data.formats.tables.table_block import TableBlock, places_of
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BLOCK_BYTES
from psgpu.native.ragged import Ragged
from psgpu.schema import DenseFeature, plain

_BLOCK_BYTES_PER_COLUMN = 2048  # each column of a block costs some calls, however few rows it has


@dataclass(frozen=True)
class Tabular(Format):
    """Tables with named columns. Each file may be of another kind, and have its own order of columns."""

    hashes_keys = True
    tabular = True
    mark: Mark = Mark.UNKNOWN  # of numbers that a Parquet or Arrow file holds as text

    def parser(self, columns: Columns, most_bad: int = 0) -> "TableParser":
        return TableParser(columns, most_bad, self.mark, self.noted)

    def least_block_bytes(self) -> int:
        return _least_block_bytes(len(self.slots))

    def splits(self, file: DataFile) -> bool:
        return super().splits(file) and not file.quoted


def read_table(
    file: DataFile, wanted: Sequence[str], start: int, stop: int | None, as_dictionaries: Sequence[str] = ()
) -> Iterator[TableBlock]:
    """Read the wanted columns, in that order, of a byte range, a row group, or without `stop` the whole file."""
    assert file.container or file.dialect, "the detector gives each text table a dialect"
    if not file.own_columns:  # it has no rows
        no_rows = pa.table([pa.nulls(0, pa.string())] * len(wanted), names=list(wanted))
        return iter([TableBlock(no_rows, origin=np.empty(0, np.int64), lines=0, bad=[], size=0)])
    stored_count = len(file.own_columns)
    places = places_of(wanted, file.all_columns, file.path)
    # One column is read in any case, to count the rows.
    stored = [place for place in places if place < stored_count] or [0]
    if file.dialect:
        block_bytes = max(BLOCK_BYTES, _least_block_bytes(len(stored)))
        blocks = read_delimited(file, file.dialect, stored, start, stop, block_bytes)
    else:
        names = [file.columns[place] for place in stored]
        chosen = {plain(name) for name in names}
        dictionaries = [name for name in as_dictionaries if plain(name) in chosen]
        blocks = read_binary(file, None if stop is None else start, names, dictionaries)
    if stored == places:
        return blocks
    values = dict(file.partitions)
    partition_values = {place: values[file.all_columns[place]] for place in places if place >= stored_count}
    return (_with_partitions(rows, wanted, places, partition_values) for rows in blocks)


def _with_partitions(
    rows: TableBlock, wanted: Sequence[str], places: Sequence[int], values: dict[int, str | None]
) -> TableBlock:
    stored = iter(rows.table.columns)
    columns = [
        pa.repeat(pa.scalar(values[place], pa.string()), len(rows.origin)) if place in values else next(stored)
        for place in places
    ]
    return rows._replace(table=pa.table(columns, names=list(wanted)))


def _least_block_bytes(columns: int) -> int:
    return columns * _BLOCK_BYTES_PER_COLUMN


class TableParser(Parser):
    def __init__(self, columns: Columns, most_bad: int, mark: Mark = Mark.UNKNOWN, noted: Collection[str] = ()) -> None:
        super().__init__(columns, most_bad)
        schema = columns.schema
        times = [feature for feature in schema.features if feature.key_mode in ("hour", "weekday")]
        self._features = columns.parsed_features() + times
        others = [feature.sources[0] for feature in times]
        others += [feature.weights for feature in self._features if feature.weights]
        if columns.ins_id:
            others.append(columns.ins_id)
        self.wanted = list(read_slots(columns))
        split = [feature.name for feature in self._features if feature.separator or feature.printed_lists]
        not_only_keys = {*columns.values, *others, *split}
        only_keys = [name for name in columns.parsed if name not in not_only_keys]
        self._as_dictionaries = [] if schema.list_separator else only_keys
        self._noted = noted
        self._binary_marks = Marks(usual=mark)
        self._targets = {target.name: target for target in schema.targets}
        self._numbers = _number_columns(columns)

    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        marks = file.dialect.marks if file.dialect else self._binary_marks
        blocks = read_table(file, self.wanted, start, stop, self._as_dictionaries)
        dictionaries = DictionaryKeys()
        return (self.convert(rows._replace(marks=marks), file.path, dictionaries) for rows in blocks)

    def empty(self) -> Samples:
        def no_rows(dtype: type) -> Ragged:
            return Ragged(np.empty(0, dtype), np.zeros(1, np.int64))

        samples = Samples(
            values=self._new_values(0),
            origin=np.empty(0, np.int64),
            sizes=np.empty((0, len(self._features)), np.uint16),
            keys=no_rows(np.uint64),
            ids=no_rows(np.uint8) if self.columns.ins_id else None,
            weights=no_rows(np.float32) if any(feature.weights for feature in self._features) else None,
        )
        return self._finish(Parsed(samples, lines=0, bad=[], size=0)).samples

    def convert(self, rows: TableBlock, source: str, dictionaries: DictionaryKeys | None = None) -> Parsed:
        """Make samples of rows that have the `wanted` columns, in that order. Errors name `source`.

        Blocks that may have the same dictionaries should share `dictionaries`.
        """
        if not len(rows.origin):
            return Parsed(self.empty(), lines=rows.lines, bad=rows.bad, size=rows.size)
        columns = self.columns
        converter = ColumnConverter(rows, self.wanted, self.most_bad, source, dictionaries or DictionaryKeys())
        values = self._new_values(len(rows.origin))
        for name, places in columns.values.items():
            if target := self._targets.get(name):
                positive = columns.schema.positive if target.loss == "binary" else ()
                numbers = converter.labels(name, positive, columns.labels_are_optional)
            else:
                numbers = converter.numbers(self._numbers[name])
            values[:, places.start : places.stop] = numbers
        sizes, keys, weights = converter.keys(self._features, columns.schema.list_separator)
        ids = converter.ids(columns.ins_id) if columns.ins_id else None
        samples = Samples(values=values, origin=rows.origin, sizes=sizes, keys=keys, ids=ids, weights=weights)
        if converter.bad.is_bad.any():
            samples = samples[np.flatnonzero(~converter.bad.is_bad)]
        notes = converter.bad.notes
        if rows.has_odd_quotes:
            notes["quotes"] = (
                f"{source}: some cells have a backslash before a quote, or text after their closing quote, and may be "
                "misread. See --escape and --quote."
            )
        for subject, note in notes.items():
            if subject not in self._noted:
                self.notes.setdefault(subject, note)
        bad = sorted(rows.bad + converter.bad.lines, key=lambda fault: fault.line)
        parsed = self._finish(Parsed(samples, lines=rows.lines, bad=bad, size=rows.size))
        self._note_values(parsed, lambda feature, lines: converter.written_values(feature.name))
        return parsed


def _number_columns(columns: Columns) -> dict[str, DenseFeature]:
    """Return how each column of numbers is read. One that the model does not need is no reason for a bad line."""
    schema = columns.schema
    features = {feature.name: feature for feature in schema.dense_features}
    needed = () if columns.labels_are_optional else (schema.show, schema.weight)
    return {
        name: features.get(name) or DenseFeature(name=name, width=len(places), coerced=name not in needed)
        for name, places in columns.values.items()
    }

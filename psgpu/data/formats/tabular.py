"""Tables of data, whether CSV, TSV, Parquet or Arrow, to samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from psgpu.data.columns import Columns
from psgpu.data.formats.column_converter import ColumnConverter
from psgpu.data.formats.delimited import TableBlock, read_delimited
from psgpu.data.formats.delimited_header import Header, read_header
from psgpu.data.formats.dictionary_keys import DictionaryKeys
from psgpu.data.formats.parquet_dictionaries import read_row_group
from psgpu.data.formats.parser import Format, Parsed, Parser
from psgpu.data.paths import DataFile, open_parquet
from psgpu.data.samples import Samples
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import plain
from psgpu.system.storage import Local, locate

BATCH_ROWS = 8192
_ARROW_FILE_MAGIC = b"ARROW1"  # Arrow data without it is in the stream format


@dataclass(frozen=True)
class Tabular(Format):
    """Tables with named columns. Each file may be of another kind, and have its own order of columns."""

    hashes_keys = True
    tabular = True

    def parser(self, columns: Columns, most_bad: int = 0) -> "TableParser":
        return TableParser(columns, most_bad)

    def splits(self, file: DataFile) -> bool:
        return super().splits(file) and not file.quoted  # a quoted cell may hold a line break


class TableParser(Parser):
    def __init__(self, columns: Columns, most_bad: int) -> None:
        super().__init__(columns, most_bad)
        times = [feature for feature in columns.schema.features if feature.key_mode in ("hour", "weekday")]
        self._features = columns.parsed_features() + times
        others = [feature.sources[0] for feature in times]
        others += [feature.weights for feature in self._features if feature.weights]
        if columns.ins_id:
            others.append(columns.ins_id)
        self.wanted = list(dict.fromkeys([*columns.values, *columns.parsed, *others]))  # the columns to read, each once
        not_only_keys = {*columns.values, *others, *(feature.name for feature in self._features if feature.separator)}
        only_keys = [name for name in columns.parsed if name not in not_only_keys]
        self._as_dictionaries = [] if columns.schema.list_separator else only_keys
        self._headers: dict[str, Header] = {}  # by path

    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        if file.container:
            row_group = None if stop is None else start
            blocks = read_binary(file, row_group, self.wanted, self._as_dictionaries)
        else:
            if file.path not in self._headers:
                self._headers[file.path] = read_header(file, self.wanted)
            header = self._headers[file.path]
            places = places_of(self.wanted, header.names, file.path)
            blocks = read_delimited(file, header, places, start, stop)
        dictionaries = DictionaryKeys()
        return (self.convert(rows, file.path, dictionaries) for rows in blocks)

    def empty(self) -> Samples:
        table = pa.table({name: pa.nulls(0, pa.string()) for name in self.wanted})
        rows = TableBlock(table, origin=np.empty(0, np.int64), lines=0, bad=[], size=0)
        return self.convert(rows, source="").samples

    def convert(self, rows: TableBlock, source: str, dictionaries: DictionaryKeys | None = None) -> Parsed:
        """Make samples of rows that have the `wanted` columns, in that order. Errors name `source`.

        Blocks that may have the same dictionaries should share `dictionaries`.
        """
        columns = self.columns
        converter = ColumnConverter(rows, self.wanted, self.most_bad, source, dictionaries or DictionaryKeys())
        values = self._new_values(len(rows.origin))
        for name, places in columns.values.items():
            values[:, places.start : places.stop] = converter.numbers(name, width=len(places))
        sizes, keys, weights = converter.keys(self._features, columns.schema.list_separator)
        ids = converter.ids(columns.ins_id) if columns.ins_id else None
        samples = Samples(values=values, origin=rows.origin, sizes=sizes, keys=keys, ids=ids, weights=weights)
        if converter.is_bad.any():
            samples = samples[np.flatnonzero(~converter.is_bad)]
        bad = sorted(rows.bad + converter.bad, key=lambda fault: fault.line)
        return self._finish(Parsed(samples, lines=rows.lines, bad=bad, size=rows.size))


def places_of(wanted: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """Return the position of each wanted column among `names`, whatever its case. Each must be there exactly once."""
    places_by_name: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places_by_name.setdefault(plain(name), []).append(place)
    chosen = []
    for name in wanted:
        places = places_by_name.get(plain(name))
        if not places:
            raise InputError(f'{source}: no column "{name}".{nearest(name, names)} Columns: {listing(names)}')
        if len(places) > 1:
            raise InputError(f'{source}: {len(places)} columns are named "{name}"')
        chosen.append(places[0])
    return chosen


def read_binary(
    file: DataFile, group: int | None, wanted: Sequence[str] | None, as_dictionaries: Sequence[str] = ()
) -> Iterator[TableBlock]:
    """Read a Parquet or Arrow file in blocks of at most BATCH_ROWS rows. A row counts as a line.

    `group` chooses one row group of a Parquet file, and `wanted` the columns. None means all. In a chosen row group,
    those of the wanted columns that are named in `as_dictionaries` may come as dictionaries.
    """
    location = locate(file.path)
    try:
        # Arrow reads its own kind of file without the GIL.
        with pa.OSFile(location.path) if isinstance(location, Local) else location.open() as stream:
            if file.container == "parquet":
                batches = _parquet_batches(stream, file.path, group, wanted, as_dictionaries)
            else:
                batches = _arrow_batches(stream, file.path, wanted)
            for batch in batches:
                for start in range(0, len(batch), BATCH_ROWS):
                    part = batch.slice(start, BATCH_ROWS)
                    yield TableBlock(
                        part, origin=np.arange(1, len(part) + 1), lines=len(part), bad=[], size=part.nbytes
                    )
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.path}: the {file.container} data is truncated or damaged ({error})") from None


def _parquet_batches(
    stream: Any, path: str, group: int | None, wanted: Sequence[str] | None, as_dictionaries: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    reader = open_parquet(stream, path)
    names = _as_spelled(wanted, reader.schema_arrow.names, path)
    if group is not None and as_dictionaries and isinstance(stream, pa.NativeFile):  # elsewhere, small reads are slow
        candidates = set(_as_spelled(as_dictionaries, names, path))
        batches = read_row_group(stream, reader, group, names, BATCH_ROWS, candidates)
    else:
        groups = None if group is None else [group]
        batches = reader.iter_batches(BATCH_ROWS, row_groups=groups, columns=names, use_threads=False)
    for batch in batches:
        batch.validate()
        yield batch.select(names)


def _arrow_batches(stream: Any, path: str, wanted: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    is_file_format = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    stream.seek(0)
    if is_file_format:
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(stream)
        batches = reader
    names = _as_spelled(wanted, reader.schema.names, path)
    for batch in batches:
        batch.validate(full=True)  # the offsets come straight from the file, and the kernels trust them
        yield batch.select(names)


def _as_spelled(wanted: Sequence[str] | None, names: list[str], path: str) -> list[str]:
    """Return the wanted columns' names as the file spells them, or all of its names."""
    if wanted is None:
        return names
    return [names[place] for place in places_of(wanted, names, path)]

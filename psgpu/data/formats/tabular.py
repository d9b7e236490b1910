"""Tables of data, whether CSV, TSV, Parquet or Arrow, to samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings
from psgpu.data.columns import Columns
from psgpu.data.formats import cells, delimited
from psgpu.data.formats.cells import BAD, GOOD, Cells, States
from psgpu.data.formats.delimited import Header, Rows
from psgpu.data.formats.parser import Format, Parsed, Parser
from psgpu.data.paths import DataFile, open_parquet
from psgpu.data.samples import MAX_KEYS_IN_SLOT, Samples
from psgpu.data.text_blocks import BadLine
from psgpu.errors import InputError, listing, nearest
from psgpu.native.jit import at, kernel
from psgpu.native.ragged import Offsets, Ragged, offsets_of
from psgpu.schema import plain
from psgpu.system.storage import Local, locate

BATCH_ROWS = 8192


@dataclass(frozen=True)
class Tabular(Format):
    """Each file has its own kind and its own order of columns."""

    hashes_any = True
    tabular = True

    def parser(self, columns: Columns, most_bad: int = 0) -> "TableParser":
        return TableParser(columns, most_bad)

    def splits(self, file: DataFile) -> bool:
        return super().splits(file) and not file.quoted  # a quoted cell may hold a line break


def places_of(wanted: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    found: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        found.setdefault(plain(name), []).append(place)
    for name in wanted:
        if plain(name) not in found:
            raise InputError(f'{source}: no column "{name}".{nearest(name, names)} Columns: {listing(names)}')
        if len(found[plain(name)]) > 1:
            raise InputError(f'{source}: {len(found[plain(name)])} columns are named "{name}"')
    return [found[plain(name)][0] for name in wanted]


def read_binary(file: DataFile, group: int | None, wanted: Sequence[str] | None) -> Iterator[Rows]:
    """One row group of a Parquet file or all of them, or an Arrow file. The columns are the wanted ones, or all."""
    place = locate(file.path)
    try:
        with pa.OSFile(place.path) if isinstance(place, Local) else place.open() as stream:
            if file.container == "parquet":
                reader = open_parquet(stream, file.path)
                names = reader.schema_arrow.names
                chosen = names if wanted is None else [names[i] for i in places_of(wanted, names, file.path)]
                batches = reader.iter_batches(BATCH_ROWS, None if group is None else [group], chosen, use_threads=False)
            else:
                whole = stream.read(6) == b"ARROW1"
                stream.seek(0)
                reader = pa.ipc.open_file(stream) if whole else pa.ipc.open_stream(stream)
                names = reader.schema.names
                chosen = names if wanted is None else [names[i] for i in places_of(wanted, names, file.path)]
                batches = map(reader.get_batch, range(reader.num_record_batches)) if whole else reader
            for batch in batches:
                batch.validate(full=file.container == "arrow")
                for start in range(0, len(batch), BATCH_ROWS):
                    part = batch.select(chosen).slice(start, BATCH_ROWS)
                    yield Rows(part, np.arange(1, len(part) + 1), len(part), [], part.nbytes)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.path}: the {file.container} data is truncated or damaged ({error})") from None


class TableParser(Parser):
    def __init__(self, columns: Columns, most_bad: int) -> None:
        super().__init__(columns, most_bad)
        self.wanted = list(dict.fromkeys([*columns.values, *columns.parsed, *filter(None, [columns.ins_id])]))
        self._headers: dict[str, Header] = {}

    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        if file.container:
            blocks = read_binary(file, None if stop is None else start, self.wanted)
        else:
            if file.path not in self._headers:
                self._headers[file.path] = delimited.read_header(file, self.wanted)
            header = self._headers[file.path]
            blocks = delimited.read_rows(file, header, places_of(self.wanted, header.names, file.path), start, stop)
        return (self.convert(rows, file.path) for rows in blocks)

    def empty(self) -> Samples:
        table = pa.table({name: pa.nulls(0, pa.string()) for name in self.wanted})
        return self.convert(Rows(table, np.empty(0, np.int64), 0, [], 0), "").samples

    def convert(self, rows: Rows, source: str) -> Parsed:
        """`rows` has the wanted columns, in their order."""
        block = _Block(rows, dict(zip(self.wanted, rows.table.columns, strict=True)), self.most_bad, source)
        columns, values = self.columns, self.new_values(len(rows.origin))
        for name, places in columns.values.items():
            values[:, places.start : places.stop] = block.numbers(name, len(places))
        found = [block.keys(name, name in columns.raw, columns.schema.list_separator) for name in columns.parsed]
        sizes, keys = block.interleaved(dict(zip(columns.parsed, found, strict=True)))
        samples = Samples(values, rows.origin, sizes, keys, block.texts(columns.ins_id) if columns.ins_id else None)
        if block.wrong.any():
            samples = samples[np.flatnonzero(~block.wrong)]
        samples, bad = self.finish(samples, sorted(rows.bad + block.bad, key=lambda fault: fault.line))
        return Parsed(samples, rows.lines, bad, rows.size)


class _Block:
    """Converts the columns of some rows, and notes the rows that are bad."""

    def __init__(self, rows: Rows, columns: dict[str, pa.Array], most_bad: int, source: str) -> None:
        self._rows, self._columns, self._most_bad, self._source = rows, columns, most_bad, source
        self.wrong, self.bad = np.zeros(len(rows.origin), bool), list[BadLine]()

    def numbers(self, name: str, width: int) -> NDArray[np.float32]:
        found = self._convert(cells.numbers_of, name, True)
        self._check(
            name,
            found,
            "a number with a decimal comma, like the file's others" if self._rows.decimal_comma else "a finite number",
        )
        if not len(found.rows) and width == 1:
            return found.values[:, None]
        lengths = np.diff(found.rows) if len(found.rows) else (found.states != cells.MISSING).astype(np.int64)
        self._refuse(name, np.flatnonzero((lengths != width) & (lengths != 0)), f"a list of {width} numbers")
        values, whole = np.full((len(lengths), width), np.nan, np.float32), np.flatnonzero(lengths == width)
        values[whole] = found.values[found.rows[whole, None] + np.arange(width)]
        return values

    def keys(self, name: str, raw: bool, separator: str | None) -> Cells:
        found = self._convert(lambda column: cells.keys_of(column, name, raw, separator), name, False)
        self._check(name, found, "a 64-bit key" if raw else "exact: a float this large has lost its last digits")
        return found

    def texts(self, name: str) -> Ragged:
        if cells.is_list(self._columns[name].type):
            raise InputError(f'{self._source}: column "{name}" holds lists, and cannot be the instance id')
        return from_strings(cells.as_text(cells.flattened(self._columns[name])[0]))

    def interleaved(self, slots: dict[str, Cells]) -> tuple[NDArray[np.uint16], Ragged]:
        counts = np.empty((len(slots), len(self.wrong)), np.uint16)
        for i, (name, found) in enumerate(slots.items()):
            if len(found.rows):
                lengths = np.diff(offsets_of(found.states == GOOD)[found.rows])
                self._refuse(name, np.flatnonzero(lengths > MAX_KEYS_IN_SLOT), f"a list of at most {MAX_KEYS_IN_SLOT}")
                found.states[np.repeat(lengths > MAX_KEYS_IN_SLOT, np.diff(found.rows))] = BAD
                counts[i] = np.where(lengths > MAX_KEYS_IN_SLOT, 0, lengths)
            else:
                counts[i] = found.states == GOOD
        offsets = offsets_of(counts.sum(axis=0, dtype=np.uint32))
        keys, places = np.empty(offsets[-1], np.uint64), offsets[:-1].copy()
        for found in slots.values():
            _place(found.values, found.states, found.rows, places, keys)
        return np.ascontiguousarray(counts.T), Ragged(keys, offsets)

    def _convert(self, convert: Any, name: str, numeric: bool) -> Cells:
        column = self._columns[name]
        try:
            found: Cells = convert(delimited.with_points(column, numeric) if self._rows.decimal_comma else column)
        except pa.ArrowException as error:
            raise InputError(
                f'{self._source}: column "{name}" has type {column.type}, which cannot be read ({error})'
            ) from None
        return found

    def _check(self, name: str, found: Cells, wanted: str) -> None:
        if found.states.max(initial=0) == BAD:
            places = np.flatnonzero(found.states == BAD)
            self._refuse(
                name, np.unique(np.searchsorted(found.rows, places, "right") - 1) if len(found.rows) else places, wanted
            )

    def _refuse(self, name: str, rows: NDArray[np.int64], wanted: str) -> None:
        for row in rows[~self.wrong[rows]][: self._most_bad + 1].tolist():
            shown = repr(self._columns[name][row].as_py())[:60]
            self.bad.append(BadLine(self._rows.origin[row], f'column "{name}" holds {shown}, which is not {wanted}'))
        self.wrong[rows] = True


@kernel
def _place(keys: NDArray[np.uint64], states: States, rows: Offsets, places: Offsets, out: NDArray[np.uint64]) -> None:
    key, state, place = at(keys, 0), at(states, 0), at(places, 0)
    for row in range(len(places)):
        for i in range(rows[row] if len(rows) else row, rows[row + 1] if len(rows) else row + 1):
            if state[i] == GOOD:
                at(out, place[row])[0] = key[i]
                place[row] += 1

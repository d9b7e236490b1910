"""The inputs that a model takes, and which of a request's tensors make up each of its columns."""

from collections.abc import Sequence
from typing import NamedTuple

from psgpu.errors import InputError, listing, nearest
from psgpu.rpc.wire import TooLarge
from psgpu.schema import Schema, plain
from psgpu.scoring.inputs.tensors import LENGTHS, TEXT, Header, check_header

MOST_VALUES = 1 << 22  # of a request, with each column of one row counted for all rows
ANY_SIZE = -1

_FLOAT_TYPES = ("FP16", "FP32", "FP64")
_KEY_FLOAT_TYPES = ("FP32", "FP64")  # FP16 would round one value into another


class Source(NamedTuple):
    """Where a request has one column."""

    header: Header  # of the values
    position: int  # of those among the request's tensors
    rows: int  # 1 if it is broadcast
    lengths: int | None = None  # the position of that tensor
    list_size: int | None = None  # if all rows have the same

    @property
    def has_lists(self) -> bool:
        return self.lengths is not None or self.list_size is not None


class Arrangement(NamedTuple):
    rows: int
    sources: dict[str, Source]  # by the column's name in the schema


class _Column(NamedTuple):
    datatype: str  # the usual one
    width: int = 1
    holds_lists: bool = False  # and no separator splits its text, so it usually comes with lengths
    is_sequence: bool = False
    splits_text: bool = False
    float_types: tuple[str, ...] = _FLOAT_TYPES  # those that it takes


class ModelInputs:
    def __init__(self, schema: Schema, names: Sequence[str]) -> None:
        """`names` are those of the columns that the schema's parser reads."""
        self.names = names
        columns = _columns_of(schema)
        self._columns = {name: columns[name] for name in names}
        self._by_plain_name = {plain(name): name for name in names}

    def described(self) -> list[Header]:
        """Return the usual form of each input."""
        headers = []
        for name, column in self._columns.items():
            shape = (ANY_SIZE,) if column.width == 1 else (ANY_SIZE, column.width)
            headers.append(Header(name, column.datatype, shape))
            if column.holds_lists:
                headers.append(Header(name + LENGTHS, "INT64", (ANY_SIZE,)))
        return headers

    def arrange(self, headers: Sequence[Header], most_rows: int) -> Arrangement:
        """Raise unless the headers give each column once, and fit together. Their contents are not looked at."""
        values, lengths = self._positions(headers)
        sources = {name: self._source(name, headers, values[name], lengths.get(name)) for name in self._columns}
        rows = _common_rows(sources)
        if rows > most_rows:
            raise TooLarge(f"the request has {rows:,} rows, and the limit is {most_rows:,} (--max-rows)")
        count = sum(source.header.size * (rows if source.rows == 1 else 1) for source in sources.values())
        check_value_count(max(count, sum(source.header.size for source in sources.values())))
        return Arrangement(rows, sources)

    def identify(self, header: Header) -> tuple[str, bool]:
        """Return the column that a tensor is of, and whether it has that one's lengths. Raise if it cannot be."""
        check_header(header)
        given = plain(header.name)
        if name := self._by_plain_name.get(given):
            if header.datatype.startswith("FP") and header.datatype not in self._columns[name].float_types:
                raise InputError(f'input "{name}" is {header.datatype}; it holds categories, so give BYTES or integers')
            return name, False
        if name := self._by_plain_name.get(given.removesuffix(LENGTHS)):
            _check_lengths(header)
            return name, True
        raise InputError(
            f'the model has no input "{header.name}".{nearest(header.name, self.names)} Inputs: {listing(self.names)}'
        )

    def form_without_lengths(self, name: str, header: Header) -> tuple[int, int | None]:
        """Return the rows of a column that is given by this tensor alone, and their size if they are lists."""
        column = self._columns[name]
        shape = header.shape
        rows = shape[0] if shape else 1
        list_size = shape[1] if len(shape) == 2 else None
        if column.width > 1 and header.datatype != TEXT and list_size != column.width:
            raise InputError(f'input "{name}" has shape {list(shape)}, and must have [rows, {column.width}]')
        needs_lists = column.is_sequence and not (column.splits_text and header.datatype == TEXT)
        if needs_lists and list_size is None:
            raise InputError(f'input "{name}" is a sequence, so it needs "{name}{LENGTHS}" or the shape [rows, length]')
        if list_size == 1 and not needs_lists:  # as many clients give any column
            list_size = None
        return rows, list_size

    def _positions(self, headers: Sequence[Header]) -> tuple[dict[str, int], dict[str, int]]:
        """Return the position of each column's values, and of its lengths if it has any."""
        values: dict[str, int] = {}
        lengths: dict[str, int] = {}
        for position, header in enumerate(headers):
            name, is_lengths = self.identify(header)
            positions = lengths if is_lengths else values
            if name in positions:
                raise InputError(f'input "{header.name}" is given twice')
            positions[name] = position
        if missing := [name for name in self._columns if name not in values]:
            raise InputError(f"the request lacks {'this input' if len(missing) == 1 else 'inputs'}: {listing(missing)}")
        return values, lengths

    def _source(self, name: str, headers: Sequence[Header], position: int, lengths: int | None) -> Source:
        header = headers[position]
        if lengths is not None:
            return Source(header, position, rows=headers[lengths].size, lengths=lengths)
        rows, list_size = self.form_without_lengths(name, header)
        return Source(header, position, rows, list_size=list_size)


def check_value_count(count: float) -> None:
    if count > MOST_VALUES:
        raise TooLarge(f"the request's rows have {count:,.0f} values and keys in all, and the limit is {MOST_VALUES:,}")


def _columns_of(schema: Schema) -> dict[str, _Column]:
    """A column with several uses is described by its strictest."""
    columns = {}
    for feature in schema.features:
        if feature.key_mode in ("hour", "weekday"):
            columns[feature.sources[0]] = _Column(TEXT)
    for feature in schema.features:
        if feature.key_mode in ("hashed", "raw"):
            has_separator = bool(feature.separator or schema.list_separator)
            is_paddles_slot = feature.key_mode == "raw" and feature.spelling == "original"  # of any number of keys
            column = _Column(
                datatype=TEXT if feature.key_mode == "hashed" or has_separator else "UINT64",
                holds_lists=bool(feature.length or feature.printed_lists or is_paddles_slot) and not has_separator,
                is_sequence=bool(feature.length),
                splits_text=has_separator or feature.printed_lists,
                float_types=_KEY_FLOAT_TYPES if feature.spelling == "number" else (),
            )
            columns[feature.name] = column
            if feature.weights:
                columns[feature.weights] = column._replace(
                    datatype=TEXT if has_separator else "FP32", float_types=_FLOAT_TYPES
                )
    for dense in schema.dense_features:
        columns[dense.name] = _Column("FP32", width=dense.width)
    return columns


def _check_lengths(header: Header) -> None:
    if "INT" not in header.datatype:
        raise InputError(f'input "{header.name}" is {header.datatype}, and must hold integers')
    if header.shape[1:] not in ((), (1,)):
        raise InputError(f'input "{header.name}" has shape {list(header.shape)}, and must have [rows]')


def _common_rows(sources: dict[str, Source]) -> int:
    of_all_rows = [(name, source.rows) for name, source in sources.items() if source.rows != 1]
    first_name, rows = of_all_rows[0] if of_all_rows else ("", 1)
    for name, own_rows in of_all_rows:
        if own_rows != rows:
            raise InputError(
                f'input "{name}" has {own_rows} rows, and "{first_name}" has {rows}. Each must have all rows, or one. '
                f'A column of lists needs "NAME{LENGTHS}"'
            )
    return rows

"""A block of a dump's text, to columns."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.text_blocks import BadLine, Text, count_lines
from psgpu.native.jit import Pointer, at, inline, kernel, load, signed, trailing_zeros
from psgpu.native.number_text import NEWLINE, RETURN, SPACE, TAB, read_double, read_unsigned
from psgpu.native.ragged import Offsets, Ragged, offsets_of

_NEW_FIELD, _NOT_A_FIELD, _TWICE = range(1, 4)
_COLON, _COMMA, _OPEN, _MINUS, _U, _ZERO = b":,(-u0"
_NAN, _INF = (int.from_bytes(word, "little") for word in (b"nan", b"inf"))
_FIELD = re.compile(rb"([^\t\n]+?):(?:\d+(?::.*|[-+.,\w]*)|\d*:?unsupported type)\r?")
_PARAMETER = re.compile(rb"\((?:\d+,)?(\d+),([^)\t\n]+)\):?")
_MOST_FIELDS = 4096
Integers = NDArray[np.int64]


class Column(NamedTuple):
    values: NDArray[np.float64]
    exact: NDArray[np.uint64]  # a whole number as it was written; any other value as its float64 bits
    counts: Integers  # in each instance; -1 where the line lacks the field
    whole: bool  # all values are unsigned whole numbers

    @property
    def offsets(self) -> Offsets:
        return offsets_of(np.maximum(self.counts, 0))


class Parameter(NamedTuple):
    name: str
    batch: int
    values: NDArray[np.float64]


@dataclass
class Block:
    lines: Integers  # of each instance, from 1
    ids: Ragged | None
    content: Ragged | None
    fields: dict[str, Column]  # the wanted ones
    names: list[str]  # of all fields
    parameters: list[Parameter]
    line_count: int
    path: str = ""


def has_content(text: Text) -> bool | None:
    """Whether instances have the content column; None if there is no instance. A content may look like a field."""
    cells = [
        line.split(b"\t", 2)[1]
        for line in text[: 1 << 14].tobytes().split(b"\n")[:-1] or [text.tobytes()]
        if b"\t" in line
    ]
    if not cells and TAB in text:
        cells = [text.tobytes().split(b"\t", 2)[1].split(b"\n")[0]]
    names = [match[1] if (match := _FIELD.fullmatch(cell)) else None for cell in cells]
    return (2 * names.count(names[0]) <= len(names) or names[0] is None) if cells else None


def parse_block(text: Text, content: bool, wanted: Collection[str] | None, plain: Sequence[str] = ()) -> Block:
    """`wanted` may name "ins_id", "content" and "(parameters)" too. `plain` names the fields of a values-only dump."""
    most, names = count_lines(text), [name.encode() for name in plain]
    while True:
        spans, lines, known = (
            np.empty((2 + len(names), 3, most), np.int32),
            np.empty((3, most), np.int64),
            Ragged.of_texts(names),
        )
        fault, count, others, line, place = _index(text, known.data, known.offsets, content, bool(plain), spans, lines)
        if not fault:
            break
        rest = text[place:].tobytes().split(b"\n", 1)[0]
        found = [match[1] for cell in rest.split(b"\t") if (match := _FIELD.fullmatch(cell))]
        new, cell = (
            [name for name in dict.fromkeys(found) if name not in names],
            rest.split(b"\t")[0][:60].decode(errors="replace"),
        )
        if fault == _NEW_FIELD and new and len(names) + len(new) <= _MOST_FIELDS and not plain:
            names += new
        elif plain:
            raise BadLine(line, f"the line does not have the {len(names)} fields that --names gives")
        else:
            hint = " A dump of values only needs --names." * bool(re.fullmatch(r"[-+\d .e]+", cell))
            raise BadLine(line, f"{cell!r} {'comes twice' if fault == _TWICE else 'is not name:count:values'}.{hint}")

    def takes(name: str) -> bool:
        return wanted is None or name in wanted

    def texts(row: int) -> Ragged:
        starts, stops = spans[row, :2, :count].astype(np.int64)
        return Ragged(text, starts[:1]).spans(starts, stops - starts)

    decoded = [name.decode(errors="backslashreplace") for name in names]
    fields = {
        name: _column(text, name, spans[2 + i], lines[0, :count]) for i, name in enumerate(decoded) if takes(name)
    }
    parameters = [_parameter(text, line, start, takes("(parameters)")) for line, start in lines[1:, :others].T.tolist()]
    ids, contents = (
        texts(0) if takes("ins_id") and not plain else None,
        texts(1) if content and takes("content") else None,
    )
    return Block(lines[0, :count], ids, contents, fields, decoded, parameters * takes("(parameters)"), most)


def _column(text: Text, name: str, spans: NDArray[np.int32], lines: Integers) -> Column:
    counts = spans[2, : len(lines)].astype(np.int64)
    total = int(np.maximum(counts, 0).sum())
    values, exact = np.empty(total), np.empty(total, np.uint64)
    row, place, whole = _read_values(text, spans[0], spans[1], counts, values, exact)
    if row >= 0:
        token = re.split(rb"[,:\s]", text[place : place + 40].tobytes())[0].decode(errors="replace")
        found = (
            f"{token!r}, which is not a number" if token else f"other than the {counts[row]} values that it announces"
        )
        raise BadLine(lines[row], f'"{name}" has {found}')
    return Column(values, exact, counts, whole)


def _parameter(text: Text, line: int, start: int, with_values: bool) -> Parameter:
    match = _PARAMETER.match(text[start : start + 1000].tobytes())
    if not match:
        raise BadLine(line, "the line is neither an instance, which has tabs, nor (device,batch,name) and values")
    name, values = match[2].decode(errors="backslashreplace"), np.empty(0)
    if with_values:
        rest = text[start + match.end() :].tobytes().split(b"\n", 1)[0].rstrip()
        spans = [
            [start + match.end()],
            [start + match.end() + len(rest)],
            [rest.count(b",") + rest.count(b":") + bool(rest)],
        ]
        values = _column(text, name, np.array(spans, np.int32), np.array([line])).values
    return Parameter(name, int(match[1]), values)


@inline
def _cell_end(text: Pointer, i: int) -> int:
    """The next tab or newline, found eight bytes at a time."""
    while True:
        word = load(at(text, i), np.uint64)
        low = (word - np.uint64(0x0B0B0B0B0B0B0B0B)) & ~word & np.uint64(0x8080808080808080)
        i += trailing_zeros(low) >> 3
        if low:
            if text[i] >= TAB:
                return i
            i += 1


@inline
def _field_of(text: Pointer, start: int, stop: int, names: Pointer, ends: Offsets, expected: int) -> int:
    count = len(ends) - 1
    for turn in range(count):
        field = expected + turn - (count if expected + turn >= count else 0)
        first, length = ends[field], ends[field + 1] - ends[field]
        if length < stop - start and text[start + length] == _COLON:
            same = 0
            while same < length and text[start + same] == names[first + same]:
                same += 1
            if same == length and (_ZERO <= text[start + length + 1] <= _ZERO + 9 or text[start + length + 1] == _U):
                return field
    return -1


@inline
def _count_values(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    """The count after a field's name, or -1 for a type that Paddle did not print; and where its values begin."""
    announced, end = read_unsigned(text, start)
    if stop - start >= 16 and text[stop - 16] == _U:
        return -1, stop
    if end >= 0 and text[end] == _COLON:
        return signed(min(announced, np.uint64(stop - start))), end + 1
    count = 1  # some versions wrote nothing between the count and the first value
    for i in range(start, stop):
        count += text[i] == _COMMA
    digits, rest, written = 0, count, 0
    while rest:
        written, digits, rest = written * 10 + (text[start + digits] - _ZERO), digits + 1, rest // 10
    if end == stop and announced == 0:
        return 0, stop
    return (count, start + digits) if written == count else (count + 1, stop)


@kernel
def _index(
    block: Text, names: Text, ends: Offsets, content: bool, plain: bool, spans: NDArray[np.int32], lines: Integers
) -> tuple[int, int, int, int, int]:
    """Note the start, stop and count of the id, the content and each field; and the line and start of other lines.

    Returns the fault, the instances, the other lines, and the line and position where it stopped.
    """
    text, fields = at(block, 0), len(ends) - 1
    i = row = others = line = 0
    while i < len(block):
        line += 1
        start, i = i, _cell_end(text, i)
        if text[i] == NEWLINE and (not plain or text[start] == _OPEN or i - start <= (text[start] == RETURN)):
            if i - start > (text[start] == RETURN):
                if text[start] != _OPEN:
                    return _NOT_A_FIELD, row, others, line, start
                lines[1, others], lines[2, others] = line, start
                others += 1
            i += 1
            continue
        for field in range(fields):
            spans[2 + field, 2, row] = -2
        cell, field = 0, -1
        while True:
            stop = i - (text[i] == NEWLINE and i > start and text[i - 1] == RETURN)
            if plain:
                if cell >= fields:
                    return _NOT_A_FIELD, row, others, line, start
                count = signed(stop > start)
                for j in range(start, stop):
                    count += text[j] == SPACE
                spans[2 + cell, 0, row], spans[2 + cell, 1, row], spans[2 + cell, 2, row] = start, stop, count
            elif cell <= content:
                spans[cell, 0, row], spans[cell, 1, row] = start, stop
            elif stop > start:
                field = _field_of(text, start, stop, at(names, 0), ends, field + 1)
                if field < 0 or spans[2 + field, 2, row] != -2:
                    return _NEW_FIELD if field < 0 else _TWICE, row, others, line, start
                count, first = _count_values(text, start + ends[field + 1] - ends[field] + 1, stop)
                spans[2 + field, 0, row], spans[2 + field, 1, row], spans[2 + field, 2, row] = first, stop, count
            cell, start = cell + 1, i + 1
            if text[i] == NEWLINE:
                break
            i = _cell_end(text, start)
        if plain and cell != fields:
            return _NOT_A_FIELD, row, others, line, i
        for field in range(fields):
            spans[2 + field, 2, row] = max(spans[2 + field, 2, row], -1)
        lines[0, row], row, i = line, row + 1, start
    return 0, row, others, line, i


@kernel
def _read_values(
    block: Text,
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    counts: Integers,
    values: NDArray[np.float64],
    exact: NDArray[np.uint64],
) -> tuple[int, int, bool]:
    """Returns the first bad row, or -1, its position, and whether all values are whole."""
    text, written, whole = at(block, 0), 0, True
    for row in range(len(counts)):
        i, stop = signed(starts[row]), signed(stops[row])
        for left in range(counts[row] - 1, -1, -1):
            if i >= stop:
                return row, stop, whole
            number, end = read_unsigned(text, i)
            if end == stop or (end >= 0 and (text[end] == _COMMA or text[end] == _COLON or text[end] == SPACE)):
                values[written], exact[written] = number, number
            else:
                value, end = read_double(text, i)
                if end < 0:
                    first = i + (text[i] == _MINUS)
                    word, end = (signed(load(at(text, first), np.uint32)) | 0x202020) & 0xFFFFFF, first + 3
                    value = np.nan if word == _NAN else -np.inf if first > i else np.inf
                    if word != _NAN and word != _INF:
                        return row, i, whole
                values[written], whole = value, False
                exact[written] = load(at(values, written), np.uint64)
                if end != stop and text[end] != _COMMA and text[end] != _COLON and text[end] != SPACE:
                    return row, i, whole
            written, i = written + 1, end + (left > 0)
        if counts[row] >= 0 and i != stop:
            return row, stop, whole
    return -1, 0, whole

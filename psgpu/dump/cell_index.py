"""Where the cells are in a block of a dump's text.

A cell is the text between two tabs. Finding the cells first lets a reader skip the fields that it does not need.
The kernel loads eight bytes at a time, so the text must end in a newline that PADDING readable bytes follow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.text_blocks import Text
from psgpu.dump.dump_block import ABSENT
from psgpu.native.jit import Pointer, at, inline, kernel, load, signed, trailing_zeros
from psgpu.native.number_text import NEWLINE, RETURN, SPACE, TAB, read_unsigned
from psgpu.native.ragged import Offsets, Ragged

# Spans are [cell, part, instance]. The cells are the id, the content, and then the fields.
Spans = NDArray[np.int32]
ID_CELL, CONTENT_CELL, FIRST_FIELD_CELL = range(3)
START, STOP, COUNT = range(3)  # a field's start and stop are those of its values; only fields have a count

_NO_FAULT, UNKNOWN_FIELD, BAD_LINE, REPEATED_FIELD = range(4)

_NOT_SEEN = -2  # the count of a field that has not yet occurred in the current line
_COLON, _COMMA, _OPEN, _U, _ZERO = b":,(u0"
# Paddle writes these 16 bytes in place of the values of a type that it cannot print.
_UNSUPPORTED_HEAD, _UNSUPPORTED_TAIL = np.frombuffer(b"unsupported type", np.int64).tolist()


class CellIndex(NamedTuple):
    """Where a block's cells are. Lines count from 1."""

    spans: Spans  # filled for the first len(instance_lines) instances
    instance_lines: NDArray[np.int64]
    parameter_lines: NDArray[np.int64]
    parameter_starts: NDArray[np.int64]


class BadCell(NamedTuple):
    fault: int  # UNKNOWN_FIELD, BAD_LINE or REPEATED_FIELD
    line: int
    position: int


def index_cells(
    text: Text, line_count: int, names: Sequence[bytes], *, content: bool, values_only: bool
) -> CellIndex | BadCell:
    """Find the cells of the named fields in all lines, or else the first cell that is none of them."""
    spans = np.empty((FIRST_FIELD_CELL + len(names), 3, line_count), np.int32)
    instance_lines, parameter_lines, parameter_starts = np.empty((3, line_count), np.int64)
    known = Ragged.of_texts(names)
    fault, line, position, instances, parameters = _index_lines(
        text,
        names=known.data,
        name_offsets=known.offsets,
        content=content,
        values_only=values_only,
        spans=spans,
        instance_lines=instance_lines,
        parameter_lines=parameter_lines,
        parameter_starts=parameter_starts,
    )
    if fault != _NO_FAULT:
        return BadCell(fault, line, position)
    return CellIndex(spans, instance_lines[:instances], parameter_lines[:parameters], parameter_starts[:parameters])


@inline
def _cell_end(text: Pointer, i: int) -> int:
    """The position of the next tab or newline."""
    while True:
        # Tab and newline are 9 and 10. Subtracting 11 from each of eight bytes sets the top bit of those below 11,
        # and `& ~word` drops those that had it set before. A borrow can mark a wrong byte only after a right one.
        word = load(at(text, i), np.uint64)
        marks = (word - np.uint64(0x0B0B0B0B0B0B0B0B)) & ~word & np.uint64(0x8080808080808080)
        i += trailing_zeros(marks) >> 3  # to the first marked byte, or past all eight
        if marks:
            if text[i] >= TAB:
                return i
            i += 1  # another control character


@inline
def _cell_stop(text: Pointer, start: int, end: int) -> int:
    """The cell's end, without the carriage return of a Windows line."""
    if text[end] == NEWLINE and end > start and text[end - 1] == RETURN:
        return end - 1
    return end


@inline
def _count_byte(text: Pointer, start: int, stop: int, byte: int) -> int:
    count = 0
    for i in range(start, stop):
        if text[i] == byte:
            count += 1
    return count


@inline
def _field_of(text: Pointer, start: int, stop: int, names: Pointer, name_offsets: Offsets, expected: int) -> int:
    """The number of the field whose name begins the cell, or -1.

    Lines list their fields in the same order as a rule, so the search begins at the expected one and wraps around.
    """
    fields = len(name_offsets) - 1
    for turn in range(fields):
        field = expected + turn
        if field >= fields:
            field -= fields
        name_start = name_offsets[field]
        length = name_offsets[field + 1] - name_start
        if length < stop - start and text[start + length] == _COLON:
            same = 0
            while same < length and text[start + same] == names[name_start + same]:
                same += 1
            if same == length:
                after_colon = text[start + length + 1]  # a name may hold a colon; a count or "unsupported" must follow
                if _ZERO <= after_colon <= _ZERO + 9:
                    return field
                if after_colon == _U:
                    return field
    return -1


@inline
def _ends_in_unsupported_type(text: Pointer, start: int, stop: int) -> bool:
    if stop - start < 16 or load(at(text, stop - 16), np.int64) != _UNSUPPORTED_HEAD:
        return False
    return bool(load(at(text, stop - 8), np.int64) == _UNSUPPORTED_TAIL)


@inline
def _count_values(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    """From the text after `name:`, the number of values or ABSENT, and the position of the first one."""
    announced, end = read_unsigned(text, start)
    if _ends_in_unsupported_type(text, start, stop):
        return ABSENT, stop
    if end >= 0 and text[end] == _COLON:
        # The count sizes an array. One above the cell's length is wrong anyway, and stays wrong when it is cut.
        return signed(min(announced, np.uint64(stop - start))), end + 1
    if end == stop and announced == 0:
        return 0, stop

    # Some versions of Paddle wrote nothing between the count and the first value. The commas give the count, and so
    # the number of its digits.
    count = 1 + _count_byte(text, start, stop, _COMMA)
    digits = written_count = 0
    rest = count
    while rest:
        written_count = written_count * 10 + (text[start + digits] - _ZERO)
        digits += 1
        rest //= 10
    if written_count != count:
        return count + 1, stop  # no room for values, so that reading them fails
    return count, start + digits


@inline
def _set_span(spans: Spans, cell: int, instance: int, start: int, stop: int, count: int) -> None:
    spans[cell, START, instance] = start
    spans[cell, STOP, instance] = stop
    spans[cell, COUNT, instance] = count


@inline
def _index_named_line(
    text: Pointer,
    start: int,
    end: int,
    names: Pointer,
    name_offsets: Offsets,
    content: bool,
    spans: Spans,
    instance: int,
) -> tuple[int, int]:
    """Index `id [content] name:count:values ...`, whose first cell is from `start` to the tab at `end`.

    Returns the fault and the start of its cell, or else _NO_FAULT and the start of the next line.
    """
    fields = len(name_offsets) - 1
    for field in range(fields):
        spans[FIRST_FIELD_CELL + field, COUNT, instance] = _NOT_SEEN
    spans[ID_CELL, START, instance] = start
    spans[ID_CELL, STOP, instance] = end
    if content:
        start = end + 1
        end = _cell_end(text, start)
        spans[CONTENT_CELL, START, instance] = start
        spans[CONTENT_CELL, STOP, instance] = _cell_stop(text, start, end)

    field = -1
    while text[end] != NEWLINE:
        start = end + 1
        end = _cell_end(text, start)
        stop = _cell_stop(text, start, end)
        if stop == start:
            continue
        field = _field_of(text, start, stop, names, name_offsets, field + 1)
        if field < 0:
            return UNKNOWN_FIELD, start
        if spans[FIRST_FIELD_CELL + field, COUNT, instance] != _NOT_SEEN:
            return REPEATED_FIELD, start
        name_length = name_offsets[field + 1] - name_offsets[field]
        count, first_value = _count_values(text, start + name_length + 1, stop)
        _set_span(spans, FIRST_FIELD_CELL + field, instance, first_value, stop, count)

    for field in range(fields):
        cell = FIRST_FIELD_CELL + field
        spans[cell, COUNT, instance] = max(spans[cell, COUNT, instance], ABSENT)  # _NOT_SEEN becomes ABSENT
    return _NO_FAULT, end + 1


@inline
def _index_values_line(text: Pointer, start: int, end: int, spans: Spans, instance: int) -> tuple[int, int]:
    """Like `_index_named_line`, for a line that has one cell for each field, with spaces between the values."""
    for cell in range(FIRST_FIELD_CELL, len(spans)):
        if cell > FIRST_FIELD_CELL:
            if text[end] == NEWLINE:
                return BAD_LINE, end
            start = end + 1
            end = _cell_end(text, start)
        stop = _cell_stop(text, start, end)
        count = 1 + _count_byte(text, start, stop, SPACE) if stop > start else 0
        _set_span(spans, cell, instance, start, stop, count)
    if text[end] != NEWLINE:
        return BAD_LINE, end + 1
    return _NO_FAULT, end + 1


@kernel
def _index_lines(
    block: Text,
    names: Text,
    name_offsets: Offsets,
    content: bool,
    values_only: bool,
    spans: Spans,
    instance_lines: NDArray[np.int64],
    parameter_lines: NDArray[np.int64],
    parameter_starts: NDArray[np.int64],
) -> tuple[int, int, int, int, int]:
    """Fill the last four arrays, each of which has room for every line of the block.

    Returns the fault, the line and the position where it stopped, and the numbers of instances and parameter lines.
    """
    text = at(block, 0)
    i = line = instances = parameters = 0
    while i < len(block):
        line += 1
        end = _cell_end(text, i)
        if text[end] == NEWLINE:  # the line has no tab
            if _cell_stop(text, i, end) == i:  # it is blank
                i = end + 1
                continue
            if text[i] == _OPEN:
                parameter_lines[parameters] = line
                parameter_starts[parameters] = i
                parameters += 1
                i = end + 1
                continue
            if not values_only:
                return BAD_LINE, line, i, instances, parameters

        if values_only:
            fault, i = _index_values_line(text, i, end, spans, instances)
        else:
            fault, i = _index_named_line(text, i, end, at(names, 0), name_offsets, content, spans, instances)
        if fault != _NO_FAULT:
            return fault, line, i, instances, parameters
        instance_lines[instances] = line
        instances += 1
    return _NO_FAULT, line, i, instances, parameters

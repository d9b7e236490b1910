"""A block of a dump's text, to columns.

A line is one of these, with tabs between the cells:

    id  content  name:count:v,v,...  name:count:v,v,...     an instance; older versions of Paddle wrote no content
    v v ...  v v ...                                        an instance in a dump of values only
    (device,batch,name)v,v,...                              a parameter
"""

import re
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from psgpu.data.text_blocks import BadLine, Text, count_lines
from psgpu.dump import cell_index
from psgpu.dump.cell_index import BadCell, CellIndex, Spans, index_cells
from psgpu.dump.dump_block import CONTENT, ID, PARAMETERS, Column, DumpBlock, Parameter
from psgpu.dump.field_values import BadValue, read_column
from psgpu.dump.shown_text import visible
from psgpu.native.number_text import TAB
from psgpu.native.ragged import Ragged

_FIELD = re.compile(
    rb"""
    (?P<name> [^\t\n]+? ) :
    (?: \d+ : .*                    # count:values
      | \d+ [-+.,\w]*               # the older form, with nothing between the count and the first value
      | \d* :? unsupported\ type
    ) \r?
    """,
    re.VERBOSE,
)
_PARAMETER_HEAD = re.compile(rb"\((?:\d+,)?(?P<batch>\d+),(?P<name>[^)\t\n]+)\):?")  # the device is optional
_LONGEST_PARAMETER_HEAD = 1000
_MOST_FIELDS = 4096
_SAMPLE_BYTES = 1 << 14  # of a block, to tell whether it has the content column


def has_content(text: Text) -> bool | None:
    """Whether the second cell of an instance is its content, and not a field. None if there is no instance.

    A content may look like a field. So the cell is a field only if most lines have the first line's name there.
    """
    lines = text[:_SAMPLE_BYTES].tobytes().split(b"\n")[:-1]
    cells = [line.split(b"\t", 2)[1] for line in lines if b"\t" in line]
    if not cells and TAB in text:  # the first instance ends beyond the sample
        cells = [text.tobytes().split(b"\t", 2)[1].split(b"\n")[0]]
    if not cells:
        return None
    names = [_field_name(cell) for cell in cells]
    is_field = names[0] is not None and names.count(names[0]) > len(names) / 2
    return not is_field


def parse_block(text: Text, content: bool, wanted: Container[str] | None, value_names: Sequence[str] = ()) -> DumpBlock:
    """Parse whole lines, as `read_blocks` gives them, or raise BadLine.

    `content` says whether instances have that column. `wanted` names the fields to read, and may name ID, CONTENT and
    PARAMETERS; None is everything. `value_names` are the fields of a dump of values only.
    """

    def is_wanted(name: str) -> bool:
        return wanted is None or name in wanted

    line_count = count_lines(text)
    if value_names:
        raw_names = [name.encode() for name in value_names]
        index = _index_values(text, line_count, raw_names)
    else:
        raw_names, index = _index_named_fields(text, line_count, content)
    names = [name.decode(errors="backslashreplace") for name in raw_names]

    fields = {
        name: _column(text, name, spans, index.instance_lines)
        for name, spans in zip(names, index.spans[cell_index.FIRST_FIELD_CELL :], strict=True)
        if is_wanted(name)
    }
    parameters = []
    for line, start in zip(index.parameter_lines.tolist(), index.parameter_starts.tolist(), strict=True):
        head = _parameter_head(text, line, start)  # also if it is not wanted: the line may be a damaged instance
        if is_wanted(PARAMETERS):
            parameters.append(_parameter(text, line, head, start + head.end()))
    return DumpBlock(
        lines=index.instance_lines,
        ids=_texts(text, index, cell_index.ID_CELL) if is_wanted(ID) and not value_names else None,
        content=_texts(text, index, cell_index.CONTENT_CELL) if is_wanted(CONTENT) and content else None,
        fields=fields,
        names=names,
        parameters=parameters,
        line_count=line_count,
    )


def _field_name(cell: bytes) -> bytes | None:
    match = _FIELD.fullmatch(cell)
    return match["name"] if match else None


def _rest_of_line(text: Text, start: int) -> bytes:
    return text[start:].tobytes().split(b"\n", 1)[0]


def _index_values(text: Text, line_count: int, names: list[bytes]) -> CellIndex:
    index = index_cells(text, line_count, names, content=False, values_only=True)
    if isinstance(index, BadCell):
        raise BadLine(index.line, f"the line does not have the {len(names)} fields that --names gives")
    return index


def _index_named_fields(text: Text, line_count: int, content: bool) -> tuple[list[bytes], CellIndex]:
    """The names of the block's fields, and its index. Each line with new names starts the scan again."""
    names: list[bytes] = []
    while True:
        index = index_cells(text, line_count, names, content=content, values_only=False)
        if isinstance(index, CellIndex):
            return names, index
        cells = _rest_of_line(text, index.position).split(b"\t")
        new_names = [name for name in dict.fromkeys(map(_field_name, cells)) if name and name not in names]
        if index.fault != cell_index.UNKNOWN_FIELD or not new_names or len(names) + len(new_names) > _MOST_FIELDS:
            raise _bad_cell(index, cells[0])
        names += new_names


def _bad_cell(bad: BadCell, cell: bytes) -> BadLine:
    quoted = cell[:60].decode(errors="replace")
    problem = "comes twice" if bad.fault == cell_index.REPEATED_FIELD else "is not name:count:values"
    looks_like_values = re.fullmatch(r"[-+\d .e]+", quoted)
    hint = " A dump of values only needs --names." if looks_like_values else ""
    return BadLine(bad.line, f"{quoted!r} {problem}.{hint}")


def _texts(text: Text, index: CellIndex, cell: int) -> Ragged:
    instances = len(index.instance_lines)
    starts = index.spans[cell, cell_index.START, :instances].astype(np.int64)
    stops = index.spans[cell, cell_index.STOP, :instances].astype(np.int64)
    return Ragged(text, np.array([0, len(text)])).spans(starts, stops - starts)


def _column(text: Text, name: str, spans: Spans, lines: NDArray[np.int64]) -> Column:
    column = read_column(text, spans, len(lines))
    if not isinstance(column, BadValue):
        return column
    instance, position = column
    token = re.split(rb"[,:\s]", text[position : position + 40].tobytes())[0].decode(errors="replace")
    if token:
        raise BadLine(lines[instance], f'"{visible(name)}" has {token!r}, which is not a number')
    count = spans[cell_index.COUNT, instance]
    raise BadLine(lines[instance], f'"{visible(name)}" has other than the {count} values that it announces')


def _parameter_head(text: Text, line: int, start: int) -> re.Match[bytes]:
    head = _PARAMETER_HEAD.match(text[start : start + _LONGEST_PARAMETER_HEAD].tobytes())
    if not head:
        raise BadLine(line, "the line is neither an instance, which has tabs, nor (device,batch,name) and values")
    return head


def _parameter(text: Text, line: int, head: re.Match[bytes], start: int) -> Parameter:
    """Read the values that begin at `start` as a field of one instance."""
    name = head["name"].decode(errors="backslashreplace")
    values = _rest_of_line(text, start).rstrip()
    count = 1 + values.count(b",") + values.count(b":") if values else 0
    spans = np.array([[start], [start + len(values)], [count]], np.int32)
    return Parameter(name, int(head["batch"]), _column(text, name, spans, np.array([line])).values)

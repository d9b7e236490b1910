"""A dump's blocks to and from Arrow's record batches."""

from collections.abc import Container, Iterable

import numpy as np
import pyarrow as pa

from psgpu.data.arrow_arrays import from_strings, to_array, to_lists, to_numbers, to_strings
from psgpu.data.formats.cells import cell_arrays
from psgpu.dump.dump_block import ABSENT, CONTENT, ID, Column, DumpBlock
from psgpu.native.ragged import Offsets, Ragged

_FIELD_SUFFIX = "_field"  # for a field that has the name of the id's or the content's column
_RENAMED_FIELDS = {name + _FIELD_SUFFIX: name for name in (ID, CONTENT)}


def schema_of(blocks: Iterable[DumpBlock]) -> pa.Schema:
    """The columns that hold all these blocks, as `read_dump` describes them."""
    texts: dict[str, pa.DataType] = {}
    whole: dict[str, bool] = {}  # for each field, whether all values are whole
    lists: set[str] = set()
    for block in blocks:
        if block.ids is not None:
            texts[ID] = pa.string()
        if block.content is not None and len(block.content.data):
            texts[CONTENT] = pa.string()
        for name, column in block.fields.items():
            whole[name] = whole.get(name, True) and column.whole
            if name not in lists and ((column.counts == 0) | (column.counts > 1)).any():
                lists.add(name)

    columns = list(texts.items())
    for name in whole:
        kind = pa.uint64() if whole[name] else pa.float64()
        if name in lists:
            kind = pa.list_(kind)
        columns.append((name + _FIELD_SUFFIX if name in texts else name, kind))
    return pa.schema(columns)


def to_arrow(block: DumpBlock, schema: pa.Schema) -> pa.RecordBatch:
    """What an instance lacks is null."""
    return pa.RecordBatch.from_arrays([_array_of(block, field) for field in schema], schema=schema)


def _array_of(block: DumpBlock, field: pa.Field) -> pa.Array:
    if field.type == pa.string():
        texts = block.ids if field.name == ID else block.content
        if texts is not None:
            return to_strings(texts)
    elif field.name in block.fields:
        return _number_array(block.fields[field.name], field.type)
    elif _RENAMED_FIELDS.get(field.name) in block.fields:
        return _number_array(block.fields[_RENAMED_FIELDS[field.name]], field.type)
    return pa.nulls(len(block.lines), field.type)


def _number_array(column: Column, kind: pa.DataType) -> pa.Array:
    value_kind = kind.value_type if cell_arrays.is_list(kind) else kind
    values = column.exact if value_kind == pa.uint64() else column.values
    if cell_arrays.is_list(kind):
        array = to_lists(Ragged(values, column.offsets))
        places = np.arange(len(column.counts))
    else:
        array = to_array(values)
        places = column.offsets[:-1]
    absent = column.counts == ABSENT
    if absent.any():
        return array.take(pa.array(places, mask=absent))  # a masked place gives null
    return array


def from_arrow(batch: pa.RecordBatch, wanted: Container[str] | None) -> DumpBlock:
    """Each row counts as a line. Apart from the id and the content, only columns of numbers are read."""
    texts = {}
    fields = {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if wanted is not None and name not in wanted:
            continue
        try:
            values, list_offsets = cell_arrays.flattened(array)
        except pa.ArrowNotImplementedError:  # a struct, a map or a list of lists
            continue
        if name in (ID, CONTENT):
            texts[name] = from_strings(cell_arrays.as_text(values))
        elif cell_arrays.is_number(values.type):
            fields[name] = _column_of(array, values, list_offsets)
    return DumpBlock(
        lines=np.arange(1, len(batch) + 1),
        ids=texts.get(ID),
        content=texts.get(CONTENT),
        fields=fields,
        names=[name for name in batch.schema.names if name not in (ID, CONTENT)],
        parameters=[],
        line_count=len(batch),
    )


def _column_of(array: pa.Array, values: pa.Array, list_offsets: Offsets) -> Column:
    """`values` and `list_offsets` are what `cell_arrays.flattened` gives for the array."""
    if len(list_offsets):
        counts = np.where(cell_arrays.validity(array), np.diff(list_offsets), ABSENT)
    else:
        counts = np.where(cell_arrays.validity(array), 1, ABSENT)
        values = values.drop_null()
    floats = to_numbers(values.cast(pa.float64(), safe=False), np.float64)
    whole = not pa.types.is_floating(values.type) and bool(floats.min(initial=0) >= 0)
    exact = to_numbers(values.cast(pa.uint64()), np.uint64) if whole else floats.view(np.uint64)
    return Column(floats, exact, counts, whole)

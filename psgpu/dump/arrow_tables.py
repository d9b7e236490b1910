"""Dumps as Arrow tables, and as the Parquet or CSV files made of them."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from psgpu.checkpoint.copies import appearing
from psgpu.data.arrow_arrays import from_strings, to_array, to_lists, to_numbers, to_strings
from psgpu.data.formats import cells
from psgpu.dump.block_parser import Block, Column
from psgpu.dump.dump_reader import Dump
from psgpu.dump.dump_writer import parquet_sink
from psgpu.errors import InputError
from psgpu.native.ragged import Ragged
from psgpu.system.storage import Location

# What a spreadsheet would run, or turn into a number, a date or a truth value; and its own mark for text.
_NOT_TEXT = (
    r"(?i)^(\s*[-+=@]|[\t\r']|\s*[\d.($][-+\d.,:/e%)\s]*$|\s*(true|false)\s*$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d+$)"
)


def schema_of(blocks: Iterable[Block]) -> pa.Schema:
    texts, kinds = dict[str, pa.DataType](), dict[str, tuple[bool, bool]]()
    for block in blocks:
        texts |= {"ins_id": pa.string()} if block.ids is not None else {}
        texts |= {"content": pa.string()} if block.content is not None and len(block.content.data) else {}
        for name, column in block.fields.items():
            whole, single = kinds.get(name, (True, True))
            kinds[name] = whole and column.whole, single and bool((np.abs(column.counts) == 1).all())
    fields = [pa.field(name, kind) for name, kind in texts.items()]
    for name, (whole, single) in kinds.items():
        kind = pa.uint64() if whole else pa.float64()
        fields.append(pa.field(f"{name}_field" if name in texts else name, kind if single else pa.list_(kind)))
    return pa.schema(fields)


def to_arrow(block: Block, schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for field in schema:
        texts, column = block.ids if field.name == "ins_id" else block.content, block.fields.get(field.name)
        if field.type == pa.string():
            arrays.append(pa.nulls(len(block.lines), field.type) if texts is None else to_strings(texts))
        elif (column := column or block.fields.get(field.name.removesuffix("_field"))) is None:
            arrays.append(pa.nulls(len(block.lines), field.type))
        else:
            values = (
                column.exact if pa.uint64() in (field.type, getattr(field.type, "value_type", None)) else column.values
            )
            listed, absent = cells.is_list(field.type), column.counts < 0
            array = to_lists(Ragged(values, column.offsets)) if listed else to_array(values)
            places = np.arange(len(absent)) if listed else column.offsets[:-1]
            arrays.append(array.take(pa.array(places, mask=absent)) if absent.any() else array)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def from_arrow(batch: pa.RecordBatch, wanted: Collection[str] | None) -> Block:
    texts, fields = {}, {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if wanted is not None and name not in wanted:
            continue
        values, rows = cells.flattened(array)
        if name in ("ins_id", "content"):
            texts[name] = from_strings(cells.as_text(values))
        elif pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_boolean(values.type):
            whole, values = not pa.types.is_floating(values.type), values if len(rows) else values.drop_null()
            floats = to_numbers(values.cast(pa.float64(), safe=False), np.float64)
            whole = whole and floats.min(initial=0) >= 0
            exact = to_numbers(values.cast(pa.uint64()), np.uint64) if whole else floats.view(np.uint64)
            counts = np.where(cells.validity(array), np.diff(rows) if len(rows) else 1, -1)
            fields[name] = Column(floats, exact, counts, bool(whole))
    names = [name for name in batch.schema.names if name not in ("ins_id", "content")]
    return Block(np.arange(1, len(batch) + 1), texts.get("ins_id"), texts.get("content"), fields, names, [], len(batch))


def convert(dump: Dump, output: Location, to: str) -> int:
    """Returns the number of instances. It reads the dump twice: first for the columns' types."""
    schema, count = schema_of(dump.blocks()), 0
    if not len(schema):
        raise InputError(f"{dump.name} has no instances")
    with appearing(output) as path:
        if to == "parquet":
            with parquet_sink(path) as write:
                for block in dump.blocks():
                    write(to_arrow(block, schema))
                    count += len(block.lines)
        else:
            import pyarrow.csv

            with path.create() as file:
                for number, block in enumerate(dump.blocks()):
                    pyarrow.csv.write_csv(
                        _for_spreadsheets(to_arrow(block, schema)),
                        file,
                        pyarrow.csv.WriteOptions(include_header=not number),
                    )
                    count += len(block.lines)
    return count


def _for_spreadsheets(batch: pa.RecordBatch) -> pa.RecordBatch:
    import pyarrow.compute as pc

    def guarded(texts: Any) -> Any:
        return pc.if_else(
            pc.match_substring_regex(texts, _NOT_TEXT), pc.binary_join_element_wise("'", texts, ""), texts
        )

    def cell(array: pa.Array) -> pa.Array:
        if cells.is_list(array.type):
            return pc.binary_join_element_wise("[", pc.binary_join(array.cast(pa.list_(pa.string())), ","), "]", "")
        return guarded(array) if array.type == pa.string() else array

    return pa.RecordBatch.from_arrays(
        [cell(array) for array in batch.columns], guarded(pa.array(batch.schema.names)).to_pylist()
    )

"""A whole dump as one Parquet or CSV file."""

import contextlib
from collections.abc import Callable, Iterator

import pyarrow as pa

from psgpu.checkpoint.copies import atomic_output
from psgpu.data.formats.cells import cell_arrays
from psgpu.dump.arrow_tables import schema_of, to_arrow
from psgpu.dump.dump_reader import Dump
from psgpu.dump.dump_writer import parquet_sink
from psgpu.errors import InputError
from psgpu.system.storage import Location

# The texts that a spreadsheet would not keep as they are.
_NOT_KEPT_AS_TEXT = (
    r"(?i)^("
    r"\s*[-+=@]"  # a formula
    r"|[\t\r']"  # what hides a formula, and the spreadsheet's own mark for text
    r"|\s*[\d.($][-+\d.,:/e%)\s]*$"  # a number, an amount, a time or a date
    r"|\s*(true|false)\s*$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d+$"
    r")"
)


def convert(dump: Dump, output: Location, to: str) -> int:
    """Write the dump as "parquet" or "csv", and return the number of instances.

    It reads the dump twice: first for the columns' types.
    """
    schema = schema_of(dump.blocks())
    if not len(schema):
        raise InputError(f"{dump.name} has no instances")
    sink = parquet_sink if to == "parquet" else _csv_sink
    instances = 0
    with atomic_output(output) as path, sink(path) as write:
        for block in dump.blocks():
            write(to_arrow(block, schema))
            instances += len(block.lines)
    return instances


@contextlib.contextmanager
def _csv_sink(path: Location) -> Iterator[Callable[[pa.RecordBatch], None]]:
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(include_header=True)
    with path.create() as file:

        def write(batch: pa.RecordBatch) -> None:
            names = _marked_as_text(pa.array(batch.schema.names)).to_pylist()
            columns = [_csv_column(array) for array in batch.columns]
            pyarrow.csv.write_csv(pa.RecordBatch.from_arrays(columns, names), file, options)
            options.include_header = False

        yield write


def _csv_column(array: pa.Array) -> pa.Array:
    """A list becomes `[v,v,...]`."""
    import pyarrow.compute as pc

    if cell_arrays.is_list(array.type):
        joined = pc.binary_join(array.cast(pa.list_(pa.string())), ",")
        return pc.binary_join_element_wise("[", joined, "]", "")  # the last argument is the separator
    if array.type == pa.string():
        return _marked_as_text(array)
    return array


def _marked_as_text(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run or convert."""
    import pyarrow.compute as pc

    marked = pc.binary_join_element_wise("'", texts, "")
    return pc.if_else(pc.match_substring_regex(texts, _NOT_KEPT_AS_TEXT), marked, texts)

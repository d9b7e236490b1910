"""A Parquet row group, with its repetitive text columns left as dictionaries.

Arrow drops repeated entries from a stored dictionary but keeps the stored indices, which then point to the wrong texts.
Such dictionaries are rare but allowed. They show in a length other than the one in their page's header, and their
columns are read in the ordinary way.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from psgpu.data.containers import THRIFT_INTEGER, open_parquet, thrift_integer
from psgpu.data.formats.cells.cell_arrays import is_text

_MIN_VALUES_FOR_ENTRY = 6  # with fewer, Arrow is slower to build the dictionary than the cells are to hash
# An index takes about two bytes. If a value takes more than this, the writer has given up on the dictionary partway.
_MAX_BYTES_FOR_INDEX = 3
_BLOCKS_AT_ONCE = 4  # Arrow copies the dictionaries for each read

# A dictionary page's header, in Thrift's compact encoding: the page's type, its size without and with compression,
# perhaps a checksum, and a structure that begins with the number of entries. 0x15 announces an integer.
_INTEGER = rb"\x15" + THRIFT_INTEGER
_HEADER = re.compile(rb"\x15\x04%b%b(?:\x4c|%b\x3c)%b" % (_INTEGER, _INTEGER, _INTEGER, _INTEGER))
_HEADER_BYTES = 32


class _Dictionary(NamedTuple):
    column: int  # its number in the file
    entries: int


def read_row_group(
    file: pa.NativeFile, reader: Any, group: int, names: Sequence[str], block_rows: int, candidates: Collection[str]
) -> Iterator[pa.RecordBatch]:
    """Yield the named columns in batches of a multiple of `block_rows` rows. Any of `candidates` may be a dictionary.

    `reader` is a `pyarrow.parquet.ParquetFile` on the file.
    """
    chosen = _repetitive_texts(file, reader, group, candidates)
    while chosen:
        columns = [dictionary.column for dictionary in chosen.values()]
        keeping = open_parquet(file, "", metadata=reader.metadata, read_dictionary=columns)
        batches = keeping.iter_batches(_BLOCKS_AT_ONCE * block_rows, [group], names, use_threads=False)
        first = next(batches, None)
        if first is None:
            return
        intact = {name: chosen[name] for name in chosen if _entries(first[name]) == chosen[name].entries}
        if len(intact) == len(chosen):
            for batch in itertools.chain([first], batches):
                for name in chosen:
                    pa.DictionaryArray.from_arrays(batch[name].indices, batch[name].dictionary)  # checks the indices
                yield batch
            return
        chosen = intact
    yield from reader.iter_batches(block_rows, [group], names, use_threads=False)


def _entries(column: pa.Array) -> int:
    return len(column.dictionary) if isinstance(column, pa.DictionaryArray) else 0


def _repetitive_texts(file: pa.NativeFile, reader: Any, group: int, names: Collection[str]) -> dict[str, _Dictionary]:
    """Find those of the named columns that are stored as a small dictionary of texts and indices into it."""
    fields = (field for field in reader.schema_arrow if field.name in names)
    texts = {field.name for field in fields if is_text(field.type) or pa.types.is_large_string(field.type)}
    if not texts:
        return {}
    # Damaged metadata of a column makes a read raise, but would abort the process in `row_group.column`.
    next(reader.iter_batches(1, [group], list(texts), use_threads=False), None)
    found = {}
    row_group = reader.metadata.row_group(group)
    for column in range(len(reader.schema)):
        name = reader.schema.column(column).path
        if name not in texts:
            continue
        chunk = row_group.column(column)
        start = chunk.dictionary_page_offset or chunk.data_page_offset  # some writers give only the second
        header = _HEADER.match(file.read_at(_HEADER_BYTES, start))
        if header is None:
            continue
        entries = _not_negative(header[4])
        index_bytes = chunk.total_uncompressed_size - _not_negative(header[1])
        is_repetitive = 0 < entries * _MIN_VALUES_FOR_ENTRY <= chunk.num_values
        if is_repetitive and index_bytes <= _MAX_BYTES_FOR_INDEX * chunk.num_values:
            found[name] = _Dictionary(column, entries)
    return found


def _not_negative(data: bytes) -> int:
    """Decode a signed integer that is not negative. Its lowest bit is the sign."""
    return thrift_integer(data) >> 1

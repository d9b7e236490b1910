"""Opening Parquet and Arrow files."""

import os
import re
from typing import Any

from psgpu.errors import InputError
from psgpu.schema import MAX_SLOTS

THRIFT_INTEGER = rb"([\x80-\xff]{0,4}[\x00-\x7f])"  # a pattern for `thrift_integer`

_ARROW_FILE_MAGIC = b"ARROW1"  # Arrow data without it is in the stream format
# For each column. Without a buffer, Arrow holds a row group's whole columns. Each remote read costs a request.
_LOCAL_BUFFER_BYTES = 1 << 16
_REMOTE_BUFFER_BYTES = 1 << 22
_TRAILER_BYTES = 8  # the footer's length, and the magic
# A footer begins with its version, and then with a list of the schema's nodes. A column of lists has three nodes.
_NODE_COUNT = re.compile(rb"\x15.\x19\xfc" + THRIFT_INTEGER, re.DOTALL)
_NODE_COUNT_BYTES = 16
_MAX_NODES = 3 * MAX_SLOTS + 1


def open_parquet(stream: Any, path: str, **options: Any) -> Any:
    """Return a `pyarrow.parquet.ParquetFile` on the stream. `path` is for the error message."""
    import pyarrow.parquet  # pyarrow is slow to import

    buffer_size = _LOCAL_BUFFER_BYTES if isinstance(stream, pyarrow.NativeFile) else _REMOTE_BUFFER_BYTES
    try:
        return pyarrow.parquet.ParquetFile(
            stream, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True, **options
        )
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise damaged(path, "Parquet", error) from None


def open_arrow(stream: Any) -> Any:
    """Return a reader for Arrow's file format or for its stream format."""
    import pyarrow  # slow to import

    stream.seek(0)
    is_file_format = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    stream.seek(0)
    return pyarrow.ipc.open_file(stream) if is_file_format else pyarrow.ipc.open_stream(stream)


def read_outline(stream: Any, container: str, path: str) -> tuple[list[str], int]:
    """Return the names of a file's columns, and the number of its row groups, which an Arrow file lacks.

    A Parquet file without rows counts as having no columns, so that its own do not matter.
    """
    import pyarrow  # slow to import

    try:
        if container == "arrow":
            return open_arrow(stream).schema.names, 0
        _check_node_count(stream, path)
        reader = open_parquet(stream, path)
        return reader.schema_arrow.names if reader.metadata.num_rows else [], reader.num_row_groups
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise damaged(path, container, error) from None


def damaged(path: str, container: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())  # Thrift's has several lines
    return InputError(f"{path}: the {container.capitalize()} data is truncated or damaged ({cause})")


def too_many_columns(path: str, count: str) -> InputError:
    return InputError(
        f"{path}: it has {count} columns; the limit is {MAX_SLOTS:,}. A vector can be one column of lists."
    )


def thrift_integer(data: bytes) -> int:
    """Decode an unsigned integer. Each byte has seven of its bits, lowest first."""
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data))


def _check_node_count(stream: Any, path: str) -> None:
    """Arrow would first parse the whole footer, which takes memory for each column."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _TRAILER_BYTES))
    footer_bytes = int.from_bytes(stream.read(4), "little")
    stream.seek(max(0, size - _TRAILER_BYTES - footer_bytes))
    match = _NODE_COUNT.match(stream.read(_NODE_COUNT_BYTES))
    if match and thrift_integer(match[1]) > _MAX_NODES:
        raise too_many_columns(path, f"more than {MAX_SLOTS:,}")

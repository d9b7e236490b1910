"""Text files as blocks of whole lines."""

import codecs
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.files import DataFile
from psgpu.data.numbers import NEWLINE, PADDING
from psgpu.errors import InputError
from psgpu.jit import at, kernel, signed

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 2 << 20

Text = NDArray[np.uint8]


class BadLine(Exception):
    """A fault at a line counted from the start of its block, whose place in the file is not yet known."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line

    def at(self, file: DataFile, lines_before: int) -> InputError:
        return InputError(f"{file.path}:{lines_before + self.line}: {self}")


def read_blocks(file: DataFile, start: int, stop: int, block_bytes: int = BLOCK_BYTES) -> Iterator[Text]:
    """The lines that begin in a byte range, or all lines of a compressed file.

    A block ends in a newline, and PADDING bytes after it may be read.
    """
    try:
        with _open(file) as stream:
            if file.compression:
                yield from _inflated_blocks(stream, block_bytes)
            else:
                if os.fstat(stream.fileno()).st_size != file.size:
                    raise InputError(f"{file.path}: its size changed after the job started")
                yield _range(stream, start, stop)
    except OSError as error:
        reason = error.strerror or f"the {file.compression} data is truncated or damaged ({error})"
        raise InputError(f"{file.path}: {reason}") from None


def _open(file: DataFile) -> Any:
    if not file.compression:
        return open(file.path, "rb")
    import pyarrow

    return pyarrow.input_stream(file.path, compression=file.compression)


def _too_long(line: int) -> BadLine:
    return BadLine(line, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB, the limit. Is this a text file?")


def _range(stream: Any, start: int, stop: int) -> Text:
    if start:
        stream.seek(start - 1)
        stream.readline(stop - start + 1)
    buffer = np.empty(stop - stream.tell() + (1 << 16), np.uint8)
    size = stream.readinto(buffer[: stop - stream.tell()])
    if size and buffer[size - 1] != NEWLINE:
        rest = stream.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            raise _too_long(count_lines(buffer[:size]) + 1)
        if size + len(rest) + 1 + PADDING > len(buffer):
            buffer = np.resize(buffer, size + len(rest) + 1 + PADDING)
        buffer[size : size + len(rest)] = np.frombuffer(rest, np.uint8)
        size += len(rest)
    return _finish(buffer, size, first=not start)


def _inflated_blocks(stream: Any, block_bytes: int) -> Iterator[Text]:
    rest, first = np.empty(0, np.uint8), True
    while True:
        buffer = np.empty(len(rest) + block_bytes + 1 + PADDING, np.uint8)
        buffer[: len(rest)] = rest
        size = len(rest) + stream.readinto(buffer.data[len(rest) : len(rest) + block_bytes])
        if size == len(rest):
            yield _finish(buffer, size, first)
            return
        end = _after_last_line(buffer[:size])
        rest = buffer[end:size]
        if end:
            yield _finish(buffer, end, first)
            first = False
        elif size > MAX_LINE_BYTES:
            raise _too_long(1)


def _finish(buffer: Text, size: int, first: bool) -> Text:
    if size and buffer[size - 1] != NEWLINE:
        buffer[size] = NEWLINE
        size += 1
    text = buffer[:size]
    if first and text[:2].tobytes() in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise BadLine(1, "the file is UTF-16; save it as UTF-8")
    return text[3:] if first and text[:3].tobytes() == codecs.BOM_UTF8 else text


@kernel
def _after_last_line(text: Text) -> int:
    end = len(text)
    while end and text[end - 1] != NEWLINE:
        end -= 1
    return end


@kernel
def count_lines(text: Text) -> int:
    total = 0
    for start in range(0, len(text), 1 << 16):
        part, count = at(text, start), np.int32(0)  # a narrow counter keeps more bytes in each vector
        for i in range(min(1 << 16, len(text) - start)):
            count = np.int32(count + (part[i] == NEWLINE))
        total += signed(count)
    return total

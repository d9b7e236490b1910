"""Text files as blocks of whole lines."""

import codecs
import contextlib
import io
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.file_watch import resized
from psgpu.data.paths import HEAD_BYTES, DataFile, encoding_of
from psgpu.errors import InputError
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import NEWLINE, PADDING
from psgpu.native.separators import count_newlines
from psgpu.system.shell import piped

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 2 << 20
_TAIL_BYTES = 1 + PADDING  # after a block's text: a newline, should it lack one, and the padding
_SPARE_BYTES = 1 << 16  # after a byte range, so that the rest of its last line seldom needs a larger buffer
_CACHE_LINE_BYTES = 64
_MAX_CHARACTER_BYTES = 4  # in UTF-8
_CHECKED_BYTES = 64  # of a file's first line, where a zero byte means binary data or UTF-16
NOT_TEXT = (
    "this is not text in its encoding, which is UTF-8 unless --encoding gives another. "
    "What is read is Parquet, Arrow, and text that is plain or compressed with gzip or zstd."
)

Text = NDArray[np.uint8]


class BadLine(Exception):
    """A fault in a line. Lines count from 1 within their block, as the block's place in the file is not yet known."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return BadLine, (self.line, str(self))

    def at(self, file: DataFile, lines_before: int) -> InputError:
        """Return the error for the user, given the number of lines in the file before the block."""
        return InputError(f"{file.path}:{lines_before + self.line}: {self}")


class NotText(BadLine):
    """The data has a zero byte."""


def _new_buffer(size: int) -> Text:
    return np.empty(size, np.uint8)


def read_blocks(
    file: DataFile,
    start: int,
    stop: int | None,
    block_bytes: int = BLOCK_BYTES,
    get_buffer: Callable[[int], Text] = _new_buffer,
) -> Generator[Text, None, None]:
    """Yield the lines that begin in a byte range as one block, or without `stop` all lines in several.

    A whole file is decompressed and converted to UTF-8 as needed. Its last block is what follows its last newline.
    A block is empty or ends in a newline, and PADDING bytes after it may be read.
    A caller that is done with each block before it asks for the next may let `get_buffer` return the same memory again.
    """
    try:
        with file.open() as stream:
            if (size := stream.seek(0, os.SEEK_END)) != file.size:
                raise resized(file, size)
            stream.seek(0)
            if stop is not None:
                yield _read_range(stream, start, min(stop, file.size), get_buffer)
                return
            with _as_utf8(stream, file) as text:
                yield from _read_stream(text, block_bytes, get_buffer)
    except OSError as error:
        raise InputError(f"{file.path}: {_explain(error, file)}") from None
    except UnicodeError as error:
        raise InputError(f"{file.path}: not valid text in its encoding ({error}). Give the right --encoding.") from None


def head_lines(file: DataFile, count: int, most_bytes: int) -> bytes:
    """Return the file's first `count` lines, or those that begin within about `most_bytes`."""
    parts: list[bytes] = []
    lines = size = 0
    try:
        with contextlib.closing(read_blocks(file, 0, None, HEAD_BYTES)) as blocks:
            for block in blocks:
                parts.append(block[: after_lines(block, count - lines)].tobytes())
                lines += count_lines(block)
                size += len(block)
                if lines >= count or size >= most_bytes:
                    break
    except BadLine as bad:
        raise bad.at(file, lines) from None
    return b"".join(parts)


def _explain(error: OSError, file: DataFile) -> str:
    if error.strerror:  # from the operating system, not from the decompressor
        return error.strerror
    if file.compression:
        return f"the {file.compression} data is truncated or damaged ({error})"
    return str(error)


@contextlib.contextmanager
def _as_utf8(stream: Any, file: DataFile) -> Iterator[Any]:
    """Decompress the stream, and pass it through the file's command or decode it. The result has `readinto`."""
    if file.compression:
        import pyarrow  # slow to import

        stream = io.BufferedReader(pyarrow.CompressedInputStream(stream, file.compression), HEAD_BYTES)
    if file.command:
        with piped(stream, file.command, file.path, file.command_timeout) as output:
            yield output
        return
    encoding = file.encoding or encoding_of(stream.peek(HEAD_BYTES))
    yield _Utf8Stream(io.TextIOWrapper(stream, encoding)) if encoding else stream


class _Utf8Stream:
    """Decoded text as UTF-8 bytes."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text

    def readinto(self, buffer: memoryview) -> int:
        data = self._text.read(len(buffer) // _MAX_CHARACTER_BYTES).encode()
        buffer[: len(data)] = data
        return len(data)


def _too_long(line: int) -> BadLine:
    return BadLine(line, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB, the limit. Is this a text file?")


def _read_range(stream: Any, start: int, stop: int, get_buffer: Callable[[int], Text]) -> Text:
    if start:
        # A line that began earlier belongs to an earlier range. If none did, this reads only the newline at start - 1.
        stream.seek(start - 1)
        stream.readline(stop - start + 1)
    remaining = stop - stream.tell()
    buffer = get_buffer(remaining + _SPARE_BYTES)
    # The system copies from its cache a third faster if source and target lie alike within their cache lines.
    buffer = buffer[(stream.tell() - buffer.ctypes.data) % _CACHE_LINE_BYTES :]
    size = stream.readinto(buffer[:remaining])
    if size and buffer[size - 1] != NEWLINE:
        rest_of_line = stream.readline(MAX_LINE_BYTES)
        if len(rest_of_line) == MAX_LINE_BYTES:
            raise _too_long(count_lines(buffer[:size]) + 1)
        end = size + len(rest_of_line)
        if end + _TAIL_BYTES > len(buffer):
            buffer = np.resize(buffer, end + _TAIL_BYTES)
        buffer[size:end] = np.frombuffer(rest_of_line, np.uint8)
        size = end
    return _as_block(buffer, size, begins_file=start == 0)


def _read_stream(stream: Any, block_bytes: int, get_buffer: Callable[[int], Text]) -> Iterator[Text]:
    unfinished = np.empty(0, np.uint8)  # the start of a line whose end has not been read
    begins_file = True
    while True:
        carried = len(unfinished)
        buffer = get_buffer(carried + block_bytes + _TAIL_BYTES)
        buffer[:carried] = unfinished
        size = carried + stream.readinto(buffer.data[carried : carried + block_bytes])
        if size == carried:
            yield _as_block(buffer, size, begins_file)
            return
        end = _after_last_newline(buffer[:size])
        unfinished = buffer[end:size].copy()
        if end:
            yield _as_block(buffer, end, begins_file)
            begins_file = False
        elif size > MAX_LINE_BYTES:
            raise _too_long(1)
        else:
            block_bytes = max(block_bytes, min(size, BLOCK_BYTES))  # or a long line would be copied over and over


def _as_block(buffer: Text, size: int, begins_file: bool) -> Text:
    """Return the buffer's first `size` bytes, with a final newline and without a byte order mark."""
    if size and buffer[size - 1] != NEWLINE:
        buffer[size] = NEWLINE
        size += 1
    text = buffer[:size]
    if not begins_file:
        return text
    first_line, _, _ = text[:_CHECKED_BYTES].tobytes().partition(b"\n")
    if b"\0" in first_line:
        raise NotText(1, NOT_TEXT)
    mark = codecs.BOM_UTF8
    return text[len(mark) :] if text[: len(mark)].tobytes() == mark else text


@kernel
def after_lines(text: Text, lines: int) -> int:
    """Return the position after the first `lines` lines, or the text's length if it has fewer."""
    i = 0
    while lines and i < len(text):
        if text[i] == NEWLINE:
            lines -= 1
        i += 1
    return i


@kernel
def _after_last_newline(text: Text) -> int:
    end = len(text)
    while end and text[end - 1] != NEWLINE:
        end -= 1
    return end


@kernel
def count_lines(text: Text) -> int:
    return count_newlines(at(text, 0), len(text))

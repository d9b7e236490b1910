"""Text files as blocks of whole lines."""

import codecs
import contextlib
import io
import os
import shutil
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.paths import DataFile, encoding_of
from psgpu.errors import InputError
from psgpu.native.jit import at, kernel, signed
from psgpu.native.number_text import NEWLINE, PADDING
from psgpu.system.shell import filtered
from psgpu.system.storage import locate

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 2 << 20

Text = NDArray[np.uint8]


class BadLine(Exception):
    """A fault at a line counted from the start of its block, whose place in the file is not yet known."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return BadLine, (self.line, str(self))

    def at(self, file: DataFile, lines_before: int) -> InputError:
        return InputError(f"{file.path}:{lines_before + self.line}: {self}")


def read_blocks(
    file: DataFile, start: int, stop: int | None, block_bytes: int = BLOCK_BYTES
) -> Generator[Text, None, None]:
    """The lines that begin in a byte range, as one block; or without `stop`, all lines, in UTF-8.

    A block ends in a newline, and PADDING bytes after it may be read.
    """
    try:
        with locate(file.path).open() as stream:
            if stream.seek(0, os.SEEK_END) != file.size:
                raise InputError(f"{file.path}: its size changed after the job started")
            stream.seek(0)
            if stop is not None:
                yield _range(stream, start, min(stop, file.size))
                return
            with _converted(stream, file) as text:
                yield from _streamed_blocks(text, block_bytes)
    except OSError as error:
        reason = error.strerror or (
            f"the {file.compression} data is truncated or damaged ({error})" if file.compression else error
        )
        raise InputError(f"{file.path}: {reason}") from None
    except UnicodeError as error:
        raise InputError(f"{file.path}: not valid text in its encoding ({error}). Give the right --encoding.") from None


@contextlib.contextmanager
def _converted(stream: Any, file: DataFile) -> Iterator[Any]:
    if file.compression:
        import pyarrow

        stream = io.BufferedReader(pyarrow.CompressedInputStream(stream, file.compression), 1 << 16)
    if file.command:

        def feed(process: Any) -> None:
            with process.stdin:
                shutil.copyfileobj(stream, process.stdin)

        with filtered(file.command, file.path, feed) as process, process.stdout:
            yield process.stdout
    elif encoding := file.encoding or encoding_of(stream.peek(1 << 16)):
        yield _Recoded(io.TextIOWrapper(stream, encoding))
    else:
        yield stream


class _Recoded:
    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text

    def readinto(self, buffer: memoryview) -> int:
        data = self._text.read(len(buffer) // 4).encode()
        buffer[: len(data)] = data
        return len(data)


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


def _streamed_blocks(stream: Any, block_bytes: int) -> Iterator[Text]:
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
    if first and not text[:64].all():
        raise BadLine(1, "this is not UTF-8 text. If it is UTF-16 without a mark, give --encoding utf-16-le.")
    return text[3:] if first and text[:3].tobytes() == codecs.BOM_UTF8 else text


def first_text(file: DataFile, size: int) -> bytes:
    """Whole lines from the file's start: about `size` bytes, after any blank ones."""
    text = b""
    try:
        with contextlib.closing(read_blocks(file, 0, None, size)) as blocks:
            for block in blocks:
                text += block.tobytes()
                if 5 * len(text) > size and text.strip():
                    break
    except BadLine as bad:
        raise bad.at(file, text.count(b"\n")) from None
    return text


@kernel
def after_lines(text: Text, lines: int) -> int:
    i = 0
    while lines and i < len(text):
        lines -= text[i] == NEWLINE
        i += 1
    return i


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

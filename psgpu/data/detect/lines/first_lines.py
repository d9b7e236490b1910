"""The start of data that has one sample on each line, across its files."""

import contextlib
import io
from collections.abc import Generator, Sequence

from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import BadLine, NotText, Text, count_lines, read_blocks
from psgpu.errors import InputError

_MOST_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20


class BinaryData(InputError):
    """A file that was to hold lines does not hold text."""


def first_blocks(files: Sequence[DataFile]) -> Generator[Text, None, None]:
    """Yield blocks as `read_blocks` does, file after file, until about 32 MiB are read."""
    size = 0
    for file in files:
        if file.container:
            raise BinaryData(f"{file.path}: this is {file.container} data, not text")
        lines = 0
        try:
            with contextlib.closing(read_blocks(file, 0, None, _BLOCK_BYTES)) as blocks:
                for block in blocks:
                    yield block
                    lines += count_lines(block)
                    size += len(block)
                    if size >= _MOST_BYTES:
                        return
        except NotText as bad:
            raise BinaryData(str(bad.at(file, lines))) from None
        except BadLine as bad:
            raise bad.at(file, lines) from None


def first_lines(files: Sequence[DataFile]) -> Generator[bytes, None, None]:
    """Yield the lines of those blocks that are not blank, without their newlines. Raise if there is none."""
    has_lines = False
    with contextlib.closing(first_blocks(files)) as blocks:
        for block in blocks:
            for line in io.BytesIO(block.tobytes()):
                if not line.isspace():
                    has_lines = True
                    yield line[:-1]
    if not has_lines:
        raise no_samples(files)


def first_line(files: Sequence[DataFile]) -> bytes:
    with contextlib.closing(first_lines(files)) as lines:
        return next(lines)

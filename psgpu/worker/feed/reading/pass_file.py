"""One worker's share of a parsed pass, as a file.

    a line: the format's version, the identity of the input, and the header's length and checksum
    the header, in JSON
    the arrays, each beginning on a cache line

The header has a checksum for each chunk of each array, so that several threads can read and check them. The file is
copied into reused memory and not mapped: a mapped file that is cut short or replaced over NFS would kill the worker.
"""

import json
import math
import os
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.native.pages import Arena
from psgpu.native.ragged import offsets_of
from psgpu.native.threads import Threads
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading, Share

_VERSION = b"psgpu-pass-1"
_LONGEST_FIRST_LINE = 200
_CHUNK_BYTES = 1 << 20  # one stays in the processor's cache between its copy and its checksum
_ALIGNMENT = 64


class DamagedError(Exception):
    """The file is not what was written."""


class _Array(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class _Header(NamedTuple):
    reading: Reading
    arrays: list[_Array]
    checksums: list[str]  # of the chunks, array after array


def write_pass(file: BinaryIO, parsed: ParsedPass, identity: str, threads: Threads) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in parsed.share.arrays().items()}
    contents = [array.reshape(-1).view(np.uint8) for array in arrays.values()]
    chunks = [content[start : start + _CHUNK_BYTES] for content in contents for start in _chunk_starts(len(content))]
    header = _Header(
        reading=parsed.reading,
        arrays=[_Array(name, array.dtype.str, array.shape) for name, array in arrays.items()],
        checksums=threads.map(_checksum, chunks),
    )
    text = json.dumps(msgspec.to_builtins(header)).encode()  # unlike msgspec's own, it takes any text
    file.write(b"%s %s %d %s\n" % (_VERSION, identity.encode(), len(text), _checksum(text).encode()))
    file.write(text)
    for content in contents:
        file.write(content.data)
        file.write(bytes(_padded(len(content)) - len(content)))


def read_pass(file: BinaryIO, identity: str, arena: Arena, threads: Threads) -> ParsedPass | None:
    """Return None if the file is of other input or of another version. Raises DamagedError or OSError."""
    header = _read_header(file, identity)
    if header is None:
        return None
    first_byte = file.tell()
    starts = offsets_of([_padded(array.nbytes) for array in header.arrays]).tolist()
    if os.fstat(file.fileno()).st_size != first_byte + starts[-1]:
        raise DamagedError
    arena.extend(starts[-1])
    content = arena.finish()

    def read_chunk(chunk: slice) -> str:
        os.preadv(file.fileno(), [content[chunk].data], first_byte + chunk.start)
        return _checksum(content[chunk])

    arrays: dict[str, NDArray[Any]] = {}
    chunks = []
    for array, start in zip(header.arrays, starts, strict=False):
        stop = start + array.nbytes
        arrays[array.name] = content[start:stop].view(array.dtype).reshape(array.shape)
        chunks += [slice(start + at, min(start + at + _CHUNK_BYTES, stop)) for at in _chunk_starts(array.nbytes)]
    if threads.map(read_chunk, chunks) != header.checksums:
        raise DamagedError
    return ParsedPass(Share.from_arrays(arrays), header.reading)


def _read_header(file: BinaryIO, identity: str) -> _Header | None:
    words = file.readline(_LONGEST_FIRST_LINE).split()
    if len(words) != 4 or not words[2].isdigit():
        raise DamagedError
    version, stored_identity, length, checksum = words
    if version != _VERSION or stored_identity != identity.encode():
        return None
    text = file.read(min(int(length), os.fstat(file.fileno()).st_size))
    if _checksum(text).encode() != checksum:
        raise DamagedError
    return msgspec.convert(json.loads(text), _Header, str_keys=True)


def _chunk_starts(size: int) -> range:
    return range(0, size, _CHUNK_BYTES)


def _padded(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _checksum(content: Any) -> str:
    digest = xxhash.xxh3_64()
    digest.update(content)  # unlike the one-step functions, this releases the GIL
    return digest.hexdigest()

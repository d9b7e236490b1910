"""A hash of some pieces of a file, which tells most changes without reading all of it. Checkpoints store it."""

from typing import Any

import xxhash

from psgpu.system.storage import Local, Location

LOCAL_PIECES = 15  # after the first
REMOTE_PIECES = 1  # each one costs a request
_PIECE_BYTES = 1 << 16


def pieces_for(path: Location) -> int:
    return LOCAL_PIECES if isinstance(path, Local) else REMOTE_PIECES


def covers(size: int, pieces: int) -> bool:
    """Whether the pieces of a file of that size leave no byte out."""
    return size <= (1 + pieces) * _PIECE_BYTES


def fingerprint(stream: Any, size: int, pieces: int) -> str:
    """Hash the start of the file's first `size` bytes and evenly spaced pieces of them, the last at their end."""
    stream.seek(0)
    digest = xxhash.xxh3_64(stream.read(min(size, _PIECE_BYTES)))
    if size > _PIECE_BYTES:
        for piece in range(1, pieces + 1):
            stream.seek((size - _PIECE_BYTES) * piece // pieces)
            digest.update(stream.read(_PIECE_BYTES))
    return digest.hexdigest()


def read_fingerprint(path: Location, size: int, pieces: int) -> str:
    with path.open() as stream:
        return fingerprint(stream, size, pieces)

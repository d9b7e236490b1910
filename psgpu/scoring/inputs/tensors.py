"""The tensors of the Open Inference Protocol: a header, and the values as little-endian bytes.

A value of type BYTES is its length as a uint32, followed by its bytes.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.errors import InputError
from psgpu.native.jit import Pointer, at, copy, inline, kernel, load, signed
from psgpu.native.ragged import Offsets, Ragged

TEXT = "BYTES"
NUMBER_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
LENGTHS = ".lengths"  # ends the name of the input that says how many of a column's values each row has

MOST_TENSORS = 30_000  # of a request: more than a model with the most slots has, with their lengths

_LONGEST_NAME = 1000
_LARGEST_DIMENSION = 2**31 - 1
TEXT_LENGTH = struct.Struct("<I")
_LENGTH_BYTES = TEXT_LENGTH.size


class Header(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    nan_is_missing: bool = False  # it stands for JSON's null or Python's None, and is otherwise refused

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


class Tensors(NamedTuple):
    """A request's inputs. Nothing has been checked."""

    headers: tuple[Header, ...]
    contents: Sequence[bytes]  # one for each header


def check_tensor_count(count: int) -> None:
    if count > MOST_TENSORS:
        raise InputError(f"the request has more than {MOST_TENSORS:,} inputs or outputs")


def check_header(header: Header) -> None:
    if len(header.name) > _LONGEST_NAME:
        raise InputError(f'the name of input "{header.name[:60]}..." has more than {_LONGEST_NAME:,} characters')
    if header.datatype != TEXT and header.datatype not in NUMBER_TYPES:
        raise InputError(
            f'input "{header.name}" has the datatype "{header.datatype[:60]}". Give {TEXT}, {", ".join(NUMBER_TYPES)}'
        )
    if len(header.shape) > 2 or not all(0 <= size <= _LARGEST_DIMENSION for size in header.shape):
        raise InputError(
            f'input "{header.name}" has shape {list(header.shape[:8])}; a shape is [rows] or [rows, values in each]'
        )


def packed_numbers(header: Header, numbers: Sequence[float]) -> bytes:
    """Raise if one is beyond the range of the header's type."""
    try:
        with np.errstate(over="raise"):
            return np.array(numbers, NUMBER_TYPES[header.datatype]).tobytes()
    except (OverflowError, FloatingPointError):
        raise InputError(f'input "{header.name}" has a number that does not fit {header.datatype}') from None


def packed_texts(texts: Iterable[bytes]) -> bytes:
    return b"".join([TEXT_LENGTH.pack(len(text)) + text for text in texts])


def numbers_in(header: Header, content: bytes) -> NDArray[Any]:
    """Return a flat view of the values, or raise if the header has another number of them."""
    dtype = NUMBER_TYPES[header.datatype]
    needed = header.size * dtype.itemsize
    if len(content) != needed:
        raise InputError(
            f'input "{header.name}" has {len(content)} bytes, and {header.datatype} of shape {list(header.shape)} '
            f"takes {needed}"
        )
    return np.frombuffer(content, dtype)


def texts_in(header: Header, content: bytes) -> Ragged:
    """Like `numbers_in`, for BYTES."""
    texts = np.empty(len(content), np.uint8)
    offsets = np.empty(header.size + 1, np.int64)
    if not _unpack_all(np.frombuffer(content, np.uint8), texts, offsets):
        raise InputError(
            f'input "{header.name}" does not hold the {header.size} texts of its shape {list(header.shape)}, '
            "each after its length as 4 bytes"
        )
    return Ragged(texts[: offsets[-1]], offsets)


@kernel
def _unpack_all(content: NDArray[np.uint8], texts: NDArray[np.uint8], offsets: Offsets) -> bool:
    return unpack_texts(at(content, 0), len(content), len(offsets) - 1, texts, offsets)


@inline
def unpack_texts(content: Pointer, size: int, count: int, texts: NDArray[np.uint8], offsets: Offsets) -> bool:
    """Copy `count` texts out of `size` bytes, into the form of `Ragged`. Return false if those hold anything else."""
    read = 0
    offsets[0] = 0
    for i in range(count):
        if size - read < _LENGTH_BYTES:
            return False
        length = signed(load(at(content, read), np.uint32))
        read += _LENGTH_BYTES
        if size - read < length:
            return False
        copy(at(texts, offsets[i]), at(content, read), length)
        offsets[i + 1] = offsets[i] + length
        read += length
    return read == size

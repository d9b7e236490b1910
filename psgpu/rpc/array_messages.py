"""Protobuf messages whose large `bytes` fields bypass protobuf, which would copy them several times at each end.

The bytes on the wire are an ordinary message, so the other end needs none of this. A message is a series of fields in
any order. Each begins with a *tag*, `number << 3 | wire type`, which is one byte for the numbers up to 15. A `bytes`
field goes on with its length as a varint: seven bits a byte, lowest first, with the top bit set in all but the last.
"""

from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

_VARINT = 0  # the wire type of integers, enums and booleans
_DELIMITED = 2  # and that of bytes, strings and messages
_WIRE_TYPE_BITS = 3
_CONTINUES = 0x80  # the top bit of a varint's byte
_ALIGNMENT = 8  # of an array within its message; Python aligns the message itself
_LEAST_VIEWED_BYTES = 1 << 17  # protobuf copies a smaller message sooner than Python finds its fields
_MOST_FIELDS = 32  # more than any message of arrays has, with its padding
_LONGEST_VARINT = 10
_LONGEST_LENGTH = 4  # bytes of a varint: enough for 256 MiB


class ArrayMessage:
    """A message with some of its `bytes` fields held apart. All fields read as attributes, those as memoryviews."""

    def __init__(self, rest: Message, **arrays: NDArray[Any]) -> None:
        """`rest` has the other fields. The arrays are not copied, unless they have gaps."""
        self._rest = rest
        self._arrays = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in arrays.items()}

    def __getattr__(self, name: str) -> Any:
        if name in self._arrays:
            return self._arrays[name].data
        return getattr(self._rest, name)

    def MergeFrom(self, other: Message) -> None:
        """Set the fields that `other` has, which must be none of the arrays."""
        self._rest.MergeFrom(other)

    def SerializeToString(self) -> bytes:
        pieces: list[bytes | memoryview] = [self._rest.SerializeToString()]
        for name, array in self._arrays.items():
            tag = _bytes_tag(self._rest.DESCRIPTOR.fields_by_name[name].number)
            pieces.append(_aligning_header(tag, len(array), offset=sum(map(len, pieces))))
            pieces.append(array.data)
        return b"".join(pieces)


def serialize(message: Message | ArrayMessage) -> bytes:
    return message.SerializeToString()


def parse(message_type: type[Message], data: bytes) -> Message | ArrayMessage:
    """Like `message_type.FromString`, but the `bytes` fields of a large message are views of `data`."""
    if len(data) < _LEAST_VIEWED_BYTES:
        return message_type.FromString(data)
    return parse_in_place(message_type, data)


def parse_in_place(message_type: type[Message], data: bytes) -> Message | ArrayMessage:
    """Parse a message of any size as `parse` does a large one. Only an array that is not aligned is copied."""
    try:
        fields = _find_fields(data)
    except _Unusual:
        return message_type.FromString(data)
    declared = message_type.DESCRIPTOR.fields
    names = {_bytes_tag(field.number): field.name for field in declared if field.type == field.TYPE_BYTES}
    arrays = {}
    others = []
    for field in fields:
        if field.tag not in names:
            others.append(data[field.start : field.stop])
        elif field.value_start % _ALIGNMENT:
            arrays[names[field.tag]] = np.frombuffer(data[field.value_start : field.stop], np.uint8)
        else:
            arrays[names[field.tag]] = np.frombuffer(data, np.uint8)[field.value_start : field.stop]
    return ArrayMessage(message_type.FromString(b"".join(others)), **arrays)


def _bytes_tag(number: int) -> int:
    tag = number << _WIRE_TYPE_BITS | _DELIMITED
    assert tag < _CONTINUES
    return tag


def _aligning_header(tag: int, length: int, offset: int) -> bytes:
    """What goes before an array whose field begins at `offset`, so that the array is aligned.

    The padding is an earlier value of the same field, as the last one counts.
    """
    header = bytes([tag]) + _varint(length)
    least_padding = 2  # its own tag and length
    zeros = -(offset + least_padding + len(header)) % _ALIGNMENT
    return bytes([tag, zeros]) + bytes(zeros) + header


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= _CONTINUES:
        value, low_bits = divmod(value, _CONTINUES)
        encoded.append(_CONTINUES | low_bits)
    encoded.append(value)
    return bytes(encoded)


class _Unusual(Exception):
    """The message is damaged, or valid in a way that psgpu's are not. Protobuf must decide."""


class _Field(NamedTuple):
    tag: int
    start: int
    value_start: int
    stop: int


def _find_fields(data: bytes) -> list[_Field]:
    fields: list[_Field] = []
    start = 0
    while start < len(data):
        tag = data[start]
        wire_type = tag % (1 << _WIRE_TYPE_BITS)
        if tag >= _CONTINUES or wire_type not in (_VARINT, _DELIMITED) or len(fields) == _MOST_FIELDS:
            raise _Unusual
        if wire_type == _VARINT:
            value_start = start + 1
            _, stop = _read_varint(data, value_start, _LONGEST_VARINT)
        else:
            length, value_start = _read_varint(data, start + 1, _LONGEST_LENGTH)
            stop = value_start + length
        if stop > len(data):
            raise _Unusual
        fields.append(_Field(tag=tag, start=start, value_start=value_start, stop=stop))
        start = stop
    return fields


def _read_varint(data: bytes, start: int, longest: int) -> tuple[int, int]:
    """The value of the varint at `start`, and where it ends."""
    value = 0
    for i, byte in enumerate(data[start : start + longest]):
        value |= (byte % _CONTINUES) << (7 * i)
        if byte < _CONTINUES:
            return value, start + i + 1
    raise _Unusual

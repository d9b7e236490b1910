"""What the kernels for tokens with colons share: finding a token's parts, and putting a line's keys in slot order."""

from typing import NamedTuple

import numpy as np

from psgpu.data.formats.lines.line_parser import ID, MIN_TOKEN_BYTES, Buffers, Integers
from psgpu.data.text_blocks import Text
from psgpu.native.jit import Pointer, at, inline, load, signed
from psgpu.native.number_text import NEWLINE, skip_space, skip_token

_COLON, _COMMENT = b":#"
_QID = int.from_bytes(b"qid:", "little")
_COLUMN, _KEY = range(2)  # the columns of LineKeys.keys


class LineKeys(NamedTuple):
    """What a kernel keeps about the line that it is reading."""

    seen: Integers  # [slots]: the number of tokens of each slot
    keys: Integers  # [keys, column of Buffers.sizes and key], in the line's order
    next_key: Integers  # [columns of Buffers.sizes]: where each one's next key goes in Buffers.keys


def new_line_keys(text: Text, roles: Integers, out: Buffers) -> LineKeys:
    return LineKeys(
        seen=np.empty(len(roles), np.int64),
        keys=np.empty((len(text) // MIN_TOKEN_BYTES + 1, 2), np.int64),
        next_key=np.empty(out.sizes.shape[1], np.int64),
    )


@inline
def ends_tokens(byte: int, has_comments: bool) -> bool:
    """Whether a line has no more tokens, given the byte where the next would begin."""
    return byte == NEWLINE or (has_comments and byte == _COMMENT)


@inline
def next_line(text: Pointer, i: int) -> int:
    while text[i] != NEWLINE:
        i += 1
    return i + 1


@inline
def find_colon(text: Pointer, i: int, token_end: int) -> int:
    """Return the position of the token's first colon from i on, or a position from its end on if there is none."""
    while i < token_end and text[i] != _COLON:
        i += 1
    return i


@inline
def is_qid(text: Pointer, token: int) -> bool:
    """Whether the token is the `qid:` of ranking data. This may look into the padding."""
    return bool(load(at(text, token), np.uint32) == _QID)


@inline
def add_key(line: LineKeys, key_count: int, column: int, key: np.uint64) -> None:
    """Put a key after the `key_count` that the line has so far."""
    line.keys[key_count, _COLUMN] = column
    line.keys[key_count, _KEY] = signed(key)


@inline
def begin_sample(text: Pointer, i: int, has_id: bool, line: LineKeys, out: Buffers, sample: int) -> int:
    """Clear the counts, and keep the id of the line that begins at i. Return where its other tokens begin."""
    seen = at(line.seen, 0)
    for slot in range(len(line.seen)):
        seen[slot] = 0
    sizes = at(out.sizes, sample * out.sizes.shape[1])
    for column in range(out.sizes.shape[1]):
        sizes[column] = 0
    if not has_id:
        return i
    id_end = skip_token(text, i)
    out.text_starts[ID, sample] = i
    out.text_lengths[ID, sample] = id_end - i
    return skip_space(text, id_end)


@inline
def end_sample(line: LineKeys, key_count: int, line_number: int, out: Buffers, sample: int) -> None:
    """Append the line's keys to those of the samples before it, with a stable counting sort by slot."""
    sizes = at(out.sizes, sample * out.sizes.shape[1])
    keys = at(out.keys, 0)
    written = out.key_offsets[sample]
    next_key = at(line.next_key, 0)
    for column in range(len(line.next_key)):
        next_key[column] = written
        written += sizes[column]
    for i in range(key_count):
        column = line.keys[i, _COLUMN]
        keys[next_key[column]] = np.uint64(line.keys[i, _KEY])
        next_key[column] += 1
    out.key_offsets[sample + 1] = written
    out.origin[sample] = line_number

"""XXH64, and the one way in which a column's text value becomes a key. Stored tables depend on it."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, kernel, load
from psgpu.native.ragged import Ragged
from psgpu.schema import plain

_P1, _P2, _P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
_P4, _P5 = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5)
_ZERO, _NINE, _POINT, _MINUS, _PLUS, _COLON, _E = b"09.-+:e"
_TRUTHS = np.frombuffer(b"truefalse", np.uint8)
_TRUE, _FALS, _MIDNIGHT = (int.from_bytes(word, "little") for word in (b"true", b"fals", b"00:00:00"))


def column_seed(name: str) -> int:
    """Case and surrounding space in a column's name do not change its keys."""
    return xxhash.xxh64_intdigest(plain(name).encode())


def hash_texts(texts: Ragged) -> NDArray[np.uint64]:
    """XXH64 with seed 0 of each row."""
    hashes = np.empty(len(texts), np.uint64)
    _hash_texts(texts.data, texts.offsets, hashes)
    return hashes


@kernel
def _hash_texts(data: NDArray[np.uint8], offsets: NDArray[np.int64], hashes: NDArray[np.uint64]) -> None:
    for i in range(len(hashes)):
        hashes[i] = xxh64(at(data, offsets[i]), offsets[i + 1] - offsets[i], np.uint64(0))


@inline
def value_key(text: Pointer, length: int, seed: np.uint64) -> np.uint64:
    """XXH64 of a value under its column's seed, in the one spelling that docs/data.md gives for it."""
    end = length
    while end > 0 and text[end - 1] == _ZERO:
        end -= 1
    if 4 <= length <= 5:
        word = load(text, np.uint32) | 0x20202020
        if word == (_TRUE if length == 4 else _FALS) and text[length - 1] | 0x20 == _E:
            return xxh64(at(_TRUTHS, 4 * (length - 4)), length, seed)
    if length >= 19 and text[4] == _MINUS and text[7] == _MINUS and text[13] == _COLON and text[16] == _COLON:
        if length > 19 and text[19] == _POINT and _MINUS != text[length - 6] != _PLUS:  # no zone follows
            length = 19 if end == 20 else end
        if length == 19 and load(at(text, 11), np.int64) == _MIDNIGHT:
            length = 10
    elif 1 < end < length and text[end - 1] == _POINT:
        first = 1 if text[0] == _MINUS else 0
        whole = end - 1 > first
        for i in range(first, end - 1):
            whole = whole and _ZERO <= text[i] <= _NINE
        if whole:
            length = end - 1
    return xxh64(text, length, seed)


@inline
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@inline
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(state + word * _P2, 31) * _P1


@inline
def xxh64(text: Pointer, length: int, seed: np.uint64) -> np.uint64:
    i, zero = 0, np.uint64(0)
    state = seed + _P5
    if length >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while i + 32 <= length:
            a, b = _round(a, load(at(text, i), np.uint64)), _round(b, load(at(text, i + 8), np.uint64))
            c, d = _round(c, load(at(text, i + 16), np.uint64)), _round(d, load(at(text, i + 24), np.uint64))
            i += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(zero, lane)) * _P1 + _P4
    state += np.uint64(length)
    while i + 8 <= length:
        state = _rotate(state ^ _round(zero, load(at(text, i), np.uint64)), 27) * _P1 + _P4
        i += 8
    if i + 4 <= length:
        state = _rotate(state ^ np.uint64(load(at(text, i), np.uint32)) * _P1, 23) * _P2 + _P3
        i += 4
    while i < length:
        state = _rotate(state ^ np.uint64(text[i]) * _P5, 11) * _P1
        i += 1
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))

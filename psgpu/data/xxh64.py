"""The XXH64 hash for use inside kernels, which cannot call the xxhash package.

The steps, primes and rotations are those of the algorithm's specification. All arithmetic is on uint64 and wraps.
Every constant is cast, because numba makes a float of a sum of a signed and an unsigned integer.
"""

import numpy as np

from psgpu.native.jit import Pointer, at, inline, load
from psgpu.native.vector_code import Vector

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_STRIPE_BYTES = 32  # four lanes of eight


@inline
def _rotate_left(word: np.uint64, bits: int) -> np.uint64:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@inline
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate_left(state + word * _PRIME_2, 31) * _PRIME_1


@inline
def xxh64(text: Pointer, length: int, seed: np.uint64) -> np.uint64:
    """Hash `length` bytes. No byte beyond them is read, so they need no padding."""
    zero = np.uint64(0)
    i = 0
    state = seed + _PRIME_5
    if length >= _STRIPE_BYTES:
        a = seed + _PRIME_1 + _PRIME_2
        b = seed + _PRIME_2
        c = seed
        d = seed - _PRIME_1
        while i + _STRIPE_BYTES <= length:
            a = _round(a, load(at(text, i), np.uint64))
            b = _round(b, load(at(text, i + 8), np.uint64))
            c = _round(c, load(at(text, i + 16), np.uint64))
            d = _round(d, load(at(text, i + 24), np.uint64))
            i += _STRIPE_BYTES
        state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(zero, lane)) * _PRIME_1 + _PRIME_4
    state += np.uint64(length)

    # What is left after the stripes: eight bytes at a time, then four, then one.
    while i + 8 <= length:
        state ^= _round(zero, load(at(text, i), np.uint64))
        state = _rotate_left(state, 27) * _PRIME_1 + _PRIME_4
        i += 8
    if i + 4 <= length:
        state ^= np.uint64(load(at(text, i), np.uint32)) * _PRIME_1
        state = _rotate_left(state, 23) * _PRIME_2 + _PRIME_3
        i += 4
    while i < length:
        state ^= np.uint64(text[i]) * _PRIME_5
        state = _rotate_left(state, 11) * _PRIME_1
        i += 1

    # The final mix lets every bit of the input reach every bit of the hash.
    state = (state ^ (state >> np.uint64(33))) * _PRIME_2
    state = (state ^ (state >> np.uint64(29))) * _PRIME_3
    return state ^ (state >> np.uint64(32))


def xxh64_of_words(words: Vector, seeds: Vector) -> Vector:
    """Generate the code for the same steps on several texts at once. Each is a lane of exactly eight bytes."""

    def rotate_left(word: Vector, bits: int) -> Vector:
        return word << bits | word >> (64 - bits)

    state = seeds + _PRIME_5 + 8
    state ^= rotate_left(words * _PRIME_2, 31) * _PRIME_1
    state = rotate_left(state, 27) * _PRIME_1 + _PRIME_4
    state = (state ^ state >> 33) * _PRIME_2
    state = (state ^ state >> 29) * _PRIME_3
    return state ^ state >> 32

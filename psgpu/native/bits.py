"""A set of numbers, at one bit for each."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, inline, kernel, prefetch, trailing_zeros

Numbers = NDArray[np.int64]
Words = NDArray[np.uint64]

_WORD_BITS = 64
_NUMBERS_AHEAD = 32  # how far ahead their words are prefetched


class Bits:
    """One thread at a time may use it. A negative number is never a member, and adding it does nothing."""

    def __init__(self, words: Words | None = None, first: int = 0) -> None:
        """It is empty, unless it is given `words`, whose first bit stands for the number `first`."""
        self._words = np.zeros(0, np.uint64) if words is None else words
        self._first = first
        self._count = int(np.bitwise_count(self._words).sum())

    @classmethod
    def below(cls, count: int) -> Self:
        """The numbers from 0 to `count - 1`."""
        bits = cls(np.full(count // _WORD_BITS, np.iinfo(np.uint64).max, np.uint64))
        bits.add(np.arange(len(bits), count))
        return bits

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    def copy(self) -> Self:
        return type(self)(self._words.copy(), self._first)

    def reserve(self, stop: int) -> None:
        """Make room for the numbers below `stop`."""
        needed = (stop - self._first) // _WORD_BITS + 1
        if needed > len(self._words):
            larger = np.zeros(needed + needed // 4, np.uint64)
            larger[: len(self._words)] = self._words
            self._words = larger

    def add(self, numbers: Numbers) -> None:
        self.reserve(int(numbers.max(initial=0)) + 1)
        self._count += _assign(self._words, self._first, numbers, True)

    def discard(self, numbers: Numbers) -> None:
        self._count -= _assign(self._words, self._first, numbers, False)

    def has(self, numbers: Numbers) -> NDArray[np.bool_]:
        found = np.empty(len(numbers), np.bool_)
        _has(self._words, self._first, numbers, found)
        return found

    def members(self, start: int, limit: int) -> Numbers:
        """The `limit` lowest members from `start` on, in rising order."""
        found = np.empty(min(limit, self._count), np.int64)
        return found[: _members(self._words, self._first, max(start, self._first), found)]

    def forget_below(self, number: int) -> None:
        """Free the memory for lower numbers. None of them is a member, or will be added."""
        dropped = max(0, number - self._first) // _WORD_BITS
        self._words = self._words[dropped:].copy()
        self._first += dropped * _WORD_BITS

    def follow_removals(self, count: int, removed: NDArray[np.int32]) -> None:
        """Renumber the members, which are rows, as `KeyIndex.remove` did in an index that had `count` rows."""
        self.reserve(count)
        self._count -= _follow_removals(self._words, count, removed)


@inline
def _mask(place: int) -> np.uint64:
    return np.uint64(1) << np.uint64(place % _WORD_BITS)


@inline
def _get(words: Words, place: int) -> bool:
    is_within = 0 <= place < len(words) * _WORD_BITS
    return is_within and at(words, place // _WORD_BITS)[0] & _mask(place) != 0


@inline
def _set(words: Words, place: int, value: bool) -> bool:
    """Returns whether that changed the bit."""
    if place < 0 or _get(words, place) == value:
        return False
    at(words, place // _WORD_BITS)[0] ^= _mask(place)
    return True


@kernel
def _assign(words: Words, first: int, numbers: Numbers, value: bool) -> int:
    """Returns how many bits have changed."""
    changed = 0
    for i in range(len(numbers)):
        if i + _NUMBERS_AHEAD < len(numbers):
            prefetch(at(words, (numbers[i + _NUMBERS_AHEAD] - first) // _WORD_BITS))
        changed += _set(words, numbers[i] - first, value)
    return changed


@kernel
def _has(words: Words, first: int, numbers: Numbers, found: NDArray[np.bool_]) -> None:
    for i in range(len(numbers)):
        found[i] = _get(words, numbers[i] - first)


@kernel
def _members(words: Words, first: int, start: int, found: Numbers) -> int:
    """Fill `found` as far as there are members, and return their number."""
    count = 0
    first_word = (start - first) // _WORD_BITS
    for i in range(first_word, len(words)):
        word = words[i]
        if i == first_word:
            word &= ~(_mask(start - first) - np.uint64(1))  # without the bits below the start
        while word:
            if count == len(found):
                return count
            found[count] = first + i * _WORD_BITS + trailing_zeros(word)
            count += 1
            word &= word - np.uint64(1)  # without its lowest bit
    return count


@kernel
def _follow_removals(words: Words, count: int, removed: NDArray[np.int32]) -> int:
    """Returns how many of the removed rows were members."""
    members = 0
    for i in range(len(removed)):
        if removed[i] >= 0:
            count -= 1
            members += _get(words, removed[i])
            _set(words, removed[i], _get(words, count))
            _set(words, count, False)
    return members

"""Which shard, or which worker, owns a key."""

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, inline, kernel
from psgpu.table.layout import Keys

SPLITMIX_STEP = 0x9E3779B97F4A7C15  # what SplitMix64 adds to its state for each draw
_FIRST_FACTOR = 0xBF58476D1CE4E5B9  # of its finaliser
_SECOND_FACTOR = 0x94D049BB133111EB
_FIRST_INVERSE = pow(_FIRST_FACTOR, -1, 2**64)
_SECOND_INVERSE = pow(_SECOND_FACTOR, -1, 2**64)


@inline
def mix(word: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64. Stored data and the wire protocol depend on it."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(_FIRST_FACTOR)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(_SECOND_FACTOR)
    return word ^ (word >> np.uint64(31))


@inline
def unmix(word: np.uint64) -> np.uint64:
    """The word that `mix` turns into this one."""
    word = _undo_shift(word, np.uint64(31)) * np.uint64(_SECOND_INVERSE)
    word = _undo_shift(word, np.uint64(27)) * np.uint64(_FIRST_INVERSE)
    return _undo_shift(word, np.uint64(30))


@inline
def _undo_shift(word: np.uint64, bits: np.uint64) -> np.uint64:
    """The inverse of `word ^ (word >> bits)`, for more than a third of the 64 bits."""
    return word ^ (word >> bits) ^ (word >> bits >> bits)


def table_seed(seed: int, table: int) -> int:
    """The seed of one table's initial weights. It fits an int64."""
    return (seed + table * SPLITMIX_STEP) % 2**63


def shard_of(keys: Keys, shards: int) -> NDArray[np.int32]:
    """The shard of each key: `mix(key) % shards`."""
    owners = np.empty(len(keys), np.int32)
    _shard_of(keys, np.uint64(shards), owners)
    return owners


def salted_hashes(keys: Keys, salt: int) -> Keys:
    """`mix(mix(key) ^ mix(salt))` for each key, which has nothing to do with its shard. `salt` is a uint64."""
    hashes = np.empty(len(keys), np.uint64)
    _salted_hashes(keys, np.uint64(salt), hashes)
    return hashes


def group_by(owners: NDArray[np.int32], groups: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stable order that sorts by owner, and each owner's count."""
    order = np.empty(len(owners), np.int64)
    sizes = np.bincount(owners, minlength=groups)
    starts = np.cumsum(sizes) - sizes
    _counting_sort(owners, starts, order)
    return order, sizes


@kernel
def _shard_of(keys: Keys, shards: np.uint64, owners: NDArray[np.int32]) -> None:
    for i in range(len(keys)):
        owners[i] = mix(keys[i]) % shards


@kernel
def _salted_hashes(keys: Keys, salt: np.uint64, hashes: Keys) -> None:
    for i in range(len(keys)):
        hashes[i] = mix(mix(keys[i]) ^ mix(salt))


@kernel
def _counting_sort(owners: NDArray[np.int32], starts: NDArray[np.int64], order: NDArray[np.int64]) -> None:
    """`starts` holds each owner's first position in `order`, and is advanced as they fill."""
    for i in range(len(owners)):
        next_position = at(starts, owners[i])
        at(order, next_position[0])[0] = i
        next_position[0] += 1

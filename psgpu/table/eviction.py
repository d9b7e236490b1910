"""Which keys a limit on their number evicts: those of the lowest *rank*.

A rank is a uint64. Its top half orders the keys by score, and its low half is a hash of the key and the table's seed.
So one cut on the ranks decides for all shards, and their number does not matter.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import TableConfig
from psgpu.table import lifecycle
from psgpu.table.layout import Keys
from psgpu.table.sharding import salted_hashes
from psgpu.table.sparse_table import Table

Ranks = NDArray[np.uint64]

_SIGN = np.uint32(1 << 31)
_HALF = np.uint64(32)


class Ranked(NamedTuple):
    ranks: Ranks
    keys: Keys


def ranks_of(config: TableConfig, seed: int, keys: Keys, counts: lifecycle.Counts) -> Ranks:
    bits = (lifecycle.scores(config, counts) + np.float32(0)).view(np.uint32)  # the sum turns -0 into 0
    rising_with_score = np.where(bits & _SIGN, ~bits, bits | _SIGN)
    return (rising_with_score.astype(np.uint64) << _HALF) | (salted_hashes(keys, seed) >> _HALF)


def lowest_ranked(table: Table, config: TableConfig, count: int) -> Ranked:
    """The `count` lowest keys and any that tie with the last, by rising rank. It holds about twice as many at most."""
    parts = []
    held = 0
    highest_needed = np.uint64(np.iinfo(np.uint64).max)
    for keys, counts in table.counts():
        parts.append(_up_to(Ranked(ranks_of(config, table.seed, keys, counts), keys), highest_needed))
        held += len(parts[-1].keys)
        if held > 2 * count:
            parts = [_lowest_of(parts, count)]
            held = len(parts[0].keys)
            highest_needed = parts[0].ranks.max()
    lowest = _lowest_of(parts, count)
    order = np.argsort(lowest.ranks)
    return Ranked(lowest.ranks[order], lowest.keys[order])


def _lowest_of(parts: list[Ranked], count: int) -> Ranked:
    joined = Ranked(np.concatenate([part.ranks for part in parts]), np.concatenate([part.keys for part in parts]))
    if len(joined.keys) <= count:
        return joined
    return _up_to(joined, np.partition(joined.ranks, count - 1)[count - 1])


def _up_to(ranked: Ranked, highest: np.uint64) -> Ranked:
    chosen = np.flatnonzero(ranked.ranks <= highest)
    return Ranked(ranked.ranks[chosen], ranked.keys[chosen])

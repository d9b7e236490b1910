"""The permutation of NumPy's `default_rng(seed).permutation(size)`, several times as fast.

Shuffling a pass is work that no second core can share. NumPy pays a mispredicted branch and a cache miss for each
item. Here one loop draws the numbers without a branch, and another swaps with prefetches.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, kernel, prefetch

Integers = NDArray[np.int32]
Draws = NDArray[np.uint32]

_MOST_DRAWS = 1 << 15  # at a time, so that they stay in the processor's cache
_SWAPS_AHEAD = 32


def permutation(size: int, seed: Sequence[int]) -> Integers:
    """Fisher and Yates's shuffle: from the last item down, each is swapped with a random one up to itself."""
    items = np.arange(size, dtype=np.int32)
    generator = np.random.PCG64(seed)
    last = size - 1
    while last > 0:
        draws = generator.random_raw(min(last, _MOST_DRAWS // 2)).view(np.uint32)  # the low half comes first
        partners = np.empty(len(draws), np.int32)
        count = _choose_partners(draws, last, partners)
        _swap(items, last, partners[:count])
        last -= count
    return items


@kernel
def _choose_partners(draws: Draws, last: int, partners: Integers) -> int:
    """Choose for the items from `last` down, and return for how many the draws were enough.

    A draw is cut to as many bits as the item's position has, and is thrown away if it is still above that.
    """
    mask = 1
    while mask < last:
        mask = 2 * mask + 1
    count = 0
    for i in range(len(draws)):
        position = last - count
        if position == 0:
            break
        if position <= mask >> 1:
            mask >>= 1
        partner = at(draws, i)[0] & mask
        at(partners, count)[0] = partner  # it stays there only if it is counted
        count += partner <= position
    return count


@kernel
def _swap(item_array: Integers, last: int, partner_array: Integers) -> None:
    items = at(item_array, 0)
    partners = at(partner_array, 0)
    for i in range(len(partner_array)):
        prefetch(at(items, partners[min(i + _SWAPS_AHEAD, len(partner_array) - 1)]))
        item = items[last - i]
        items[last - i] = items[partners[i]]
        items[partners[i]] = item

"""Dealing a pass: a seeded permutation makes the global batches, and each worker gets its slice of each.

A sample's *place* is its number in the shuffled pass. Place p lies in batch `p // batch_size`. A pass is dealt one
*window* of batches at a time, so that the copies stay small.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.bags import Bags
from psgpu.embedding.ownership import Ownership
from psgpu.native.jit import at, kernel
from psgpu.native.permutation import permutation
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import Threads
from psgpu.schema import Schema
from psgpu.table.sharding import group_by
from psgpu.worker.feed.reading.parsed import Share

Places = NDArray[np.int32]
Order = NDArray[np.int64]  # [batches, local size]: which of a worker's samples stands where; -1 is padding


class BatchShape(NamedTuple):
    batch_size: int  # over all workers
    local_size: int  # rows in a worker's slice of a batch, with the padding
    schema: Schema


class Batching(NamedTuple):
    """How a pass falls into batches and windows. It is the same on every worker."""

    samples: int  # in the pass
    batch_size: int
    local_size: int
    window_batches: int

    @property
    def batches(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    @property
    def windows(self) -> int:
        return math.ceil(self.batches / self.window_batches)

    def batches_of(self, window: int) -> range:
        return range(window * self.window_batches, min((window + 1) * self.window_batches, self.batches))

    def samples_in(self, batch: int) -> int:
        return min(self.batch_size, self.samples - batch * self.batch_size)


class Dealt(NamedTuple):
    """One worker's slices of a window's batches."""

    samples: Samples  # these and perhaps others, with only the keys that are dumped
    bags: list[Bags]  # their keys' shared numbers, for each table
    order: Order  # into both


def slice_sizes(batch_size: int, workers: int) -> list[int]:
    """Return each worker's samples of a full batch. The first ones take one more if it does not come out even."""
    each, extra = divmod(batch_size, workers)
    return [each + 1] * extra + [each] * (workers - extra)


def slice_start(batch_size: int, group: Group) -> int:
    """Return where this worker's slice begins in a batch."""
    return sum(slice_sizes(batch_size, group.size)[: group.rank])


def shuffled(size: int, seed: Sequence[int] | None) -> Places:
    """Return the place of each sample of a pass, in file order. Without a seed, nothing moves."""
    return np.arange(size, dtype=np.int32) if seed is None else permutation(size, seed)


def own_places(share: Share, all_places: Places) -> list[Places]:
    """Return the places of a worker's samples, in one or more pieces."""
    return [all_places[:0], *(all_places[start : start + length] for start, length in share.spans.tolist())]


class LoneDealer:
    """A lone worker has every sample already, and copies none."""

    def __init__(self, share: Share, all_places: Places, batching: Batching) -> None:
        self._share = share
        self._batching = batching
        self._order = _arrange(all_places, range(batching.batches), batching, Group())

    def deal(self, window: int, group: Group, threads: Threads) -> Dealt:
        batches = self._batching.batches_of(window)
        bags = [table.bags() for table in self._share.tables]
        return Dealt(self._share.samples, bags, self._order[batches.start : batches.stop])


class Dealer:
    """Sends each sample to the worker whose slice holds its place. All workers make the same calls."""

    def __init__(
        self, share: Share, all_places: Places, batching: Batching, ownerships: Sequence[Ownership], group: Group
    ) -> None:
        self._samples = share.samples
        self._batching = batching
        self._ownerships = ownerships
        self._bags = [
            table.bags() if simple else table.bags().with_sizes(len(share.samples))
            for table, simple in zip(share.tables, one_key_each_everywhere(share, group), strict=True)
        ]
        self._places = np.concatenate(own_places(share, all_places))

        worker_at = np.repeat(np.arange(group.size, dtype=np.int32), slice_sizes(batching.batch_size, group.size))
        windows = self._places // batching.batch_size // batching.window_batches
        destinations = windows * np.int32(group.size) + worker_at[self._places % batching.batch_size]
        self._by_destination, sent = group_by(destinations, batching.windows * group.size)
        # Both count samples, as [windows, workers].
        self._sent = sent.reshape(-1, group.size)
        self._received = group.transpose(self._sent.T).T
        self._starts = offsets_of(self._sent.sum(axis=1))

    def deal(self, window: int, group: Group, threads: Threads) -> Dealt:
        chosen = self._by_destination[self._starts[window] : self._starts[window + 1]]
        sent = self._sent[window]
        received = self._received[window]

        def exchange(column: Any) -> Any:
            if not isinstance(column, Ragged):
                if column.ndim == 2 and column.shape[1] == 0:
                    return np.empty((received.sum(), 0), column.dtype)
                return group.exchange_array(column, received, sent)
            offsets = offsets_of(group.exchange_array(column.lengths, received, sent))
            values_received = np.diff(offsets[offsets_of(received)])
            values_sent = np.diff(column.offsets[offsets_of(sent)])
            return Ragged(group.exchange_array(column.data, values_received, values_sent), offsets)

        def exchange_bags(bags: Bags) -> Bags:
            if bags.one_key_each:
                shape = (len(chosen), bags.slots)
                weights = None if bags.weights is None else exchange(bags.weights.reshape(shape)).reshape(-1)
                return bags._replace(numbers=exchange(bags.numbers.reshape(shape)).reshape(-1), weights=weights)
            weights = None if bags.weights is None else exchange(Ragged(bags.weights, bags.offsets)).data
            numbers = exchange(Ragged(bags.numbers, bags.offsets))
            return Bags(numbers.data, exchange(bags.sizes), numbers.offsets, weights)

        samples = Samples(**{name: exchange(column) for name, column in self._samples[chosen].columns().items()})
        bags = []
        for own, ownership in zip(self._bags, self._ownerships, strict=True):
            assert ownership.shared_numbers is not None
            bags.append(exchange_bags(own.renumbered(chosen, ownership.shared_numbers.numpy(), threads)))
        places = exchange(self._places.take(chosen))
        return Dealt(samples, bags, _arrange(places, self._batching.batches_of(window), self._batching, group))


def make_dealer(
    share: Share, all_places: Places, batching: Batching, ownerships: Sequence[Ownership], group: Group
) -> Dealer | LoneDealer:
    if group.size == 1:
        return LoneDealer(share, all_places, batching)
    return Dealer(share, all_places, batching, ownerships, group)


def one_key_each_everywhere(share: Share, group: Group) -> list[bool]:
    """A table's bags can do without sizes only if they can on every worker."""
    by_worker = group.gather_integers([table.one_key_each for table in share.tables])
    return [all(by_table) for by_table in zip(*by_worker, strict=True)]


def _arrange(places: Places, batches: range, batching: Batching, group: Group) -> Order:
    """Lay this worker's samples out in its slices of these batches."""
    first_place = batches.start * batching.batch_size + slice_start(batching.batch_size, group)
    order = np.full((len(batches), batching.local_size), -1, np.int64)
    _fill_order(places, first_place, batching.batch_size, order)
    return order


@kernel
def _fill_order(places: Places, first_place: int, batch_size: int, order: Order) -> None:
    for sample in range(len(places)):
        place = np.uint32(places[sample] - first_place)  # a division is quicker in 32 bits
        batch = place // np.uint32(batch_size)
        at(order, batch * order.shape[1] + place % np.uint32(batch_size))[0] = sample

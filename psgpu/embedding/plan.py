"""One table's plans for the batches of a pass: all that a step needs, apart from the weights."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Routing
from psgpu.embedding.bags import ONE_KEY_EACH, Bags, Floats, Integers, SampleNumbers, renumber
from psgpu.embedding.distinct import ByOwner, Deduplicator, count_samples, group_by_owner, merge_counts
from psgpu.native.ragged import offsets_of
from psgpu.native.threads import Threads


class Exchange(NamedTuple):
    """How a step's rows travel between the workers that use them and the workers that own them."""

    asked: list[int]  # how many rows this worker needs from each owner
    given: list[int]  # how many rows each worker needs from this one
    routing: Routing  # from the given rows, as bags, to this owner's distinct ones


class Plan(NamedTuple):
    routing: Routing  # from this worker's bags to its distinct keys, which are grouped by owner
    targets: Tensor  # the cache rows that any worker uses in this step; -1 where a plan made on the device has none
    counts: Tensor  # their show, click and slot over the global batch
    exchange: Exchange | None  # None with one worker


class BatchSamples(NamedTuple):
    """One worker's slice of a batch. Each array has an item for each sample, padding included."""

    order: SampleNumbers
    shows: Floats
    clicks: Floats


class _Request(NamedTuple):
    """What one batch of this worker needs from the owners."""

    routing: Routing
    keys: ByOwner
    counts: Floats  # [distinct, 3]


class Planner:
    """Plans the batches of one pass on the host, some at a time, for the numba kernels."""

    def __init__(self, slot_numbers: Sequence[int], limit: int, cache_rows: Integers) -> None:
        """`slot_numbers` are what rows record for the table's slots.

        `limit` is that of the pass's `Ownership`, and `cache_rows` says where each owned key's row is.
        """
        self._slot_numbers = np.array(slot_numbers, np.float32)
        self._limit = limit
        self._cache_rows = cache_rows
        self._deduplicators: dict[int, Deduplicator] = {}  # by thread

    def plan(self, bags: Bags, batches: Sequence[BatchSamples], group: Group, threads: Threads) -> list[Plan]:
        """The bags hold shared numbers. Every worker of the group must call it, with as many batches."""
        if group.size == 1:
            return threads.map(lambda batch: self._plan_alone(bags, batch), batches)
        requests = threads.map(lambda batch: self._request(bags, batch, group.size), batches)
        return self._exchange_requests(requests, group, threads)

    def _plan_alone(self, bags: Bags, batch: BatchSamples) -> Plan:
        inverse, offsets = bags.batch(batch.order)
        distinct = self._replace_by_positions(inverse)
        counts = count_samples(len(distinct), inverse, offsets, batch.shows, batch.clicks, self._slot_numbers)
        routing = _route(len(distinct), inverse, offsets, bags.weights_of(batch.order, len(inverse)))
        return self._plan(routing, distinct, counts, exchange=None)

    def _request(self, bags: Bags, batch: BatchSamples, workers: int) -> _Request:
        inverse, offsets = bags.batch(batch.order)
        distinct = self._replace_by_positions(inverse)
        keys = group_by_owner(distinct, inverse, workers)  # the weights will arrive in that order
        counts = count_samples(len(distinct), inverse, offsets, batch.shows, batch.clicks, self._slot_numbers)
        routing = _route(len(distinct), inverse, offsets, bags.weights_of(batch.order, len(inverse)))
        return _Request(routing, keys, counts)

    def _exchange_requests(self, requests: list[_Request], group: Group, threads: Threads) -> list[Plan]:
        """Send the requests of all batches to the owners, and plan each batch from those that this worker receives."""
        # Both count keys, as [workers, batches].
        asked = np.stack([request.keys.sizes for request in requests], axis=1)
        given = group.transpose(asked)
        given_keys = _send_to_owners([request.keys.numbers for request in requests], asked, given, group)
        given_counts = _send_to_owners([request.counts for request in requests], asked, given, group)
        starts = offsets_of(given.reshape(-1))[:-1].reshape(given.shape)
        stops = starts + given

        def plan(batch: int) -> Plan:
            spans = [slice(starts[worker, batch], stops[worker, batch]) for worker in range(group.size)]
            inverse = np.concatenate([given_keys[span] for span in spans])
            distinct = self._replace_by_positions(inverse)
            counts = merge_counts(len(distinct), inverse, np.concatenate([given_counts[span] for span in spans]))
            routing = _route(len(distinct), inverse, ONE_KEY_EACH)
            exchange = Exchange(asked[:, batch].tolist(), given[:, batch].tolist(), routing)
            return self._plan(requests[batch].routing, distinct, counts, exchange)

        return threads.map(plan, range(len(requests)))

    def _replace_by_positions(self, numbers: Integers) -> Integers:
        thread = threading.get_ident()
        if thread not in self._deduplicators:
            self._deduplicators[thread] = Deduplicator(self._limit)
        return self._deduplicators[thread].replace_by_positions(numbers)

    def _plan(self, routing: Routing, owned: Integers, counts: Floats, exchange: Exchange | None) -> Plan:
        renumber(owned, self._cache_rows)
        return Plan(routing, targets=torch.from_numpy(owned), counts=torch.from_numpy(counts), exchange=exchange)


def _route(distinct: int, inverse: Integers, offsets: Integers, weights: Floats | None = None) -> Routing:
    bags = len(offsets) - 1 if len(offsets) else len(inverse)
    factors = None if weights is None else torch.from_numpy(weights)
    return Routing(bags, distinct, torch.from_numpy(inverse), torch.from_numpy(offsets), factors=factors)


def _send_to_owners(
    batches: Sequence[NDArray[Any]], asked: NDArray[np.int64], given: NDArray[np.int64], group: Group
) -> NDArray[Any]:
    """Send an array for each batch, grouped by owner. What is received is grouped by worker, then by batch."""
    stops = np.cumsum(asked, axis=0)
    starts = stops - asked
    pieces = [
        array[starts[owner, batch] : stops[owner, batch]]
        for owner in range(group.size)
        for batch, array in enumerate(batches)
    ]
    return group.exchange_array(np.concatenate(pieces), given.sum(axis=1), asked.sum(axis=1))

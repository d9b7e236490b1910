"""One table's plans for every batch of a pass: all that a step needs, apart from the weights."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Kernels, Routing
from psgpu.embedding.distinct import Deduplicator, Distinct, Floats, Integers
from psgpu.errors import InputError
from psgpu.native.key_index import MAX_KEYS, KeyIndex
from psgpu.native.pages import Growing
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.system.timers import StageTimers
from psgpu.table.sharding import group_by, shard_of

Result = TypeVar("Result")


class Exchange(NamedTuple):
    """How a step's rows travel between the workers that use them and the workers that own them."""

    asked: list[int]  # how many rows this worker needs from each owner
    given: list[int]  # how many rows each worker needs from this one
    routing: Routing  # from the given rows, as bags, to this owner's distinct ones


class Plan(NamedTuple):
    routing: Routing  # from this worker's bags to its distinct keys, which are grouped by owner
    targets: Tensor  # the cache rows that any worker uses in this step
    counts: Tensor  # their show, click and slot over the global batch
    exchange: Exchange | None  # None with one worker


class _Ownership(NamedTuple):
    """Where the rows of a pass are. Each key has one owner among the workers."""

    owned: KeyIndex  # the keys that this worker owns
    owners: Integers  # for each distinct key of this worker's samples, its owner
    owner_rows: Integers  # and its row in that owner's cache


class _Request(NamedTuple):
    """What one batch of this worker needs from the owners. Its distinct rows are grouped by owner."""

    routing: Routing
    sizes: NDArray[np.int64]  # [workers]: the number of rows from each owner
    rows: Integers  # [distinct]: their numbers in the owners' caches
    counts: Floats  # [distinct, 3]


class Planner:
    """Takes a worker's samples of one pass piece by piece, and replaces their keys by row numbers.

    Call `add` for each piece, then `finish`, and `start` before the next pass.
    """

    def __init__(
        self,
        kernels: Kernels,
        slots: Sequence[int],
        slot_numbers: Sequence[int],
        threads: int,
        timers: StageTimers,
    ) -> None:
        """`slots` are the positions of the table's slots in a sample; `slot_numbers` are what rows record for them."""
        self._kernels = kernels
        self._slots = slots
        self._slot_numbers = np.array(slot_numbers, np.float32)
        self._threads = threads
        self._timers = timers
        self._index = KeyIndex()
        # The added samples, as in `Samples`, but with a row number in place of each key.
        self._sizes = Growing(np.uint16, len(slots))
        self._rows = Growing(np.int32)
        self._offsets = Growing(np.int64)
        self._clear_samples()

    def start(self) -> None:
        """Begin a pass. The plans and the index of the last one stay valid."""
        self._index = KeyIndex(expected=len(self._index))
        self._clear_samples()

    def _clear_samples(self) -> None:
        self._sizes.clear()
        self._rows.clear()
        self._offsets.clear()
        self._offsets.extend(1)[0] = 0

    def add(self, piece: Samples) -> None:
        with self._timers.time("build"):
            piece = piece.with_slots(self._slots)
            keys = piece.keys.data
            keys_before = len(self._rows)
            if keys_before + len(keys) > MAX_KEYS:
                raise InputError(
                    f"a worker's share of a pass holds more than {MAX_KEYS:,} keys, the limit. Lower --pass-size."
                )
            self._sizes.extend(len(piece))[:] = piece.sizes
            np.add(piece.keys.offsets[1:], keys_before, out=self._offsets.extend(len(piece)))
            self._index.insert(keys, out=self._rows.extend(len(keys)))
        self._timers.count("keys", len(keys))

    def finish(self, samples: Samples, order: NDArray[np.int64], group: Group) -> tuple[KeyIndex, list[Plan]]:
        """The keys that this worker owns, and a plan for each batch. Every worker of the group must call it.

        `order` [batches, local batch size] numbers each batch's samples, with -1 for padding. `samples` are the added
        ones, of which only the values are used.
        """
        rows = Ragged(self._rows.array, self._offsets.array)
        numbered = Samples(values=samples.values, origin=samples.origin, sizes=self._sizes.array, keys=rows)
        if group.size > 1:
            with self._timers.time("build"):
                ownership = _assign_owners(self._index, group)
            requests = self._make_requests(numbered, order, ownership, group.size)
            return ownership.owned, self._exchange_requests(requests, len(ownership.owned), group)

        def plan(deduplicator: Deduplicator, batch: int) -> Plan:
            distinct = deduplicator.of_samples(numbered, order[batch], self._slot_numbers)
            return _plan(self._route(distinct), distinct, exchange=None)

        return self._index, self._each_batch(plan, batches=len(order), rows=len(self._index))

    def _make_requests(
        self, samples: Samples, order: NDArray[np.int64], ownership: _Ownership, workers: int
    ) -> list[_Request]:
        def request(deduplicator: Deduplicator, batch: int) -> _Request:
            distinct = deduplicator.of_samples(samples, order[batch], self._slot_numbers)
            by_owner, sizes = group_by(ownership.owners.take(distinct.rows), workers)
            # The weights will arrive grouped by owner, so the bags must point into that order.
            new_positions = np.empty(len(by_owner), np.int32)
            new_positions[by_owner] = np.arange(len(by_owner), dtype=np.int32)
            return _Request(
                routing=self._route(distinct._replace(inverse=new_positions.take(distinct.inverse))),
                sizes=sizes,
                rows=ownership.owner_rows.take(distinct.rows.take(by_owner)),
                counts=distinct.counts.take(by_owner, axis=0),
            )

        return self._each_batch(request, batches=len(order), rows=len(self._index))

    def _exchange_requests(self, requests: list[_Request], owned_rows: int, group: Group) -> list[Plan]:
        """Send the requests of all batches to the owners, and plan each batch from those that this worker receives."""
        with self._timers.time("build"):
            # Both count rows, as [workers, batches].
            asked = np.stack([request.sizes for request in requests], axis=1)
            given = group.transpose(asked)
            given_rows = _send_to_owners([request.rows for request in requests], asked, given, group)
            given_counts = _send_to_owners([request.counts for request in requests], asked, given, group)
        starts = offsets_of(given.reshape(-1))[:-1].reshape(given.shape)
        stops = starts + given

        def plan(deduplicator: Deduplicator, batch: int) -> Plan:
            spans = [slice(starts[worker, batch], stops[worker, batch]) for worker in range(group.size)]
            distinct = deduplicator.of_requests(
                rows=np.concatenate([given_rows[span] for span in spans]),
                counts=np.concatenate([given_counts[span] for span in spans]),
            )
            exchange = Exchange(asked[:, batch].tolist(), given[:, batch].tolist(), self._route(distinct))
            return _plan(requests[batch].routing, distinct, exchange)

        return self._each_batch(plan, batches=len(requests), rows=owned_rows)

    def _route(self, distinct: Distinct) -> Routing:
        return self._kernels.route(distinct.bags, len(distinct.rows), distinct.inverse, distinct.offsets)

    def _each_batch(self, make: Callable[[Deduplicator, int], Result], batches: int, rows: int) -> list[Result]:
        """Call `make` for every batch, whose row numbers are below `rows`. Each thread takes consecutive batches."""

        def run(share: Iterable[int]) -> list[Result]:
            with self._timers.time("build"):
                deduplicator = Deduplicator(rows)
                return [make(deduplicator, batch) for batch in share]

        threads = min(self._threads, batches)
        if threads <= 1:  # starting a thread takes longer than planning a small batch
            return run(range(batches))
        shares = [share.tolist() for share in np.array_split(np.arange(batches), threads)]
        with ThreadPoolExecutor(threads, "planner") as pool:
            return [result for results in pool.map(run, shares) for result in results]


def _plan(routing: Routing, owned: Distinct, exchange: Exchange | None) -> Plan:
    return Plan(routing, targets=torch.from_numpy(owned.rows), counts=torch.from_numpy(owned.counts), exchange=exchange)


def _assign_owners(index: KeyIndex, group: Group) -> _Ownership:
    """Send each key to its owner, which numbers the keys that it receives and sends the numbers back."""
    owners = shard_of(index.keys, group.size)
    by_owner, asked = group_by(owners, group.size)
    given = group.transpose(asked)
    owned = KeyIndex(expected=int(given.max()))
    rows = owned.insert(group.exchange_array(index.keys[by_owner], given, asked))
    owner_rows = np.empty(len(index), np.int32)
    owner_rows[by_owner] = group.exchange_array(rows, asked, given)
    return _Ownership(owned, owners, owner_rows)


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

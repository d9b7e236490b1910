"""One table's plans for every batch of a pass: all that a step needs, apart from the weights."""

from collections.abc import Callable, Sequence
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
    asked: list[int]  # rows that this worker needs from each owner
    given: list[int]  # rows that each worker needs from this one
    routing: Routing  # from the given rows, as bags, to this owner's distinct ones


class Plan(NamedTuple):
    routing: Routing  # from this worker's bags to its distinct keys, which are grouped by owner
    targets: Tensor  # the cache rows that any worker uses in this step
    counts: Tensor  # their show, click and slot over the global batch
    exchange: Exchange | None


class Planner:
    """Takes a worker's samples of one pass piece by piece, and replaces their keys by row numbers."""

    def __init__(
        self,
        kernels: Kernels,
        slots: Sequence[int],
        slot_numbers: Sequence[int],
        threads: int,
        stages: StageTimers,
    ) -> None:
        """`slots` are the table's among the samples'."""
        self._kernels, self._slots, self._threads, self._stages = kernels, slots, threads, stages
        self._slot_numbers = np.array(slot_numbers, np.float32)
        self._sizes, self._rows = Growing(np.uint16, len(slots)), Growing(np.int32)
        self._starts, self._index = Growing(np.int64), KeyIndex()
        self.start()

    def start(self) -> None:
        """Begin a pass. The plans and the index of the last one stay valid."""
        self._index = KeyIndex(len(self._index))
        for column in (self._sizes, self._rows, self._starts):
            column.clear()
        self._starts.extend(1)[0] = 0

    def add(self, piece: Samples) -> None:
        with self._stages.time("build"):
            piece = piece.with_slots(self._slots)
            if len(self._rows) + len(piece.keys.data) > MAX_KEYS:
                raise InputError(
                    f"a worker's share of a pass holds more than {MAX_KEYS:,} keys, the limit. Lower --pass-size."
                )
            self._sizes.extend(len(piece))[:] = piece.sizes
            np.add(piece.keys.offsets[1:], len(self._rows), out=self._starts.extend(len(piece)))
            self._index.insert(piece.keys.data, self._rows.extend(len(piece.keys.data)))
        self._stages.count("keys", len(piece.keys.data))

    def finish(self, samples: Samples, order: NDArray[np.int64], group: Group) -> tuple[KeyIndex, list[Plan]]:
        """The keys that this worker owns, and a plan for each row of `order` [batches, local size].

        `samples` are the added ones, of which only the values are used.
        """
        rows = Ragged(self._rows.array, self._starts.array)
        numbered = Samples(samples.values, samples.origin, self._sizes.array, rows)
        if group.size > 1:
            return self._with_exchange(numbered, order, group)

        def plan(work: Deduplicator, batch: int) -> Plan:
            found = work.of_samples(numbered, order[batch], self._slot_numbers)
            return Plan(self._route(found), torch.from_numpy(found.rows), torch.from_numpy(found.counts), None)

        return self._index, self._each_batch(plan, len(order), len(self._index))

    def _with_exchange(self, samples: Samples, order: NDArray[np.int64], group: Group) -> tuple[KeyIndex, list[Plan]]:
        with self._stages.time("build"):
            owned, owners, owner_rows = _assign_owners(self._index, group)

        def ask(work: Deduplicator, batch: int) -> tuple[Routing, NDArray[np.int64], Integers, Floats]:
            found = work.of_samples(samples, order[batch], self._slot_numbers)
            by_owner, sizes = group_by(owners.take(found.rows), group.size)
            places = np.empty(len(by_owner), np.int32)
            places[by_owner] = np.arange(len(by_owner), dtype=np.int32)
            routing = self._route(found._replace(inverse=places.take(found.inverse)))
            return (
                routing,
                sizes,
                owner_rows.take(found.rows.take(by_owner)),
                found.counts.take(by_owner, axis=0),
            )

        routings, sizes, rows, counts = zip(*self._each_batch(ask, len(order), len(self._index)), strict=True)
        with self._stages.time("build"):
            asked = np.stack(sizes, axis=1)  # [workers, batches]
            given = group.transpose(asked)
            given_rows, given_counts = (_send(parts, asked, given, group) for parts in (rows, counts))
        starts = offsets_of(given.reshape(-1))[:-1].reshape(given.shape)

        def answer(work: Deduplicator, batch: int) -> Plan:
            runs = [slice(start, start + size) for start, size in zip(starts[:, batch], given[:, batch], strict=True)]
            found = work.of_requests(
                *(np.concatenate([array[run] for run in runs]) for array in (given_rows, given_counts))
            )
            exchange = Exchange(asked[:, batch].tolist(), given[:, batch].tolist(), self._route(found))
            return Plan(routings[batch], torch.from_numpy(found.rows), torch.from_numpy(found.counts), exchange)

        return owned, self._each_batch(answer, len(order), len(owned))

    def _route(self, found: Distinct) -> Routing:
        bags = len(found.offsets) - 1 if len(found.offsets) else len(found.inverse)
        return self._kernels.route(bags, len(found.rows), found.inverse, found.offsets)

    def _each_batch(self, make: Callable[[Deduplicator, int], Result], batches: int, rows: int) -> list[Result]:
        def run(share: NDArray[np.int64]) -> list[Result]:
            with self._stages.time("build"):
                work = Deduplicator(rows)
                return [make(work, batch) for batch in share.tolist()]

        shares = np.array_split(np.arange(batches), min(self._threads, batches))
        with ThreadPoolExecutor(len(shares), "planner") as pool:
            return [result for results in pool.map(run, shares) for result in results]


def _assign_owners(index: KeyIndex, group: Group) -> tuple[KeyIndex, Integers, Integers]:
    """The keys that this worker owns; and for each of its samples' keys, the owner and the row there."""
    owners = shard_of(index.keys, group.size)
    by_owner, asked = group_by(owners, group.size)
    given = group.transpose(asked)
    owned = KeyIndex(int(given.max()))
    rows = owned.insert(group.exchange_array(index.keys[by_owner], given, asked))
    owner_rows = np.empty(len(index), np.int32)
    owner_rows[by_owner] = group.exchange_array(rows, asked, given)
    return owned, owners, owner_rows


def _send(
    batches: Sequence[NDArray[Any]], asked: NDArray[np.int64], given: NDArray[np.int64], group: Group
) -> NDArray[Any]:
    """Each batch's array is grouped by owner. The result is grouped by worker, then by batch."""
    ends = np.cumsum(asked, axis=0)
    runs = [
        array[ends[owner, i] - asked[owner, i] : ends[owner, i]]
        for owner in range(group.size)
        for i, array in enumerate(batches)
    ]
    return group.exchange_array(np.concatenate(runs), given.sum(axis=1), asked.sum(axis=1))

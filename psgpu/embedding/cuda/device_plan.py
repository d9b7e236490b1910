"""One table's plan for a batch, made on the device.

No shape depends on the batch's keys and the host reads no result, so every batch runs the same operators and a CUDA
graph can replay them. A plan therefore has room for the most distinct rows that a batch could hold, and -1 marks what
is unused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Routing
from psgpu.embedding.cuda.triton_kernels import TritonKernels
from psgpu.embedding.plan import Exchange, Plan
from psgpu.embedding.segments import Segments
from psgpu.system.private_apis import assert_on_device
from psgpu.table.layout import COUNT_COLUMNS

_LAST = 2**31 - 1  # unused occurrences are sorted as this, which is above every number


class DeviceBatch(NamedTuple):
    """One worker's slice of a batch.

    With offsets, the unused numbers are those at the end. Without, -1 may stand anywhere, and is an empty bag.
    """

    numbers: Tensor  # int32 [occurrences], at least one: sample after sample, slot after slot; -1 where unused
    offsets: Tensor  # int32 [bags + 1] into `numbers`; empty if occurrence i is bag i
    shows: Tensor  # float32 [samples], may be strided
    clicks: Tensor  # likewise
    weights: Tensor | None = None  # float32: a factor for each of the numbers


class _Sorted(NamedTuple):
    """Occurrences in an order that keeps equal numbers together and as they came, with the unused ones last."""

    numbers: Tensor
    order: Tensor  # int64: where each stood before
    rows: Tensor  # int32: the distinct row of each, never falling; `distinct` where unused
    distinct: int


class DevicePlanner:
    def __init__(self, kernels: TritonKernels, slot_numbers: Sequence[int]) -> None:
        """`slot_numbers` are what rows record for the table's slots."""
        self._kernels = kernels
        self._slot_numbers = torch.tensor(slot_numbers, dtype=torch.float32, device=kernels.device)

    def plan_alone(self, batch: DeviceBatch) -> Plan:
        """Plan for a lone worker, whose numbers are cache rows."""
        routing, targets = _route(_sort_by_number(batch.numbers), batch.offsets, len(batch.numbers), batch.weights)
        counts = self._merge_counts(self._bag_counts(batch), routing)
        return Plan(routing, targets, counts, exchange=None)

    def plan_shared(self, batch: DeviceBatch, cache_rows: Tensor, capacity: int, group: Group) -> Plan:
        """Plan from shared numbers. Every worker of the group must call it, with the same `capacity`.

        `cache_rows` (int32, not empty) says where each owned key's row is. No worker may ask one owner for more than
        `capacity` distinct keys, and every exchange is padded to that many.
        """
        by_owner = _sort_by_owner(batch.numbers, group.size, capacity)
        routing, asked_numbers = _route(by_owner, batch.offsets, len(batch.numbers), batch.weights)
        asked_positions = asked_numbers // group.size  # it rounds down, so -1 stays
        asked_counts = self._merge_counts(self._bag_counts(batch), routing)

        sizes = [capacity] * group.size
        given_positions, given_counts = _send_to_owners(asked_positions, asked_counts, sizes, group)

        one_key_each = batch.offsets[:0]
        given_routing, positions = _route(_sort_by_number(given_positions), one_key_each, longest=group.size)
        targets = cache_rows.index_select(0, positions.clamp(min=0)).masked_fill_(positions < 0, -1)
        counts = self._merge_counts(given_counts, given_routing)
        return Plan(routing, targets, counts, Exchange(asked=sizes, given=sizes, routing=given_routing))

    def _bag_counts(self, batch: DeviceBatch) -> Tensor:
        """The show, click and slot of each bag, as [bags, 3]."""
        columns = torch.broadcast_tensors(batch.shows[:, None], batch.clicks[:, None], self._slot_numbers)
        return torch.stack(columns, dim=2).view(-1, COUNT_COLUMNS)

    def _merge_counts(self, bag_counts: Tensor, routing: Routing) -> Tensor:
        counts = self._kernels.buffer("counts", routing.distinct, COUNT_COLUMNS)
        self._kernels.merge_counts(bag_counts, routing, counts)
        return counts


def _sort_by_number(numbers: Tensor) -> _Sorted:
    """The distinct rows are the first ones, by rising number."""
    ordered, order = (numbers & _LAST).sort(stable=True)  # of -1, that leaves _LAST
    distinct = len(numbers)
    rows = _count_changes(ordered).masked_fill_(ordered == _LAST, distinct)
    return _Sorted(ordered, order, rows, distinct)


def _sort_by_owner(numbers: Tensor, workers: int, capacity: int) -> _Sorted:
    """Each owner has `capacity` distinct rows, and its keys take the first ones."""
    # The numbers below _LAST, ranked owner after owner. That fits int32, which sorts in half the passes of int64.
    share, larger_shares = divmod(_LAST, workers)
    owners = numbers % workers
    ranks = owners * share + owners.clamp(max=larger_shares) + numbers // workers
    order = ranks.masked_fill_(numbers < 0, _LAST).argsort(stable=True)

    ordered = numbers.index_select(0, order)
    owners = (ordered % workers).masked_fill_(ordered < 0, workers)
    among_all = _count_changes(ordered)
    owner_starts = torch.searchsorted(owners, owners, out_int32=True)
    within_owner = among_all - among_all.index_select(0, owner_starts)
    assert_on_device(within_owner.max() < capacity, "a batch asks an owner for more keys than the capacity")
    return _Sorted(ordered, order, rows=owners * capacity + within_owner, distinct=workers * capacity)


def _count_changes(values: Tensor) -> Tensor:
    """For each position, how often the value has changed up to there."""
    previous = torch.cat([values[:1], values[:-1]])
    return (values != previous).cumsum(0, dtype=torch.int32)


def _route(
    occurrences: _Sorted, offsets: Tensor, longest: int, factors: Tensor | None = None
) -> tuple[Routing, Tensor]:
    """Return the routing, and the number of each distinct row or -1. No number occurs more than `longest` times."""
    numbers, order, rows, distinct = occurrences
    inverse = torch.empty_like(rows).scatter_(0, order, rows.masked_fill(rows == distinct, -1))

    bags = len(numbers)
    terms = order.int()
    if len(offsets):
        bags = len(offsets) - 1
        terms = torch.searchsorted(offsets[1:], terms, right=True, out_int32=True)

    every_row = torch.arange(distinct + 1, dtype=torch.int32, device=rows.device)
    starts = torch.searchsorted(rows, every_row, out_int32=True)
    is_empty = starts[:-1] == starts[1:]
    row_numbers = numbers.index_select(0, starts[:-1].clamp(max=len(numbers) - 1)).masked_fill_(is_empty, -1)
    segments = Segments(terms, rows, starts, longest, None if factors is None else factors.index_select(0, order))
    return Routing(bags, distinct, inverse, offsets, segments, factors), row_numbers


def _send_to_owners(positions: Tensor, counts: Tensor, sizes: list[int], group: Group) -> tuple[Tensor, Tensor]:
    """Return the positions and counts that this owner receives. Both travel in one exchange, the counts as bits."""
    sent = torch.cat([positions[:, None], counts.view(torch.int32)], dim=1)
    received = torch.empty_like(sent)
    group.exchange(received, sent, sizes, sizes)
    return received[:, 0], received[:, 1:].contiguous().view(torch.float32)

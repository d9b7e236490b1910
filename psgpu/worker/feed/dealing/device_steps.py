"""The steps of a pass that lies on the device. Making a step is the same work every time, and needs no host.

The batch's number is in device memory, and so is everything else that differs between batches. Shapes are those of
the largest batch so far. A pass is copied into tensors that outlive it, so that addresses stay the same as well.
Sample 0 in these tensors is padding, which has zeros for values, and no keys.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, length_columns
from psgpu.distributed.collectives import Group
from psgpu.embedding.cuda.device_bags import DeviceBags, offsets_of, take_spans
from psgpu.embedding.cuda.device_plan import DeviceBatch, DevicePlanner
from psgpu.embedding.plan import Plan
from psgpu.models.batch import Batch
from psgpu.worker.feed.dealing.deal import BatchShape, slice_start
from psgpu.worker.feed.dealing.steps import Step

_NO_KEY = -1
_NUMBER_BITS = 31


class DeviceSamples(NamedTuple):
    values: Tensor  # as in `Samples`
    places: Tensor  # int32: of each sample in the shuffled pass
    tables: list[DeviceBags]  # with shared numbers, or for a lone worker with the rows' places in the cache


class _Storage:
    """Tensors and sizes that stay as they are while they are large enough. `version` counts their changes."""

    def __init__(self) -> None:
        self.version = 0

    def holding(self, old: Tensor | None, content: Tensor) -> Tensor:
        """Return a tensor that begins with the content's rows: the old one if they fit."""
        if old is None or len(old) < len(content):
            old = content.new_empty((self.fitting(0, len(content)), *content.shape[1:]))
        old[: len(content)] = content
        return old

    def fitting(self, capacity: int, needed: int) -> int:
        """Return a capacity of at least 1 that is enough, with room to spare if it has to grow."""
        if capacity >= max(1, needed):
            return capacity
        self.version += 1
        return needed + needed // 8 + 1


class _TableSteps:
    """One table's part of the steps."""

    def __init__(self, planner: DevicePlanner, group: Group, storage: _Storage) -> None:
        self._planner = planner
        self._group = group
        self._storage = storage
        self._slots = 0
        self._numbers: Tensor | None = None
        self._weights: Tensor | None = None  # one for each of the numbers, if the table has any
        self._bag_starts: Tensor | None = None  # into the numbers; None if every bag holds exactly one key
        self._most_keys = 0  # in a slice of a batch, unless every bag holds exactly one
        self._cache_rows: Tensor | None = None  # of the keys that this worker owns; None for a lone worker
        self._most_asked = 0  # distinct keys that any worker asks of any owner in a batch

    def load(self, bags: DeviceBags, cache_rows: Tensor, batch_of_sample: Tensor, batches: int) -> None:
        storage = self._storage
        self._slots = bags.slots
        # The numbers begin with a sample's worth of nothing.
        self._numbers = storage.holding(self._numbers, _after_padding(bags.numbers, bags.slots, _NO_KEY))
        if bags.weights is not None:
            self._weights = storage.holding(self._weights, _after_padding(bags.weights, bags.slots, 0))
        if bags.sizes is not None:
            sizes = _after_padding(bags.sizes, 1, 0).view(-1)
            self._bag_starts = storage.holding(self._bag_starts, bags.slots + offsets_of(sizes))
            keys_in_batches = batch_of_sample.new_zeros(batches).index_add_(0, batch_of_sample, bags.keys_in_samples())
            self._most_keys = storage.fitting(self._most_keys, int(keys_in_batches.max()))
        elif self._bag_starts is not None:
            self._bag_starts = None
            storage.version += 1
        if self._group.size > 1:
            self._cache_rows = storage.holding(self._cache_rows, cache_rows)
            everyone = self._group.gather_integers([self._count_most_asked(bags, batch_of_sample)])
            self._most_asked = storage.fitting(self._most_asked, max(count for (count,) in everyone))

    def plan(self, samples: Tensor, shows: Tensor, clicks: Tensor) -> Plan:
        batch = self._batch_of(samples, shows, clicks)
        if self._cache_rows is None:
            return self._planner.plan_alone(batch)
        return self._planner.plan_shared(batch, self._cache_rows, self._most_asked, self._group)

    def _batch_of(self, samples: Tensor, shows: Tensor, clicks: Tensor) -> DeviceBatch:
        assert self._numbers is not None
        if not self._slots:  # the descriptor has a table that the data does not use
            return DeviceBatch(self._numbers.new_full((1,), _NO_KEY), self._numbers.new_zeros(1), shows, clicks)
        bags = (samples[:, None] * self._slots + torch.arange(self._slots, device=samples.device)).view(-1)
        if self._bag_starts is None:
            positions = bags
            offsets = self._numbers.new_empty(0)
        else:
            starts = self._bag_starts.index_select(0, bags)
            wide_offsets = offsets_of(self._bag_starts[1:].index_select(0, bags) - starts)
            positions = take_spans(starts, wide_offsets, self._most_keys)
            offsets = wide_offsets.int()
        weights = None if self._weights is None else self._weights.index_select(0, positions)
        return DeviceBatch(self._numbers.index_select(0, positions), offsets, shows, clicks, weights)

    def _count_most_asked(self, bags: DeviceBags, batch_of_sample: Tensor) -> int:
        batch_of_key = batch_of_sample.repeat_interleave(bags.keys_in_samples(), output_size=len(bags.numbers))
        distinct = torch.unique(batch_of_key << _NUMBER_BITS | bags.numbers)
        batches = distinct >> _NUMBER_BITS
        owners = (distinct - (batches << _NUMBER_BITS)) % self._group.size
        return int(torch.bincount(batches * self._group.size + owners, minlength=1).max())


class DeviceSteps:
    """It is for the stepping thread. All workers make the same calls."""

    def __init__(
        self, shape: BatchShape, planners: Sequence[DevicePlanner], group: Group, device: torch.device
    ) -> None:
        self._shape = shape
        self._slice_start = slice_start(shape.batch_size, group)
        self._storage = _Storage()
        self._tables = [_TableSteps(planner, group, self._storage) for planner in planners]
        self._batches = 0
        self._values: Tensor | None = None
        self._order: Tensor | None = None  # [batches, local size]: which sample stands where
        self._global_samples: Tensor | None = None  # [batches]
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)  # the next batch's number

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Step]:
        return (self.next_step() for _ in range(self._batches))

    @property
    def version(self) -> int:
        """While it stays the same, `next_step` queues the very same work."""
        return self._storage.version

    def load(self, samples: DeviceSamples, cache_rows: Sequence[Tensor], size: int) -> None:
        """Begin a pass of `size` samples, of which these lie in this worker's slices. The host waits for the device."""
        batch_size, local_size, _ = self._shape
        device = self.cursor.device
        self._batches = math.ceil(size / batch_size)
        self.cursor.zero_()
        self._values = self._storage.holding(self._values, _after_padding(samples.values, 1, 0))
        samples_left = size - batch_size * torch.arange(self._batches, device=device)
        self._global_samples = self._storage.holding(self._global_samples, samples_left.clamp(max=batch_size).float())

        places = samples.places.long()
        batch_of_sample = places // batch_size
        positions = batch_of_sample * local_size + places % batch_size - self._slice_start
        order = places.new_zeros(self._batches * local_size)
        order.index_copy_(0, positions, torch.arange(1, len(places) + 1, device=device))
        self._order = self._storage.holding(self._order, order.view(self._batches, local_size))
        for table, bags, rows in zip(self._tables, samples.tables, cache_rows, strict=True):
            table.load(bags, rows, batch_of_sample, self._batches)

    def skip(self, steps: int) -> None:
        """After `load`: leave out the pass's first steps."""
        self.cursor += steps
        self._batches -= steps

    def next_step(self) -> Step:
        assert self._order is not None and self._values is not None and self._global_samples is not None
        samples = self._order.index_select(0, self.cursor)[0]
        global_samples = self._global_samples.index_select(0, self.cursor)[0]
        self.cursor += 1
        values = self._values.index_select(0, samples)
        schema = self._shape.schema
        others, click, weight = (
            values[:, columns].clone(memory_format=torch.contiguous_format)
            for columns in (slice(DENSE, length_columns(schema).stop), LABEL, WEIGHT)
        )
        show = values[:, SHOW]
        real = samples > 0
        return Step(
            global_samples=global_samples,
            batch=Batch.of_values(schema, click=click, show=show, weight=weight, others=others, real=real),
            share=weight / global_samples,
            show=show,
            real=real,
            plans=tuple(table.plan(samples, show, values[:, LABEL]) for table in self._tables),
        )


def _after_padding(rows: Tensor, count: int, value: int) -> Tensor:
    return torch.cat([rows.new_full((count, *rows.shape[1:]), value), rows])

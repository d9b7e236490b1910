"""Dealing on the device. The host uploads the permutation, and never moves a sample unless it dumps.

While the pass before trains, a worker's share goes to its device in the files' order. When the pass begins, the
workers send each other their samples, device to device. That is on the stepping thread, as two threads' NCCL
collectives can deadlock.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.cuda.device_bags import DeviceBags
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.numbering import Numbered
from psgpu.embedding.ownership import Ownership
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing.deal import (
    Batching,
    BatchShape,
    Order,
    Places,
    make_dealer,
    one_key_each_everywhere,
    own_places,
    slice_sizes,
)
from psgpu.worker.feed.dealing.device_steps import DeviceSamples, DeviceSteps
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.reading.parsed import Share


class DeviceDealing:
    """A whole pass is one window."""

    def __init__(
        self,
        *,
        shape: BatchShape,
        embeddings: Embeddings,
        device: Device,
        groups: Groups,
        preparing_threads: Threads,
        timers: StageTimers,
    ) -> None:
        self._shape = shape
        self._device = device
        self._groups = groups
        self._threads = preparing_threads
        self._timers = timers
        self._steps = DeviceSteps(shape, embeddings.device_planners(), groups.workers, device.torch)

    def prepare(
        self,
        share: Share,
        places: Places,
        ownerships: Sequence[Ownership],
        cache_rows: Sequence[Tensor],
        *,
        with_samples: bool,
        first_step: int = 0,
    ) -> Iterator[Window]:
        with self._timers.time("deal"):
            uploaded = self._device.hand_over((self._upload(share, places, ownerships, cache_rows), cache_rows))
            return self._only_window(
                uploaded, len(places), first_step, *self._deal_on_host(share, places, with_samples)
            )

    def close(self) -> None:
        """It has no threads of its own."""

    def _upload(
        self, share: Share, places: Places, ownerships: Sequence[Ownership], cache_rows: Sequence[Tensor]
    ) -> DeviceSamples:
        one_key_each = one_key_each_everywhere(share, self._groups.feed)
        tables = []
        for table, everywhere, ownership, rows in zip(share.tables, one_key_each, ownerships, cache_rows, strict=True):
            new_numbers = rows if ownership.shared_numbers is None else ownership.shared_numbers
            slots = table.sizes.shape[1]
            sizes = None if everywhere and slots else self._upload_sizes(table, len(share.samples))
            weights = None if table.weights is None else self._device.upload(table.weights, self._threads)
            tables.append(DeviceBags(new_numbers.index_select(0, table.numbers), sizes, slots, weights))
        return DeviceSamples(
            values=self._device.upload(share.samples.values, self._threads),
            places=self._device.upload_joined(own_places(share, places), self._threads),
            tables=tables,
        )

    def _upload_sizes(self, table: Numbered, samples: int) -> Tensor:
        if table.one_key_each:
            return torch.ones((samples, table.sizes.shape[1]), dtype=torch.int32, device=self._device.torch)
        signed = self._device.upload(table.sizes.view(np.int16), self._threads)  # torch can do little with uint16
        return signed.int() & 0xFFFF

    def _deal_on_host(self, share: Share, places: Places, with_samples: bool) -> tuple[Samples, Order]:
        batches = math.ceil(len(places) / self._shape.batch_size)
        if not with_samples:
            return share.samples[:0], np.empty((batches, 0), np.int64)
        batching = Batching(len(places), self._shape.batch_size, self._shape.local_size, window_batches=batches)
        dealer = make_dealer(share._replace(tables=[]), places, batching, [], self._groups.feed)
        dealt = dealer.deal(0, self._groups.feed, self._threads)
        return dealt.samples, dealt.order

    def _only_window(
        self,
        uploaded: Callable[[], tuple[DeviceSamples, Sequence[Tensor]]],
        size: int,
        first_step: int,
        samples: Samples,
        order: Order,
    ) -> Iterator[Window]:
        with self._timers.time("deal"):
            self._load(*uploaded(), size)
        del uploaded  # the steps have a copy
        if first_step:
            self._steps.skip(first_step)
        yield Window(first_step=first_step, steps=self._steps, samples=samples, order=order[first_step:])

    def _load(self, samples: DeviceSamples, cache_rows: Sequence[Tensor], size: int) -> None:
        if self._groups.workers.size > 1:
            samples = _send_to_their_workers(samples, self._shape.batch_size, self._groups.workers)
        self._steps.load(samples, cache_rows, size)


def _send_to_their_workers(samples: DeviceSamples, batch_size: int, group: Group) -> DeviceSamples:
    """Send each sample to the worker whose slice of a batch holds its place, and return those that arrive here."""
    position_in_batch = samples.places % batch_size
    destinations = torch.zeros_like(samples.places, dtype=torch.int64)
    for later_slice in itertools.accumulate(slice_sizes(batch_size, group.size)[:-1]):
        destinations += position_in_batch >= later_slice
    order = destinations.argsort(stable=True)

    def exchanger(rows_of_samples: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that exchanges a sorted tensor in which each sample has that many rows."""
        sent = rows_of_samples.new_zeros(group.size).index_add_(0, destinations, rows_of_samples).tolist()
        received = group.transpose(np.array(sent, np.int64)).tolist()

        def exchange(rows: Tensor) -> Tensor:
            arrived = rows.new_empty((sum(received), *rows.shape[1:]))
            group.exchange(arrived, rows, received, sent)
            return arrived

        return exchange

    exchange_samples = exchanger(torch.ones_like(destinations))
    tables = []
    for bags in samples.tables:
        moved = bags.reordered(order).with_keys_moved(exchanger(bags.keys_in_samples()))
        tables.append(moved if moved.sizes is None else moved._replace(sizes=exchange_samples(moved.sizes)))
    return DeviceSamples(
        values=exchange_samples(samples.values.index_select(0, order)),
        places=exchange_samples(samples.places.index_select(0, order)),
        tables=tables,
    )

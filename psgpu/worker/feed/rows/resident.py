"""The rows on the device, and which of them the servers lack."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache
from psgpu.embedding.bags import Integers
from psgpu.table.layout import Layout
from psgpu.worker.feed.rows.admission import Arrival
from psgpu.worker.feed.rows.write_back import Outgoing, WriteBack

# For each row, in how many passes it has been trained since the servers last got it.
PassCounts = NDArray[np.uint8]
_NONE, _ONE, _SEVERAL = range(3)


class ResidentRows:
    """It is for the stepping thread. Every list has an item for each table, and rows are named by their places."""

    def __init__(self, layouts: Sequence[Layout], device: Device, write_back: WriteBack) -> None:
        self._layouts = layouts
        self._device = device
        self._write_back = write_back
        self.caches = [self._empty_cache(layout, 0) for layout in layouts]  # each may have room beyond its rows
        self._unwritten: list[PassCounts] = [np.zeros(0, np.uint8) for _ in layouts]  # for each row in use
        self._rows_at_once = [1 for _ in layouts]  # in a write: the largest pass's, for whose copy the device has room

    def begin_pass(self, arrivals: Sequence[Arrival], trains: bool) -> None:
        """Put a pass's rows on the device, and start writing back those that have to go."""
        self._write([self._evicted(table, arrival) for table, arrival in enumerate(arrivals)])
        for table, arrival in enumerate(arrivals):
            (pulled,) = self._device.upload([arrival.pulled])
            if arrival.kept is None:
                self._append(table, pulled, arrival.capacity)
            else:
                self._replace(table, pulled, arrival.kept)
            if trains:
                self._count_pass(table, arrival.rows)
            self._rows_at_once[table] = max(self._rows_at_once[table], len(arrival.rows))

    def write_back(self) -> None:
        """Start sending the servers all rows that they lack. The rows stay here too."""
        self._write(self._unwritten)
        for unwritten in self._unwritten:
            unwritten[:] = _NONE

    def _evicted(self, table: int, arrival: Arrival) -> PassCounts:
        """Return the table's unwritten passes, with none for the rows that stay."""
        if arrival.kept is None:
            return np.zeros(0, np.uint8)
        unwritten = self._unwritten[table].copy()
        unwritten.put(arrival.kept, _NONE)
        return unwritten

    def _append(self, table: int, pulled: Cache, capacity: int) -> None:
        cache = self.caches[table]
        used = len(self._unwritten[table])
        size = used + len(pulled.keys)
        if size > len(cache.keys):
            larger = self._empty_cache(self._layouts[table], capacity)
            larger.keys[:used] = cache.keys[:used]
            larger.rows[:used] = cache.rows[:used]
            cache = larger
        cache.keys[used:size] = pulled.keys
        cache.rows[used:size] = pulled.rows
        self.caches[table] = cache
        self._unwritten[table] = np.concatenate([self._unwritten[table], np.zeros(size - used, np.uint8)])

    def _replace(self, table: int, pulled: Cache, kept: Integers) -> None:
        torch.index_select(self.caches[table].rows, 0, self._on_device(kept), out=pulled.rows[: len(kept)])
        unwritten = np.zeros(len(pulled.keys), np.uint8)
        unwritten[: len(kept)] = self._unwritten[table].take(kept)
        self.caches[table] = pulled
        self._unwritten[table] = unwritten
        scored = _rows_with(unwritten, _SEVERAL)
        self._write_back.renumber(table, old_rows=kept.take(scored), new_rows=scored)

    def _count_pass(self, table: int, rows: Integers) -> None:
        """Note that these rows are about to be trained."""
        cache = self.caches[table]
        unwritten = self._unwritten[table]
        in_pass = np.zeros(len(unwritten), bool)
        in_pass.put(rows, True)
        before = unwritten * in_pass
        unwritten += in_pass & (unwritten < _SEVERAL)

        again = np.flatnonzero(before != _NONE).astype(np.int32)
        if len(again):
            first_time = _rows_with(before, _ONE)
            show_and_click = cache.rows[:, : 2 * self._layouts[table].count_words]
            counts = show_and_click.index_select(0, self._on_device(again))
            keys = cache.keys.index_select(0, self._on_device(first_time))
            self._write_back.count_pass(table, again, first_time, self._device.fetch([counts, keys]))

    def _write(self, unwritten: Sequence[PassCounts]) -> None:
        sizes = [np.count_nonzero(passes) for passes in unwritten]
        writes = max(math.ceil(size / most) for size, most in zip(sizes, self._rows_at_once, strict=True))
        if not writes:
            return
        scored = [np.array_split(_rows_with(passes, _SEVERAL), writes) for passes in unwritten]
        others = [np.array_split(_rows_with(passes, _ONE), writes) for passes in unwritten]
        tables = range(len(unwritten))
        for write in range(writes):
            self._write_back.write(
                [self._outgoing(table, scored[table][write], others[table][write]) for table in tables]
            )

    def _outgoing(self, table: int, scored: Integers, others: Integers) -> Outgoing:
        """The write-back gets a copy, so that training can go on meanwhile."""
        places = self._on_device(np.concatenate([scored, others]))
        copy = self._empty_cache(self._layouts[table], len(places))
        torch.index_select(self.caches[table].keys, 0, places, out=copy.keys)
        torch.index_select(self.caches[table].rows, 0, places, out=copy.rows)
        return Outgoing(self._device.fetch(copy), scored)

    def _empty_cache(self, layout: Layout, size: int) -> Cache:
        keys = torch.empty(size, dtype=torch.int64, device=self._device.torch)
        return Cache(keys, self._device.empty_rows(size, layout.words))

    def _on_device(self, rows: Integers) -> Tensor:
        uploaded: Tensor = next(self._device.upload([self._device.stage(torch.from_numpy(rows))]))
        return uploaded


def _rows_with(unwritten: PassCounts, passes: int) -> Integers:
    return np.flatnonzero(unwritten == passes).astype(np.int32)

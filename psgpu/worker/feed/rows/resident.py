"""The rows on the device, and which of them the servers lack."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.distributed.device import Device, Fetch
from psgpu.embedding.backend import Cache
from psgpu.table.layout import Keys, Layout, Rows
from psgpu.worker.feed.rows.admission import Arrival
from psgpu.worker.feed.rows.write_back import WriteBack

# A row's *unwritten passes*: in how many it has been trained since the servers last got it.
_NONE, _ONE, _SEVERAL = range(3)


class ResidentRows:
    """It is for the stepping thread. Every list has an item for each table, and rows are named by their places."""

    def __init__(self, layouts: Sequence[Layout], device: Device, write_back: WriteBack, keeps_addresses: bool) -> None:
        """With `keeps_addresses`, a cache stays in the same tensors while it fits there, as a CUDA graph needs."""
        self._layouts = layouts
        self._device = device
        self._write_back = write_back
        self._keeps_addresses = keeps_addresses
        self.caches = [self._empty_cache(layout, 1) for layout in layouts]  # each may have room beyond its rows
        self._unwritten = [self._none_unwritten(0) for _ in layouts]  # for each row in use
        self._rows_at_once = [1 for _ in layouts]  # in a write: the largest pass's, for whose copy the device has room
        self._in_pass: list[Tensor] = []

    def begin_pass(self, arrivals: Sequence[Arrival], trains: bool) -> None:
        """Put a pass's rows on the device, and start writing back those that have to go."""
        self._write([self._evicted(table, arrival) for table, arrival in enumerate(arrivals)])
        self._in_pass = [arrival.rows for arrival in arrivals]
        for table, arrival in enumerate(arrivals):
            if arrival.kept is None:
                self._append(table, arrival.pulled, arrival.capacity)
            else:
                self._replace(table, arrival.pulled, arrival.kept)
            if trains:
                self._count_pass(table, arrival.rows)
            self._rows_at_once[table] = max(self._rows_at_once[table], len(arrival.rows))

    def write_back(self) -> None:
        """Start sending the servers all rows that they lack. The rows stay here too."""
        self._write(self._unwritten)
        for unwritten in self._unwritten:
            unwritten.fill_(_NONE)

    def reset(self, table: int, places: Tensor, initial_rows: Tensor) -> None:
        """Undo the training of rows that the servers lack, so that they never get them."""
        self.caches[table].rows.index_copy_(0, places, initial_rows)
        self._unwritten[table].index_fill_(0, places, _NONE)

    def keys_of_pass(self, table: int) -> Keys:
        keys = self.caches[table].keys.index_select(0, self._in_pass[table])
        return self._device.download(keys).view(np.uint64)

    def withhold_pass(self, table: int) -> Rows:
        """Return the rows of an unfinished training pass, and keep that pass from the servers. No step may follow.

        A row that the servers lack from earlier passes still has to go there. It gets back the show and click that it
        began this pass with, as only those bear on what a server makes of a later write.
        """
        rows = self.caches[table].rows
        places = self._in_pass[table].long()
        trained = self._device.download(rows.index_select(0, places))
        passes = self._unwritten[table].index_select(0, places)
        self._unwritten[table].index_fill_(0, places.index_select(0, _rows_with(passes, _ONE)), _NONE)
        carried = places.index_select(0, _rows_with(passes, _SEVERAL))
        words = self._write_back.counted_words(table, self._device.download(carried.int()))
        rows[:, : words.shape[1]].index_copy_(0, carried, self._device.upload(words))
        return trained

    def continue_pass(self, table: int, numbers: NDArray[np.intp], rows: Rows) -> None:
        """After `begin_pass`: take rows that `withhold_pass` has given. `numbers` index the `keys_of_pass`."""
        places = self._in_pass[table].long().index_select(0, self._device.upload(numbers))
        self.caches[table].rows.index_copy_(0, places, self._device.upload(rows))

    def _evicted(self, table: int, arrival: Arrival) -> Tensor:
        """Return the table's unwritten passes, with none for the rows that stay."""
        if arrival.kept is None:
            return self._none_unwritten(0)
        return self._unwritten[table].index_fill(0, arrival.kept.long(), _NONE)

    def _append(self, table: int, pulled: Cache, capacity: int) -> None:
        self._copy_in(table, pulled, first=len(self._unwritten[table]), capacity=capacity)
        self._unwritten[table] = torch.cat([self._unwritten[table], self._none_unwritten(len(pulled.keys))])

    def _replace(self, table: int, pulled: Cache, kept: Tensor) -> None:
        size = len(pulled.keys)
        torch.index_select(self.caches[table].rows, 0, kept, out=pulled.rows[: len(kept)])
        would_have_no_address = size == 0  # a kernel needs one, even if it has no row to read
        if self._keeps_addresses or would_have_no_address:
            self._copy_in(table, pulled, first=0, capacity=size + size // 4)  # later passes may be a little larger
        else:
            self.caches[table] = pulled
        unwritten = self._none_unwritten(size)
        unwritten[: len(kept)] = self._unwritten[table].index_select(0, kept)
        self._unwritten[table] = unwritten
        scored = _rows_with(unwritten, _SEVERAL)
        self._write_back.renumber(table, self._device.fetch([kept.index_select(0, scored), scored]))

    def _copy_in(self, table: int, pulled: Cache, first: int, capacity: int) -> None:
        """Put the rows behind the `first` ones. If they do not fit, the cache grows to `capacity`."""
        cache = self.caches[table]
        size = first + len(pulled.keys)
        if size > len(cache.keys):
            larger = self._empty_cache(self._layouts[table], capacity)
            larger.keys[:first] = cache.keys[:first]
            larger.rows[:first] = cache.rows[:first]
            cache = larger
        cache.keys[first:size] = pulled.keys
        cache.rows[first:size] = pulled.rows
        self.caches[table] = cache

    def _count_pass(self, table: int, rows: Tensor) -> None:
        """Note that these rows are about to be trained."""
        cache = self.caches[table]
        unwritten = self._unwritten[table]
        in_pass = torch.zeros_like(unwritten).index_fill_(0, rows.long(), 1)
        before = unwritten * in_pass
        unwritten.add_(in_pass).clamp_(max=_SEVERAL)

        again = _where(before != _NONE)
        if len(again):
            first_time = _rows_with(before, _ONE)
            show_and_click = cache.rows[:, : 2 * self._layouts[table].count_words]
            counts = show_and_click.index_select(0, again)
            keys = cache.keys.index_select(0, first_time)
            self._write_back.count_pass(table, self._device.fetch([again, counts, first_time, keys]))

    def _write(self, unwritten: Sequence[Tensor]) -> None:
        scored = [_rows_with(passes, _SEVERAL) for passes in unwritten]
        others = [_rows_with(passes, _ONE) for passes in unwritten]
        tables = range(len(unwritten))
        writes = max(math.ceil((len(scored[i]) + len(others[i])) / self._rows_at_once[i]) for i in tables)
        if not writes:
            return
        scored_parts = [rows.tensor_split(writes) for rows in scored]
        other_parts = [rows.tensor_split(writes) for rows in others]
        for write in range(writes):
            self._write_back.write([self._outgoing(i, scored_parts[i][write], other_parts[i][write]) for i in tables])

    def _outgoing(self, table: int, scored: Tensor, others: Tensor) -> Fetch:
        """The write-back gets a copy, so that training can go on meanwhile."""
        places = torch.cat([scored, others])
        copy = self._empty_cache(self._layouts[table], len(places))
        torch.index_select(self.caches[table].keys, 0, places, out=copy.keys)
        torch.index_select(self.caches[table].rows, 0, places, out=copy.rows)
        return self._device.fetch([copy.keys, copy.rows, scored])

    def _empty_cache(self, layout: Layout, size: int) -> Cache:
        keys = torch.empty(size, dtype=torch.int64, device=self._device.torch)
        return Cache(keys, self._device.empty_rows(size, layout.words))

    def _none_unwritten(self, rows: int) -> Tensor:
        return torch.full((rows,), _NONE, dtype=torch.uint8, device=self._device.torch)


def _rows_with(unwritten: Tensor, passes: int) -> Tensor:
    return _where(unwritten == passes)


def _where(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0].int()

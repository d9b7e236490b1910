"""The rows on the device, and which of them the servers lack."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from psgpu.distributed.device import Device
from psgpu.embedding.backend import Cache
from psgpu.embedding.bags import Integers
from psgpu.table.layout import Layout
from psgpu.worker.feed.admission import Arrival
from psgpu.worker.feed.write_back import Outgoing, WriteBack


class ResidentRows:
    """It is for the stepping thread. Every list has an item for each table, and rows are named by their places.

    A row is *changed* from its training until it is handed to the write-back.
    """

    def __init__(self, layouts: Sequence[Layout], device: Device, write_back: WriteBack) -> None:
        self._layouts = layouts
        self._device = device
        self._write_back = write_back
        self.caches = [self._empty_cache(layout, 0) for layout in layouts]  # each may have room beyond its rows
        self._changed = [np.zeros(0, bool) for _ in layouts]  # for each row in use
        self._pass_rows: list[Integers] = []
        self._rows_at_once = [1 for _ in layouts]  # in a write: the largest pass's, for whose copy the device has room

    def begin_pass(self, arrivals: Sequence[Arrival]) -> None:
        """Put a pass's rows on the device, and start writing back those that have to go."""
        self._write([self._changed_and_evicted(table, arrival) for table, arrival in enumerate(arrivals)])
        for table, arrival in enumerate(arrivals):
            (pulled,) = self._device.upload([arrival.pulled])
            if arrival.kept is None:
                self._append(table, pulled, arrival.capacity)
            else:
                self._replace(table, pulled, arrival.kept)
            self._rows_at_once[table] = max(self._rows_at_once[table], len(arrival.rows))
        self._pass_rows = [arrival.rows for arrival in arrivals]

    def end_training_pass(self) -> None:
        for table, rows in enumerate(self._pass_rows):
            if not self._write_back.every_pass:
                self._count_pass(table, rows)
            self._changed[table][rows] = True
        if self._write_back.every_pass:
            self.write_back()

    def write_back(self) -> None:
        """Start sending all changed rows to the servers. They stay here too."""
        self._write([np.flatnonzero(changed).astype(np.int32) for changed in self._changed])
        for changed in self._changed:
            changed[:] = False

    def _changed_and_evicted(self, table: int, arrival: Arrival) -> Integers:
        if arrival.kept is None:
            return np.empty(0, np.int32)
        is_chosen = self._changed[table].copy()
        is_chosen[arrival.kept] = False
        return np.flatnonzero(is_chosen).astype(np.int32)

    def _append(self, table: int, pulled: Cache, capacity: int) -> None:
        cache = self.caches[table]
        used = len(self._changed[table])
        size = used + len(pulled.keys)
        if size > len(cache.keys):
            larger = self._empty_cache(self._layouts[table], capacity)
            larger.keys[:used] = cache.keys[:used]
            larger.rows[:used] = cache.rows[:used]
            cache = larger
        cache.keys[used:size] = pulled.keys
        cache.rows[used:size] = pulled.rows
        self.caches[table] = cache
        self._changed[table] = np.concatenate([self._changed[table], np.zeros(size - used, bool)])

    def _replace(self, table: int, pulled: Cache, kept: Integers) -> None:
        torch.index_select(self.caches[table].rows, 0, self._on_device(kept), out=pulled.rows[: len(kept)])
        changed = np.zeros(len(pulled.keys), bool)
        changed[: len(kept)] = self._changed[table][kept]
        self.caches[table] = pulled
        self._changed[table] = changed
        self._write_back.renumber(table, kept)

    def _count_pass(self, table: int, rows: Integers) -> None:
        cache = self.caches[table]
        newly_changed = rows[~self._changed[table][rows]]
        show_and_click = cache.rows[:, : 2 * self._layouts[table].count_words]
        counts = show_and_click.index_select(0, self._on_device(rows))
        new_keys = cache.keys.index_select(0, self._on_device(newly_changed))
        self._write_back.count_pass(table, rows, newly_changed, self._device.fetch([counts, new_keys]))

    def _write(self, chosen: Sequence[Integers]) -> None:
        writes = max(math.ceil(len(rows) / most) for rows, most in zip(chosen, self._rows_at_once, strict=True))
        for write in range(writes):
            parts = [np.array_split(rows, writes)[write] for rows in chosen]
            self._write_back.write([self._outgoing(table, rows) for table, rows in enumerate(parts)])

    def _outgoing(self, table: int, rows: Integers) -> Outgoing:
        """The write-back gets a copy, so that training can go on meanwhile."""
        places = self._on_device(rows)
        copy = self._empty_cache(self._layouts[table], len(rows))
        torch.index_select(self.caches[table].keys, 0, places, out=copy.keys)
        torch.index_select(self.caches[table].rows, 0, places, out=copy.rows)
        return Outgoing(rows, self._device.fetch(copy))

    def _empty_cache(self, layout: Layout, size: int) -> Cache:
        keys = torch.empty(size, dtype=torch.int64, device=self._device.torch)
        return Cache(keys, self._device.empty_rows(size, layout.words))

    def _on_device(self, rows: Integers) -> Tensor:
        uploaded: Tensor = next(self._device.upload([self._device.stage(torch.from_numpy(rows))]))
        return uploaded

"""How many of a phase's keys the tables hold, and of which slots they hold none, over all workers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psgpu.data.columns import Columns
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.found_keys import FOUND, NONE_FOUND, Flags, SlotSearch
from psgpu.embedding.ownership import Ownership
from psgpu.native.threads import Threads
from psgpu.worker.feed.reading.parsed import ParsedPass


class FoundKeys(NamedTuple):
    """Of the passes of a phase so far."""

    share: float  # of each pass's distinct keys
    unknown_slots: list[str]  # those that have had keys, and none that the tables hold


class KeyCensus:
    """One phase's. It is for the thread that prepares passes, and all workers make the same calls."""

    def __init__(self, columns: Columns, group: Group, device: Device, threads: Threads) -> None:
        self._names = columns.keys
        self._group = group
        self._device = device
        self._threads = threads
        self._search = SlotSearch(columns)
        self._findings = self._search.no_findings()
        self._found = 0
        self._asked = 0

    def add(self, parsed: ParsedPass, ownerships: Sequence[Ownership], is_stored: Sequence[Flags]) -> FoundKeys:
        """`is_stored` has each table's flags for the keys that this worker owns."""
        is_empty = np.array([name in parsed.reading.empty_slots for name in self._names], bool)
        is_settled = is_empty | (self._findings == FOUND)
        for table, numbered in enumerate(parsed.share.tables):
            searches = self._search.lacks_any(table, is_settled)
            if not np.any(self._group.gather_integers([searches])):
                continue
            own_are_stored = self._from_owners(ownerships[table], is_stored[table])
            if searches:
                bags = numbered.bags(self._device.download(numbered.numbers, self._threads))
                self._search.search(table, bags, own_are_stored, self._findings)

        counts = [sum(map(np.count_nonzero, is_stored)), sum(map(len, is_stored))]
        everyone = np.array(self._group.gather_integers([*counts, *self._findings.tolist()]))
        self._found += int(everyone[:, 0].sum())
        self._asked += int(everyone[:, 1].sum())
        self._findings[:] = everyone[:, len(counts) :].max(axis=0)
        unknown_slots = [self._names[slot] for slot in np.flatnonzero(self._findings == NONE_FOUND)]
        return FoundKeys(self._found / max(1, self._asked), unknown_slots)

    def _from_owners(self, ownership: Ownership, owned_are_stored: Flags) -> Flags:
        """Return the flags of the keys that this worker has read."""
        if ownership.shared_numbers is None:
            return owned_are_stored
        workers = self._group.size
        for_each_worker = np.zeros((workers, ownership.limit // workers), bool)
        for_each_worker[:, : len(owned_are_stored)] = owned_are_stored
        by_shared_number = self._group.transpose(for_each_worker).T.reshape(-1)
        return by_shared_number.take(self._device.download(ownership.shared_numbers, self._threads))

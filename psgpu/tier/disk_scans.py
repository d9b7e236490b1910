"""Walking through a table's rows in the order in which they lie on disk."""

import itertools
import threading
import time
from typing import NamedTuple

from psgpu.errors import InputError
from psgpu.native.bits import Bits
from psgpu.table.layout import Keys, StoredRows
from psgpu.table.store.packed_rows import Packed
from psgpu.table.store.row_store import FrozenRows
from psgpu.tier.block_map import BlockMap

_ADDRESS_BITS = 48  # of a cursor. The others are the number of its scan
_SCAN_NUMBERS = 1 << 15
_MOST_SCANS = 32
_IDLE_SECONDS = 600


class DiskView(NamedTuple):
    """Some rows as they were at one instant. Segments never change, so it needs only to keep them open."""

    blocks: BlockMap
    addresses: Bits

    def read(self, start: int, limit: int) -> tuple[Keys, Packed, int]:
        """Return up to `limit` rows from the address `start` on, and the address of the next one, or 0."""
        addresses = self.addresses.members(start, limit + 1)
        keys, packed = self.blocks.read(addresses[:limit])
        return keys, packed, int(addresses[limit]) if len(addresses) > limit else 0


class FrozenOnDisk(FrozenRows):
    def __init__(self, view: DiskView) -> None:
        self._view = view
        self._left = len(view.addresses)
        self._next_address = 0

    def __len__(self) -> int:
        return self._left

    def take(self, limit: int) -> StoredRows:
        keys, packed, self._next_address = self._view.read(self._next_address, min(limit, self._left))
        self._left -= len(keys)
        return packed.unpacked(self._view.blocks.layout, keys)


class OpenScans:
    """The views of the scans that are under way. Without them, compaction would move rows past a cursor."""

    def __init__(self) -> None:
        self._views: dict[int, tuple[DiskView, float]] = {}  # with the time of their last use, the oldest first
        self._numbers = itertools.cycle(range(1, _SCAN_NUMBERS))
        self._lock = threading.Lock()

    def begin(self, view: DiskView) -> int:
        """Return the cursor of its first row."""
        with self._lock:
            if len(self._views) == _MOST_SCANS:
                del self._views[next(iter(self._views))]
            number = next(self._numbers)
            self._views[number] = (view, time.monotonic())
        return number << _ADDRESS_BITS

    def read(self, cursor: int, limit: int) -> tuple[Keys, Packed, int]:
        """Return up to `limit` rows, and the next cursor, or 0 at the end."""
        number, address = divmod(cursor, 1 << _ADDRESS_BITS)
        with self._lock:
            if number not in self._views:
                raise InputError(f"this scan has ended, or was idle for {_IDLE_SECONDS} s. Begin again at 0.")
            view, _ = self._views.pop(number)
            self._views[number] = (view, time.monotonic())
        keys, packed, next_address = view.read(address, limit)
        if next_address:
            return keys, packed, number << _ADDRESS_BITS | next_address
        with self._lock:
            self._views.pop(number, None)
        return keys, packed, 0

    def end_idle(self) -> None:
        """A scan that was given up would keep its segments on the disk."""
        with self._lock:
            since = time.monotonic() - _IDLE_SECONDS
            self._views = {number: (view, used) for number, (view, used) in self._views.items() if used > since}

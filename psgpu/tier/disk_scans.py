"""Walking through a table's rows in the order in which they lie on disk."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from psgpu.errors import InputError
from psgpu.native.bits import Bits
from psgpu.table.layout import Keys, StoredRows
from psgpu.table.store.packed_rows import Packed
from psgpu.table.store.row_store import FrozenRows
from psgpu.tier.block_map import BlockMap

_ADDRESS_BITS = 48  # of a cursor. The others are the number of its scan
_SCAN_NUMBERS = (1 << 15) - 1
_MOST_SCANS = 32
_MOST_LAST_PAGES = 2
_IDLE_SECONDS = 600
_IDLE_SECONDS_IN_THE_WAY = 2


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


@dataclass(kw_only=True)
class _Scan:
    view: DiskView
    used: float  # on the monotonic clock
    is_outdated: bool = False  # rows have been written since it began


class OpenScans:
    """The views of the scans that are under way. Without them, compaction would move rows past a cursor."""

    def __init__(self) -> None:
        self._scans: dict[int, _Scan] = {}  # by number
        self._last_pages: deque[tuple[int, Keys, Packed]] = deque(maxlen=_MOST_LAST_PAGES)  # with their cursors
        self._lock = threading.Lock()

    def begin(self, view: DiskView) -> int:
        """Return the cursor of its first row."""
        number = 1 + secrets.randbelow(_SCAN_NUMBERS)  # a cursor from before a restart must not mean another scan
        with self._lock:
            if len(self._scans) == _MOST_SCANS:
                del self._scans[min(self._scans, key=lambda other: self._scans[other].used)]
            while number in self._scans:
                number = 1 + number % _SCAN_NUMBERS
            self._scans[number] = _Scan(view=view, used=time.monotonic())
        return number << _ADDRESS_BITS

    def read(self, cursor: int, limit: int) -> tuple[Keys, Packed, int]:
        """Return up to `limit` rows, and the next cursor, or 0 at the end. Any call may be repeated."""
        number, address = divmod(cursor, 1 << _ADDRESS_BITS)
        with self._lock:
            scan = self._scans.get(number)
            if scan is None:
                return self._repeat_last_page(cursor)
            scan.used = time.monotonic()
        keys, packed, next_address = scan.view.read(address, limit)
        if next_address:
            return keys, packed, number << _ADDRESS_BITS | next_address
        with self._lock:
            self._scans.pop(number, None)
            self._last_pages.append((cursor, keys, packed))
        return keys, packed, 0

    def note_write(self) -> None:
        with self._lock:
            for scan in self._scans.values():
                scan.is_outdated = True

    def end_idle(self, is_short_of_room: bool) -> None:
        """A scan that was given up would keep its segments on the disk."""
        now = time.monotonic()
        with self._lock:
            for number, scan in list(self._scans.items()):
                is_in_the_way = is_short_of_room and scan.is_outdated
                if now - scan.used > (_IDLE_SECONDS_IN_THE_WAY if is_in_the_way else _IDLE_SECONDS):
                    del self._scans[number]

    def _repeat_last_page(self, cursor: int) -> tuple[Keys, Packed, int]:
        for own_cursor, keys, packed in self._last_pages:
            if own_cursor == cursor:
                return keys, packed, 0
        raise InputError("this scan has ended, or was idle for too long. Begin again at 0.")

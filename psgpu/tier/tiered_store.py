"""A table's rows on disk, with some or all of them in memory too."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from psgpu.checkpoint.records import PackedRowsEntry, WriteOrigin
from psgpu.errors import InputError
from psgpu.native.bits import Bits
from psgpu.native.key_index import KeyIndex
from psgpu.table.layout import Keys, Layout, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.store import operation_kernel, packed_rows
from psgpu.table.store.packed_rows import Found, Packed
from psgpu.table.store.row_store import REGIONS, ROWS_PER_LOCK, FrozenRows, Result, RowStore, Write
from psgpu.table.store.shared_lock import SharedLock
from psgpu.tier import disk_rows
from psgpu.tier.address_index import ADDRESS_SPAN, AddressIndex, Flags
from psgpu.tier.block_map import BlockMap, UnreadableRow
from psgpu.tier.disk_rows import Numbers
from psgpu.tier.disk_scans import DiskView, FrozenOnDisk, OpenScans
from psgpu.tier.row_cache import RowCache
from psgpu.tier.segment_files import Segment, Segments, Stored

_MOST_OFFERED = 1 << 13  # of one read's rows, to the cache. Readers wait while it takes them
_READS_PER_OFFER = 2  # once the cache is full. A frequent key soon comes again, and the other reads are quicker


class TieredStore(RowStore):
    """A write appends its rows to the segments, and their earlier versions become stale.

    The store appends only rows. Whoever removes keys or applies an operation records that, if it has to last.
    Readers put rows into the cache, so the writer too needs the lock to look at it.
    """

    def __init__(
        self,
        table_id: int,
        layout: Layout,
        segments: Segments,
        cache_bytes: int | None,
        room_for: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """Each write is appended within the context that `room_for` gives for its size, which may compact first."""
        super().__init__(layout)
        self.hits = 0  # rows that reads have found in the cache
        self.misses = 0  # and that they have taken from the disk
        self.scans = OpenScans()
        self.blocks = BlockMap.empty(layout)
        self.table_id = table_id
        self._segments = segments
        self._room_for = room_for
        self._lock = SharedLock()
        self._index = AddressIndex()
        self._cache = RowCache(layout, cache_bytes)
        self._turns_to_offer = itertools.cycle(range(_READS_PER_OFFER))
        self._is_applying = False
        self._live = Bits()  # the addresses of the rows that are not stale
        self._changed: Bits | None = None  # those among them that were written since `track_changes`
        self._view_lock = threading.Lock()  # for those two and `blocks`. Pulls do not need it

    def __len__(self) -> int:
        return len(self._index)

    @property
    def keys_with_embedx(self) -> int:
        return self._index.keys_with_embedx

    @property
    def changed_rows(self) -> int:
        return len(self._changed or ())

    @property
    def reads_disk(self) -> bool:
        return self._cache.is_bounded

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes()

    @property
    def live_bytes(self) -> int:
        """The size on disk of the rows that are not stale."""
        return disk_rows.total_bytes(self.layout, len(self) - self.keys_with_embedx, self.keys_with_embedx)

    @property
    def useful_room(self) -> int:
        """The number of keys to `expect` after a restart, so that the index gets its present size back."""
        return self._index.useful_room

    def nbytes(self, new_keys: int = 0, with_embedx: int = 0) -> int:
        index_bytes = self._index.bytes_for(len(self) + new_keys) + self._live.nbytes + self.blocks.nbytes
        return index_bytes + self._cache.nbytes(new_keys, with_embedx)

    def read(self, keys: Keys, use: Callable[[Packed], Result]) -> Result:
        return self._read(keys, use, is_for_reader=True)

    def regions(self, keys: Keys) -> NDArray[np.uint16]:
        with self._lock.shared():
            addresses = self._index.find(keys).addresses
            blocks = self.blocks
        span = max(1, blocks.next_address - blocks.first_address)
        return (np.maximum(addresses - blocks.first_address, 0) * REGIONS // span).astype(np.uint16)

    def scan(self, cursor: int, limit: int, use: Callable[[Keys, Packed], Result]) -> tuple[Result, int]:
        keys, packed, next_cursor = self.scans.read(cursor or self.scans.begin(self._view(self._live)), limit)
        return use(keys, packed), next_cursor

    def walk(self, limit: int, use: Callable[[Keys, Packed], Result]) -> Iterator[Result]:
        if not self._cache.is_bounded:  # only the writer changes such a cache
            for keys, places in self._index.batches(limit):
                yield use(keys, self._cache.arena.packed(places.slots))
            return
        view = self._view(self._live)
        keys, packed, address = view.read(0, limit)
        yield use(keys, packed)
        while address:
            keys, packed, address = view.read(address, limit)
            yield use(keys, packed)

    def put(self, stored: StoredRows, write: Write) -> None:
        if write.check:
            write.check(stored, self._count_absent(stored.keys))
        keys, packed = _without_outdated(stored.keys, Packed.of(self.layout, stored))
        self._make_index_room(keys)
        with self._lock.exclusive():
            self._cache.reserve(len(keys))
        origin = WriteOrigin(writer=write.writer, sender=write.sender, sequence=write.sequence)
        with self._room_for(disk_rows.total_bytes(self.layout, 0, len(keys))):
            record, addresses = self._append(keys, packed, origin)
        self.scans.note_write()
        self._enter(record, keys, addresses, packed.have_tails(), new_values=packed)

    def update(self, keys: Keys, change: Callable[[Packed], StoredRows], write: Write, *, may_fail: bool) -> None:
        self.put(self._read(keys, change, is_for_reader=False), write)

    def remove(self, keys: Keys) -> None:
        if len(keys):
            self.scans.note_write()
        for start in range(0, len(keys), ROWS_PER_LOCK):
            with self._view_lock:
                with self._lock.exclusive():
                    addresses, slots = self._index.remove(keys[start : start + ROWS_PER_LOCK])
                    self._cache.release(slots[slots >= 0])
                self._make_stale(addresses)

    def apply(self, operation: RowOperation) -> None:
        """Rows on disk get it whenever they are read, so only the cache is changed."""
        encoded = operation_kernel.encode([operation])
        blocks = self.blocks.with_operation(operation)
        with self._view_lock, self._lock.exclusive():
            self.blocks = blocks
            self._is_applying = True
        for start in range(0, self._cache.slots_made, ROWS_PER_LOCK):
            stop = min(start + ROWS_PER_LOCK, self._cache.slots_made)
            with self._lock.exclusive():
                operation_kernel.apply_to_heads(self.layout, encoded, self._cache.arena.heads[start:stop])
        self._is_applying = False

    def expect(self, count: int) -> None:
        self._index.reserve(count, self._lock.exclusive)

    def track_changes(self) -> None:
        with self._view_lock:
            self._changed = Bits(first=self.blocks.first_address)

    def freeze(self, changed_only: bool) -> FrozenRows:
        addresses = self._changed if changed_only else self._live
        assert addresses is not None
        return FrozenOnDisk(self._view(addresses))

    def replay(self, record: Stored) -> None:
        """Take in rows that an earlier process has appended. Call `fill_cache` after the last of them."""
        entry = record.entry
        assert isinstance(entry, PackedRowsEntry)
        counts = (entry.without_embedx, entry.with_embedx)
        if min(counts) < 0 or len(record.data) != disk_rows.total_bytes(self.layout, *counts):
            raise InputError(f"{record.segment.path}: damaged: its rows at byte {record.offset} are not of this table")
        keys = disk_rows.keys_in(self.layout, record.data, *counts)
        places = np.arange(len(keys))
        self._make_index_room(keys)
        self._enter(record, keys, self.blocks.next_address + places, places >= entry.without_embedx, new_values=None)

    def fill_cache(self, rows_at_once: int) -> None:
        """Fill an empty cache, with all rows or with those written last. Nobody else may use the store yet."""
        for keys, rows in self.blocks.read_ahead(self._last_addresses(self._cache.free_slots, rows_at_once)):
            self._cache.reserve(len(keys))
            self._cache_in_free_slots(keys, rows)

    def move_out_of(self, oldest: Segment, most_bytes: int) -> int:
        """Append up to that many bytes of the live rows in the oldest segment again. Returns their size.

        If it is damaged and the cache has every row, all are taken from there.
        """
        limit = max(1, most_bytes // disk_rows.row_bytes(self.layout, has_embedx=True))
        addresses = self._live.members(0, limit)
        addresses = addresses[addresses < self.blocks.address_after(oldest)]
        if not len(addresses):
            return 0
        try:
            keys, rows = self.blocks.read(addresses)
        except UnreadableRow:
            if self._cache.is_bounded:
                raise
            return self._move_from_cache(self.blocks.address_after(oldest))
        return self._move(addresses, keys, rows)

    def forget(self, oldest: Segment) -> None:
        """None of its rows is live any more."""
        blocks = self.blocks.without(oldest)
        with self._view_lock:
            with self._lock.exclusive():
                self.blocks = blocks
                self._index.forget_addresses_below(blocks.first_address)
            self._live.forget_below(blocks.first_address)
            if self._changed is not None:
                self._changed.forget_below(blocks.first_address)

    def _last_addresses(self, count: int, limit: int) -> Iterator[Numbers]:
        """Yield those of the `count` live rows that were written last, up to `limit` at a time."""
        skipped = len(self) - count
        start = 0
        while len(addresses := self._live.members(start, limit)):
            start = int(addresses[-1]) + 1
            if skipped < len(addresses):
                yield addresses[max(0, skipped) :]
            skipped -= len(addresses)

    def _count_absent(self, keys: Keys) -> int:
        with self._lock.shared():
            return int(np.count_nonzero(self._index.find(keys).addresses < 0))

    def _make_index_room(self, keys: Keys) -> None:
        """Keys that are there already do not make the index grow."""
        if len(self) + len(keys) > self._index.room:
            self._index.reserve(len(self) + self._count_absent(keys), self._lock.exclusive)

    def _move_from_cache(self, address_after: int) -> int:
        """Move all rows with a lower address. Their keys may be damaged too, so it goes through the whole index."""
        moved = 0
        for keys, (addresses, slots) in self._index.batches(ROWS_PER_LOCK):
            chosen = np.flatnonzero(addresses < address_after)
            if len(chosen):
                moved += self._move(addresses[chosen], keys[chosen], self._cache.arena.packed(slots[chosen]))
        return moved

    def _move(self, addresses: Numbers, keys: Keys, rows: Packed) -> int:
        """Append the rows that are at these addresses again. Returns their size."""
        were_changed = None if self._changed is None else self._changed.has(addresses)
        record, new_addresses = self._append(keys, rows, origin=None)
        self._enter(record, keys, new_addresses, rows.have_tails(), new_values=None)
        if self._changed is not None:
            self._changed.add(new_addresses[were_changed])
        return len(record.data)

    def _view(self, addresses: Bits) -> DiskView:
        with self._view_lock:
            return DiskView(self.blocks, addresses.copy())

    def _read(self, keys: Keys, use: Callable[[Packed], Result], is_for_reader: bool) -> Result:
        """The writer's reads neither count as hits nor fill the cache: its rows have just been read by a client."""
        with self._lock.shared():
            addresses, slots = self._index.find(keys)
            cached = np.flatnonzero(slots >= 0)
            missed = np.flatnonzero((addresses >= 0) & (slots < 0))
            if is_for_reader:
                self._cache.note_hits(slots)
                self.hits += len(cached)
                self.misses += len(missed)
            if not len(missed):
                return use(self._cache.arena.packed(slots))
            blocks = self.blocks
            heads, tails, _ = Packed.absent(self.layout, len(cached) + len(missed))
            rows = np.arange(len(heads), dtype=np.int32)
            pool = packed_rows.new_tail_pool()
            packed_rows.copy_rows(*self._cache.arena.packed(slots[cached]), heads, tails, pool, rows[: len(cached)])

        missed = missed[np.argsort(addresses[missed])]
        blocks.read_into(addresses[missed], heads, tails, first_row=len(cached))
        found = np.full(len(keys), -1, np.int32)
        found[np.concatenate([cached, missed])] = rows
        packed = Packed(heads, tails, found)
        if is_for_reader and (self._cache.free_slots or next(self._turns_to_offer) == 0):
            offered = missed[np.flatnonzero(np.diff(addresses[missed], prepend=-1))]  # each key once
            offered = offered[:: len(offered) // _MOST_OFFERED + 1]
            self._offer(keys[offered], packed.chosen(offered), addresses[offered], blocks)
        return use(packed)

    def _offer(self, keys: Keys, rows: Packed, addresses: Numbers, read_from: BlockMap) -> None:
        """Let the cache take rows that were read from the disk, unless they have been outdated or cached since."""
        with self._lock.exclusive():
            if self._is_applying or read_from.operations_applied != self.blocks.operations_applied:
                return
            now = self._index.find(keys)
            current = np.flatnonzero((now.addresses == addresses) & (now.slots < 0))
            if self._cache.free_slots:
                self._cache.reserve(len(current))
                self._cache_in_free_slots(keys[current], rows.chosen(current))
                return
            winners, slots, evicted_keys = self._cache.choose_victims(len(current))
            self._cache.reserve(len(slots))
            self._index.set_slots(evicted_keys, np.full(len(slots), -1, np.int32))
            self._cache_in(slots, keys[current[winners]], rows.chosen(current[winners]))

    def _cache_in_free_slots(self, keys: Keys, rows: Packed) -> None:
        slots = self._cache.take_free(len(keys))
        self._cache_in(slots, keys[: len(slots)], rows.chosen(np.arange(len(slots))))

    def _cache_in(self, slots: Found, keys: Keys, rows: Packed) -> None:
        self._cache.fill(slots, keys, rows)
        self._index.set_slots(keys, slots)

    def _append(self, keys: Keys, packed: Packed, origin: WriteOrigin | None) -> tuple[Stored, Numbers]:
        """Write a record, and return it with the addresses of its rows. Compaction's records have no origin."""
        if self.blocks.next_address + len(keys) - self.blocks.first_address >= ADDRESS_SPAN:
            raise MemoryError(f"a shard keeps fewer than {ADDRESS_SPAN:,} rows of a table on disk, with the stale ones")
        entry, data, places = disk_rows.encode(self.table_id, self.layout, keys, packed, origin)
        with self._view_lock:
            for bits in (self._live, self._changed):
                if bits is not None:
                    bits.reserve(self.blocks.next_address + len(keys))
        return self._segments.append(entry, data), self.blocks.next_address + places

    def _enter(
        self, record: Stored, keys: Keys, addresses: Numbers, have_embedx: Flags, new_values: Packed | None
    ) -> None:
        """Make a record's rows the keys' present ones. Without `new_values`, the cache is right as it is."""
        entry = record.entry
        assert isinstance(entry, PackedRowsEntry)
        blocks = self.blocks.with_record(record.segment, record.offset, entry.without_embedx, entry.with_embedx)
        with self._view_lock:
            self._live.add(addresses)
            if new_values is not None and self._changed is not None:
                self._changed.add(addresses)
            with self._lock.exclusive():
                self.blocks = blocks
                before = self._index.put(keys, addresses, have_embedx)
                self._make_stale(before.addresses)  # which may be new ones, if a key comes twice
                if new_values is not None:
                    self._write_through(keys, new_values, addresses, before.slots)

    def _write_through(self, keys: Keys, rows: Packed, addresses: Numbers, slots: Found) -> None:
        """Update the rows that are in the cache. The others join them only if there is room."""
        self._cache.reserve(len(keys))  # it is mapped already, unless readers have filled slots since
        self._cache.arena.copy_in(rows, slots)
        if self._cache.free_slots:
            uncached = np.flatnonzero((slots < 0) & self._live.has(addresses))
            self._cache_in_free_slots(keys[uncached], rows.chosen(uncached))

    def _make_stale(self, addresses: Numbers) -> None:
        self._live.discard(addresses)
        if self._changed is not None:
            self._changed.discard(addresses)


def _without_outdated(keys: Keys, packed: Packed) -> tuple[Keys, Packed]:
    """A record puts the rows without embedx first. So where a write has both kinds, each key must come only once."""
    have_embedx = packed.have_tails()
    if have_embedx.all() or not have_embedx.any():
        return keys, packed
    index = KeyIndex(len(keys))
    numbers = index.insert(keys.copy())
    if len(index) == len(keys):
        return keys, packed
    last_places = np.zeros(len(index), np.int64)
    np.maximum.at(last_places, numbers, np.arange(len(keys)))
    return keys[last_places], packed.chosen(last_places)

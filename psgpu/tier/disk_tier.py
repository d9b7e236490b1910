"""The stores that share a shard's segments, and the compaction that frees those.

Compaction appends the live rows of the oldest segment again, and removes it. As nothing older is left, the deletions
and operations that it records are no longer needed either. A row is copied at most once while the segments turn over.
"""

import contextlib
import threading
from collections.abc import Iterable

from psgpu.config.table_config import TableConfig
from psgpu.errors import JobError, warn
from psgpu.system.pace import BACKGROUND, FULL_SPEED
from psgpu.table.layout import WORD_BYTES, Layout
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import RowStore
from psgpu.tier.address_index import ADDRESS_SPAN
from psgpu.tier.segment_files import Segments
from psgpu.tier.tiered_store import TieredStore

# The segments' size, in multiples of the live rows', from which a thread compacts; and from which writers must too.
DUE_AT = 1.7
_BEHIND_AT = 2.0
_LEAST_LIVE_BYTES = 4 << 20  # a smaller table counts as this large
_MOVED_FOR_EACH_WRITTEN = 8  # bytes, by a writer. So the segments gain at most an eighth while all live rows move
_MOST_OPERATIONS_OWED = 256  # by a row, which makes it slow to read
_WARM_UP_CACHE_BYTES = 1000  # too few for all of its rows
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5


class DiskTier:
    """Whoever writes to its stores or its segments holds `writing`."""

    def __init__(self, segments: Segments, cache_bytes: int | None) -> None:
        """`cache_bytes` is for each store. None keeps all rows in memory too."""
        self.segments = segments
        self.writing = threading.RLock()
        self.stores: list[TieredStore] = []
        self.bytes_moved = 0  # by compaction
        self.segments_removed = 0
        self.error = ""  # why compaction has failed last, until it succeeds
        self._cache_bytes = cache_bytes
        self._closed = threading.Event()

    @property
    def live_bytes(self) -> int:
        return sum(store.live_bytes for store in self.stores)

    def new_store(self, table: TableConfig) -> TieredStore:
        store = TieredStore(table.id, Layout.of(table), self.segments, self._cache_bytes, self._make_room)
        self.stores = [*self.stores, store]
        return store

    def keep_only(self, stores: Iterable[RowStore]) -> None:
        """The rows of all other stores become stale. Those may still be read."""
        kept = set(stores)
        self.stores = [store for store in self.stores if store in kept]

    def fill_caches(self) -> None:
        for store in self.stores:
            store.fill_cache(FULL_SPEED.rows_per_turn(store.layout.words))

    def start_compacting(self) -> None:
        threading.Thread(target=self._compact_in_background, name="compaction", daemon=True).start()

    def stop_compacting(self) -> None:
        with self.writing:
            self._closed.set()

    def warm_up(self, config: TableConfig, clients: bool) -> None:
        """Like `Table.warm_up`. It is left to the first calls if the disk is full."""
        spare = DiskTier(Segments(self.segments.root, fsync=None), cache_bytes=_WARM_UP_CACHE_BYTES)
        with contextlib.closing(spare.segments), contextlib.suppress(JobError):
            Table(config, seed=0, store=spare.new_store(config)).warm_up(clients)

    def compact(self, most_bytes: int) -> int:
        """Move up to that many bytes out of the oldest segment, or remove it if none is live. Returns how many."""
        oldest = self.segments.files[0]
        if len(self.segments.files) == 1:
            self.segments.begin_next()
        for store in self.stores:
            if moved := store.move_out_of(oldest, most_bytes):
                self.bytes_moved += moved
                return moved
        for store in self.stores:
            store.forget(oldest)
        self.segments.remove_oldest()
        self.segments_removed += 1
        return 0

    def _is_over(self, factor: float) -> bool:
        has_few_addresses_left = any(
            store.blocks.next_address - store.blocks.first_address > 0.9 * ADDRESS_SPAN for store in self.stores
        )
        return self.segments.size > factor * max(self.live_bytes, _LEAST_LIVE_BYTES) or has_few_addresses_left

    def _is_due(self) -> bool:
        has_slow_rows = any(store.blocks.operations_owed > _MOST_OPERATIONS_OWED for store in self.stores)
        return self._is_over(DUE_AT) or has_slow_rows

    def _make_room(self, written_bytes: int) -> None:
        """Writers that outrun the thread do its work, which bounds the disk's use."""
        owed = _MOVED_FOR_EACH_WRITTEN * written_bytes
        while owed > 0 and self._is_over(_BEHIND_AT):
            owed -= self.compact(WORD_BYTES * FULL_SPEED.turn_words)

    def _compact_in_background(self) -> None:
        while not self._closed.wait(_RETRY_SECONDS if self.error else _POLL_SECONDS):
            for store in self.stores:
                store.scans.end_idle()
            try:
                self._compact_while_due()
                self.error = ""
            except (JobError, MemoryError) as error:
                if str(error) != self.error:
                    warn(f"cannot compact, so the segments keep their stale rows for now: {error}")
                self.error = str(error)

    def _compact_while_due(self) -> None:
        for _ in BACKGROUND.over(iter(self._is_due, False)):
            with self.writing:
                if self._closed.is_set():
                    return
                if self._is_due():  # a writer may have done the work meanwhile
                    self.compact(WORD_BYTES * BACKGROUND.turn_words)

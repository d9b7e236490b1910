"""The stores that share a shard's segments, and the compaction that frees those.

Compaction appends the live rows of the oldest segment again, and removes it. As nothing older is left, the deletions
and operations that it records are no longer needed either. A row is copied at most once while the segments turn over.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from psgpu.checkpoint.records import MaintenanceEntry
from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.errors import JobError, warn
from psgpu.system.pace import BACKGROUND, FULL_SPEED
from psgpu.table.layout import WORD_BYTES, Layout
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import Result, RowStore
from psgpu.tier.address_index import ADDRESS_SPAN
from psgpu.tier.block_map import UnreadableRow
from psgpu.tier.reserve import Reserve
from psgpu.tier.segment_files import Segments
from psgpu.tier.tiered_store import TieredStore

# The segments' size, in multiples of the live rows', from which a thread compacts; and from which writers must too.
DUE_AT = 1.7
_BEHIND_AT = 2.0
_DUE_ON_FULL_DISK = 1.02
_MOST_KEPT_BY_SCANS = 0.2  # likewise, of removed segments
_RESERVE_STEP_BYTES = 1 << 20
_KEY_BYTES = 8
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
        self._reserve = Reserve(segments.root)
        self._is_full = False  # the last write has failed
        self._closed = threading.Event()

    @property
    def live_bytes(self) -> int:
        return sum(store.live_bytes for store in self.stores)

    def new_store(self, table: TableConfig, serving_precision: RowPrecision | None = None) -> TieredStore:
        """Rows for serving are that small on the disk too. No restart could read them, so they must not be durable."""
        assert serving_precision is None or not self.segments.is_durable
        layout = Layout.of(table, serving_precision)
        store = TieredStore(table.id, layout, self.segments, self._cache_bytes, self._room_for)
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
        with contextlib.suppress(JobError):  # on a full disk, the first write says so
            self._keep_reserve()
        threading.Thread(target=self._compact_in_background, name="compaction", daemon=True).start()

    def stop_compacting(self) -> None:
        """It first finishes healing, as a server does not start on a damaged segment."""
        with self.writing:
            self._closed.set()
            try:
                while self._can_heal():
                    self.compact(WORD_BYTES * FULL_SPEED.turn_words)
            except JobError as error:
                warn(f"a damaged segment is left: {error}")
            self._reserve.release()

    def warm_up(self, config: TableConfig, clients: bool) -> None:
        """Like `Table.warm_up`. It is left to the first calls if the disk is full."""
        spare = DiskTier(Segments(self.segments.root, fsync=None), cache_bytes=_WARM_UP_CACHE_BYTES)
        with contextlib.closing(spare.segments), contextlib.suppress(JobError):
            Table(config, seed=0, store=spare.new_store(config)).warm_up(clients)

    def compact(self, most_bytes: int) -> int:
        """Move up to that many bytes out of the oldest segment, or remove it if none is live. Returns how many."""
        return self._with_reserve(partial(self._compact, most_bytes))

    def record(self, entry: MaintenanceEntry, data: memoryview) -> None:
        """Append it even on a full disk if that can be done, as it may be what frees room."""
        self._with_reserve(partial(self.segments.append, entry, data))

    def _compact(self, most_bytes: int) -> int:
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
        self._reserve.cut_to(self._reserve_needed())
        if oldest.is_damaged:
            warn(f"{oldest.path} was damaged, and has been replaced. No row is lost.")
        return 0

    def _is_over(self, factor: float) -> bool:
        has_few_addresses_left = any(
            store.blocks.next_address - store.blocks.first_address > 0.9 * ADDRESS_SPAN for store in self.stores
        )
        return (
            self.segments.size > factor * max(self.live_bytes + self.segments.state_bytes, _LEAST_LIVE_BYTES)
            or has_few_addresses_left
        )

    def _is_due(self) -> bool:
        has_slow_rows = any(store.blocks.operations_owed > _MOST_OPERATIONS_OWED for store in self.stores)
        return self._is_over(_DUE_ON_FULL_DISK if self._is_full else DUE_AT) or has_slow_rows or self._can_heal()

    def _can_heal(self) -> bool:
        return self._cache_bytes is None and any(segment.is_damaged for segment in self.segments.files)

    @contextlib.contextmanager
    def _room_for(self, written_bytes: int) -> Iterator[None]:
        """Writers that outrun the thread do its work, which bounds the disk's use."""
        owed = _MOVED_FOR_EACH_WRITTEN * written_bytes
        while owed > 0 and self._is_over(_BEHIND_AT):
            owed -= self.compact(WORD_BYTES * FULL_SPEED.turn_words)
        try:
            self._keep_reserve()
            yield
        except JobError:
            self._is_full = True
            raise
        self._is_full = False

    def _reserve_needed(self) -> int:
        """It takes the deletion of all keys, and then the copy of any one segment."""
        complete_sizes = [segment.size for segment in self.segments.files[:-1]]
        needed = _KEY_BYTES * sum(map(len, self.stores)) + max(complete_sizes, default=0) + self.segments.state_bytes
        return (needed // _RESERVE_STEP_BYTES + 2) * _RESERVE_STEP_BYTES  # with a step to spare

    def _keep_reserve(self) -> None:
        """Raises if there can be none."""
        if not self.segments.keeper:  # nothing that is there has to last
            return
        try:
            self._reserve.grow_to(self._reserve_needed())
        except JobError:
            if not self._reserve.size:
                raise

    def _with_reserve(self, action: Callable[[], Result]) -> Result:
        """Try again with the room that was kept back. Rows are then refused until that can be taken anew."""
        try:
            return action()
        except JobError as error:
            if isinstance(error, UnreadableRow) or not self._reserve.size:
                raise
        self._reserve.release()
        self._is_full = True
        return action()

    def _compact_in_background(self) -> None:
        while not self._closed.wait(_RETRY_SECONDS if self.error else _POLL_SECONDS):
            try:
                self._end_idle_scans()
                self._compact_while_due()
                self.error = ""
            except Exception as error:
                if str(error) != self.error:
                    warn(f"cannot compact, so the segments keep their stale rows for now: {error}")
                self.error = str(error)

    def _end_idle_scans(self) -> None:
        is_short_of_room = self._is_full or self.segments.removed_bytes > _MOST_KEPT_BY_SCANS * self.live_bytes
        for store in self.stores:
            store.scans.end_idle(is_short_of_room)

    def _compact_while_due(self) -> None:
        for _ in BACKGROUND.over(iter(self._is_due, False)):
            self._end_idle_scans()
            with self.writing:
                if self._closed.is_set():
                    return
                if self._is_due():  # a writer may have done the work meanwhile
                    self.compact(WORD_BYTES * BACKGROUND.turn_words)

"""Where on disk a table's rows lie, and reading them.

The rows that a table has ever appended are numbered in that order, and this number is a row's *address*.
"""

import bisect
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from psgpu.errors import JobError
from psgpu.native.jit import at, inline, kernel
from psgpu.system import direct_reads
from psgpu.system.direct_reads import ALIGNMENT, BUFFER_BYTES, HANDLE, OFFSET, SIZE, TARGET
from psgpu.table.layout import Keys, Layout
from psgpu.table.row_operation import RowOperation
from psgpu.table.store import operation_kernel
from psgpu.table.store.packed_rows import Floats, Packed
from psgpu.tier import disk_rows
from psgpu.tier.disk_rows import Numbers
from psgpu.tier.segment_files import Segment

# The columns of a block. Its rows were written after the first `_OPERATIONS_HAD` of the table's operations.
_BLOCK_COLUMNS = 6
_FIRST_ADDRESS, _SEGMENT, _FILE_HANDLE, _FILE_OFFSET, _ROW_BYTES, _OPERATIONS_HAD = range(_BLOCK_COLUMNS)

_MERGED_GAP = 32 << 10  # reading this many needless bytes costs about as much as one more request
_LARGEST_REQUEST = 1 << 20
_BATCHES_AHEAD = 2


class UnreadableRow(JobError):
    """Its segment is damaged."""


@dataclass(frozen=True, kw_only=True)
class BlockMap:
    """It never changes, and keeps its segments open. So it can be read from while the table moves on."""

    layout: Layout
    next_address: int
    operations: Floats  # encoded, in order, and without those that only repeat the one before
    operations_applied: int  # with those
    _last_operation: RowOperation | None
    _segments: Mapping[int, Segment]  # by number
    _room: Numbers  # the blocks by rising address, and room for more, which only the newest map fills
    _count: int

    @classmethod
    def empty(cls, layout: Layout) -> "BlockMap":
        return cls(
            layout=layout,
            next_address=0,
            operations=operation_kernel.encode([]),
            operations_applied=0,
            _last_operation=None,
            _segments={},
            _room=np.empty((0, _BLOCK_COLUMNS), np.int64),
            _count=0,
        )

    @property
    def _blocks(self) -> Numbers:
        return self._room[: self._count]

    @property
    def first_address(self) -> int:
        return int(self._room[0, _FIRST_ADDRESS]) if self._count else self.next_address

    @property
    def operations_owed(self) -> int:
        """How many the oldest rows get when they are read."""
        return len(self.operations) - int(self._room[0, _OPERATIONS_HAD]) if self._count else 0

    @property
    def nbytes(self) -> int:
        return self._room.nbytes

    def address_after(self, segment: Segment) -> int:
        """The rows in this segment and in all older ones have lower addresses than this."""
        later = self._first_block_after(segment)
        return int(self._room[later, _FIRST_ADDRESS]) if later < self._count else self.next_address

    def with_record(self, segment: Segment, offset: int, without_embedx: int, with_embedx: int) -> "BlockMap":
        """The map once the rows at this offset have the next addresses."""
        room = self._room
        if self._count + 2 > len(room):
            room = np.resize(self._blocks, (2 * self._count + 2, _BLOCK_COLUMNS))
        count = self._count
        address = self.next_address
        for rows, has_embedx in ((without_embedx, False), (with_embedx, True)):
            if rows:
                size = disk_rows.row_bytes(self.layout, has_embedx)
                room[count] = address, segment.number, segment.handle, offset, size, len(self.operations)
                count += 1
                address += rows
                offset += rows * size
        segments = self._segments if segment.number in self._segments else {**self._segments, segment.number: segment}
        return replace(self, next_address=address, _segments=segments, _room=room, _count=count)

    def with_operation(self, operation: RowOperation) -> "BlockMap":
        """The map once all rows so far owe this operation."""
        if self._last_operation and operation.repeats(self._last_operation):
            # Only the rows that were written since the last one need it. So deltas do not add up to a long list.
            room = self._room.copy()
            room[:, _OPERATIONS_HAD] = np.minimum(room[:, _OPERATIONS_HAD], len(self.operations) - 1)
            return replace(self, operations_applied=self.operations_applied + 1, _room=room)
        operations = np.concatenate([self.operations, operation_kernel.encode([operation])])
        return replace(
            self, operations=operations, operations_applied=self.operations_applied + 1, _last_operation=operation
        )

    def without(self, oldest: Segment) -> "BlockMap":
        room = self._blocks[self._first_block_after(oldest) :].copy()
        segments = {number: segment for number, segment in self._segments.items() if number > oldest.number}
        return replace(self, _segments=segments, _room=room, _count=len(room))

    def read(self, addresses: Numbers) -> tuple[Keys, Packed]:
        """Read the rows at these rising addresses, as the operations since have left them."""
        heads, tails, _ = Packed.absent(self.layout, len(addresses))
        keys = self.read_into(addresses, heads, tails, first_row=0)
        return keys, Packed(heads, tails, found=np.arange(len(keys), dtype=np.int32))

    def read_ahead(self, batches: Iterable[Numbers]) -> Iterator[tuple[Keys, Packed]]:
        """Yield what `read` gives for each batch. Threads read the next ones while the caller uses it."""
        with ThreadPoolExecutor(_BATCHES_AHEAD, "read ahead") as pool:
            reads: deque[Future[tuple[Keys, Packed]]] = deque()
            for addresses in batches:
                reads.append(pool.submit(self.read, addresses))
                if len(reads) > _BATCHES_AHEAD:
                    yield reads.popleft().result()
            while reads:
                yield reads.popleft().result()

    def read_into(self, addresses: Numbers, heads: Floats, tails: Floats, first_row: int) -> Keys:
        """Like `read`, into the heads and the tails from `first_row` on."""
        keys = np.empty(len(addresses), np.uint64)
        blocks, offsets, sizes, requests = np.empty((4, len(addresses)), np.int64)
        done = 0
        with direct_reads.borrowed_reader() as reader:
            while done < len(addresses):
                stop, count = _plan(self._blocks, addresses, done, reader.requests, blocks, offsets, sizes, requests)
                batch = slice(done, stop)
                results = reader.read(count)
                bytes_end = (reader.requests[:count, TARGET] + results)[requests[batch]]
                unread = np.flatnonzero(offsets[batch] + sizes[batch] > bytes_end)
                if len(unread):
                    row = done + unread[0]
                    result = int(results[requests[row]])
                    problem = f"cannot read: {os.strerror(-result)}" if result < 0 else "damaged: it was cut short"
                    raise self._error(blocks[row], addresses[row], problem)
                unsound = disk_rows.decode(
                    reader.buffer, offsets[batch], sizes[batch], keys[batch], heads, tails, first_row + done
                )
                if unsound >= 0:
                    row = done + unsound
                    raise self._error(blocks[row], addresses[row], "damaged: a row's checksum is wrong")
                done = stop
        if len(self.operations):
            had = self._room[blocks, _OPERATIONS_HAD]
            operation_kernel.apply_to_heads(self.layout, self.operations, heads[first_row : first_row + done], had)
        return keys

    def _first_block_after(self, segment: Segment) -> int:
        return bisect.bisect_right(self._blocks[:, _SEGMENT], segment.number)

    def _error(self, block_number: int, address: int, problem: str) -> UnreadableRow:
        block = self._room[block_number]
        offset = block[_FILE_OFFSET] + (address - block[_FIRST_ADDRESS]) * block[_ROW_BYTES]
        segment = self._segments[block[_SEGMENT]]
        segment.is_damaged = True
        return UnreadableRow(f"{segment.path}: {problem}, at byte {offset}")


@inline
def _block_of(blocks: Numbers, address: int, low: int) -> int:
    """The last block that begins at or before the address. It is none before `low`, and often that one."""
    high = len(blocks)
    if low + 1 < high and address < blocks[low + 1, _FIRST_ADDRESS]:
        return low
    while high - low > 1:
        middle = (low + high) // 2
        if blocks[middle, _FIRST_ADDRESS] <= address:
            low = middle
        else:
            high = middle
    return low


@kernel
def _plan(
    blocks: Numbers,
    addresses: Numbers,
    start: int,
    requests: Numbers,
    row_blocks: Numbers,
    row_offsets: Numbers,
    row_sizes: Numbers,
    row_requests: Numbers,
) -> tuple[int, int]:
    """Make requests for as many rows from `start` on as fit into a reader. Rows that lie close together share one.

    Each of those rows gets its block, its offset in the buffer, its size and its request. Returns where they end, and
    the number of requests.
    """
    count = 0
    filled = 0  # bytes of the buffer
    block_number = 0
    for i in range(start, len(addresses)):
        block_number = _block_of(blocks, addresses[i], block_number)
        block = at(blocks, block_number * _BLOCK_COLUMNS)
        offset = block[_FILE_OFFSET] + (addresses[i] - block[_FIRST_ADDRESS]) * block[_ROW_BYTES]
        end = (offset + block[_ROW_BYTES] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        request = at(requests, (count - 1) * requests.shape[1])
        joins_last = (
            count > 0
            and request[HANDLE] == block[_FILE_HANDLE]
            and offset <= request[OFFSET] + request[SIZE] + _MERGED_GAP
            and end - request[OFFSET] <= _LARGEST_REQUEST
        )
        begin = request[OFFSET] if joins_last else offset // ALIGNMENT * ALIGNMENT
        target = request[TARGET] if joins_last else filled
        if target + end - begin > BUFFER_BYTES or (count == len(requests) and not joins_last):
            return i, count
        if not joins_last:
            request = at(requests, count * requests.shape[1])
            count += 1
        request[HANDLE] = block[_FILE_HANDLE]
        request[OFFSET] = begin
        request[SIZE] = end - begin
        request[TARGET] = target
        filled = target + end - begin
        row_blocks[i] = block_number
        row_offsets[i] = target + offset - begin
        row_sizes[i] = block[_ROW_BYTES]
        row_requests[i] = count - 1
    return len(addresses), count

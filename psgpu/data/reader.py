"""Threads that parse one worker's share of the files, a bounded way ahead of its use.

The files are cut into units. A thread takes the next unit and parses it into a queue of blocks of its own. The queues
are emptied in the units' order, so the order of the samples does not depend on the threads.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from psgpu.data.file_watch import FileWatch
from psgpu.data.formats.parser import Format, Parsed, Parser
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BLOCK_BYTES, BadLine
from psgpu.errors import JobError
from psgpu.system.timers import StageTimers

_MIN_RANGE_BYTES = 1 << 14  # a CSV file's header must begin within its first range
_UNITS_PER_THREAD = 16  # where the data is small, so that the threads finish together
_QUEUES_PER_THREAD = 3


class Unit(NamedTuple):
    """What one thread reads in one go: a byte range, a row group, or without `stop` a whole file."""

    file: int  # its position among the files
    start: int
    stop: int | None
    size: float  # in bytes, as stored; a row group has an even share of its file's


class Block(NamedTuple):
    """A unit's samples, or some of them. Lines count from 1 within the block."""

    samples: Samples
    lines: int  # with the blank and the bad ones
    bad: list[BadLine]  # the lines left out, in order
    ends_unit: bool
    fault: Exception | None = None  # what kept the rest of the unit from being read


def units(files: Sequence[DataFile], format: Format, threads: int, first: tuple[int, int] = (0, 0)) -> Iterator[Unit]:
    """Yield the files' units in order, small enough that each of the threads gets several.

    `first` is the file and the start of the unit to begin with.
    """
    first_file, first_start = first
    even_share = sum(file.size for file in files) // (_UNITS_PER_THREAD * threads)
    range_bytes = max(min(BLOCK_BYTES, even_share), _MIN_RANGE_BYTES, format.least_block_bytes())
    for number in range(first_file, len(files)):
        file = files[number]
        begin = first_start if number == first_file else 0
        if file.container == "parquet":
            for group in range(begin, file.row_groups):
                yield Unit(number, start=group, stop=group + 1, size=file.size / file.row_groups)
        elif format.splits(file):
            for start in range(begin, file.size, range_bytes):
                yield Unit(number, start=start, stop=start + range_bytes, size=min(range_bytes, file.size - start))
        elif file.size:
            yield Unit(number, start=0, stop=None, size=file.size)


@dataclass
class _Queue:
    """A unit's blocks that are parsed and not yet taken."""

    unit: Unit
    blocks: deque[Block] = field(default_factory=deque)
    samples: int = 0  # in those blocks


class Reader:
    """Parses the units of `share` on threads, which start at once.

    Two limits bound the memory. Each thread may have begun three units that are not yet used up. And in a unit of many
    blocks, such as a compressed file, a thread waits once it has queued its part of `ahead` samples.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        share: Iterator[Unit],
        parser: Parser,
        threads: int,
        ahead: int,
        timers: StageTimers,
    ) -> None:
        self._files = files
        self._parser = parser
        self._timers = timers
        self._watch = FileWatch()
        self._max_queues = _QUEUES_PER_THREAD * threads
        self._max_queued_samples = ahead // (2 * threads)  # halved, as finished queues wait beside those being filled

        # With a condition for each kind of wait, a block wakes one thread and not all of them.
        self._lock = threading.Lock()  # guards all that follows
        self._block_came = threading.Condition(self._lock)
        self._unit_was_used_up = threading.Condition(self._lock)
        self._queue_shrank = threading.Condition(self._lock)
        self._share = share
        self._queues: deque[_Queue] = deque()  # in the units' order
        self._running_threads = threads
        self._closed = False
        for _ in range(threads):
            threading.Thread(target=self._work, name="reader", daemon=True).start()

    def next(self, timeout: float) -> Block | None:
        """Return the next block, or None after the last. A fault in reading is not raised, but comes as a block.

        Raises JobError if the block is not there within `timeout` seconds.
        """
        with self._lock:
            if not self._block_came.wait_for(self._has_block_or_ended, timeout):
                file = self._files[self._queues[0].unit.file]
                raise JobError(f"{file.path}: no data could be read in {timeout:g} s")
            if not self._queues:
                return None
            queue = self._queues[0]
            block = queue.blocks.popleft()
            queue.samples -= len(block.samples)
            if block.ends_unit:
                self._queues.popleft()
                self._unit_was_used_up.notify()
            else:
                self._queue_shrank.notify_all()
            return block

    def close(self) -> None:
        """Tell each thread to end after the block that it is parsing. Does not wait for that."""
        with self._lock:
            self._closed = True
            self._unit_was_used_up.notify_all()
            self._queue_shrank.notify_all()

    def _has_block_or_ended(self) -> bool:
        if self._queues:
            return bool(self._queues[0].blocks)
        return self._running_threads == 0

    def _work(self) -> None:
        while queue := self._begin_unit():
            for block in self._parse(queue.unit):
                self._put(queue, block)
                if self._closed:
                    # Another thread may be waiting in `next` for the rest of this unit.
                    ended = JobError("the job has ended")
                    self._put(queue, Block(block.samples, lines=0, bad=[], ends_unit=True, fault=ended))
                    break

    def _begin_unit(self) -> _Queue | None:
        """Wait for room and return the next unit's queue. None means that the calling thread must end."""
        with self._lock:
            self._unit_was_used_up.wait_for(lambda: self._closed or len(self._queues) < self._max_queues)
            unit = None if self._closed else next(self._share, None)
            if unit is None:
                self._running_threads -= 1
                self._unit_was_used_up.notify()  # this thread leaves the room to another, which then ends too
                self._block_came.notify()
                return None
            queue = _Queue(unit)
            self._queues.append(queue)
            return queue

    def _put(self, queue: _Queue, block: Block) -> None:
        """Add a block, and wait until there is room for the unit's next."""
        with self._lock:
            queue.blocks.append(block)
            queue.samples += len(block.samples)
            if self._queues and queue is self._queues[0]:
                self._block_came.notify()
            if not block.ends_unit:
                self._queue_shrank.wait_for(lambda: self._closed or queue.samples <= self._max_queued_samples)

    def _parse(self, unit: Unit) -> Iterator[Block]:
        file = self._files[unit.file]
        # A byte range is one block. Of other units the end shows only afterwards, so an empty block marks it.
        is_byte_range = unit.stop is not None and not file.container
        try:
            blocks = self._read_unchanged(file, unit, is_byte_range)
            while True:
                with self._timers.time("read"):
                    parsed = next(blocks, None)
                if parsed is None:
                    break
                self._timers.count("bytes", parsed.size)
                yield Block(parsed.samples, lines=parsed.lines, bad=parsed.bad, ends_unit=is_byte_range)
            if not is_byte_range:
                yield self._last_block()
        except Exception as fault:
            yield self._last_block(fault)

    def _read_unchanged(self, file: DataFile, unit: Unit, is_byte_range: bool) -> Iterator[Parsed]:
        """Look at the file after each block is read, so that no block of a changed file is used."""
        end_of_file = file.row_groups if file.container == "parquet" else file.size
        more_follows = unit.stop is not None and unit.stop < end_of_file
        try:
            for parsed in self._parser.read(file, unit.start, unit.stop):
                self._watch.check(file, more_follows=more_follows or not is_byte_range)
                yield parsed
        except JobError:  # such as a store's outage
            raise
        except Exception:
            self._watch.check(file)  # a change is the true cause of what looks like damage
            raise
        if not is_byte_range:
            self._watch.check(file, more_follows)

    def _last_block(self, fault: Exception | None = None) -> Block:
        return Block(self._parser.empty(), lines=0, bad=[], ends_unit=True, fault=fault)

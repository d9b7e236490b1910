"""Cutting the files into passes, when each worker has parsed only its share of them.

The files are divided into units, and unit i belongs to worker i mod W. A unit is parsed into one or more blocks. In
rounds, the workers tell each other the size of their next block. So all know every block's size, and agree where it
lies in the pass and in its file, although its samples stay with its owner.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psgpu.data.first_samples import too_many
from psgpu.data.formats.parser import Parser
from psgpu.data.reader import Block, Reader, Unit, units
from psgpu.data.samples import LINE_BITS, Samples
from psgpu.data.text_blocks import BadLine
from psgpu.distributed.collectives import Group
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.selection import selected_rows
from psgpu.worker.job_plan import DataPlan
from psgpu.worker.job_state import Phase, Position

_NAMED_BAD_LINES = 10


class Piece(NamedTuple):
    """Consecutive samples of a pass."""

    start: int  # the number of samples before them in the pass, on any worker
    samples: Samples  # their origins count lines within their block
    origin_before: int = 0  # add it to those, to get the file's number and the line within the file


class Skipped(NamedTuple):
    """A bad line that the user is told of."""

    number: int  # among the phase's bad lines, from 0
    file: int
    line: int
    reason: str


class _BlockSize(NamedTuple):
    """What a block's owner tells the other workers."""

    samples: int
    lines: int
    bad_lines: int
    ends_unit: int  # 0 or 1
    failed: int  # 0 or 1


_NO_BLOCK = _BlockSize(samples=-1, lines=0, bad_lines=0, ends_unit=0, failed=0)


@dataclass
class _Pending:
    """A block that has not been used up."""

    size: _BlockSize
    block: Block | None  # only its owner has it
    used: int = 0  # samples
    checked: bool = False
    too_many_bad_lines: bool = False  # with this block's, the phase exceeds the limit

    @property
    def faulty(self) -> bool:
        return bool(self.size.failed) or self.too_many_bad_lines

    @property
    def left(self) -> int:
        return self.size.samples - self.used


class Cutter:
    """One walk through a phase's files, from a position. All workers make the same calls."""

    def __init__(
        self,
        data: DataPlan,
        phase: Phase,
        start: Position,
        *,
        parser: Parser,
        group: Group,
        readers: int,
        most_readers: int,
        timeout: float,
        timers: StageTimers,
        report_skipped: Callable[[Skipped], None],
    ) -> None:
        """This worker has `readers` threads. The size of the units follows `most_readers`, on which all agree.

        The owners of the phase's first bad lines call `report_skipped` for each.
        """
        self._files = data.files[phase]
        self._selection = data.selections.get(phase)
        self._schema = data.columns.schema
        self._pass_size = data.pass_size
        self._max_bad_lines = data.max_bad_lines
        self._report_skipped = report_skipped
        self._group = group
        self._timeout = timeout

        def all_units() -> Iterator[Unit]:
            return units(self._files, data.format, most_readers * group.size, (start.file, start.start))

        own_units = itertools.islice(all_units(), group.rank, None, group.size)
        self._reader = Reader(self._files, own_units, parser, readers, data.pass_size, timers)
        self._later_units = all_units()
        self._unit = next(self._later_units, None)
        self._owner = 0  # of that unit
        self._pending: list[deque[_Pending]] = [deque() for _ in range(group.size)]  # by owner
        self._lines_before = start.lines  # in the file, before the current block
        self._samples_to_skip = start.samples
        self._total_bytes = sum(file.size for file in self._files)
        self._bytes_before = float(sum(file.size for file in self._files[: start.file]) + start.start)

        self.position = start._replace(samples=0)  # of the next sample
        self.bad_lines = start.bad_lines  # in the phase, up to the end of the current block
        self.size = 0  # samples in the pass that was cut last, over all workers

    @property
    def fraction(self) -> float:
        """The part of the phase's bytes that has been cut."""
        return self._bytes_before / self._total_bytes

    def close(self) -> None:
        self._reader.close()

    def cut(self) -> Iterator[Piece]:
        """Yield this worker's pieces of the next pass."""
        self.size = 0
        while self.size < self._pass_size:
            pending = self._next_pending()
            if pending is None:
                return
            if pending.faulty:
                raise self._shared_fault(pending)
            count = min(pending.left, self._pass_size - self.size)
            if pending.block:
                samples = pending.block.samples
                if count < len(samples):
                    samples = samples[pending.used : pending.used + count]
                yield Piece(self.size, samples, self._origin_before_block())
            self._use(pending, count)
            self.size += count

    def finished(self) -> bool:
        """Whether no sample is left. This moves `position` past any blocks without samples."""
        return self._next_pending() is None

    def _next_pending(self) -> _Pending | None:
        """Return the first block that has samples left or is faulty, or None at the end of the files."""
        while self._unit:
            queue = self._pending[self._owner]
            if not queue:
                self._exchange_sizes()
            pending = queue[0]
            if not pending.checked:
                self._check(pending)
            if pending.left or pending.faulty:
                return pending
            queue.popleft()
            self._lines_before += pending.size.lines
            if pending.size.ends_unit:
                self._go_to_next_unit(self._unit)
        return None

    def _go_to_next_unit(self, finished: Unit) -> None:
        self._bytes_before += finished.size
        self._owner = (self._owner + 1) % self._group.size
        self._unit = next(self._later_units, None)
        if self._unit is None:
            return
        if self._unit.file != finished.file:
            self._lines_before = 0
        self.position = Position(
            file=self._unit.file, start=self._unit.start, lines=self._lines_before, bad_lines=self.bad_lines
        )

    def _exchange_sizes(self) -> None:
        """Have every worker announce its next block. The current unit's owner certainly has one."""
        rank = self._group.rank
        # A worker that holds a later compressed file gets ahead, but by no more than a pass.
        samples_ahead = sum(pending.size.samples for pending in self._pending[rank])
        block = None
        if rank == self._owner or samples_ahead < self._pass_size:
            block = self._reader.next(self._timeout)
        own = _NO_BLOCK
        if block:
            own = _BlockSize(
                samples=len(block.samples),
                lines=block.lines,
                bad_lines=len(block.bad),
                ends_unit=block.ends_unit,
                failed=block.fault is not None,
            )
        for worker, numbers in enumerate(self._group.gather_integers(own)):
            size = _BlockSize(*numbers)
            if size != _NO_BLOCK:
                self._pending[worker].append(_Pending(size, block if worker == rank else None))

    def _check(self, pending: _Pending) -> None:
        """On first reaching a block: count bad lines, select samples, and skip those that a resumed job has had."""
        pending.checked = True
        bad_lines_before = self.bad_lines
        self.bad_lines += pending.size.bad_lines
        pending.too_many_bad_lines = pending.size.bad_lines > 0 and self.bad_lines > self._max_bad_lines
        if pending.block and not pending.too_many_bad_lines:
            assert self._unit
            named = pending.block.bad[: max(0, _NAMED_BAD_LINES - bad_lines_before)]
            for number, fault in enumerate(named, bad_lines_before):
                line = self._lines_before + int(fault.line)
                self._report_skipped(Skipped(number, self._unit.file, line, reason=str(fault)))
        self._select(pending)
        skipped = min(self._samples_to_skip, pending.left)
        self._use(pending, skipped)
        self._samples_to_skip -= skipped

    def _select(self, pending: _Pending) -> None:
        """This needs the samples' lines in their file, which are not known until the block is reached."""
        if self._selection is None or not pending.size.samples:
            return
        rows = np.empty(0, np.int64)
        if pending.block:
            rows = selected_rows(self._selection, self._schema, pending.block.samples, self._origin_before_block())
        (count,) = self._group.gather_integers([len(rows)])[self._owner]
        pending.size = pending.size._replace(samples=count)
        if pending.block:
            pending.block = pending.block._replace(samples=pending.block.samples[rows])

    def _use(self, pending: _Pending, count: int) -> None:
        pending.used += count
        self.position = self.position._replace(samples=self.position.samples + count)

    def _origin_before_block(self) -> int:
        assert self._unit
        return (self._unit.file << LINE_BITS) + self._lines_before

    def _located(self, fault: BadLine) -> Exception:
        assert self._unit
        return fault.at(self._files[self._unit.file], self._lines_before)

    def _shared_fault(self, pending: _Pending) -> Exception:
        """Return the block's error on every worker, although only its owner knows it."""
        own = None
        if pending.block:
            own = pending.block.fault
            if pending.too_many_bad_lines:
                allowed = max(0, self._max_bad_lines - (self.bad_lines - pending.size.bad_lines))
                own = too_many(pending.block.bad[allowed], self._max_bad_lines)
            if isinstance(own, BadLine):
                own = self._located(own)
        shared = self._group.gather_objects(own)[self._owner]
        assert shared
        return own or shared  # the owner's still has its traceback

"""Cutting the files into passes, when each worker has parsed only its share of them.

Unit i of the files belongs to worker i mod W. In rounds, the workers tell each other the size of their next
block, so that all keep the same ledger and agree where every block lies in the pass and in its file.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from psgpu.data.detect.file_format import too_many
from psgpu.data.formats.parser import Parser
from psgpu.data.reader import Block, Reader, Unit, units
from psgpu.data.samples import LINE_BITS, Samples
from psgpu.data.text_blocks import BadLine
from psgpu.distributed.collectives import Group
from psgpu.errors import warn
from psgpu.system.timers import StageTimers
from psgpu.worker.job_plan import Place, Position, Task

_REPORTED = 10  # bad lines that are named


@dataclass
class _Entry:
    samples: int
    lines: int
    bad: int
    ends_unit: bool
    failed: bool
    block: Block | None  # at its owner
    used: int = 0
    counted: bool = False


class Cutter:
    """One walk through a phase's files. All workers make the same calls."""

    def __init__(
        self, task: Task, place: Place, start: Position, parser: Parser, group: Group, stages: StageTimers
    ) -> None:
        self._files, self._group, self._pass_size = task.files[place.phase], group, task.pass_size
        self._timeout, self._most_bad, self._reports = task.config.timeout, parser.most_bad, place.epoch == 1
        ours, everyones = (units(self._files, task.format, task.readers * group.size, start[:2]) for _ in range(2))
        share = itertools.islice(ours, group.rank, None, group.size)
        self._reader = Reader(self._files, share, parser, task.config.readers or 1, task.pass_size, stages)
        self._units = enumerate(everyones)
        self._unit = next(self._units, None)
        self._ledger: list[deque[_Entry]] = [deque() for _ in range(group.size)]
        self._lines, self.bad_lines = start.lines, start.bad_lines  # before the current block, and with it
        self._skip, self.position = start.samples, start._replace(samples=0)
        self._total_bytes = sum(file.size for file in self._files)
        self._bytes = float(sum(file.size for file in self._files[: start.file]) + start.start)
        self.size = 0  # of the pass cut last

    @property
    def fraction(self) -> float:
        return self._bytes / self._total_bytes

    def close(self) -> None:
        self._reader.close()

    def cut(self) -> Iterator[tuple[int, Samples]]:
        """This worker's pieces of the next pass, each with the position of its first sample."""
        self.size = 0
        while self.size < self._pass_size and (found := self._current()):
            unit, entry = found
            if entry.failed:
                raise self._fault(unit, entry)
            count = min(entry.samples - entry.used, self._pass_size - self.size)
            if entry.block:
                piece = entry.block.samples[entry.used : entry.used + count]
                yield self.size, replace(piece, origin=piece.origin + (unit.file << LINE_BITS | self._lines))
            self._use(entry, count)
            self.size += count

    def finished(self) -> bool:
        return self._current() is None

    def _current(self) -> tuple[Unit, _Entry] | None:
        """The first block that has samples left or has failed."""
        while self._unit:
            number, unit = self._unit
            owner = number % self._group.size
            if not self._ledger[owner]:
                self._round(owner)
            entry = self._ledger[owner][0]
            if not entry.counted:
                self._count_bad(unit, entry)
                skipped = min(self._skip, entry.samples)
                self._use(entry, skipped)
                self._skip -= skipped
            if entry.used < entry.samples or entry.failed:
                return unit, entry
            self._ledger[owner].popleft()
            self._lines += entry.lines
            if entry.ends_unit:
                self._bytes += unit.size
                self._unit = next(self._units, None)
                if self._unit:
                    self._lines *= self._unit[1].file == unit.file
                    self.position = Position(*self._unit[1][:2], self._lines, self.bad_lines)
        return None

    def _use(self, entry: _Entry, count: int) -> None:
        entry.used += count
        self.position = self.position._replace(samples=self.position.samples + count)

    def _count_bad(self, unit: Unit, entry: _Entry) -> None:
        room, entry.counted = self._most_bad - self.bad_lines, True
        if entry.bad > max(room, 0):
            entry.failed = True
            entry.block = entry.block and entry.block._replace(
                fault=too_many(entry.block.bad[max(room, 0)], self._most_bad)
            )
        elif entry.block and self._reports:
            for fault in entry.block.bad[: max(0, _REPORTED - self.bad_lines)]:
                warn(f"skipped {fault.at(self._files[unit.file], self._lines)}")
        self.bad_lines += entry.bad

    def _round(self, needed: int) -> None:
        own = self._ledger[self._group.rank]
        # A worker that holds a later compressed file gets ahead, but by no more than a pass.
        has_room = self._group.rank == needed or sum(entry.samples for entry in own) < self._pass_size
        block = self._reader.next(self._timeout) if has_room else None
        report = (
            [len(block.samples), block.lines, len(block.bad), block.ends_unit, bool(block.fault)] if block else [-1] * 5
        )
        for worker, (samples, lines, bad, ends_unit, failed) in enumerate(self._group.gather_integers(report)):
            if samples >= 0:
                held = block if worker == self._group.rank else None
                self._ledger[worker].append(_Entry(samples, lines, bad, bool(ends_unit), bool(failed), held))

    def _fault(self, unit: Unit, entry: _Entry) -> Exception:
        """The same error on every worker."""
        fault = entry.block.fault if entry.block else None
        if isinstance(fault, BadLine):
            fault = fault.at(self._files[unit.file], self._lines)
        shared: Exception = next(error for error in self._group.gather_objects(fault) if error)
        return fault or shared

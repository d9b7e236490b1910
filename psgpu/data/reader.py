"""Threads that parse one worker's share of the files, a bounded way ahead of its use."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from psgpu.data.formats.parser import Format, Parser
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BLOCK_BYTES, BadLine
from psgpu.errors import JobError
from psgpu.system.timers import StageTimers


class Unit(NamedTuple):
    """What one thread reads in one go: a byte range, a row group, or without `stop` a whole file."""

    file: int
    start: int
    stop: int | None
    size: float  # in bytes


class Block(NamedTuple):
    samples: Samples
    lines: int
    bad: list[BadLine]
    ends_unit: bool
    fault: Exception | None = None


def units(files: Sequence[DataFile], format: Format, threads: int, first: tuple[int, int] = (0, 0)) -> Iterator[Unit]:
    """In file order from `first`, a file's number and a start; small enough that every reader thread gets several."""
    size = min(BLOCK_BYTES, max(1 << 14, sum(file.size for file in files) // (16 * threads)))
    for number, file in enumerate(files[first[0] :], first[0]):
        begin = first[1] if number == first[0] else 0
        if file.container == "parquet":
            yield from (
                Unit(number, group, group + 1, file.size / file.row_groups) for group in range(begin, file.row_groups)
            )
        elif format.splits(file):
            yield from (
                Unit(number, start, start + size, min(size, file.size - start))
                for start in range(begin, file.size, size)
            )
        elif file.size:
            yield Unit(number, 0, None, file.size)


@dataclass
class _Output:
    unit: Unit
    blocks: deque[Block] = field(default_factory=deque)
    samples: int = 0


class Reader:
    """`next()` gives the blocks of the units in order, then None. A fault is a block too."""

    def __init__(
        self,
        files: Sequence[DataFile],
        share: Iterator[Unit],
        parser: Parser,
        threads: int,
        ahead: int,
        stages: StageTimers,
    ) -> None:
        """About `ahead` samples of compressed files may wait to be used."""
        self._files, self._parser, self._stages = files, parser, stages
        self._window, self._ahead = 3 * threads, ahead // (2 * threads)
        self._changed = threading.Condition()
        self._outputs: deque[_Output] = deque()
        self._share = share
        self._running, self._closed = threads, False
        for _ in range(threads):
            threading.Thread(target=self._work, name="reader", daemon=True).start()

    def next(self, timeout: float) -> Block | None:
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._outputs[0].blocks if self._outputs else not self._running, timeout
            ):
                raise JobError(
                    f"{self._files[self._outputs[0].unit.file].path}: no data could be read in {timeout:g} s"
                )
            if not self._outputs:
                return None
            output = self._outputs[0]
            block = output.blocks.popleft()
            output.samples -= len(block.samples)
            if block.ends_unit:
                self._outputs.popleft()
            self._changed.notify_all()
            return block

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or len(self._outputs) < self._window)
                unit = None if self._closed else next(self._share, None)
                if unit is None:
                    self._running -= 1
                    self._changed.notify_all()
                    return
                self._outputs.append(output := _Output(unit))
            for block in self._blocks(unit):
                self._deliver(output, block)
                if self._closed:
                    output.blocks.append(Block(block.samples, 0, [], True, JobError("the job has ended")))
                    break

    def _deliver(self, output: _Output, block: Block) -> None:
        with self._changed:
            output.blocks.append(block)
            output.samples += len(block.samples)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or block.ends_unit or output.samples <= self._ahead)

    def _blocks(self, unit: Unit) -> Iterator[Block]:
        file = self._files[unit.file]
        in_one = unit.stop is not None and not file.container
        try:
            blocks = self._parser.read(file, unit.start, unit.stop)
            while True:
                with self._stages.time("read"):
                    parsed = next(blocks, None)
                if parsed is None:
                    break
                self._stages.count("bytes", parsed.size)
                yield Block(parsed.samples, parsed.lines, parsed.bad, in_one)
            if not in_one:
                yield Block(self._parser.empty(), 0, [], True)
        except Exception as fault:
            yield Block(self._parser.empty(), 0, [], True, fault)

"""What the compiled parsers of one sample a line share: their buffers and their errors."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.data.formats.parser import Format, Parsed, Parser
from psgpu.data.key_hash import column_seed
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine, Text, after_lines, count_lines, read_blocks
from psgpu.errors import InputError
from psgpu.native.ragged import Ragged

# A row of the slot table that a kernel is given.
HOLDS_KEYS, VALUE_AT, WIDTH, KEY_AT, TEXT_AT, SEED = range(6)
ID, CONTENT = range(2)

# A kernel returns (fault, samples, lines, slot, position, number). The fault is 0 or its format's code.
Outcome = tuple[int, int, int, int, int, int]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class LineFormat(Format):
    has_every_slot: ClassVar[bool] = True  # in each line
    may_miss: ClassVar[bool] = True  # dense values

    def parser(self, columns: Columns, most_bad: int = 0) -> "LineParser":
        return LineParser(self, columns, most_bad)

    @abc.abstractmethod
    def run(self, parser: "LineParser", text: Text, *outputs: NDArray[Any]) -> Outcome:
        """Fill values, origin, sizes, keys, offsets and spans: the start and length of each id and content."""

    @abc.abstractmethod
    def explain(self, fault: int, slot: int, number: int, rest: str, columns: Columns) -> str:
        """The message for a fault; `rest` is the line from that place on."""

    def prefixes(self) -> Sequence[int]:
        """The texts that come before the slots: ID, CONTENT, or -1 for one to pass over."""
        return ()


class LineParser(Parser):
    def __init__(self, format: LineFormat, columns: Columns, most_bad: int) -> None:
        super().__init__(columns, most_bad)
        self._format = format
        key_at = {name: i for i, name in enumerate(columns.parsed)}
        rows = [(0, -1, 1, -1, text, 0) for text in format.prefixes()]
        for slot in format.slots:
            values, text = columns.values.get(slot.name, range(-1, 0)), ID if slot.name == columns.ins_id else -1
            seed = int(np.uint64(column_seed(slot.name)).view(np.int64))
            rows.append((slot.holds_keys, values.start, len(values), key_at.get(slot.name, -1), text, seed))
        self.table = np.array(rows, np.int64)

    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        if file.container:
            raise InputError(f"{file.path}: this is {file.container} data, and the job reads {self._format.name} text")
        return map(self.parse, read_blocks(file, start, stop))

    def empty(self) -> Samples:
        return self.parse(np.empty(0, np.uint8)).samples

    def parse(self, text: Text) -> Parsed:
        parts, bad, done, rest, most = [], list[BadLine](), 0, text, count_lines(text)
        while True:
            samples, lines, reason = self._until_fault(rest, most - done)
            parts.append(replace(samples, origin=samples.origin + done) if done else samples)
            done += lines
            if reason:
                bad.append(BadLine(done, reason))
            if not reason or len(bad) > self.most_bad:
                samples, bad = self.finish(Samples.concatenate(parts), bad, self._format.may_miss)
                return Parsed(samples, done, bad, len(text))
            rest = rest[after_lines(rest, lines) :]

    def _until_fault(self, text: Text, most: int) -> tuple[Samples, int, str | None]:
        # A sample takes some bytes, so blank lines cannot inflate the buffers.
        most = min(most, len(text) // (len(self.table) if self._format.has_every_slot else 2) + 1)
        values, origin, offsets = self.new_values(most), np.empty(most, np.int64), np.zeros(most + 1, np.int64)
        sizes = np.empty((most, len(self.columns.parsed)), np.uint16)
        keys, spans = np.empty(len(text) // 2 + 1, np.uint64), np.empty((2, 2, most), np.int64)
        fault, count, lines, slot, position, number = self._format.run(
            self, text, values, origin, sizes, keys, offsets, spans
        )
        whole = Ragged(text, offsets[:1])
        ids, content = (
            whole.spans(spans[kind, 0, :count], spans[kind, 1, :count]) if kind in self.table[:, TEXT_AT] else None
            for kind in (ID, CONTENT)
        )
        kept = Ragged(keys[: offsets[count]].copy(), offsets[: count + 1])
        samples = Samples(values[:count], origin[:count], sizes[:count], kept, ids, content)
        if not fault:
            return samples, lines, None
        rest = text[position : position + 60].tobytes().split(b"\n")[0].decode(errors="replace")
        return samples[np.arange(count)], lines, self._format.explain(fault, slot, number, rest, self.columns)

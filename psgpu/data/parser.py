"""What the compiled line parsers share: their buffers, their checks and their errors."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from psgpu.config.feed import Slot
from psgpu.config.job import FormatName
from psgpu.data.hashing import column_seed
from psgpu.data.ragged import Ragged
from psgpu.data.samples import Samples
from psgpu.data.schema import LABEL, SHOW, WEIGHT, Columns
from psgpu.data.text import BadLine, Text, count_lines

# A row of the slot table that a kernel is given.
HOLDS_KEYS, VALUE_AT, WIDTH, KEY_AT, TEXT_AT, SEED = range(6)
ID, CONTENT = range(2)

# A kernel returns (fault, samples, lines, slot, position, number). The fault is 0 or its format's code.
Outcome = tuple[int, int, int, int, int, int]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class LineFormat(abc.ABC):
    """A text format with one sample a line.

    Its kernel takes the text and the slot table, and fills values, origin, sizes, keys, offsets
    and spans: the start and length of each sample's id and content.
    """

    name: ClassVar[FormatName]
    hashes_any: ClassVar[bool]  # it can make keys from any slot
    slots: tuple[Slot, ...]

    @abc.abstractmethod
    def kernel(self) -> Callable[..., Outcome]: ...

    @abc.abstractmethod
    def explain(self, fault: int, slot: int, number: int, rest: str, columns: Columns) -> str:
        """The message for a fault; `rest` is the line from that place on."""

    def prefixes(self) -> Sequence[int]:
        """The texts, ID or CONTENT, that come before the slots."""
        return ()


class Parser:
    """Turns blocks into samples. Safe from any thread."""

    def __init__(self, format: LineFormat, columns: Columns) -> None:
        self._format, self._columns = format, columns
        key_at = {name: i for i, name in enumerate(columns.keys)}
        rows = [(0, -1, 1, -1, text, 0) for text in format.prefixes()]
        for slot in format.slots:
            values = columns.values.get(slot.name, range(-1, 0))
            text, seed = (
                ID if slot.name == columns.ins_id else -1,
                np.uint64(column_seed(slot.name)).view(np.int64),
            )
            rows.append((slot.holds_keys, values.start, len(values), key_at.get(slot.name, -1), text, int(seed)))
        self._table = np.array(rows, np.int64)

    def empty(self) -> Samples:
        return self.parse(np.empty(0, np.uint8))[0]

    def parse(self, text: Text) -> tuple[Samples, int]:
        """The samples, whose origin is their line in the block, and the number of lines."""
        # A sample takes at least a byte per slot, so blank lines cannot inflate the buffers.
        most = min(count_lines(text), len(text) // len(self._table) + 1)
        values = np.empty((most, self._columns.value_count), np.float32)
        values[:, SHOW] = values[:, WEIGHT] = 1
        origin, offsets = np.empty(most, np.int64), np.zeros(most + 1, np.int64)
        sizes = np.empty((most, len(self._columns.keys)), np.uint16)
        keys = np.empty(len(text) // 2 + 1, np.uint64)
        spans = np.empty((2, 2, most), np.int64)
        outcome = self._format.kernel()(text, self._table, values, origin, sizes, keys, offsets, spans)
        fault, count, lines, slot, position, number = outcome
        self._check_labels(values[:count], origin)
        if fault:
            rest = text[position : position + 40].tobytes().split(b"\n")[0].decode(errors="replace")
            raise BadLine(lines, self._format.explain(fault, slot, number, rest, self._columns))

        whole = Ragged(text, offsets[:1])
        ids, content = (
            whole.spans(spans[kind, 0, :count], spans[kind, 1, :count]) if kind in self._table[:, TEXT_AT] else None
            for kind in (ID, CONTENT)
        )
        kept = Ragged(keys[: offsets[count]].copy(), offsets[: count + 1])
        return Samples(values[:count], origin[:count], sizes[:count], kept, ids, content), lines

    def _check_labels(self, values: NDArray[np.float32], origin: Integers) -> None:
        labels, shows = values[:, LABEL], values[:, SHOW]
        labels[labels == -1] = 0
        for row in np.flatnonzero((labels < 0) | (labels > 1) | (shows < 0))[:1]:
            wrong_show = shows[row] < 0
            role, allowed = ("show", "at least 0") if wrong_show else ("label", "from 0 to 1, or -1")
            name, value = list(self._columns.values)[int(wrong_show)], values[row, int(wrong_show)]
            raise BadLine(origin[row], f'slot "{name}" is the {role} and holds {value:g}; it must be {allowed}')

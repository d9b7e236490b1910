"""Criteo's raw click logs: a label, 13 integers and 26 categories, separated by tabs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.columns import LABEL, Columns
from psgpu.data.formats.line_parser import KEY_AT, SEED, TEXT_AT, VALUE_AT, Integers, LineFormat, LineParser, Outcome
from psgpu.data.key_hash import value_key
from psgpu.data.text_blocks import Text
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import NEWLINE, SPACE, TAB, read_float

SLOTS = (
    Slot("label", holds_keys=False),
    *(Slot(f"I{number}", holds_keys=False) for number in range(1, 14)),
    *(Slot(f"C{number}", holds_keys=True, numeric=False) for number in range(1, 27)),
)
_TOO_FEW, _TOO_MANY, _BAD_NUMBER = range(1, 4)


@dataclass(frozen=True)
class Criteo(LineFormat):
    hashes_any = True
    name: FormatName = "criteo"
    slots: tuple[Slot, ...] = SLOTS

    def run(self, parser: LineParser, text: Text, *outputs: NDArray[Any]) -> Outcome:
        return _parse(text, parser.table, *outputs)

    def explain(self, fault: int, slot: int, number: int, rest: str, columns: Columns) -> str:
        name, shape = self.slots[slot].name, f"Criteo lines have {len(self.slots)} columns, separated by tabs."
        if fault == _BAD_NUMBER:
            cell = rest.split("\t")[0].strip()
            return f'slot "{name}" holds {cell!r}, which is not a number'
        return f'the line {"ends" if fault == _TOO_FEW else "goes on"} after slot "{name}". {shape}'


@kernel
def _parse(
    block: Text,
    table: Integers,
    values: NDArray[np.float32],
    origin: Integers,
    sizes: NDArray[np.uint16],
    keys: NDArray[np.uint64],
    offsets: Integers,
    spans: Integers,
) -> Outcome:
    text = at(block, 0)
    i = sample = line = written = 0
    while i < len(block):
        line += 1
        first = i
        while text[first] <= SPACE and text[first] != NEWLINE:
            first += 1
        if text[first] == NEWLINE:
            i = first + 1
            continue
        for slot in range(len(table)):
            role, start = at(table, slot * table.shape[1]), i
            while text[i] != TAB and text[i] != NEWLINE:
                i += 1
            if (text[i] == NEWLINE) != (slot == len(table) - 1):
                return _TOO_FEW if text[i] == NEWLINE else _TOO_MANY, sample, line, slot, i, 0
            end = i
            i += 1
            while start < end and text[start] <= SPACE:
                start += 1
            while start < end and text[end - 1] <= SPACE:
                end -= 1

            if role[VALUE_AT] >= 0:
                value = np.float32(np.nan)
                if start < end or role[VALUE_AT] == LABEL:
                    value, after = read_float(text, start)
                    if after != end:
                        return _BAD_NUMBER, sample, line, slot, start, 0
                values[sample, role[VALUE_AT]] = value
            if role[KEY_AT] >= 0:
                sizes[sample, role[KEY_AT]] = start < end
                if start < end:
                    at(keys, written)[0] = value_key(at(text, start), end - start, np.uint64(role[SEED]))
                    written += 1
            if role[TEXT_AT] >= 0:
                spans[role[TEXT_AT], 0, sample], spans[role[TEXT_AT], 1, sample] = start, end - start
        origin[sample] = line
        sample += 1
        offsets[sample] = written
    return 0, sample, line, 0, 0, 0

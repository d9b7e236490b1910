"""Criteo's raw click logs: a label, 13 integers and 26 categories, separated by tabs."""

from dataclasses import dataclass

import numpy as np

from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.columns import LABEL, Columns
from psgpu.data.formats.line_parser import (
    KEY_AT,
    SEED,
    TEXT_AT,
    VALUE_AT,
    Buffers,
    Integers,
    KernelResult,
    LineFormat,
    faulted,
    finished,
)
from psgpu.data.key_hash import value_key
from psgpu.data.text_blocks import Text
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import NEWLINE, SPACE, TAB, read_float, skip_space

INTEGER_SLOTS = tuple(Slot(f"I{number}", holds_keys=False) for number in range(1, 14))
CATEGORY_SLOTS = tuple(Slot(f"C{number}", holds_keys=True, numeric=False) for number in range(1, 27))
UNLABELLED_SLOTS = INTEGER_SLOTS + CATEGORY_SLOTS
SLOTS = (Slot("label", holds_keys=False), *UNLABELLED_SLOTS)

_TOO_FEW_CELLS, _TOO_MANY_CELLS, _BAD_NUMBER = range(1, 4)


@dataclass(frozen=True)
class Criteo(LineFormat):
    hashes_keys = True
    name: FormatName = "criteo"
    slots: tuple[Slot, ...] = SLOTS

    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        return _parse(text, roles, out)

    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        name = self.slots[outcome.slot].name
        if outcome.fault == _BAD_NUMBER:
            cell = excerpt.split("\t")[0].strip()
            return f'slot "{name}" holds {cell!r}, which is not a number'
        what = "ends" if outcome.fault == _TOO_FEW_CELLS else "goes on"
        return f'the line {what} after slot "{name}". Criteo lines have {len(self.slots)} columns, separated by tabs.'


@kernel
def _parse(block: Text, roles: Integers, out: Buffers) -> KernelResult:
    """Parse lines with one cell for each slot. An empty cell gives no key, and NaN as a number other than the label."""
    text = at(block, 0)
    i = sample = line = keys_written = 0
    while i < len(block):
        line += 1
        first_visible = skip_space(text, i)
        if text[first_visible] == NEWLINE:
            i = first_visible + 1
            continue

        for slot in range(len(roles)):
            role = at(roles, slot * roles.shape[1])
            start = i
            while text[i] != TAB and text[i] != NEWLINE:
                i += 1
            ends_line = text[i] == NEWLINE
            is_last_slot = slot == len(roles) - 1
            if ends_line != is_last_slot:
                return faulted(_TOO_FEW_CELLS if ends_line else _TOO_MANY_CELLS, sample, line, slot, i)
            end = i
            i += 1
            while start < end and text[start] <= SPACE:
                start += 1
            while start < end and text[end - 1] <= SPACE:
                end -= 1
            has_value = start < end

            if role[VALUE_AT] >= 0:
                value = np.float32(np.nan)
                if has_value or role[VALUE_AT] == LABEL:
                    value, number_end = read_float(text, start)
                    if number_end != end:
                        return faulted(_BAD_NUMBER, sample, line, slot, start)
                out.values[sample, role[VALUE_AT]] = value
            if role[KEY_AT] >= 0:
                out.sizes[sample, role[KEY_AT]] = 1 if has_value else 0
                if has_value:
                    at(out.keys, keys_written)[0] = value_key(at(text, start), end - start, np.uint64(role[SEED]))
                    keys_written += 1
            if role[TEXT_AT] >= 0:
                out.text_starts[role[TEXT_AT], sample] = start
                out.text_lengths[role[TEXT_AT], sample] = end - start

        out.origin[sample] = line
        sample += 1
        out.key_offsets[sample] = keys_written
    return finished(sample, line)

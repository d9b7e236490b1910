"""Criteo's raw click logs: a label, 13 integers and 26 categories, separated by tabs or by commas."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from psgpu.config.sections import FormatName
from psgpu.config.slot import Slot
from psgpu.data.columns import LABEL, Columns
from psgpu.data.formats.lines.line_parser import (
    IS_OPTIONAL,
    KEY_AT,
    KEYS_RUN,
    NUMBERS_RUN,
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
from psgpu.data.key_hash import value_key, word_keys
from psgpu.data.text_blocks import Text
from psgpu.native.jit import Pointer, at, inline, kernel, signed, trailing_zeros
from psgpu.native.number_text import SPACE, read_float, skip_space
from psgpu.native.separators import find_cell_ends, find_comma_ends
from psgpu.native.short_numbers import lowest_bits, read_short_floats, small_number

INTEGER_SLOTS = tuple(Slot(f"I{number}", holds_keys=False) for number in range(1, 14))
CATEGORY_SLOTS = tuple(Slot(f"C{number}", holds_keys=True, numeric=False) for number in range(1, 27))
UNLABELLED_SLOTS = INTEGER_SLOTS + CATEGORY_SLOTS
SLOTS = (Slot("label", holds_keys=False), *UNLABELLED_SLOTS)

_TOO_FEW_CELLS, _TOO_MANY_CELLS, _BAD_NUMBER, _QUOTED = range(1, 5)
_COMMA = ord(",")


@dataclass(frozen=True)
class Criteo(LineFormat):
    hashes_keys = True
    name: FormatName = "criteo"
    slots: tuple[Slot, ...] = SLOTS

    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        return _parse(text, roles, roles[:, SEED].astype(np.uint64), out)

    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        if outcome.fault == _QUOTED:
            return "the line has quotes, which Criteo lines do not. Read it with --format csv and --columns."
        name = self.slots[outcome.slot].name
        if outcome.fault == _BAD_NUMBER:
            cell = excerpt.encode()[: outcome.found].decode(errors="replace")
            advice = ". A file with a header is read with --format csv." if cell.lower() == name.lower() else ""
            return f'slot "{name}" holds {cell!r}, which is not a number{advice}'
        what = "ends" if outcome.fault == _TOO_FEW_CELLS else "goes on"
        return (
            f'the line {what} after slot "{name}". '
            f"Criteo lines have {len(self.slots)} columns, separated by tabs or by commas."
        )


@kernel
def _parse(block: Text, roles: Integers, seeds: NDArray[np.uint64], out: Buffers) -> KernelResult:
    """Parse lines with one cell for each slot. An empty cell gives no key, and NaN as a number other than the label.

    A line without a tab is split at its commas, so the files of one job need not agree on that.

    Quick readers take the runs of numbers and of keys in a line that has the right number of cells. The cells that they
    leave are then read one by one, in order, so the first fault is the one that is reported.
    """
    text = at(block, 0)
    ends = at(out.ends, 0)
    slot_count = len(roles)
    key_count = out.sizes.shape[1]
    i = sample = line = keys_written = 0
    while i < len(block):
        line += 1
        cells, newline = find_cell_ends(text, i, ends)
        is_blank = skip_space(text, i) == newline
        if cells == 1:
            cells, has_quote = find_comma_ends(text, i, ends)
            if has_quote:  # it would become part of a key
                return faulted(_QUOTED, sample, line, 0, i)
            is_blank = _has_only_commas(text, i, newline)
        i = newline + 1
        if is_blank:
            continue

        values = at(out.values, sample * out.values.shape[1])
        sizes = at(out.sizes, sample * key_count)
        keys = at(out.keys, keys_written)  # at first with a place for each slot, whether or not it has a key
        if cells == slot_count:
            left = _read_runs(text, ends, roles, seeds, values, keys, sizes)
        else:
            left = lowest_bits(slot_count)
        while left:
            slot = trailing_zeros(left)
            left &= left - np.uint64(1)
            role = at(roles, slot * roles.shape[1])
            ends_line = slot == cells - 1
            is_last_slot = slot == slot_count - 1
            if ends_line != is_last_slot:
                return faulted(_TOO_FEW_CELLS if ends_line else _TOO_MANY_CELLS, sample, line, slot, newline)
            start = ends[slot] + 1
            end = signed(ends[slot + 1])
            while start < end and text[start] <= SPACE:
                start += 1
            while start < end and text[end - 1] <= SPACE:
                end -= 1
            has_value = start < end

            if role[VALUE_AT] >= 0:
                value = np.float32(np.nan)
                small = small_number(text, at(ends, slot))
                if small >= 0:
                    value = np.float32(small)
                elif has_value or role[VALUE_AT] == LABEL:
                    value, number_end = read_float(text, start)
                    if number_end != end:
                        if not role[IS_OPTIONAL]:
                            return faulted(_BAD_NUMBER, sample, line, slot, start, found=end - start)
                        value = np.float32(np.nan)
                values[role[VALUE_AT]] = value
            if role[KEY_AT] >= 0:
                sizes[role[KEY_AT]] = has_value
                if has_value:
                    keys[role[KEY_AT]] = value_key(at(text, start), end - start, seeds[slot])
            if role[TEXT_AT] >= 0:
                out.text_starts[role[TEXT_AT], sample] = start
                out.text_lengths[role[TEXT_AT], sample] = end - start

        keys_written += _close_gaps(keys, sizes, key_count)
        out.origin[sample] = line
        sample += 1
        out.key_offsets[sample] = keys_written
    return finished(sample, line)


@inline
def _has_only_commas(text: Pointer, i: int, newline: int) -> bool:
    """Whether the line has nothing but commas and white space, as a spreadsheet's empty row."""
    while i < newline and (text[i] <= SPACE or text[i] == _COMMA):
        i += 1
    return i == newline


@inline
def _read_runs(
    text: Pointer,
    ends: Pointer,
    roles: Integers,
    seeds: NDArray[np.uint64],
    values: Pointer,
    keys: Pointer,
    sizes: Pointer,
) -> np.uint64:
    """Read what the quick readers can of a line, and return a mask of the other cells. There are fewer than 64."""
    left = np.uint64(0)
    slot = 0
    while slot < len(roles):
        role = at(roles, slot * roles.shape[1])
        if role[NUMBERS_RUN]:
            count = role[NUMBERS_RUN]
            refused = read_short_floats(text, at(ends, slot), count, at(values, role[VALUE_AT]))
        elif role[KEYS_RUN]:
            count = role[KEYS_RUN]
            first = role[KEY_AT]
            refused = word_keys(text, at(ends, slot), count, at(seeds, slot), at(keys, first), at(sizes, first))
        else:
            count = 1
            refused = np.uint64(1)
        left |= refused << np.uint64(slot)
        slot += count
    return left


@inline
def _close_gaps(keys: Pointer, sizes: Pointer, count: int) -> int:
    """Move the keys of size 1 together, and return their number. A branch on each could not be predicted."""
    kept = 0
    for k in range(count):
        keys[kept] = keys[k]
        kept += sizes[k]
    return kept

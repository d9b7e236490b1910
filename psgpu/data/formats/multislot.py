"""Paddle's MultiSlot text: for each slot, a count and that many values."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.config.paddle.data_feed import Slot
from psgpu.data.columns import Columns
from psgpu.data.formats.line_parser import (
    CONTENT,
    HOLDS_KEYS,
    ID,
    KEY_AT,
    TEXT_AT,
    VALUE_AT,
    WIDTH,
    Integers,
    LineFormat,
    LineParser,
    Outcome,
)
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import Text
from psgpu.native.jit import at, kernel, load, signed
from psgpu.native.number_text import NEWLINE, SPACE, read_float, read_key, read_unsigned, skip_space, skip_token

_NO_COUNT, _BAD_COUNT, _WRONG_WIDTH, _TOO_MANY, _CUT_SHORT, _BAD_KEY, _BAD_FLOAT, _SURPLUS = range(1, 9)
_ONE_VALUE = int.from_bytes(b"1 ", "little")


@dataclass(frozen=True)
class MultiSlot(LineFormat):
    may_miss = False
    has_id: bool = False
    has_content: bool = False
    has_logkey: bool = False

    def prefixes(self) -> Sequence[int]:
        return [-1 if self.has_logkey else ID] * self.has_id + [CONTENT] * self.has_content + [ID] * self.has_logkey

    def run(self, parser: LineParser, text: Text, *outputs: NDArray[Any]) -> Outcome:
        return _parse(text, parser.table, *outputs)

    def with_widths(self, line: bytes) -> "MultiSlot":
        """Take the widths that the feed leaves open from a line. If it is bad, the parser will say how."""
        tokens, slots = line.split(), list[Slot](self.slots)
        position = 2 * len(self.prefixes())
        with contextlib.suppress(IndexError, ValueError):
            for i, slot in enumerate(slots):
                count = int(tokens[position])
                if not 0 <= count < len(tokens) - position:
                    break
                slots[i] = replace(slot, width=slot.width or count)
                position += count + 1
        return replace(self, slots=tuple(slots))

    def explain(self, fault: int, slot: int, number: int, rest: str, columns: Columns) -> str:
        names = (
            ["the instance id"] * self.has_id + ["the content"] * self.has_content + ["the log key"] * self.has_logkey
        )
        place = [*names, *(f'slot "{slot.name}"' for slot in self.slots)][slot]
        token = repr((rest.split() or [""])[0])
        order = "Does --data-feed list the slots in the files' order?"
        if not self.has_id:
            order += " Do the lines begin with an id (--parse-ins-id)?"
        if fault == _WRONG_WIDTH:
            values = columns.values.get(self.slots[slot - len(names)].name) if slot >= len(names) else None
            return f"{place} announces {number} values but must have {len(values or [0])} in every line. {order}"
        return {
            _NO_COUNT: f"the line ends before {place}. {order}",
            _BAD_COUNT: f"{place} must begin with a count, not {token}. {order}",
            _TOO_MANY: f"{place} announces {number} values; the limit is {MAX_KEYS_IN_SLOT}. {order}",
            _CUT_SHORT: f"{place} announces {number >> 16} values but the line ends after {number & 0xFFFF}. {order}",
            _BAD_KEY: f"{place} holds {token}, which is not a 64-bit key. {order}",
            _BAD_FLOAT: f"{place} holds {token}, which is not a finite float32. {order}",
            _SURPLUS: f"{token} follows the last slot, {place.removeprefix('slot ')}. {order}",
        }[fault]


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
    text, out = at(block, 0), at(keys, 0)
    i = sample = line = written = 0
    while i < len(block):
        line += 1
        i = skip_space(text, i)
        if text[i] == NEWLINE:
            i += 1
            continue
        value, size = at(values, sample * values.shape[1]), at(sizes, sample * sizes.shape[1])
        for slot in range(len(table)):
            role = at(table, slot * table.shape[1])
            count = 1
            if load(at(text, i), np.uint16) == _ONE_VALUE:
                i += 2
                if role[KEY_AT] >= 0 and (role[VALUE_AT] & role[TEXT_AT]) < 0:  # most slots: one plain key
                    key, end = read_unsigned(text, i)
                    if end >= 0 and text[end] == SPACE and text[end + 1] > SPACE:
                        out[written], size[role[KEY_AT]] = key, key != 0
                        written, i = written + (key != 0), end + 1
                        continue
            else:
                announced, end = read_unsigned(text, i)
                if end < 0 or text[end] > SPACE:
                    return _NO_COUNT if text[i] == NEWLINE else _BAD_COUNT, sample, line, slot, i, 0
                count, i = signed(min(announced, np.uint64(2**63 - 1))), end
                if count > MAX_KEYS_IN_SLOT:
                    return _TOO_MANY, sample, line, slot, i, count
            if (role[VALUE_AT] >= 0 or role[TEXT_AT] >= 0) and count != role[WIDTH]:
                return _WRONG_WIDTH, sample, line, slot, i, count

            first = written
            i = skip_space(text, i)
            for j in range(count):
                if text[i] == NEWLINE:
                    return _CUT_SHORT, sample, line, slot, i, count << 16 | j
                if role[KEY_AT] >= 0 or (role[VALUE_AT] >= 0 and role[HOLDS_KEYS]):
                    key, end = read_key(text, i)
                    if end < 0 or text[end] > SPACE:
                        return _BAD_KEY, sample, line, slot, i, 0
                    out[written] = key
                    written += key != 0 and role[KEY_AT] >= 0  # key 0 is padding
                    if role[VALUE_AT] >= 0:
                        value[role[VALUE_AT] + j] = read_float(text, i)[0]
                elif role[VALUE_AT] >= 0:
                    value[role[VALUE_AT] + j], end = read_float(text, i)
                    if end < 0 or text[end] > SPACE:
                        return _BAD_FLOAT, sample, line, slot, i, 0
                else:
                    end = skip_token(text, i)
                if role[TEXT_AT] >= 0:
                    spans[role[TEXT_AT], 0, sample], spans[role[TEXT_AT], 1, sample] = i, end - i
                i = end + 1 if text[end] == SPACE and text[end + 1] > SPACE else skip_space(text, end)
            if role[KEY_AT] >= 0:
                size[role[KEY_AT]] = written - first
        if text[i] != NEWLINE:
            return _SURPLUS, sample, line, len(table) - 1, i, 0
        i += 1
        origin[sample] = line
        sample += 1
        offsets[sample] = written
    return 0, sample, line, 0, 0, 0

"""Paddle's MultiSlot text: for each slot, a count and that many values.

Before its slots a line may have an instance id, a content and a log key, each written like a slot of one value.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from psgpu.data.columns import Columns
from psgpu.data.formats.line_parser import (
    CONTENT,
    HOLDS_KEYS,
    ID,
    KEY_AT,
    NOWHERE,
    TEXT_AT,
    VALUE_AT,
    WIDTH,
    Buffers,
    Integers,
    KernelResult,
    LineFormat,
    faulted,
    finished,
    quoted_token,
)
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import Text
from psgpu.native.jit import at, kernel, load, signed
from psgpu.native.number_text import NEWLINE, SPACE, read_float, read_key, read_unsigned, skip_space, skip_token

_NO_COUNT, _BAD_COUNT, _WRONG_WIDTH, _TOO_MANY, _CUT_SHORT, _BAD_KEY, _BAD_FLOAT, _SURPLUS = range(1, 9)
_COUNT_OF_ONE = int.from_bytes(b"1 ", "little")
_MAX_INT64 = np.uint64(2**63 - 1)


@dataclass(frozen=True)
class MultiSlot(LineFormat):
    may_lack_dense = False
    has_id: bool = False
    has_content: bool = False
    has_logkey: bool = False

    def prefixes(self) -> Sequence[int]:
        return list(self._prefixes_by_name().values())

    def _prefixes_by_name(self) -> dict[str, int]:
        prefixes = {}
        if self.has_id:
            prefixes["the instance id"] = NOWHERE if self.has_logkey else ID  # a log key takes the id's place
        if self.has_content:
            prefixes["the content"] = CONTENT
        if self.has_logkey:
            prefixes["the log key"] = ID
        return prefixes

    def with_widths(self, line: bytes) -> "MultiSlot":
        """Take the widths that the feed leaves open from a line. If the line is bad, the parser will say how."""
        tokens = line.split()
        slots = list(self.slots)
        position = 2 * len(self.prefixes())  # each has a count and a value
        with contextlib.suppress(IndexError, ValueError):
            for i, slot in enumerate(slots):
                count = int(tokens[position])
                if not 0 <= count < len(tokens) - position:
                    break
                slots[i] = replace(slot, width=slot.width or count)
                position += count + 1
        return replace(self, slots=tuple(slots))

    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        return _parse(text, roles, out)

    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        prefixes = list(self._prefixes_by_name())
        if outcome.slot < len(prefixes):
            place = prefixes[outcome.slot]
            width = 1
        else:
            name = self.slots[outcome.slot - len(prefixes)].name
            place = f'slot "{name}"'
            width = len(columns.values[name]) if columns.values.get(name) else 1
        token = quoted_token(excerpt)
        announces = f"{place} announces {outcome.announced} values"
        reason = {
            _NO_COUNT: f"the line ends before {place}",
            _BAD_COUNT: f"{place} must begin with a count, not {token}",
            _WRONG_WIDTH: f"{announces} but must have {width} in every line",
            _TOO_MANY: f"{announces}; the limit is {MAX_KEYS_IN_SLOT}",
            _CUT_SHORT: f"{announces} but the line ends after {outcome.found}",
            _BAD_KEY: f"{place} holds {token}, which is not a 64-bit key",
            _BAD_FLOAT: f"{place} holds {token}, which is not a finite float32",
            _SURPLUS: f"{token} follows the last slot, {place.removeprefix('slot ')}",
        }[outcome.fault]
        advice = "Does --data-feed list the slots in the files' order?"
        if not self.has_id:
            advice += " Do the lines begin with an id (--parse-ins-id)?"
        return f"{reason}. {advice}"


@kernel
def _parse(block: Text, roles: Integers, out: Buffers) -> KernelResult:
    """Parse MultiSlot lines. Any byte up to the space, except the newline, separates tokens.

    Key 0 is padding and is dropped. Whether a key is 0 cannot be predicted, so there is no branch on it: every key is
    stored, and the count of keys grows by the result of the comparison.
    """
    text = at(block, 0)
    keys = at(out.keys, 0)
    i = sample = line = keys_written = 0
    while i < len(block):
        line += 1
        i = skip_space(text, i)
        if text[i] == NEWLINE:
            i += 1
            continue

        values = at(out.values, sample * out.values.shape[1])
        sizes = at(out.sizes, sample * out.sizes.shape[1])
        for slot in range(len(roles)):
            role = at(roles, slot * roles.shape[1])
            count = 1
            if load(at(text, i), np.uint16) == _COUNT_OF_ONE:
                i += 2
                # A short cut for most slots: one unsigned key, kept only as a key, then one space and the next slot.
                # Anything else is read again below. The AND of two numbers is negative only if both are NOWHERE.
                if role[KEY_AT] >= 0 and (role[VALUE_AT] & role[TEXT_AT]) < 0:
                    key, end = read_unsigned(text, i)
                    if end >= 0 and text[end] == SPACE and text[end + 1] > SPACE:
                        keys[keys_written] = key
                        keys_written += key != 0
                        sizes[role[KEY_AT]] = key != 0
                        i = end + 1
                        continue
            else:
                announced, end = read_unsigned(text, i)
                if end < 0 or text[end] > SPACE:
                    return faulted(_NO_COUNT if text[i] == NEWLINE else _BAD_COUNT, sample, line, slot, i)
                count = signed(min(announced, _MAX_INT64))
                i = end
                if count > MAX_KEYS_IN_SLOT:
                    return faulted(_TOO_MANY, sample, line, slot, i, announced=count)
            if (role[VALUE_AT] >= 0 or role[TEXT_AT] >= 0) and count != role[WIDTH]:
                return faulted(_WRONG_WIDTH, sample, line, slot, i, announced=count)

            keys_before = keys_written
            i = skip_space(text, i)
            for j in range(count):
                if text[i] == NEWLINE:
                    return faulted(_CUT_SHORT, sample, line, slot, i, announced=count, found=j)
                if role[KEY_AT] >= 0 or (role[VALUE_AT] >= 0 and role[HOLDS_KEYS]):
                    key, end = read_key(text, i)
                    if end < 0 or text[end] > SPACE:
                        return faulted(_BAD_KEY, sample, line, slot, i)
                    keys[keys_written] = key
                    keys_written += key != 0 and role[KEY_AT] >= 0
                    if role[VALUE_AT] >= 0:  # such as a label in a slot of type uint64
                        values[role[VALUE_AT] + j], _ = read_float(text, i)
                elif role[VALUE_AT] >= 0:
                    values[role[VALUE_AT] + j], end = read_float(text, i)
                    if end < 0 or text[end] > SPACE:
                        return faulted(_BAD_FLOAT, sample, line, slot, i)
                else:
                    end = skip_token(text, i)
                if role[TEXT_AT] >= 0:
                    out.text_starts[role[TEXT_AT], sample] = i
                    out.text_lengths[role[TEXT_AT], sample] = end - i
                # Mostly a single space follows, and then no loop is needed.
                i = end + 1 if text[end] == SPACE and text[end + 1] > SPACE else skip_space(text, end)
            if role[KEY_AT] >= 0:
                sizes[role[KEY_AT]] = keys_written - keys_before

        if text[i] != NEWLINE:
            return faulted(_SURPLUS, sample, line, len(roles) - 1, i)
        i += 1
        out.origin[sample] = line
        sample += 1
        out.key_offsets[sample] = keys_written
    return finished(sample, line)

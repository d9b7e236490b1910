"""Paddle's MultiSlot text: for each slot, a count and that many values.

Before its slots a line may have an instance id, a content and a log key, each written like a slot of one value.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from psgpu.data.columns import Columns
from psgpu.data.formats.lines.line_parser import (
    CONTENT,
    HOLDS_KEYS,
    ID,
    IS_OPTIONAL,
    KEY_AT,
    KEYS_RUN,
    NOWHERE,
    TEXT_AT,
    TOO_MANY_KEYS_ADVICE,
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
from psgpu.native.jit import Pointer, at, inline, kernel, load, signed, trailing_zeros
from psgpu.native.number_text import read_float, read_key, read_unsigned, skip_space
from psgpu.native.separators import find_token_ends
from psgpu.native.short_numbers import MOST_AT_ONCE, read_short_floats, read_short_keys, small_number

_NO_COUNT, _BAD_COUNT, _WRONG_WIDTH, _TOO_MANY, _CUT_SHORT, _BAD_KEY, _BAD_FLOAT, _SURPLUS = range(1, 9)
_COUNT_OF_ONE = int.from_bytes(b"1 ", "little")
_SHORTEST_RUN = 4
_TOKEN = re.compile(rb"\S+")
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
        prefix_tokens = 2 * len(self.prefixes())  # each has a count and a value
        tokens = itertools.islice(_TOKEN.finditer(line), prefix_tokens, None)  # there may be millions
        slots = list(self.slots)
        with contextlib.suppress(StopIteration, ValueError):
            for i, slot in enumerate(slots):
                count = int(next(tokens)[0])
                if not 0 <= count <= MAX_KEYS_IN_SLOT or len(list(itertools.islice(tokens, count))) < count:
                    break
                slots[i] = replace(slot, width=slot.width or count)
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
        if outcome.fault == _TOO_MANY:
            advice = f"{TOO_MANY_KEYS_ADVICE} {advice}"
        return f"{reason}. {advice}"


@kernel
def _parse(block: Text, roles: Integers, out: Buffers) -> KernelResult:
    """Parse MultiSlot lines. Any byte up to the space, except the newline, separates tokens. Key 0 is padding.

    The ends of a line's tokens are found first. A token mostly begins one byte after the end of the one before, and is
    tried from there with a quick reader. What that refuses is read again with a careful one, which finds the faults.
    """
    text = at(block, 0)
    ends = at(out.ends, 0)
    i = sample = line = keys_written = 0
    while i < len(block):
        line += 1
        tokens, newline = find_token_ends(text, i, ends)
        i = newline + 1
        if tokens == 0:
            continue

        values = at(out.values, sample * out.values.shape[1])
        sizes = at(out.sizes, sample * out.sizes.shape[1])
        token = slot = 0
        while slot < len(roles):
            role = at(roles, slot * roles.shape[1])
            keys = at(out.keys, keys_written)

            # Most slots have one key and are kept only as keys. A run of such slots is read at once.
            singles = _count_single_values(text, at(ends, token), min(role[KEYS_RUN], (tokens - token) // 2))
            if singles:
                good, may_have_zero = _read_keys(text, at(ends, token + 1), True, singles, keys)
                if good < singles:
                    return faulted(_BAD_KEY, sample, line, slot + good, skip_space(text, ends[token + 2 * good + 1]))
                single_sizes = at(sizes, role[KEY_AT])
                for k in range(singles):
                    single_sizes[k] = keys[k] != 0
                keys_written += _drop_zeros(keys, singles) if may_have_zero else singles
                token += 2 * singles
                slot += singles
                continue

            if token == tokens:
                return faulted(_NO_COUNT, sample, line, slot, newline)
            count = _read_count(text, at(ends, token))
            if count < 0:
                return faulted(_BAD_COUNT, sample, line, slot, skip_space(text, ends[token] + 1))
            token += 1
            if count > MAX_KEYS_IN_SLOT:
                return faulted(_TOO_MANY, sample, line, slot, newline, announced=count)
            if (role[VALUE_AT] >= 0 or role[TEXT_AT] >= 0) and count != role[WIDTH]:
                if count or not role[IS_OPTIONAL]:  # too many values are a sign of the wrong feed
                    return faulted(_WRONG_WIDTH, sample, line, slot, newline, announced=count)
                values[role[VALUE_AT]] = np.nan

            present = min(count, tokens - token)
            value_ends = at(ends, token)
            if role[KEY_AT] >= 0:
                good, may_have_zero = _read_keys(text, value_ends, False, present, keys)
                if good < present:
                    return faulted(_BAD_KEY, sample, line, slot, skip_space(text, value_ends[good]))
                size = _drop_zeros(keys, present) if may_have_zero else present
                sizes[role[KEY_AT]] = size
                keys_written += size
            elif role[VALUE_AT] >= 0 and role[HOLDS_KEYS] and not role[IS_OPTIONAL]:
                # Such as a label of type uint64, which must look like one.
                for k in range(present):
                    if small_number(text, at(value_ends, k)) < 0 and not _read_key(text, at(value_ends, k), keys):
                        return faulted(_BAD_KEY, sample, line, slot, skip_space(text, value_ends[k]))
            if role[VALUE_AT] >= 0:
                good = _read_floats(text, value_ends, present, at(values, role[VALUE_AT]))
                if good < present:
                    if not role[IS_OPTIONAL]:
                        return faulted(_BAD_FLOAT, sample, line, slot, skip_space(text, value_ends[good]))
                    values[role[VALUE_AT]] = np.nan
            if present < count:
                return faulted(_CUT_SHORT, sample, line, slot, newline, announced=count, found=present)
            token += count
            if role[TEXT_AT] >= 0 and count:
                start = skip_space(text, ends[token - 1])
                out.text_starts[role[TEXT_AT], sample] = start
                out.text_lengths[role[TEXT_AT], sample] = ends[token] - start
            slot += 1

        if token < tokens:
            return faulted(_SURPLUS, sample, line, len(roles) - 1, skip_space(text, ends[token] + 1))
        out.origin[sample] = line
        sample += 1
        out.key_offsets[sample] = keys_written
    return finished(sample, line)


@inline
def _read_count(text: Pointer, ends: Pointer) -> int:
    """Return the value of the token after `ends[0]`, or -1 if it is not an unsigned number."""
    count = small_number(text, ends)
    if count >= 0:
        return count
    announced, end = read_unsigned(text, skip_space(text, ends[0] + 1))
    return signed(min(announced, _MAX_INT64)) if end == ends[1] else -1


@inline
def _read_key(text: Pointer, ends: Pointer, key: Pointer) -> bool:
    """Read the token after `ends[0]` carefully, and return whether it is a key."""
    key[0], end = read_key(text, skip_space(text, ends[0]))
    return bool(end == ends[1])


@inline
def _count_single_values(text: Pointer, ends: Pointer, most: int) -> int:
    """Return how many slots in a row, up to `most`, begin with "1" and a space; 0 if they are fewer than four.

    Four are tested with one branch, so that its way can be guessed even where the counts are random.
    """
    slots = 0
    while slots + _SHORTEST_RUN <= most:
        differences = 0
        for k in range(_SHORTEST_RUN):
            differences |= load(at(text, ends[2 * (slots + k)] + 1), np.uint16) ^ _COUNT_OF_ONE
        if differences:
            break
        slots += _SHORTEST_RUN
    while 0 < slots < most and load(at(text, ends[2 * slots] + 1), np.uint16) == _COUNT_OF_ONE:
        slots += 1
    return slots


@inline
def _read_keys(text: Pointer, ends: Pointer, every_other: bool, count: int, keys: Pointer) -> tuple[int, bool]:
    """Read `count` tokens, or those before a bad one. Return how many those are, and whether one may be 0.

    Up to LANES - 1 places after the keys are overwritten.
    """
    step = 2 if every_other else 1
    may_be_zero = np.uint64(0)
    for first in range(0, count, MOST_AT_ONCE):
        part = min(MOST_AT_ONCE, count - first)
        refused, zeros = read_short_keys(text, at(ends, first * step), every_other, part, at(keys, first))
        may_be_zero |= zeros | refused
        while refused:
            k = first + trailing_zeros(refused)
            refused &= refused - np.uint64(1)
            if not _read_key(text, at(ends, k * step), at(keys, k)):
                return k, True
    return count, bool(may_be_zero)


@inline
def _drop_zeros(keys: Pointer, count: int) -> int:
    """Move the keys other than 0 together, and return their number. A branch on each could not be predicted."""
    kept = 0
    for k in range(count):
        key = keys[k]
        keys[kept] = key
        kept += key != 0
    return kept


@inline
def _read_floats(text: Pointer, ends: Pointer, count: int, values: Pointer) -> int:
    """Read `count` tokens, or those before a bad one, and return how many those are."""
    small = small_number(text, ends) if count == 1 else -1
    if small >= 0:  # such as a label
        values[0] = small
        return 1
    for first in range(0, count, MOST_AT_ONCE):
        refused = read_short_floats(text, at(ends, first), min(MOST_AT_ONCE, count - first), at(values, first))
        while refused:
            k = first + trailing_zeros(refused)
            refused &= refused - np.uint64(1)
            values[k], end = read_float(text, skip_space(text, ends[k]))
            if end != ends[k + 1]:
                return k
    return count

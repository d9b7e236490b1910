"""Lines of `a:b` tokens in any order: PaddleRec's `slot:value` and `feasign:slot`, and libsvm.

A libsvm line begins with a bare label and may end in a comment. An index that is listed as a slot is dense. Any other
index must have the value 1, which makes it a key of the first slot, or 0.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psgpu.data.columns import DENSE, Columns
from psgpu.data.formats.lines.line_parser import (
    ID,
    IS_OPTIONAL,
    KEY_AT,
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
from psgpu.data.formats.lines.slot_lookup import SlotLookup, find_slot, new_lookup, remember_unknown, slot_entries
from psgpu.data.formats.lines.tokens import (
    LineKeys,
    add_key,
    begin_sample,
    end_sample,
    ends_tokens,
    find_colon,
    new_line_keys,
    next_line,
)
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import Text
from psgpu.native.jit import at, kernel
from psgpu.native.number_text import PADDING, read_float, read_key, skip_space, skip_token

_TOKEN_SHAPES = {"slot-value": "slot:value", "feasign-slot": "feasign:slot", "libsvm": "index:value"}
NAMES = tuple(_TOKEN_SHAPES)

_NO_COLON, _BAD_KEY, _BAD_FLOAT, _WRONG_WIDTH, _TOO_MANY, _NOT_BINARY = range(1, 7)
_NO_SLOT = -1


class _Syntax(NamedTuple):
    """Slots are given as rows of the roles."""

    is_libsvm: bool
    slot_comes_last: bool  # in a token
    first_slot: int  # 1 if lines begin with an id, and else 0
    label_slot: int  # for libsvm's bare label, or _NO_SLOT


@dataclass(frozen=True)
class Pairs(LineFormat):
    has_every_slot = False
    has_id: bool = False

    def prefixes(self) -> Sequence[int]:
        return [ID] if self.has_id else []

    @functools.cached_property
    def _syntax(self) -> _Syntax:
        names = [slot.name for slot in self.slots]
        first_slot = len(self.prefixes())
        return _Syntax(
            is_libsvm=self.name == "libsvm",
            slot_comes_last=self.name == "feasign-slot",
            first_slot=first_slot,
            label_slot=first_slot + names.index("label") if "label" in names else _NO_SLOT,
        )

    @functools.cached_property
    def _slot_entries(self) -> Integers:
        return slot_entries([slot.name for slot in self.slots], self._syntax.first_slot)

    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        outcome = self._run(text, roles, out, unknown)
        if outcome.fault == _NO_COLON and roles[:, IS_OPTIONAL].any():
            outcome = self._run(self._without_empty_labels(text, roles), roles, out, unknown)
        return outcome

    def _run(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        lookup = new_lookup(self._slot_entries)
        outcome = _parse(text, roles, self._syntax, lookup, new_line_keys(text, roles, out), out)
        remember_unknown(lookup, text, unknown)
        return outcome

    def _without_empty_labels(self, text: Text, roles: Integers) -> Text:
        """Return a copy in which an optional slot's `click:` is spaces. A test for it in the kernel slows training."""
        are_optional = roles[self._syntax.first_slot :, IS_OPTIONAL]
        names = "|".join(re.escape(self.slots[slot].name) for slot in np.flatnonzero(are_optional))
        token = f":(?:{names})" if self._syntax.slot_comes_last else f"(?:{names}):"
        # A line's first token goes only if a whole pair follows, as a blank line would be no sample.
        beside_another = rf"(?<!\S){token}(?=[ \t].*[^\s:]:[^\s:])|(?<=\S[ \t]){token}(?!\S)"
        blanked = re.sub(beside_another.encode(), lambda match: b" " * len(match[0]), text.tobytes())
        return np.frombuffer(bytearray(blanked + bytes(PADDING)), np.uint8)[: len(text)]

    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        token = quoted_token(excerpt)
        if outcome.fault == _NO_COLON:
            advice = "" if self.has_id else " Do the lines begin with an id (--parse-ins-id)?"
            return f"{token} is not {_TOKEN_SHAPES[self.name]}.{advice}"
        if self.name == "libsvm" and token.count(":") == 2:
            return f"{token} is not index:value. For field:index:value, give --format libffm."
        if self.name == "libsvm" and outcome.fault == _BAD_FLOAT and ":" in token:
            return f"the value of {token} is no finite float32. Leave a missing value out of its line."
        name = self.slots[outcome.slot - self._syntax.first_slot].name
        width = len(columns.values[name]) if name in columns.values else 1
        return {
            _BAD_KEY: (
                f'{token} gives slot "{name}" no 64-bit key. Name a slot of floats in --dense; text values need CSV.'
            ),
            _BAD_FLOAT: f'{token} gives slot "{name}" no finite float32',
            _WRONG_WIDTH: f'slot "{name}" has {outcome.found} values, and must have {width}',
            _TOO_MANY: f'slot "{name}" has more than {MAX_KEYS_IN_SLOT} keys, the limit. {TOO_MANY_KEYS_ADVICE}',
            _NOT_BINARY: (
                f"{token} has a value other than 0 or 1, which a key cannot carry. "
                "Name that index in --dense or --exclude."
            ),
        }[outcome.fault]


@kernel
def _parse(
    block: Text, roles: Integers, syntax: _Syntax, lookup: SlotLookup, scratch: LineKeys, out: Buffers
) -> KernelResult:
    """Parse lines of pairs. Tokens of slots that are not listed are passed over, and their names noted in `lookup`."""
    text = at(block, 0)
    seen = at(scratch.seen, 0)
    is_libsvm = syntax.is_libsvm
    i = sample = line = 0
    while i < len(block):
        line += 1
        i = skip_space(text, i)
        if ends_tokens(text[i], is_libsvm):
            i = next_line(text, i)
            continue

        values = at(out.values, sample * out.values.shape[1])
        sizes = at(out.sizes, sample * out.sizes.shape[1])
        i = begin_sample(text, i, syntax.first_slot > 0, scratch, out, sample)
        first_token = i
        key_count = 0
        while not ends_tokens(text[i], is_libsvm):
            token = i
            token_end = skip_token(text, token)
            i = skip_space(text, token_end)
            colon = find_colon(text, token, token_end)

            # Find the token's slot, and its value at text[start:stop].
            if is_libsvm and token == first_token and colon == token_end and syntax.label_slot != _NO_SLOT:
                slot = syntax.label_slot
                start, stop = token, token_end
            elif not token < colon < token_end - 1:
                return faulted(_NO_COLON, sample, line, 0, token)
            elif syntax.slot_comes_last:
                slot = find_slot(lookup, text, colon + 1, token_end, note_unknown=True)
                start, stop = token, colon
            else:
                slot = find_slot(lookup, text, token, colon, note_unknown=not is_libsvm)
                start, stop = colon + 1, token_end
            if slot < 0 and is_libsvm:  # the index itself is a key, if its value is 1
                number, number_end = read_float(text, start)
                if number_end != stop:
                    return faulted(_BAD_FLOAT, sample, line, syntax.first_slot, token)
                if number != 0 and number != 1:
                    return faulted(_NOT_BINARY, sample, line, syntax.first_slot, token)
                slot = syntax.first_slot if number == 1 else _NO_SLOT
                start, stop = token, colon
            if slot < 0:
                continue

            role = at(roles, slot * roles.shape[1])
            seen[slot] += 1
            if role[VALUE_AT] >= 0 and seen[slot] <= role[WIDTH]:  # too many values are refused at the line's end
                values[role[VALUE_AT] + seen[slot] - 1], number_end = read_float(text, start)
                if number_end != stop:
                    if not role[IS_OPTIONAL]:
                        return faulted(_BAD_FLOAT, sample, line, slot, token)
                    values[role[VALUE_AT]] = np.nan
            if role[TEXT_AT] >= 0:
                out.text_starts[ID, sample] = start
                out.text_lengths[ID, sample] = stop - start
            if role[KEY_AT] >= 0:
                key, key_end = read_key(text, start)
                if key_end != stop:
                    return faulted(_BAD_KEY, sample, line, slot, token)
                if sizes[role[KEY_AT]] == MAX_KEYS_IN_SLOT:
                    return faulted(_TOO_MANY, sample, line, slot, token)
                if key != 0 or is_libsvm:  # in Paddle's formats key 0 is padding
                    add_key(scratch, key_count, role[KEY_AT], key)
                    sizes[role[KEY_AT]] += 1
                    key_count += 1

        for slot in range(syntax.first_slot, len(roles)):
            role = at(roles, slot * roles.shape[1])
            if role[VALUE_AT] >= DENSE and seen[slot] == 0:
                is_zero = is_libsvm and slot != syntax.label_slot  # libsvm leaves out zeros
                for column in range(role[WIDTH]):
                    values[role[VALUE_AT] + column] = 0 if is_zero else np.nan
            elif (role[VALUE_AT] >= 0 or role[TEXT_AT] >= 0) and seen[slot] != role[WIDTH]:
                if not role[IS_OPTIONAL]:
                    return faulted(_WRONG_WIDTH, sample, line, slot, i, found=seen[slot])
                values[role[VALUE_AT]] = np.nan

        end_sample(scratch, key_count, line, out, sample)
        sample += 1
        i = next_line(text, i)
    return finished(sample, line)

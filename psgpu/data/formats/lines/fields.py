"""Lines whose tokens each belong to a field, which is a slot: libffm, and libsvm with a field for each position.

    libffm              1 0:4:1 1:9:1 2:0:0.5
    libsvm-positions    1 4:1 9:1 12:0.5        the slots are 1, 2 and 3

A line begins with a bare label, and may have a `qid:` and end in a comment. In a sparse field the value 1 makes a key
of the index, and 0 makes none. Other values do as 1 does if the field was named as sparse. Fields often number their
indexes alike, so an index is hashed like a table's cell, under its field's name. A dense field gives its value.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, Columns
from psgpu.data.formats.lines.line_parser import (
    HAS_RAW_KEYS,
    ID,
    IS_OPTIONAL,
    KEY_AT,
    SEED,
    TEXT_AT,
    TOO_MANY_KEYS_ADVICE,
    VALUE_AT,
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
    is_qid,
    new_line_keys,
    next_line,
)
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import Text
from psgpu.data.xxh64 import xxh64
from psgpu.native.jit import at, kernel, signed
from psgpu.native.number_text import read_float, read_key, skip_space, skip_token

_TOKEN_SHAPES = {"libffm": "field:index:value", "libsvm-positions": "index:value"}
NAMES = tuple(_TOKEN_SHAPES)
LABEL_SLOT = "label"
QID_SLOT = "qid"

_BAD_TOKEN, _BAD_INDEX, _BAD_VALUE, _NOT_BINARY, _OTHER_INDEX, _NOT_ONE, _TOO_MANY, _WRONG_POSITIONS = range(1, 9)
_NO_SLOT = -1
_IS_FIXED, _INDEX = range(2)  # the columns of _Syntax.only_indexes
_SPARSE_ADVICE = "Name the slot in --sparse to take its indexes as keys and drop its values"


class _Syntax(NamedTuple):
    """Slots are given as rows of the roles."""

    by_position: bool
    first_slot: int  # 1 if lines begin with an id, and else 0
    field_count: int
    label_slot: int  # or _NO_SLOT
    qid_slot: int  # or _NO_SLOT
    only_indexes: Integers  # [roles, whether it has only one index and which]
    takes_any_value: NDArray[np.bool_]  # [roles]


@dataclass(frozen=True)
class Fields(LineFormat):
    """The fields come first among the slots. The label and the qid may follow."""

    hashes_keys = True
    hashes_indexes = True
    has_every_slot = False
    has_id: bool = False
    # The fields that are guessed to be dense, for their one index in the first rows. Any other would be lost unasked.
    only_indexes: Mapping[str, int] = field(default_factory=dict)
    named_sparse: frozenset[str] = frozenset()  # the fields in which any value but 0 gives a key

    def prefixes(self) -> Sequence[int]:
        return [ID] if self.has_id else []

    @functools.cached_property
    def _syntax(self) -> _Syntax:
        first_slot = len(self.prefixes())
        rows = {slot.name: row for row, slot in enumerate(self.slots, first_slot)}
        only_indexes = np.zeros((first_slot + len(rows), 2), np.int64)
        for name, index in self.only_indexes.items():
            only_indexes[rows[name]] = True, index
        takes_any_value = np.zeros(first_slot + len(rows), bool)
        takes_any_value[[row for name, row in rows.items() if name in self.named_sparse]] = True
        return _Syntax(
            by_position=self.name == "libsvm-positions",
            first_slot=first_slot,
            field_count=len(rows.keys() - {LABEL_SLOT, QID_SLOT}),
            label_slot=rows.get(LABEL_SLOT, _NO_SLOT),
            qid_slot=rows.get(QID_SLOT, _NO_SLOT),
            only_indexes=only_indexes,
            takes_any_value=takes_any_value,
        )

    @functools.cached_property
    def _slot_entries(self) -> Integers:
        return slot_entries([slot.name for slot in self.slots], self._syntax.first_slot)

    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        lookup = new_lookup(self._slot_entries)
        outcome = _parse(text, roles, self._syntax, lookup, new_line_keys(text, roles, out), out)
        remember_unknown(lookup, text, unknown)
        return outcome

    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        token = quoted_token(excerpt)
        if outcome.fault == _WRONG_POSITIONS:
            return (
                f"the line has {outcome.found} positions and must have {self._syntax.field_count}, or one field could "
                "be taken for another. Write 0:0 for a missing one. Lines of any length need --format libsvm or libffm."
            )
        if outcome.fault == _BAD_TOKEN:
            return f"{token} is not {_TOKEN_SHAPES[self.name]}.{self._bad_token_advice(token)}"
        name = self.slots[outcome.slot - self._syntax.first_slot].name
        several_numbers_advice = ""
        if name in columns.schema.dense:
            several_numbers_advice = f". {_SPARSE_ADVICE}, or give each number a field of its own."
        return {
            _BAD_INDEX: f'{token} gives slot "{name}" no whole number of 64 bits as its index. Text values need CSV.',
            _BAD_VALUE: f'{token} gives slot "{name}" no finite float32',
            _NOT_BINARY: (
                f'{token} gives slot "{name}" a value other than 0 or 1, which a key cannot carry. {_SPARSE_ADVICE}, '
                "in --dense if it is one number in each line, or in --exclude. Keys with weights need a table."
            ),
            _OTHER_INDEX: (
                f'{token} is not the one index, {self.only_indexes.get(name)}, that the dense slot "{name}" has in the '
                f"first rows. {_SPARSE_ADVICE}, or in --dense to keep its values and drop its indexes."
            ),
            _NOT_ONE: f'slot "{name}" has {outcome.found} values, and must have 1{several_numbers_advice}',
            _TOO_MANY: f'slot "{name}" has more than {MAX_KEYS_IN_SLOT} keys, the limit. {TOO_MANY_KEYS_ADVICE}',
        }[outcome.fault]

    def _bad_token_advice(self, token: str) -> str:
        colons = token.count(":")
        if colons == 1 and self.name == "libffm":
            return " For index:value, give --format libsvm or libsvm-positions."
        if colons == 2 and self.name == "libsvm-positions":
            return " For field:index:value, give --format libffm."
        if colons > 0:
            return ""
        if self._syntax.label_slot == _NO_SLOT:
            return " The first rows have no label, so no line may have one."
        return "" if self.has_id else " Do the lines begin with an id (--parse-ins-id)?"


@kernel
def _parse(
    block: Text, roles: Integers, syntax: _Syntax, lookup: SlotLookup, scratch: LineKeys, out: Buffers
) -> KernelResult:
    """Parse lines of fields. Those that are not listed are passed over, and their names noted in `lookup`."""
    text = at(block, 0)
    seen = at(scratch.seen, 0)
    i = sample = line = 0
    while i < len(block):
        line += 1
        i = skip_space(text, i)
        if ends_tokens(text[i], True):
            i = next_line(text, i)
            continue

        values = at(out.values, sample * out.values.shape[1])
        sizes = at(out.sizes, sample * out.sizes.shape[1])
        i = begin_sample(text, i, syntax.first_slot > 0, scratch, out, sample)
        first_token = i
        key_count = positions = 0
        while not ends_tokens(text[i], True):
            token = i
            token_end = skip_token(text, token)
            i = skip_space(text, token_end)
            colon = find_colon(text, token, token_end)

            # Find the token's slot, its index at text[index_start:index_stop], and its value from value_start on.
            # A label or a qid is a single number, which serves as both.
            is_single = True
            index_stop = token_end
            if token == first_token and colon == token_end and syntax.label_slot != _NO_SLOT:
                slot = syntax.label_slot
                index_start = value_start = token
            elif is_qid(text, token):
                slot = syntax.qid_slot
                index_start = value_start = colon + 1
            else:
                is_single = False
                index_start = token if syntax.by_position else colon + 1
                index_stop = find_colon(text, index_start, token_end)
                value_start = index_stop + 1
                if colon == token or index_stop == index_start or value_start >= token_end:
                    return faulted(_BAD_TOKEN, sample, line, 0, token)
                if find_colon(text, value_start, token_end) != token_end:
                    return faulted(_BAD_TOKEN, sample, line, 0, token)
                if syntax.by_position:
                    slot = syntax.first_slot + positions if positions < syntax.field_count else _NO_SLOT
                    positions += 1
                else:
                    slot = find_slot(lookup, text, token, colon, note_unknown=True)
            if slot < 0:
                continue

            role = at(roles, slot * roles.shape[1])
            seen[slot] += 1
            if role[TEXT_AT] >= 0:
                out.text_starts[ID, sample] = index_start
                out.text_lengths[ID, sample] = index_stop - index_start
            is_number = role[VALUE_AT] >= 0
            is_key = role[KEY_AT] >= 0
            if not is_number and not is_key:
                continue

            value = np.float32(1)
            if is_number or not is_single:
                value, value_end = read_float(text, value_start)
                if value_end != token_end:
                    if not role[IS_OPTIONAL]:
                        return faulted(_BAD_VALUE, sample, line, slot, token)
                    value = np.float32(np.nan)
            index, index_end = read_key(text, index_start)
            if index_end != index_stop and (is_key or not is_single):
                return faulted(_BAD_INDEX, sample, line, slot, token)
            if is_number:
                only_index = at(syntax.only_indexes, 2 * slot)
                if only_index[_IS_FIXED] and signed(index) != only_index[_INDEX] and value != 0:
                    return faulted(_OTHER_INDEX, sample, line, slot, token)
                values[role[VALUE_AT]] = value
            if is_key and (is_single or value != 0):
                if not is_single and value != 1:
                    if not syntax.takes_any_value[slot]:
                        return faulted(_NOT_BINARY, sample, line, slot, token)
                    out.has_unused_values[slot] = True
                if sizes[role[KEY_AT]] == MAX_KEYS_IN_SLOT:
                    return faulted(_TOO_MANY, sample, line, slot, token)
                key = index
                if not role[HAS_RAW_KEYS]:  # a whole number is its own standard spelling
                    key = xxh64(at(text, index_start), index_stop - index_start, np.uint64(role[SEED]))
                add_key(scratch, key_count, role[KEY_AT], key)
                sizes[role[KEY_AT]] += 1
                key_count += 1

        if syntax.by_position and positions != syntax.field_count:
            return faulted(_WRONG_POSITIONS, sample, line, 0, i, found=positions)
        for slot in range(syntax.first_slot, len(roles)):
            role = at(roles, slot * roles.shape[1])
            if role[VALUE_AT] >= DENSE and seen[slot] == 0:
                is_label = slot == syntax.label_slot
                values[role[VALUE_AT]] = np.nan if is_label else 0  # these formats leave out zeros
            elif (role[VALUE_AT] >= 0 or role[TEXT_AT] >= 0) and seen[slot] != 1:
                if not role[IS_OPTIONAL]:
                    return faulted(_NOT_ONE, sample, line, slot, i, found=seen[slot])
                values[role[VALUE_AT]] = np.nan

        end_sample(scratch, key_count, line, out, sample)
        sample += 1
        i = next_line(text, i)
    return finished(sample, line)

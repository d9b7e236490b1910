"""Lines of `a:b` tokens in any order: PaddleRec's `slot:value` and `feasign:slot`, and libsvm."""

import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.columns import DENSE, LABEL, Columns
from psgpu.data.detect.roles import spelled_out
from psgpu.data.formats.line_parser import (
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
from psgpu.data.key_hash import xxh64
from psgpu.data.paths import natural
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.data.text_blocks import Text
from psgpu.native.jit import Pointer, at, inline, kernel, signed
from psgpu.native.number_text import NEWLINE, read_float, read_key, skip_space, skip_token

NAMES = ("slot-value", "feasign-slot", "libsvm")
_SLOT_VALUE, _FEASIGN_SLOT, _LIBSVM = range(3)
_NO_COLON, _BAD_KEY, _BAD_FLOAT, _WRONG_WIDTH, _TOO_MANY, _NOT_BINARY = range(1, 7)
_COLON, _COMMENT = b":#"
_FREE, _UNKNOWN, _MOST_UNKNOWN = -1, -2, 4096
_FEATURES = "features"  # libsvm's one slot of keys


@dataclass(frozen=True)
class Pairs(LineFormat):
    has_every_slot = False
    has_id: bool = False

    @classmethod
    def discover(cls, name: FormatName, lines: Sequence[bytes], config: JobOptions) -> "Pairs":
        """The slots of the first lines, and those that the options name."""
        widths, fractional, labelled = Counter[str](), set(), False
        for line in lines:
            tokens = (
                line.decode(errors="replace").split("#" if name == "libsvm" else "\n")[0].split()[config.parse_ins_id :]
            )
            labelled |= bool(tokens) and ":" not in tokens[0]
            pairs = [token.split(":", 1)[:: -1 if name == "feasign-slot" else 1] for token in tokens if ":" in token]
            widths |= Counter(slot for slot, _ in pairs)
            plain_value = r"[01](\.0*)?" if name == "libsvm" else r"[^.]*"
            fractional |= {slot for slot, value in pairs if not re.fullmatch(plain_value, value)}
        dense = set(spelled_out(config.dense or ()))
        dense |= {slot for pattern in config.dense or () for slot in fnmatch.filter(widths, pattern)}
        if name == "libsvm":
            numbers = sorted(dense if config.dense is not None else fractional - {"qid"}, key=natural)
            slots = [
                Slot(_FEATURES, True),
                *[Slot("label", False)] * labelled,
                *(Slot(index, False) for index in numbers),
            ]
            return cls(name, (*slots, Slot("qid", True, used=False)), config.parse_ins_id)
        known = sorted({*widths, *dense, *spelled_out(config.sparse or ())}, key=natural)
        floats = (dense | fractional) - set(spelled_out(config.sparse or ()))
        return cls(
            name, tuple(Slot(slot, slot not in floats, width=widths[slot]) for slot in known), config.parse_ins_id
        )

    def prefixes(self) -> Sequence[int]:
        return [ID] * self.has_id

    @functools.cached_property
    def _lookup(self) -> NDArray[np.int64]:
        """An open-addressed table of (hash of a slot's name, its row), with room for unknown names."""
        lookup = np.full((1 << (2 * (len(self.slots) + _MOST_UNKNOWN)).bit_length(), 2), _FREE, np.int64)
        for row, slot in enumerate(self.slots, self.has_id):
            hashed = xxhash.xxh64_intdigest(slot.name.encode()) >> 1
            place = hashed % len(lookup)
            while lookup[place, 1] != _FREE:
                place = (place + 1) % len(lookup)
            lookup[place] = hashed, row
        return lookup

    def run(self, parser: LineParser, text: Text, *outputs: NDArray[Any]) -> Outcome:
        unknown, counts = np.zeros((1 + _MOST_UNKNOWN, 2), np.int64), np.empty((2, len(parser.table)), np.int64)
        held = np.empty((len(text) // 2 + 1, 2), np.int64)
        label = next((row for row, slot in enumerate(self.slots, self.has_id) if slot.name == "label"), -1)
        outcome = _parse(
            text,
            parser.table,
            (NAMES.index(self.name), int(self.has_id), label),
            self._lookup.copy(),
            unknown,
            counts,
            held,
            *outputs,
        )
        if len(parser.unknown) < 100_000:
            parser.unknown.update(
                text[a:b].tobytes().decode(errors="replace") for a, b in unknown[1 : 1 + unknown[0, 0]].tolist()
            )
        return outcome

    def explain(self, fault: int, slot: int, number: int, rest: str, columns: Columns) -> str:
        name, token = self.slots[max(0, slot - self.has_id)].name, repr((rest.split() or [""])[0])
        shape = {"slot-value": "slot:value", "feasign-slot": "feasign:slot"}.get(self.name, "index:value")
        return {
            _NO_COLON: (
                f"{token} is not {shape}.{'' if self.has_id else ' Do the lines begin with an id (--parse-ins-id)?'}"
            ),
            _BAD_KEY: (
                f'{token} gives slot "{name}" no 64-bit key. Name a slot of floats in --dense; text values need CSV.'
            ),
            _BAD_FLOAT: f'{token} gives slot "{name}" no finite float32',
            _WRONG_WIDTH: f'slot "{name}" has {number} values, and must have {len(columns.values.get(name, [0]))}',
            _TOO_MANY: f'slot "{name}" has more than {MAX_KEYS_IN_SLOT} keys, the limit',
            _NOT_BINARY: (
                f"{token} has a value other than 0 or 1, which a key cannot carry. Name that index in --dense."
            ),
        }[fault]


@inline
def _find(lookup: Integers, text: Pointer, start: int, stop: int, unknown: Integers, note: bool) -> int:
    """The slot's row, or a negative number. An unknown name is noted once."""
    hashed = signed(xxh64(at(text, start), stop - start, np.uint64(0)) >> np.uint64(1))
    place = hashed & (len(lookup) - 1)
    while lookup[place, 1] != _FREE and lookup[place, 0] != hashed:
        place = (place + 1) & (len(lookup) - 1)
    if note and lookup[place, 1] == _FREE and unknown[0, 0] < _MOST_UNKNOWN:
        unknown[0, 0] += 1
        lookup[place, 0], lookup[place, 1] = hashed, _UNKNOWN
        unknown[unknown[0, 0], 0], unknown[unknown[0, 0], 1] = start, stop
    return signed(lookup[place, 1])


@kernel
def _parse(
    block: Text,
    table: Integers,
    settings: tuple[int, int, int],
    lookup: Integers,
    unknown: Integers,
    counts: Integers,
    held: Integers,
    values: NDArray[np.float32],
    origin: Integers,
    sizes: NDArray[np.uint16],
    keys: NDArray[np.uint64],
    offsets: Integers,
    spans: Integers,
) -> Outcome:
    """`held` takes a line's (slot, key) until all its slots' sizes are known."""
    mode, first_slot, label_row = settings
    text, seen, starts = at(block, 0), at(counts, 0), at(counts, counts.shape[1])
    i = sample = line = written = 0
    while i < len(block):
        line += 1
        i = skip_space(text, i)
        if text[i] == NEWLINE or (mode == _LIBSVM and text[i] == _COMMENT):
            while text[i] != NEWLINE:
                i += 1
            i += 1
            continue
        value, size, count = at(values, sample * values.shape[1]), at(sizes, sample * sizes.shape[1]), 0
        for slot in range(len(table)):
            seen[slot] = 0
        for column in range(sizes.shape[1]):
            size[column] = 0
        if first_slot:
            spans[ID, 0, sample], spans[ID, 1, sample] = i, skip_token(text, i) - i
            i = skip_space(text, skip_token(text, i))
        opening = i
        while text[i] != NEWLINE and not (mode == _LIBSVM and text[i] == _COMMENT):
            token, colon, end = i, i, skip_token(text, i)
            i = skip_space(text, end)
            while colon < end and text[colon] != _COLON:
                colon += 1
            if mode == _LIBSVM and token == opening and colon == end and label_row >= 0:
                slot, start, stop = label_row, token, end
            elif not token < colon < end - 1:
                return _NO_COLON, sample, line, 0, token, 0
            elif mode == _FEASIGN_SLOT:
                slot, start, stop = _find(lookup, text, colon + 1, end, unknown, True), token, colon
            else:
                slot, start, stop = _find(lookup, text, token, colon, unknown, mode != _LIBSVM), colon + 1, end
            if slot < 0 and mode == _LIBSVM:
                number, after = read_float(text, start)
                if after != stop or (number != 0 and number != 1):
                    return _NOT_BINARY if after == stop else _BAD_FLOAT, sample, line, first_slot, token, 0
                slot, start, stop = first_slot if number else -1, token, colon
            if slot < 0:
                continue

            role = at(table, slot * table.shape[1])
            seen[slot] += 1
            if role[VALUE_AT] >= 0 and seen[slot] <= role[WIDTH]:
                value[role[VALUE_AT] + seen[slot] - 1], after = read_float(text, start)
                if after != stop:
                    return _BAD_FLOAT, sample, line, slot, token, 0
            if role[TEXT_AT] >= 0:
                spans[ID, 0, sample], spans[ID, 1, sample] = start, stop - start
            if role[KEY_AT] >= 0:
                key, after = read_key(text, start)
                if after != stop or size[role[KEY_AT]] == MAX_KEYS_IN_SLOT:
                    return _BAD_KEY if after != stop else _TOO_MANY, sample, line, slot, token, 0
                if key or mode == _LIBSVM:  # in Paddle's formats key 0 is padding
                    held[count, 0], held[count, 1] = role[KEY_AT], signed(key)
                    size[role[KEY_AT]] += 1
                    count += 1

        for slot in range(first_slot, len(table)):
            role = at(table, slot * table.shape[1])
            if role[VALUE_AT] >= DENSE and not seen[slot]:
                for column in range(role[WIDTH]):
                    value[role[VALUE_AT] + column] = 0 if mode == _LIBSVM else np.nan
            elif (role[VALUE_AT] >= LABEL or role[TEXT_AT] >= 0) and seen[slot] != role[WIDTH]:
                return _WRONG_WIDTH, sample, line, slot, i, seen[slot]
        for column in range(sizes.shape[1]):
            starts[column] = written
            written += size[column]
        for j in range(count):
            keys[starts[held[j, 0]]] = np.uint64(held[j, 1])
            starts[held[j, 0]] += 1
        while text[i] != NEWLINE:
            i += 1
        i += 1
        origin[sample] = line
        sample += 1
        offsets[sample] = written
    return 0, sample, line, 0, 0, 0

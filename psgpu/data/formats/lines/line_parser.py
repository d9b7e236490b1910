"""What the formats with one sample on each line of text share: their kernels' buffers, and going on after a bad line.

A format's kernel parses a block from `read_blocks` into `Buffers` until the block ends or a line is bad. It checks no
bounds. Every scan stops at a newline, and the block ends in one; the readers of numbers may look into the padding
after it; and `LineParser` makes the buffers large enough for any text of the block's length.
"""

import abc
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.slot import Slot
from psgpu.data.columns import LABEL, Columns
from psgpu.data.formats.parser import Format, Parsed, Parser
from psgpu.data.key_hash import column_seed, hash_texts
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.seen_values import WrittenValues
from psgpu.data.text_blocks import BadLine, Text, after_lines, count_lines, read_blocks
from psgpu.errors import InputError, listing
from psgpu.native.jit import inline
from psgpu.native.number_text import NEWLINE, PADDING
from psgpu.native.ragged import Ragged
from psgpu.native.scratch import Scratch
from psgpu.native.separators import SPARE_ENDS
from psgpu.native.vector_code import LANES
from psgpu.schema import Feature

Integers = NDArray[np.int64]

NOWHERE = -1  # as a place in the buffers: this is not kept
ID, CONTENT = range(2)  # the texts that a sample may have
NO_FAULT = 0  # each format numbers its own faults from 1
MIN_TOKEN_BYTES = 2  # one character, and the space or newline after it
TOO_MANY_KEYS_ADVICE = "Write fewer or divide them among several slots, or skip such lines with --max-bad-lines."
_QUOTED_BYTES = 60  # of a bad line, in its message
_UNUSED_VALUES_NOTE = "unused values"


class Role(NamedTuple):
    """What a kernel is to do with a slot. A slot may be kept in several ways, or in none."""

    holds_keys: bool = False
    value_at: int = NOWHERE  # its first column in `Buffers.values`
    width: int = 1  # the number of values that it must have, if it is kept as numbers or as a text
    key_at: int = NOWHERE  # its column in `Buffers.sizes`
    text_at: int = NOWHERE  # ID or CONTENT
    seed: int = 0  # for hashing its values, as an int64
    keys_run: int = 0  # how many slots in a row, from this one on, are kept only as keys
    numbers_run: int = 0  # the same for those kept only as single numbers, other than the label
    has_raw_keys: bool = False  # in a format that otherwise hashes them
    is_optional: bool = False  # its one number becomes NaN where it is missing or not valid, and the line is kept


# Kernels get the roles as an int64 array [slots, fields of Role]. These are its columns.
HOLDS_KEYS, VALUE_AT, WIDTH, KEY_AT, TEXT_AT, SEED, KEYS_RUN, NUMBERS_RUN, HAS_RAW_KEYS, IS_OPTIONAL = range(
    len(Role._fields)
)


class Buffers(NamedTuple):
    """What a kernel fills, with room for n samples. The first four become the fields of `Samples`."""

    values: NDArray[np.float32]  # [n, numbers]
    origin: Integers  # [n]: each sample's line, from 1
    sizes: NDArray[np.uint16]  # [n, slots with keys]
    keys: NDArray[np.uint64]
    key_offsets: Integers  # [n + 1]: where each sample's keys begin
    text_starts: Integers  # [ID or CONTENT, n]: positions in the block
    text_lengths: Integers  # [ID or CONTENT, n]
    ends: NDArray[np.int32]  # working space, for where the tokens or cells of a line end
    has_unused_values: NDArray[np.bool_]  # [roles]: some key of the slot came with a value other than 1


class KernelResult(NamedTuple):
    """Where and why a kernel stopped."""

    fault: int  # NO_FAULT, or the format's code for what is wrong with the last line read
    samples: int  # that are complete in the buffers
    lines: int  # that were read, with the bad one
    slot: int  # the fault's row of the roles
    position: int  # the fault's place in the block
    announced: int  # the number of values that the line promised for the slot
    found: int  # the number that it has


@inline
def finished(samples: int, lines: int) -> KernelResult:
    return KernelResult(NO_FAULT, samples, lines, slot=0, position=0, announced=0, found=0)


@inline
def faulted(
    fault: int, samples: int, lines: int, slot: int, position: int, announced: int = 0, found: int = 0
) -> KernelResult:
    """Make an `KernelResult` with defaults, which numba allows for a function but not for a named tuple."""
    return KernelResult(fault, samples, lines, slot, position, announced, found)


@dataclass(frozen=True)
class LineFormat(Format):
    has_every_slot: ClassVar[bool] = True  # in each line
    may_lack_dense: ClassVar[bool] = True  # a dense value may be missing
    hashes_indexes: ClassVar[bool] = (
        False  # what it hashes are whole numbers, which its kernel can also give as they are
    )

    def parser(self, columns: Columns, most_bad: int = 0) -> "LineParser":
        return LineParser(self, columns, most_bad)

    def prefixes(self) -> Sequence[int]:
        """Return where each text before a line's slots is kept: ID, CONTENT or NOWHERE."""
        return ()

    @abc.abstractmethod
    def run_kernel(self, text: Text, roles: Integers, out: Buffers, unknown: set[str]) -> KernelResult:
        """Parse the text into `out`, up to its first bad line, and add the names of unlisted slots to `unknown`.

        `roles` has a row for each prefix and then for each slot.
        """

    @abc.abstractmethod
    def explain(self, outcome: KernelResult, excerpt: str, columns: Columns) -> str:
        """Return the message for a fault. `excerpt` is the line from the fault's position on, cut short if long."""


def quoted_token(excerpt: str) -> str:
    """Return the excerpt's first token in quotes, for a message."""
    tokens = excerpt.split()
    return repr(tokens[0] if tokens else "")


class LineParser(Parser):
    def __init__(self, format: LineFormat, columns: Columns, most_bad: int) -> None:
        super().__init__(columns, most_bad)
        self._format = format
        key_columns = {name: column for column, name in enumerate(columns.parsed)}
        roles = [Role(text_at=place) for place in format.prefixes()]
        key_spaces = {feature.name: feature.key_space for feature in columns.schema.features}
        raw = set(columns.schema.with_mode("raw"))
        for slot in format.slots:
            key_space = key_spaces.get(slot.name, slot.name)
            role = _role_of(slot, columns, key_columns.get(slot.name, NOWHERE), key_space)
            roles.append(role._replace(has_raw_keys=slot.name in raw))
        self._roles = np.array(_with_runs(roles), np.int64)
        self._kept_texts = {role.text_at for role in roles}
        self._text = Scratch(np.uint8)
        self._keys = Scratch(np.uint64)
        self._ends = Scratch(np.int32)

    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        if file.container:
            raise InputError(f"{file.path}: this is {file.container} data, and the job reads {self._format.name} text")
        return map(self.parse, read_blocks(file, start, stop, get_buffer=self._text.take))

    def empty(self) -> Samples:
        return self.parse(np.empty(0, np.uint8)).samples

    def parse(self, text: Text) -> Parsed:
        """Parse a block from `read_blocks`. The kernel is started again after each bad line."""
        total_lines = count_lines(text)
        parts = []
        bad = []
        lines = 0
        rest = text
        while True:
            buffers = self._new_buffers(len(rest), total_lines - lines)
            outcome = self._format.run_kernel(rest, self._roles, buffers, self.unknown)
            self._note_unused_values(buffers.has_unused_values)
            samples = self._collect(rest, buffers, outcome)
            if lines:
                samples = replace(samples, origin=samples.origin + lines)
            parts.append(samples)
            lines += outcome.lines
            if outcome.fault == NO_FAULT:
                break
            bad.append(BadLine(lines, self._explain(rest, outcome)))
            if len(bad) > self.most_bad:
                break
            rest = rest[after_lines(rest, outcome.lines) :]
        parsed = Parsed(Samples.concatenate(parts), lines=lines, bad=bad, size=len(text))
        parsed = self._finish(parsed, self._format.may_lack_dense)
        self._note_values(parsed, functools.partial(self._written_values, text))
        return parsed

    def _written_values(self, block: Text, feature: Feature, lines: Integers) -> WrittenValues:
        """Parse these good lines of the block again, with a role that keeps what the feature's keys were made of."""
        text = _only_lines(block, lines)
        column = self.columns.parsed.index(feature.name)
        roles = self._roles.copy()
        is_own = roles[:, KEY_AT] == column
        if self._format.hashes_indexes:
            keys, _ = self._parse_slot(text, len(lines), roles, column)
            roles[is_own, HAS_RAW_KEYS] = True
            indexes, _ = self._parse_slot(text, len(lines), roles, column)
            return WrittenValues(keys, _index_texts(indexes, keys, column_seed(feature.key_space)))
        roles[is_own, TEXT_AT] = CONTENT
        roles[:, KEYS_RUN] = 0  # a quick reader keeps no text
        keys, buffers = self._parse_slot(text, len(lines), roles, column)
        given = np.flatnonzero(buffers.sizes[:, column])
        return WrittenValues(keys, _texts_of(CONTENT, text, buffers, len(lines))[given])

    def _parse_slot(self, text: Text, lines: int, roles: Integers, column: int) -> tuple[NDArray[np.uint64], Buffers]:
        """Return the keys that good lines have in that column of `sizes`, and all that the kernel has filled."""
        buffers = self._new_buffers(len(text), lines)
        outcome = self._format.run_kernel(text, roles, buffers, set())
        assert outcome.fault == NO_FAULT
        keys = Ragged(buffers.keys[: buffers.key_offsets[-1]].copy(), buffers.key_offsets)
        return Samples(buffers.values, buffers.origin, buffers.sizes, keys).with_slots([column]).keys.data, buffers

    def _new_buffers(self, text_bytes: int, lines: int) -> Buffers:
        # A sample takes some bytes, so blank lines cannot inflate the buffers. A bad line needs a place too.
        min_sample_bytes = len(self._roles) if self._format.has_every_slot else MIN_TOKEN_BYTES
        count = min(lines, text_bytes // min_sample_bytes + 1)
        return Buffers(
            values=self._new_values(count),
            origin=np.empty(count, np.int64),
            sizes=np.empty((count, len(self.columns.parsed)), np.uint16),
            # Beyond its last key, a kernel may use a place for each slot, or for each lane of a vector.
            keys=self._keys.take(text_bytes // MIN_TOKEN_BYTES + max(len(self._roles), LANES)),
            key_offsets=np.zeros(count + 1, np.int64),
            text_starts=np.empty((2, count), np.int64),
            text_lengths=np.empty((2, count), np.int64),
            ends=self._ends.take(text_bytes + SPARE_ENDS),
            has_unused_values=np.zeros(len(self._roles), bool),
        )

    def _note_unused_values(self, by_role: NDArray[np.bool_]) -> None:
        if not by_role.any() or _UNUSED_VALUES_NOTE in self._format.noted:
            return
        by_slot = by_role[len(self._format.prefixes()) :]
        names = [self._format.slots[slot].name for slot in np.flatnonzero(by_slot)]
        self.notes.setdefault(
            _UNUSED_VALUES_NOTE,
            "the values of sparse slots are not used: any but 0 gives a key. These have values other than 0 and 1: "
            f"{listing(names, 12)}",
        )

    def _collect(self, text: Text, buffers: Buffers, outcome: KernelResult) -> Samples:
        """Return the complete samples in the buffers. They share no memory with the text or other scratch space."""
        count = outcome.samples
        key_offsets = buffers.key_offsets[: count + 1]
        samples = Samples(
            values=buffers.values[:count],
            origin=buffers.origin[:count],
            sizes=buffers.sizes[:count],
            keys=Ragged(buffers.keys[: key_offsets[-1]].copy(), key_offsets),
            ids=_texts_of(ID, text, buffers, count) if ID in self._kept_texts else None,
            content=_texts_of(CONTENT, text, buffers, count) if CONTENT in self._kept_texts else None,
        )
        if outcome.fault == NO_FAULT:
            return samples
        return samples[np.arange(count)]  # a copy, so that each bad line does not keep a set of buffers alive

    def _explain(self, text: Text, outcome: KernelResult) -> str:
        following = text[outcome.position : outcome.position + _QUOTED_BYTES].tobytes()
        excerpt = following.split(b"\n")[0].decode(errors="replace")
        return self._format.explain(outcome, excerpt, self.columns)


def _texts_of(kind: int, text: Text, buffers: Buffers, count: int) -> Ragged:
    """Return a copy of the first samples' ID or CONTENT."""
    whole = Ragged(text, np.array([0, len(text)]))
    return whole.spans(buffers.text_starts[kind, :count], buffers.text_lengths[kind, :count])


def _only_lines(block: Text, lines: Integers) -> Text:
    """Return a block of these lines alone. They count from 1."""
    line_offsets = np.concatenate([[0], np.flatnonzero(block == NEWLINE) + 1])
    chosen = Ragged(block, line_offsets)[lines - 1].data
    return np.concatenate([chosen, np.zeros(PADDING, np.uint8)])[: len(chosen)]


def _index_texts(indexes: NDArray[np.uint64], keys: NDArray[np.uint64], seed: int) -> Ragged:
    """Spell the indexes. A negative one has the bits of a large one, and only its key tells which was written."""
    signed_texts = [b"%d" % index for index in indexes.view(np.int64).tolist()]
    has_that_key = hash_texts(Ragged.of_texts(signed_texts), seed) == keys
    choices = zip(signed_texts, indexes.tolist(), has_that_key.tolist(), strict=True)
    return Ragged.of_texts([text if fits else b"%d" % index for text, index, fits in choices])


def _with_runs(roles: Sequence[Role]) -> list[Role]:
    """Fill in the lengths of the runs. The slots of a run have consecutive columns in the buffers."""
    marked = []
    following = Role()
    for role in reversed(roles):
        is_text = role.text_at != NOWHERE
        if role.key_at != NOWHERE and role.value_at == NOWHERE and not is_text:
            role = role._replace(keys_run=following.keys_run + 1)
        if role.value_at not in (NOWHERE, LABEL) and role.width == 1 and role.key_at == NOWHERE and not is_text:
            is_continued = following.value_at == role.value_at + 1
            role = role._replace(numbers_run=following.numbers_run + 1 if is_continued else 1)
        marked.append(role)
        following = role
    return marked[::-1]


def _role_of(slot: Slot, columns: Columns, key_at: int, key_space: str) -> Role:
    values = columns.values.get(slot.name)
    schema = columns.schema
    is_for_metrics = slot.name in (schema.show, schema.weight, *(target.name for target in schema.targets))
    is_id = slot.name == columns.ins_id
    return Role(
        holds_keys=slot.holds_keys,
        value_at=NOWHERE if values is None else values.start,
        width=1 if values is None else len(values),
        key_at=key_at,
        text_at=ID if is_id else NOWHERE,
        seed=int(np.uint64(column_seed(key_space)).view(np.int64)),
        is_optional=columns.labels_are_optional and is_for_metrics and values is not None and not is_id,
    )

"""What the first rows of a format of tokens with colons show about each slot. A kernel counts it, block by block."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psgpu.config.sections import FormatName
from psgpu.data.detect.lines.first_lines import first_blocks
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.formats.lines.line_parser import Integers
from psgpu.data.formats.lines.slot_lookup import (
    FIRST_UNKNOWN,
    SlotLookup,
    find_slot,
    new_lookup,
    slot_entries,
    unknown_names,
)
from psgpu.data.formats.lines.tokens import ends_tokens, find_colon, is_qid, next_line
from psgpu.data.paths import DataFile, no_samples
from psgpu.data.text_blocks import Text
from psgpu.errors import InputError
from psgpu.native.jit import Pointer, at, inline, kernel, signed
from psgpu.native.number_text import read_float, read_key, skip_space, skip_token
from psgpu.schema import MAX_SLOTS

_POINT, _ZERO = b".0"
_NO_SLOT = -1
_LONGEST_NAME = 4000  # characters. Slots are sorted by their numbers, and int() refuses 4,300 digits
_SLOT_VALUE, _FEASIGN_SLOT, _LIBSVM, _POSITIONS, _LIBFFM = range(5)
_SYNTAXES = {
    "slot-value": _SLOT_VALUE,
    "feasign-slot": _FEASIGN_SLOT,
    "libsvm": _LIBSVM,
    "libsvm-positions": _POSITIONS,
    "libffm": _LIBFFM,
}


class Tally(NamedTuple):
    """Of one slot."""

    values: int
    floats: int  # the values that cannot give a key
    zeros: int  # in Paddle's formats, the values that are written as 0
    lines: int  # that have it
    odd_lines: int  # about how many of those have another width
    width: int  # its number of values in most of those lines
    indexes: int  # of a field, beside values other than 0: none, one, or 2 for several
    first_index: int  # as an int64


# The kernel's columns for each slot: a `Tally`, and what it needs to find the width.
_VALUES, _FLOATS, _ZEROS, _LINES, _ODD_LINES, _WIDTH, _INDEXES, _INDEX = range(8)
_LEAD, _LAST_ROW, _IN_LAST_ROW, _COLUMN_COUNT = range(8, 12)
_ROWS, _BARE_LABELS, _QIDS, _LEFT_OUT, _TOTAL_COUNT = range(5)


class Survey(NamedTuple):
    slots: dict[str, Tally]  # those that have a value
    names: list[str]  # also of those without one, as in `click:`
    rows: int
    has_bare_label: bool  # some line begins with a token that has no colon
    has_qid: bool
    is_complete: bool  # or else it stopped at a slot for which it had no room


class _Settings(NamedTuple):
    syntax: int
    has_id: bool
    adds_slots: bool
    counts_every_index: bool


def survey(
    name: FormatName,
    files: Sequence[DataFile],
    has_id: bool,
    only: Sequence[str] = (),
    every_index: bool = False,
    most: int = MAX_SLOTS,
) -> Survey:
    """Count the `most` first slots, or `only` those named. Tokens of the wrong shape are left to the parser.

    In libsvm a slot is an index, and unless `every_index` is set, only its values other than 0 and 1 are counted.
    """
    settings = _Settings(_SYNTAXES[name], has_id=has_id, adds_slots=not only, counts_every_index=every_index)
    lookup = new_lookup(slot_entries(only, 0, most), most)
    counts = np.zeros((len(only) or most, _COLUMN_COUNT), np.int64)
    totals = np.zeros(_TOTAL_COUNT, np.int64)
    names = list(only)
    has_text = False
    with contextlib.closing(first_blocks(files)) as blocks:
        for block in blocks:
            _count(block, settings, lookup, counts, totals)
            names += unknown_names(lookup, block, first=len(names))
            has_text = has_text or block.max(initial=0) > ord(" ")
            if totals[_ROWS] == SAMPLED_ROWS or totals[_LEFT_OUT]:
                break
    if not has_text:
        raise no_samples(files)
    if too_long := next((slot for slot in names if len(slot) > _LONGEST_NAME), None):
        raise InputError(
            f"{files[0].path}: in the first rows, the slot {too_long[:20]!r}... has a name of {len(too_long):,} "
            f"characters; the limit is {_LONGEST_NAME:,}. Is this {name} data?"
        )
    if name == "libsvm-positions":
        names = [str(position + 1) for position in range(np.count_nonzero(counts[:, _VALUES]))]
    tallies = [Tally(*row) for row in counts[: len(names), : len(Tally._fields)].tolist()]
    return Survey(
        slots={slot: tally for slot, tally in zip(names, tallies, strict=True) if tally.values},
        names=names,
        rows=int(totals[_ROWS]),
        has_bare_label=bool(totals[_BARE_LABELS]),
        has_qid=bool(totals[_QIDS]),
        is_complete=not totals[_LEFT_OUT],
    )


@kernel
def _count(block: Text, settings: _Settings, lookup: SlotLookup, counts: Integers, totals: Integers) -> None:
    """Add the block's lines to the counts, until SAMPLED_ROWS are counted or a slot finds no room."""
    text = at(block, 0)
    syntax = settings.syntax
    has_indexes = syntax >= _LIBSVM
    i = 0
    while i < len(block) and totals[_ROWS] < SAMPLED_ROWS:
        i = skip_space(text, i)
        if ends_tokens(text[i], has_indexes):
            i = next_line(text, i)
            continue
        totals[_ROWS] += 1
        if settings.has_id:
            i = skip_space(text, skip_token(text, i))

        first_token = i
        positions = 0
        while not ends_tokens(text[i], has_indexes):
            token = i
            token_end = skip_token(text, token)
            i = skip_space(text, token_end)
            colon = find_colon(text, token, token_end)
            if token == first_token and colon == token_end:
                totals[_BARE_LABELS] += 1
            if not token < colon < token_end - 1:
                if syntax == _SLOT_VALUE and colon == token_end - 1:
                    find_slot(lookup, text, token, colon, settings.adds_slots)
                if syntax == _FEASIGN_SLOT and colon == token:
                    find_slot(lookup, text, colon + 1, token_end, settings.adds_slots)
                continue
            if has_indexes and is_qid(text, token):
                totals[_QIDS] += 1
                continue

            name_start, name_stop = token, colon
            index_start = token
            is_zero = False
            if syntax == _FEASIGN_SLOT:
                name_start, name_stop = colon + 1, token_end
                is_float = _has_point(text, token, colon)
                is_zero = colon == token + 1 and text[token] == _ZERO
                value = np.float32(0)
            elif syntax == _SLOT_VALUE:
                is_float = _has_point(text, colon + 1, token_end)
                is_zero = token_end == colon + 2 and text[colon + 1] == _ZERO
                value = np.float32(0)
            else:
                if syntax == _LIBFFM:
                    index_start = colon + 1
                    colon = find_colon(text, index_start, token_end)
                    if colon == token_end:
                        continue
                value, value_end = read_float(text, colon + 1)
                if value_end != token_end:
                    value = np.float32(0)
                is_float = value != 0 and value != 1
                if syntax == _LIBSVM and not is_float and not settings.counts_every_index:
                    continue

            if syntax == _POSITIONS:
                slot = positions if positions < len(counts) else _NO_SLOT
                positions += 1
            else:
                slot = find_slot(lookup, text, name_start, name_stop, settings.adds_slots)
                if slot <= FIRST_UNKNOWN:
                    slot = FIRST_UNKNOWN - slot
            if slot == _NO_SLOT and settings.adds_slots:
                totals[_LEFT_OUT] = 1
                return
            if slot == _NO_SLOT:
                continue

            own = at(counts, slot * _COLUMN_COUNT)
            own[_VALUES] += 1
            own[_FLOATS] += is_float
            own[_ZEROS] += is_zero
            if own[_LAST_ROW] != totals[_ROWS]:
                _vote_on_width(own)
                own[_LAST_ROW] = totals[_ROWS]
            own[_IN_LAST_ROW] += 1
            if value != 0:
                index, index_end = read_key(text, index_start)
                if index_end == colon:
                    _note_index(own, signed(index))
        i = next_line(text, i)
    for slot in range(len(counts)):
        _vote_on_width(at(counts, slot * _COLUMN_COUNT))


@inline
def _has_point(text: Pointer, start: int, stop: int) -> bool:
    points = 0
    for i in range(start, stop):
        points += text[i] == _POINT
    return points > 0


@inline
def _vote_on_width(own: Pointer) -> None:
    """Let the last line that had the slot vote, once, so that a bad line does not make bad lines of all others.

    This is Boyer and Moore's majority vote: a line of another width takes one from the lead of the width that is ahead.
    """
    width = own[_IN_LAST_ROW]
    if width == 0:
        return
    own[_IN_LAST_ROW] = 0
    if own[_LEAD] == 0:
        own[_WIDTH] = width
    own[_LEAD] += 1 if width == own[_WIDTH] else -1
    own[_LINES] += 1
    own[_ODD_LINES] += width != own[_WIDTH]


@inline
def _note_index(own: Pointer, index: int) -> None:
    if own[_INDEXES] == 0:
        own[_INDEXES] = 1
        own[_INDEX] = index
    elif own[_INDEX] != index:
        own[_INDEXES] = 2

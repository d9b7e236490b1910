"""What a column's sampled cells hold. All is counted on their text, so that CSV and Parquet agree."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from psgpu.data.arrow_arrays import from_strings
from psgpu.data.detect.tables.sampled_rows import ColumnPart
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.cell_arrays import (
    MAX_EXACT_FLOAT32,
    as_text,
    distinct_texts,
    flattened,
    is_binary,
    is_list,
    keys_of,
    plain_column,
    validity,
)
from psgpu.data.formats.cells.cell_kernels import (
    BAD,
    DIGITS,
    FRACTION,
    GOOD,
    PADDED_DIGITS,
    SYMBOLS,
    WORD,
    cell_forms,
    read_keys,
    read_numbers,
)
from psgpu.data.formats.cells.list_cells import PRINTED_LIST, as_lists, rows_with_more_items, without_rows
from psgpu.data.formats.cells.number_forms import has_unit, is_ambiguous
from psgpu.data.formats.cells.written_numbers import written_numbers
from psgpu.data.key_hash import hash_texts
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.native.ragged import Ragged

_MOST = 0.9  # of a column's cells
_MAX_ITEMS = 200_000  # of a column's lists, that are looked at
_EXAMPLES = 20
_MAX_WORDS = 200  # a column of text with more different values is judged by some of its cells
_MAX_EXAMPLE_BYTES = 200
_PLACEHOLDER = re.compile(
    r"[-?.*_/\u2013\u2014 ]*|#+|#[A-Z/0]+[!?]|[-+]?inf(inity)?", re.IGNORECASE
)  # such as ?, -, #DIV/0! and inf
_PRINTED_STRUCTURE = r"""^\s*(\[\s*[\[{(]|\{['"].*\}\s*$)"""
_TWO_WAYS_TO_READ = re.compile(r"\d+([, ]\d+)+")


@dataclass(kw_only=True)
class ColumnFacts:
    """Of a column of lists, the values are their items."""

    types: list[pa.Field]  # one for each way in which the files store it
    is_nested: bool = False  # its cells are structures, or of another type that cannot be read. Nothing else is known
    is_binary: bool = False
    rows: int = 0
    mark: Mark = Mark.UNKNOWN
    has_semicolons: bool = False  # as the delimiter of some file. Spreadsheets choose it along with decimal commas
    unsplit: Ragged = field(default_factory=lambda: Ragged.of_texts([]))  # its cells' text, but for typed lists

    lengths: NDArray[np.int64] | None = None  # of its lists that are not empty; None if it has no lists
    separator: str | None = None  # at which its text was split
    is_printed: bool = False  # its text is lists in brackets

    given: int = 0  # values that are not missing
    distinct: int = 0
    numbers: int = 0  # with those that only lack a known decimal mark
    fractions: int = 0  # numbers that are not whole, or have a currency or a percent sign
    readable: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))  # the numbers
    has_leading_zero: bool = False
    is_inexact: bool = False  # it has a float that is too large to be a key
    may_be_list: str | None = None  # a value such as 1,2 that was read as a number
    placeholders: int = 0  # values that stand where a number is not known
    words: list[str] = field(default_factory=list)  # the different values that are neither

    @functools.cached_property
    def examples(self) -> list[str]:
        """The starts of some cells from all over the sample, before any is split."""
        given = np.flatnonzero(self.unsplit.lengths)
        chosen = given[:: max(1, len(given) // _EXAMPLES)]
        spans = zip(self.unsplit.offsets[chosen].tolist(), self.unsplit.offsets[chosen + 1].tolist(), strict=True)
        texts = (self.unsplit.data[start:stop][:_MAX_EXAMPLE_BYTES].tobytes() for start, stop in spans)
        return [text.decode(errors="replace").strip() for text in texts]

    @property
    def word_count(self) -> int:
        return self.given - self.numbers - self.placeholders


def survey_column(parts: Sequence[ColumnPart], separator: str | None, is_dense: bool) -> ColumnFacts:
    """Text is split at the `separator`, but not that of a column which `is_dense` and holds numbers as it is."""
    facts = ColumnFacts(types=[part.field for part in parts], rows=sum(len(part.cells) for part in parts))
    mark = _common_mark(parts)
    facts.mark = mark
    facts.has_semicolons = any(part.delimiter == ";" for part in parts)
    try:
        columns = [plain_column(part.cells) for part in parts]
        unsplit = _joined([as_text(flattened(column)[0]) for column in columns if not is_list(column.type)])
        facts.unsplit = from_strings(unsplit)
        text = facts.unsplit.data.tobytes()
        if b"[" in text or b"{" in text:
            facts.is_nested = _share_matching(unsplit, _PRINTED_STRUCTURE) >= _MOST
            facts.is_printed = _share_matching(unsplit, PRINTED_LIST) >= _MOST
        if separator and separator.encode() in text:
            holds_numbers = is_dense and _holds_numbers(unsplit, mark)
            facts.separator = None if holds_numbers else separator
        if not facts.is_nested:
            is_plain = not (facts.separator or facts.is_printed or any(is_list(column.type) for column in columns))
            values = columns if is_plain else _items(facts, columns)
            _count_values(facts, values, unsplit if is_plain else _joined(list(map(as_text, values))), mark)
    except pa.ArrowException:
        facts.is_nested = True
    return facts


def _common_mark(parts: Sequence[ColumnPart]) -> Mark:
    """Where the files differ, return one under which the numbers of each are still numbers."""
    marks = {part.mark for part in parts}
    if len(marks) == 1:
        return marks.pop()
    return Mark.LIKELY_COMMA if any(mark.is_comma for mark in marks) else Mark.UNKNOWN


def _holds_numbers(texts: pa.Array, mark: Mark) -> bool:
    found = written_numbers(texts, mark)
    return len(found.bad_rows()) <= int(np.count_nonzero(~np.isnan(found.values)))


def _items(facts: ColumnFacts, columns: Sequence[pa.Array]) -> list[pa.Array]:
    """Return the values of each part, and note the lengths of the lists."""
    values = []
    lengths = []
    for column in columns:
        too_long = rows_with_more_items(column, facts.separator, facts.is_printed, MAX_KEYS_IN_SLOT)
        if not is_list(column.type):  # the parser will refuse those rows, and to split them would take long
            column = without_rows(column, too_long)
        items, offsets = flattened(as_lists(column, facts.separator, facts.is_printed))
        if len(offsets):
            own = np.diff(offsets)
            if not is_list(column.type):  # an empty text splits into one empty item
                own[np.diff(from_strings(items).offsets[offsets]) == 0] = 0
            lengths.append(own[own > 0])
        values.append(items[:_MAX_ITEMS])
    if lengths:
        facts.lengths = np.concatenate(lengths)
    return values


def _count_values(facts: ColumnFacts, parts: Sequence[pa.Array], texts: pa.Array, mark: Mark) -> None:
    """`texts` has the values of all the `parts`. The steps that most columns do not need are left out for them."""
    cells = from_strings(texts)
    forms = cell_forms(cells)
    of_form = np.bincount(forms, minlength=WORD + 1).tolist()
    states = validity(texts)
    if of_form[SYMBOLS] or (of_form[FRACTION] and mark.is_comma):
        values, states, _ = written_numbers(texts, mark)
    else:
        values = read_numbers(cells, states)
    is_number = ~np.isnan(values)
    is_odd = states == BAD
    facts.readable = values[is_number]
    facts.numbers = len(facts.readable)
    facts.fractions = of_form[FRACTION]
    facts.has_leading_zero = of_form[PADDED_DIGITS] > 0
    if of_form[SYMBOLS]:
        _count_written_numbers(facts, texts, np.flatnonzero(is_number & (forms == SYMBOLS)), values)

    facts.is_binary = any(is_binary(part.type) for part in parts)
    is_bytes = facts.is_binary and 2 * facts.numbers <= len(texts) - texts.null_count
    if is_bytes:  # they are not trimmed, and no word stands for a missing one
        keys = hash_texts(cells)[(validity(texts) == GOOD) & (cells.lengths > 0)]
    else:
        keys = read_keys(cells, states.copy(), raw=False, seed=np.uint64(0))[is_number | is_odd]
    facts.given = len(keys)
    facts.distinct = len(set(keys.tolist()))
    if facts.given > facts.numbers and not is_bytes:
        # Digits beyond the range of a float32 are no number, and can only be an id.
        _count_odd_values(facts, texts, np.flatnonzero(is_odd & (forms != DIGITS)))
    if facts.numbers and not facts.fractions and np.abs(facts.readable).max() >= MAX_EXACT_FLOAT32:
        facts.is_inexact = any(keys_of(part, "", spelling="number", mark=mark).has_bad for part in parts)


def _count_written_numbers(
    facts: ColumnFacts, texts: pa.Array, places: NDArray[np.int64], values: NDArray[np.float32]
) -> None:
    """Count those numbers that have more than digits, a sign and a point."""
    facts.fractions += int(np.count_nonzero(values[places] % 1))
    written, _ = distinct_texts(texts, places[:_EXAMPLES])
    facts.may_be_list = next(filter(_TWO_WAYS_TO_READ.fullmatch, written), None)
    if any(map(has_unit, written)):
        facts.fractions = facts.numbers


def _count_odd_values(facts: ColumnFacts, texts: pa.Array, places: NDArray[np.int64]) -> None:
    """Tell placeholders, and numbers of an unknown decimal mark, from words."""
    is_text_of_many_values = 2 * len(places) > facts.given and facts.distinct > _MAX_WORDS
    step = 1 + len(places) // _MAX_WORDS if is_text_of_many_values else 1
    distinct, indices = distinct_texts(texts, places[::step])
    placeholders = ambiguous = 0
    for text, count in zip(distinct, np.bincount(indices).tolist(), strict=True):
        if _PLACEHOLDER.fullmatch(text):
            placeholders += count
        elif is_ambiguous(text):
            ambiguous += count
        else:
            facts.words.append(text)
    scale = len(places) / max(len(indices), 1)
    facts.placeholders = round(placeholders * scale)
    facts.numbers += round(ambiguous * scale)
    facts.fractions += round(ambiguous * scale)


def _joined(texts: Sequence[pa.Array]) -> pa.Array:
    if len(texts) == 1:
        return texts[0]
    return pa.concat_arrays([pa.nulls(0, pa.binary()), *(part.view(pa.binary()) for part in texts)])


def _share_matching(texts: pa.Array, pattern: str) -> float:
    """Return the share of those that are not empty."""
    not_empty = int(np.count_nonzero(from_strings(texts).lengths))  # what NumPy's own numbers give cannot be stored
    return int(pc.match_substring_regex(texts, pattern).true_count) / not_empty

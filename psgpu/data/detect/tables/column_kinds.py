"""From what a column holds to its slot, by the rules that docs/data.md lists under "Roles"."""

import re

import numpy as np
import pyarrow as pa

from psgpu.config.slot import LeftOut, Slot
from psgpu.data.detect.tables.column_facts import ColumnFacts
from psgpu.schema import Spelling

MIN_ROWS_TO_JUDGE = 50  # in fewer rows, a category may differ in each by chance, or be the same in all

_MAX_CATEGORIES = 32  # whole numbers with no more distinct values than this are categories,
_MIN_ROWS_PER_CATEGORY = 5  # if the values repeat this often on average
_MAX_SHARE_OF_ODD_VALUES = 0.05
_MAX_KINDS_OF_WORDS = 2  # so few, such as "free" or "unknown", stand for a missing number even if they are many
_NINE_DIGITS = 1e8
_MAX_ROWS_PER_TIME = 10  # times that repeat less often than this are nearly unique
_EPOCH_SECONDS = (6e8, 2.2e9)  # from 1989 to 2039
_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)

# Such as user_id, zip, itemIds and userid. RecBole's headers end in :token for a category, and :float for an amount.
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|code|zip|hash|token(_seq)?|(user|item|movie|product|session|shop|ad|u)id)s?)$|[a-z]I[dD]s?$"
)
_AMOUNT_NAME = re.compile(r":float(_seq)?$")
_TIME_NAME = re.compile(r"(?i:time(stamp)?|(^|[\W_])(date|epoch|ts|at|created|updated))($|[\W_])|[a-z](Date|Time|At$)")
_INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: \d+(\.\d+)?")
_TIME_OF_DAY = re.compile(r"[ T](?!00:00(:00(\.0+)?)?$)\d")  # a typed date has that of midnight
_WRITTEN_TIME = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4})([ T]\d.*)?")


def slot_of(name: str, facts: ColumnFacts, integers_are_keys: bool) -> Slot:
    if facts.is_nested:
        kind = facts.types[0].type
        described = "text that holds structures" if pa.types.is_string(kind) else f"type {kind}"
        return Slot(name, holds_keys=True, used=False, numeric=False, left_out=LeftOut.NESTED, detail=described)
    holds_keys = not is_numeric(facts) or would_be_keys(name, facts, integers_are_keys)
    left_out = _reason_to_leave_out(name, facts, holds_keys)
    return Slot(
        name,
        holds_keys=holds_keys,
        used=left_out is not LeftOut.INDEX,
        width=1 if facts.lengths is None else int(facts.lengths.max(initial=1)),
        numeric=facts.word_count <= facts.given / 2,
        left_out=left_out,
        spelling=_spelling(facts),
        has_lists=facts.is_printed or (facts.lengths is not None and not facts.separator),
        separator=facts.separator,
        unsigned=any(_is_unsigned(field.type) for field in facts.types),
        empty=facts.given == 0,
    )


def is_numeric(facts: ColumnFacts) -> bool:
    """Whether all its values are numbers, or nearly all."""
    if facts.numbers <= facts.word_count:
        return False
    has_few_words = facts.word_count <= _MAX_SHARE_OF_ODD_VALUES * facts.given
    return has_few_words or (0 < len(facts.words) <= _MAX_KINDS_OF_WORDS and not _has_few_values(facts))


def would_be_keys(name: str, facts: ColumnFacts, integers_are_keys: bool) -> bool:
    """Whether its numbers are categories, and no amounts."""
    if _AMOUNT_NAME.search(name):
        return False
    if _ID_NAME.search(name):
        return facts.fractions <= _MAX_SHARE_OF_ODD_VALUES * facts.numbers
    if facts.fractions:
        return False
    long_numbers = np.count_nonzero(np.abs(facts.readable) >= _NINE_DIGITS)
    are_long = long_numbers > 0 and 2 * long_numbers >= np.count_nonzero(facts.readable)
    return bool(
        integers_are_keys or facts.lengths is not None or _has_few_values(facts) or facts.has_leading_zero or are_long
    )


def is_written_time(text: str) -> bool:
    return _WRITTEN_TIME.fullmatch(text) is not None


def may_be_epoch_times(name: str, facts: ColumnFacts) -> bool:
    """Whether it is numbers that hardly repeat, and are as large as today's seconds or finer units since 1970."""
    if not _hardly_repeats(facts) or not is_numeric(facts) or facts.lengths is not None or _ID_NAME.search(name):
        return False
    known = facts.readable[facts.readable > 0]  # 0 and -1 stand for a time that is not known
    first, last = _EPOCH_SECONDS
    return len(known) > 0 and any(
        first * units <= known.min() and known.max() < last * units for units in _UNITS_PER_SECOND
    )


def _has_few_values(facts: ColumnFacts) -> bool:
    return facts.distinct <= _MAX_CATEGORIES and facts.given >= _MIN_ROWS_PER_CATEGORY * facts.distinct


def _hardly_repeats(facts: ColumnFacts) -> bool:
    return facts.distinct >= MIN_ROWS_TO_JUDGE and facts.distinct * _MAX_ROWS_PER_TIME >= facts.given


def _reason_to_leave_out(name: str, facts: ColumnFacts, holds_keys: bool) -> LeftOut | None:
    if _INDEX_NAME.fullmatch(name):
        return LeftOut.INDEX
    if _are_nearly_unique_times(name, facts):
        return LeftOut.TIMES
    if holds_keys and facts.is_inexact and is_numeric(facts):
        return LeftOut.INEXACT
    if not holds_keys and facts.lengths is not None and len(np.unique(facts.lengths)) > 1:
        return LeftOut.RAGGED
    differs_in_every_row = facts.distinct == facts.given and facts.given >= max(facts.rows, MIN_ROWS_TO_JUDGE)
    has_fractions = is_numeric(facts) and facts.fractions > 0
    if differs_in_every_row and not has_fractions:
        return LeftOut.UNIQUE
    return None


def _are_nearly_unique_times(name: str, facts: ColumnFacts) -> bool:
    """Numbers may as well be ids, so their name must tell. A day without its time may come again, as a film's does."""
    if facts.word_count and _hardly_repeats(facts) and facts.examples and all(map(is_written_time, facts.examples)):
        return any(map(_TIME_OF_DAY.search, facts.examples)) or 2 * facts.distinct > facts.given
    return _TIME_NAME.search(name) is not None and may_be_epoch_times(name, facts)


def _spelling(facts: ColumnFacts) -> Spelling:
    if is_numeric(facts):
        return "number"
    return "bytes" if facts.is_binary else "text"


def _is_unsigned(kind: pa.DataType) -> bool:
    return bool(pa.types.is_uint64(getattr(kind, "value_type", kind)))

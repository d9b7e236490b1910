"""Warnings about columns whose role is a guess that may be wrong, or whose keys may not be what a user expects."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from psgpu.config.slot import LeftOut, Slot
from psgpu.data.detect.tables.column_facts import ColumnFacts
from psgpu.data.detect.tables.column_kinds import (
    MIN_ROWS_TO_JUDGE,
    is_numeric,
    is_written_time,
    may_be_epoch_times,
    would_be_keys,
)
from psgpu.data.dialect import Mark
from psgpu.data.formats.cells.number_forms import is_ambiguous
from psgpu.errors import listing, warn
from psgpu.schema import Schema

_MOST_NAMES = 12
_NUMBER_WITH_UNIT = re.compile(
    r"((USD|EUR|GBP|CHF|[A-Z]{1,2}\$) ?)?[-+]?\d[\d.,]*( ?[^\W\d]{1,4}\.?)?"
)  # such as 12.5 kg or R$ 3,50
_HAS_FRACTION_OR_SPACE = re.compile(r"\d[.,]\d|\d \D|\D \d")
_LIST = re.compile(r"[^|^]*[^|^ ]([|^][^|^ ]([^|^]*[^|^ ])?)+")  # a title such as "Home | Shop" has spaces
# A column that is left out for another reason is in no doubt, and the roles list it.
_SURPRISING = (LeftOut.NESTED, LeftOut.ABSENT, LeftOut.REPEATED, LeftOut.RAGGED, LeftOut.INEXACT)

Facts = Mapping[str, ColumnFacts]


def warn_of_guesses(schema: Schema, facts: Facts, guessed: Collection[str], partitions: Collection[str]) -> None:
    """`guessed` are the features whose role no option gives."""
    dense = {name: facts[name] for name in schema.dense if name in guessed and name in facts}
    sparse = {name: facts[name] for name in schema.sparse if name in guessed and name in facts}
    if whole := [name for name, own in dense.items() if not own.fractions]:
        warn(
            f"these columns of whole numbers are taken for amounts: {listing(whole, _MOST_NAMES)}. "
            "If some are ids or categories, name the true amounts in --dense, and the others become sparse."
        )
    _warn_of_each(
        {name: own.may_be_list for name, own in dense.items() if not own.has_semicolons},
        "these columns are read as numbers: {}. If one holds lists, give --lists; --dense confirms the numbers.",
    )
    _warn_of_each(
        {name: _deciding_cell(name, own) for name, own in sparse.items()},
        "these columns look like amounts, and are sparse for a cell that is no number: {}. "
        "--dense with --coerce takes such cells for missing, --lists splits lists, and --sparse confirms the role.",
    )
    _warn_of_each(
        {name: _unsplit_list(own) for name, own in sparse.items()},
        "these columns look like lists, and each cell is one key: {}. --lists splits them.",
    )
    _warn_of_each(
        {name: _twin_values(own) for name, own in sparse.items()},
        "these columns have values that differ only in case, in a last period or in their Unicode form, and each has "
        "its own key: {}. --sparse confirms that.",
    )
    _warn_of_each(
        {name: _decomposed_value(own) for name, own in sparse.items()},
        "these columns have accents as separate characters, as macOS stores them, which gives other keys than the "
        "usual form: {}. --sparse confirms that.",
    )
    if times := [name for name, own in (dense | sparse).items() if may_be_epoch_times(name, own)]:
        warn(
            f"these columns may be times since 1970, which do not come again: {listing(times, _MOST_NAMES)}. "
            "If they are, give --time or --exclude."
        )
    constant = [
        name
        for name, own in (dense | sparse).items()
        if own.rows >= MIN_ROWS_TO_JUDGE and own.distinct <= 1 and name not in partitions
    ]
    if constant:
        warn(
            f"these columns have one value or none in the first rows, so their roles are blind guesses: "
            f"{listing(constant, _MOST_NAMES)}. See --dense, --sparse and --exclude."
        )


def warn_of_left_out(unused: Sequence[Slot]) -> None:
    """Name the columns that a user would expect to be features."""
    for reason in _SURPRISING:
        if names := [slot.described for slot in unused if slot.left_out is reason]:
            warn(f"not used, as {reason.value}: {listing(names, _MOST_NAMES)}")


def warn_of_unlike_keys(schema: Schema, facts: Facts) -> None:
    """Name the features whose keys depend on the kind of file that holds them."""
    features = [feature for feature in schema.features if feature.key_mode == "hashed" and feature.name in facts]
    _warn_of_each(
        {feature.name: _type_without_usual_text(facts[feature.name]) for feature in features},
        "programs write these types to CSV in different ways, which give other keys than here: {}. "
        "Keep to one kind of file, or store them as text.",
    )
    split = {feature.name for feature in features if feature.printed_lists or feature.separator}
    _warn_of_each(
        {
            own.name: facts[own.name].examples[0]
            for own in features
            if facts[own.name].is_printed and own.name not in split
        },
        "these columns look like lists, and each cell is one key, as this model takes no brackets for lists: {}. "
        "If it was trained on lists in Parquet, it needs those.",
    )


def warn_of_unknown_marks(schema: Schema, facts: Facts) -> None:
    """A small file may not show its decimal mark. With semicolons, 1.204 is as likely to be 1204."""
    dense = {name: facts[name] for name in schema.dense if name in facts}
    in_doubt = {name: own for name, own in dense.items() if own.has_semicolons and own.mark is Mark.UNKNOWN}
    _warn_of_each(
        {name: next(filter(is_ambiguous, own.examples), None) for name, own in in_doubt.items()},
        "the points in these columns are read as decimal marks, and may separate thousands: {}. --decimal settles it.",
    )


def warn_of_label_values(schema: Schema, facts: Facts) -> None:
    """Under --positive, a value that is spelled a little otherwise means no click."""
    positive = {value.lower() for value in schema.positive}
    for target in schema.targets:
        if not positive or target.loss != "binary" or target.name not in facts:
            continue
        others = sorted({word.lower() for word in facts[target.name].words} - positive)
        if len(others) > 1:
            warn(f'under --positive, all these values of "{target.name}" mean no click: {listing(others, _MOST_NAMES)}')


def _warn_of_each(examples: Mapping[str, str | None], message: str) -> None:
    """Put the columns that have an example into the message's braces."""
    if named := [f"{name} ({example[:60]!r})" for name, example in examples.items() if example]:
        warn(message.format(listing(named, _MOST_NAMES)))


def _deciding_cell(name: str, facts: ColumnFacts) -> str | None:
    if is_numeric(facts) or not facts.words:
        return None
    if facts.numbers >= facts.word_count and not would_be_keys(name, facts, integers_are_keys=False):
        return facts.words[0]
    with_units = [word for word in facts.words if _NUMBER_WITH_UNIT.fullmatch(word) and not is_written_time(word)]
    have_units = 2 * len(with_units) > len(facts.words)
    return next(filter(_HAS_FRACTION_OR_SPACE.search, with_units), None) if have_units else None


def _twin_values(facts: ColumnFacts) -> str | None:
    seen: dict[str, str] = {}
    for word in facts.words:
        twin = seen.setdefault(unicodedata.normalize("NFKC", word).casefold().removesuffix("."), word)
        if twin != word:
            return f"{twin} / {word}"
    return None


def _decomposed_value(facts: ColumnFacts) -> str | None:
    return next((word for word in facts.words if not unicodedata.is_normalized("NFC", word)), None)


def _unsplit_list(facts: ColumnFacts) -> str | None:
    if facts.lengths is not None or not any(map(_LIST.fullmatch, facts.words)):
        return None
    lists = [cell for cell in facts.examples if _LIST.fullmatch(cell)]
    return lists[0] if 3 * len(lists) > len(facts.examples) else None


def _type_without_usual_text(facts: ColumnFacts) -> str | None:
    for field in facts.types:
        kind = getattr(field.type, "value_type", field.type)  # of a list or a dictionary
        # An extension whose library is not loaded shows only in the metadata.
        in_metadata = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        extension = getattr(kind, "extension_name", in_metadata)
        if extension.startswith("pandas."):
            return str(extension)
        is_zoned = pa.types.is_timestamp(kind) and kind.tz is not None
        if is_zoned or pa.types.is_time(kind) or pa.types.is_duration(kind) or pa.types.is_float16(kind):
            return str(kind)
        if facts.is_binary and pa.types.is_string(kind):
            return "binary"
    return None

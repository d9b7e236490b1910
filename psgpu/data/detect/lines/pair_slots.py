"""The slots of a format of tokens with colons, from its first rows, from the options and from the checkpoint."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence

from psgpu.config.job import JobOptions
from psgpu.config.sections import FormatName
from psgpu.config.slot import LeftOut, Slot
from psgpu.data.detect.lines.token_survey import Survey, Tally, survey
from psgpu.data.detect.names import has_globs, spelled_out
from psgpu.data.detect.targets import label_names
from psgpu.data.formats.lines.fields import LABEL_SLOT, QID_SLOT, Fields
from psgpu.data.formats.lines.pairs import Pairs
from psgpu.data.paths import DataFile, natural_order
from psgpu.errors import InputError, listing, warn
from psgpu.schema import MAX_SLOTS, Schema, plain

_MOST_GLOBBED_INDEXES = 200_000
_FEW = 0.01  # below this share, a slot's odd values or lines are taken for damage, and make bad lines
_ROWS_TO_MISS_A_NUMBER = 100  # where zeros are left out, a few rows may well lack a dense slot


def discover_pairs(
    name: FormatName, files: Sequence[DataFile], config: JobOptions, earlier: Schema | None, trains: bool
) -> Pairs:
    """Return the format with the slots that the first rows have and those that the options name.

    A dense slot that the `earlier` schema has keeps its width, which these rows may not show.
    """
    _check_named_count(config)
    if name == "libsvm":
        return Pairs(name, tuple(_libsvm_slots(files, config, earlier)), has_id=config.parse_ins_id)
    found = _survey_within_limit(name, files, config)
    dense = _named(config.dense, found.slots)
    sparse = set(spelled_out(config.sparse or ()))
    floats = (dense | {slot for slot, tally in found.slots.items() if _holds_floats(tally)}) - sparse
    _warn_of_absent(dense - found.slots.keys(), found.rows)

    named = set(map(plain, [*dense, *_named_slots(config), *_named(config.exclude, found.slots)]))
    guessed = [slot for slot in found.slots if slot in floats and plain(slot) not in named]
    ragged = {slot for slot in guessed if _is_ragged(found.slots[slot])}
    if ragged and trains and (config.dense is None or earlier):
        warn(f"not used, as {LeftOut.RAGGED.value}: {listing(sorted(ragged, key=natural_order), 12)}")

    # Data to predict on may have `click:` in every line, which the parser takes only from a slot that it knows.
    labels = set() if trains else set(label_names(config.label or "")).intersection(found.names)
    widths = {slot: tally.width for slot, tally in found.slots.items()}
    if earlier:
        widths |= {feature.name: feature.width for feature in earlier.dense_features}
    slots = [
        Slot(
            slot,
            holds_keys=slot not in floats,
            width=widths.get(slot, 0),
            left_out=LeftOut.RAGGED if slot in ragged else None,
        )
        for slot in sorted({*found.slots, *dense, *sparse, *labels}, key=natural_order)
    ]
    return Pairs(name, tuple(slots), has_id=config.parse_ins_id)


def discover_fields(name: FormatName, files: Sequence[DataFile], config: JobOptions, earlier: Schema | None) -> Fields:
    """Return the format with the fields that the first rows have and those that the options name.

    A field is dense if it has one index, and values other than 0 and 1.
    """
    _check_named_count(config)
    found = _survey_within_limit(name, files, config)
    named = spelled_out([*(config.dense or ()), *(config.sparse or ())])
    if name == "libffm":
        fields = sorted({*found.slots, *named} - {LABEL_SLOT, QID_SLOT}, key=natural_order)
    else:
        fields = _positions(found, named)
    tallies = {field: found.slots[field] for field in fields if field in found.slots}
    numbers = {field: tally.first_index for field, tally in tallies.items() if tally.indexes == 1 and tally.floats}
    named_dense = _named(config.dense, fields)
    if _should_have_every_number(found, earlier):
        _warn_of_absent(named_dense.intersection(fields) - tallies.keys(), found.rows)

    slots = [Slot(field, holds_keys=field not in numbers) for field in fields]
    if found.has_bare_label:
        slots.append(Slot(LABEL_SLOT, holds_keys=False))
    slots.append(_qid_slot(found))
    return Fields(
        name,
        tuple(slots),
        has_id=config.parse_ins_id,
        only_indexes={field: index for field, index in numbers.items() if field not in named_dense},
        named_sparse=frozenset(_named(config.sparse, fields)),
    )


def _holds_floats(tally: Tally) -> bool:
    """A 0 is no sign of keys: a slot of amounts may have little else."""
    return tally.floats > 0 and tally.floats >= _FEW * (tally.values - tally.zeros)


def _is_ragged(tally: Tally) -> bool:
    return tally.odd_lines >= _FEW * tally.lines


def _qid_slot(found: Survey) -> Slot:
    """It is listed even if the first rows have none, so that the parser knows a later one."""
    return Slot(QID_SLOT, holds_keys=True, used=False, empty=not found.has_qid)


def _check_named_count(config: JobOptions) -> None:
    """In these formats each name is a slot, whether or not the first rows have it."""
    count = len({*spelled_out(config.dense or ()), *spelled_out(config.sparse or ())})
    if count > MAX_SLOTS:
        raise InputError(f"--dense and --sparse name {count:,} slots; the limit is {MAX_SLOTS:,}. Name fewer.")


def _libsvm_slots(files: Sequence[DataFile], config: JobOptions, earlier: Schema | None) -> list[Slot]:
    """An excluded index is a slot whatever its values, so that it is neither a key nor refused in any data."""
    found = survey("libsvm", files, config.parse_ins_id)
    if config.dense is None and not found.is_complete:
        raise InputError(
            f"{files[0].path}: more than {MAX_SLOTS:,} indexes have values other than 0 and 1. Each would be a dense "
            f"slot, and the limit is {MAX_SLOTS:,} slots. Write the value 1 for an index that is a key. To keep the "
            "values as weights, save indexes and values as lists in Parquet, and give --key-weights."
        )
    present = set(found.slots)
    if has_globs([*(config.dense or ()), *config.exclude]):  # these also match indexes whose values are all 0 or 1
        present.update(survey("libsvm", files, config.parse_ins_id, every_index=True, most=_MOST_GLOBBED_INDEXES).slots)
    dense = set(found.slots) if config.dense is None else _named(config.dense, present)
    excluded = {name for name in _named(config.exclude, present) if name.isdecimal()}
    unseen = sorted(name for name in dense - present if name.isdecimal())
    if unseen and _should_have_every_number(found, earlier):
        binary = survey("libsvm", files, config.parse_ins_id, only=unseen, every_index=True).slots
        _warn_of_absent(set(unseen) - binary.keys(), found.rows)

    slots = [Slot("features", holds_keys=True)]  # the parser puts the keys in the first slot
    if found.has_bare_label:
        slots.append(Slot("label", holds_keys=False))
    slots += [Slot(index, holds_keys=False) for index in sorted(dense | excluded, key=natural_order)]
    slots.append(_qid_slot(found))
    return slots


def _survey_within_limit(name: FormatName, files: Sequence[DataFile], config: JobOptions) -> Survey:
    """If the data has too many slots, and the options name those that the job reads, the others are left out."""
    found = survey(name, files, config.parse_ins_id)
    if found.is_complete:
        return found
    too_many = f"{files[0].path}: the first rows have more than {MAX_SLOTS:,} slots, the limit."
    if name == "libsvm-positions":
        raise InputError(f"{too_many} Each position is one; --format libsvm puts all keys in one slot.")
    if config.sparse is None or has_globs([*config.sparse, *(config.dense or ())]):
        raise InputError(
            f"{too_many} They begin with {listing(list(found.slots)[:5])}. If those are keys, --format is not {name}. "
            "Otherwise name the slots to read in --sparse and --dense, without globs."
        )
    return survey(name, files, config.parse_ins_id, only=_named_slots(config))


def _named_slots(config: JobOptions) -> list[str]:
    """Return the names of the slots that a job with --sparse and --dense may read, or excludes."""
    features = spelled_out([*(config.sparse or ()), *(config.dense or ()), *config.exclude])
    roles = [*label_names(config.label or "label,click"), config.show or "show", config.weight]
    others = [config.ins_id, config.group, *config.dump_fields]
    return [name for name in dict.fromkeys([*features, *roles, *others]) if name]


def _named(patterns: Sequence[str] | None, present: Collection[str]) -> set[str]:
    """Return the names that an option spells out, and the `present` ones that its globs match."""
    names = set(spelled_out(patterns or ()))
    for pattern in patterns or ():
        if has_globs([pattern]):
            names.update(fnmatch.filter(present, pattern))
    return names


def _positions(found: Survey, named: Sequence[str]) -> list[str]:
    """Return the names of as many positions as most lines have, or as the options need."""
    with_at_least = [found.rows, *(tally.values for tally in found.slots.values()), 0]
    usual = max(range(len(found.slots) + 1), key=lambda count: (with_at_least[count] - with_at_least[count + 1], count))
    needed = [int(name) for name in named if name.isdecimal() and int(name) <= MAX_SLOTS]
    return [str(position + 1) for position in range(max([usual, *needed]))]


def _should_have_every_number(found: Survey, earlier: Schema | None) -> bool:
    """Whether a dense slot that these rows lack is worth a warning, in a format that leaves out zeros."""
    return earlier is None or found.rows >= _ROWS_TO_MISS_A_NUMBER


def _warn_of_absent(dense: Iterable[str], rows: int) -> None:
    if names := sorted(dense, key=natural_order):
        warn(f"these dense slots are in none of the first {rows:,} rows, and are 0 where absent: {listing(names, 12)}")

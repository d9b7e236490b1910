"""The slots of a format of tokens with colons, from its first rows, from the options and from the checkpoint."""

import fnmatch
from collections.abc import Iterable, Sequence

from psgpu.config.job import JobOptions
from psgpu.config.sections import FormatName
from psgpu.config.slot import Slot
from psgpu.data.detect.lines.token_survey import Survey, survey
from psgpu.data.detect.names import spelled_out
from psgpu.data.detect.targets import label_names
from psgpu.data.formats.lines.fields import LABEL_SLOT, QID_SLOT, Fields
from psgpu.data.formats.lines.pairs import Pairs
from psgpu.data.paths import DataFile, natural_order
from psgpu.errors import InputError, listing, warn
from psgpu.schema import MAX_SLOTS, Schema, plain

_MOST_GLOBBED_INDEXES = 200_000
_FEW_FLOATS = 0.01  # as a share of a slot's values


def discover_pairs(name: FormatName, files: Sequence[DataFile], config: JobOptions, earlier: Schema | None) -> Pairs:
    """Return the format with the slots that the first rows have and those that the options name.

    A dense slot that the `earlier` schema has keeps its width, which these rows may not show.
    """
    _check_named_count(config)
    if name == "libsvm":
        return Pairs(name, tuple(_libsvm_slots(files, config)), has_id=config.parse_ins_id)
    found = _survey_within_limit(name, files, config)
    dense = _named_as_dense(config, found.slots)
    sparse = set(spelled_out(config.sparse or ()))
    floats = (dense | {slot for slot, tally in found.slots.items() if tally.floats}) - sparse
    if config.dense is None:
        _warn_of_few_floats(found, floats)
    widths = {slot: tally.width for slot, tally in found.slots.items()}
    if earlier:
        widths |= {feature.name: feature.width for feature in earlier.dense_features}
        _warn_of_unread_slots(config, found.slots)
    slots = [
        Slot(slot, holds_keys=slot not in floats, width=widths.get(slot, 0))
        for slot in sorted({*found.slots, *dense, *sparse}, key=natural_order)
    ]
    return Pairs(name, tuple(slots), has_id=config.parse_ins_id)


def discover_fields(name: FormatName, files: Sequence[DataFile], config: JobOptions) -> Fields:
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
    only_indexes = {field: tally.first_index for field, tally in tallies.items() if tally.indexes == 1}
    dense = {field for field in only_indexes if tallies[field].floats}
    _warn_of_unread_slots(config, tallies)

    slots = [Slot(field, holds_keys=field not in dense) for field in fields]
    if found.has_bare_label:
        slots.append(Slot(LABEL_SLOT, holds_keys=False))
    slots.append(Slot(QID_SLOT, holds_keys=True, used=False))
    return Fields(name, tuple(slots), has_id=config.parse_ins_id, only_indexes=only_indexes)


def _check_named_count(config: JobOptions) -> None:
    """In these formats each name is a slot, whether or not the first rows have it."""
    count = len({*spelled_out(config.dense or ()), *spelled_out(config.sparse or ())})
    if count > MAX_SLOTS:
        raise InputError(f"--dense and --sparse name {count:,} slots; the limit is {MAX_SLOTS:,}. Name fewer.")


def _libsvm_slots(files: Sequence[DataFile], config: JobOptions) -> list[Slot]:
    found = survey("libsvm", files, config.parse_ins_id)
    if config.dense is None and not found.is_complete:
        raise InputError(
            f"{files[0].path}: more than {MAX_SLOTS:,} indexes have values other than 0 and 1. Each would be a dense "
            f"slot, and the limit is {MAX_SLOTS:,} slots. Write the value 1 for an index that is a key. To keep the "
            "values as weights, save indexes and values as lists in Parquet, and give --key-weights."
        )
    dense = set(found.slots)
    if config.dense is not None:
        if _has_globs(config.dense):  # these also match indexes whose values are all 0 or 1
            dense.update(
                survey("libsvm", files, config.parse_ins_id, every_index=True, most=_MOST_GLOBBED_INDEXES).slots
            )
        dense = _named_as_dense(config, dense)

    slots = [Slot("features", holds_keys=True)]  # the parser puts the keys in the first slot
    if found.has_bare_label:
        slots.append(Slot("label", holds_keys=False))
    slots += [Slot(index, holds_keys=False) for index in sorted(dense, key=natural_order)]
    slots.append(Slot("qid", holds_keys=True, used=False))
    return slots


def _survey_within_limit(name: FormatName, files: Sequence[DataFile], config: JobOptions) -> Survey:
    """If the data has too many slots, and the options name those that the job reads, the others are left out."""
    found = survey(name, files, config.parse_ins_id)
    if found.is_complete:
        return found
    too_many = f"{files[0].path}: the first rows have more than {MAX_SLOTS:,} slots, the limit."
    if name == "libsvm-positions":
        raise InputError(f"{too_many} Each position is one; --format libsvm puts all keys in one slot.")
    if config.sparse is None or _has_globs([*config.sparse, *(config.dense or ())]):
        raise InputError(
            f"{too_many} They begin with {listing(list(found.slots)[:5])}. If those are keys, --format is not {name}. "
            "Otherwise name the slots to read in --sparse and --dense, without globs."
        )
    return survey(name, files, config.parse_ins_id, only=_named_slots(config))


def _named_slots(config: JobOptions) -> list[str]:
    """Return the names of the slots that a job with --sparse and --dense may read."""
    features = spelled_out([*(config.sparse or ()), *(config.dense or ())])
    roles = [*label_names(config.label or "label,click"), config.show or "show", config.weight]
    others = [config.ins_id, config.group, *config.dump_fields]
    return [name for name in dict.fromkeys([*features, *roles, *others]) if name]


def _named_as_dense(config: JobOptions, present: Iterable[str]) -> set[str]:
    dense = set(spelled_out(config.dense or ()))
    for pattern in config.dense or ():
        if _has_globs([pattern]):
            dense.update(fnmatch.filter(present, pattern))
    return dense


def _has_globs(patterns: Sequence[str]) -> bool:
    return any(character in pattern for pattern in patterns for character in "*?[")


def _positions(found: Survey, named: Sequence[str]) -> list[str]:
    """Return the names of as many positions as most lines have, or as the options need."""
    with_at_least = [found.rows, *(tally.values for tally in found.slots.values()), 0]
    usual = max(range(len(found.slots) + 1), key=lambda count: (with_at_least[count] - with_at_least[count + 1], count))
    needed = [int(name) for name in named if name.isdecimal() and int(name) <= MAX_SLOTS]
    return [str(position + 1) for position in range(max([usual, *needed]))]


def _warn_of_few_floats(found: Survey, floats: set[str]) -> None:
    """One damaged key is enough to make a slot dense."""
    doubtful = [
        slot for slot, tally in found.slots.items() if slot in floats and 0 < tally.floats < _FEW_FLOATS * tally.values
    ]
    if doubtful:
        warn(
            f"these slots are dense, though less than {_FEW_FLOATS:.0%} of their values have a decimal point: "
            f"{listing(doubtful)}. If they hold keys, name them in --sparse; --dense confirms the choice."
        )


def _warn_of_unread_slots(config: JobOptions, present: Iterable[str]) -> None:
    """A job that takes its features from a checkpoint prints no roles, and its data may have gained a slot."""
    if config.sparse is None or config.dense is None or _has_globs([*config.sparse, *config.dense, *config.exclude]):
        return
    named = set(map(plain, [*_named_slots(config), *spelled_out(config.exclude)]))
    if unread := [slot for slot in present if plain(slot) not in named]:
        warn(f"these slots are in the data and are not read: {listing(unread)}")

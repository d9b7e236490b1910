"""From the options and the slots of the data to a schema: which slots are labels, which dense and which sparse."""

from collections.abc import Sequence
from dataclasses import replace

from psgpu.config.job import JobOptions
from psgpu.config.slot import LeftOut, Slot
from psgpu.config.table_config import TableConfig
from psgpu.data.detect.features import choose_features, named_as_sparse, read_features, source_columns
from psgpu.data.detect.names import Names, spelled_out
from psgpu.data.detect.table_routing import route_features, table_schema
from psgpu.data.detect.targets import choose_targets
from psgpu.data.formats.parser import Format
from psgpu.errors import InputError, listing, warn
from psgpu.schema import DenseFeature, Schema, plain

_UNGLOBBED = (LeftOut.EXCLUDED, LeftOut.ABSENT, LeftOut.REPEATED)  # the reasons that only a name overrules


def infer_schema(
    config: JobOptions,
    format: Format,
    tables: Sequence[TableConfig],
    needs_label: bool = True,
    earlier: Schema | None = None,
    takes_model: bool = False,
) -> Schema:
    """Give the format's slots the roles that the options name, and infer the others.

    Without `needs_label`, the labels that the options name may be absent from the data. `earlier` is the schema of
    the checkpoint that the job comes from, and if the job `takes_model`, globs choose among its features. What depends
    on the data's numbers is left to `fitting`.
    """
    names = Names(format.slots)
    targets = choose_targets(config, names, needs_label, earlier)
    labels = [target.name for target in targets]
    show = _choose_show(config, names)
    weight = names.role("--weight", config.weight)
    roles = [name for name in (*labels, show, weight) if name]
    if len(set(roles)) < len(roles):
        raise InputError("--label, --show and --weight must be different slots")

    # A slot with the usual name of a label or a show is no feature unless it is named, as it may give the answer away.
    reserved = {*roles, names.role("--ins-id", config.ins_id), *map(names.find, ("label", "click", "show"))}
    sources = source_columns(config, format, names)
    for label in labels:
        if label in sources:
            raise InputError(
                f'--key-weights or --time names the label, "{label}", so the model would be given the answer'
            )
    reserved.update(sources)
    free = [slot for slot in format.slots if slot.used and slot.left_out not in _UNGLOBBED]
    if earlier and takes_model:
        of_model = {plain(name) for name in (*earlier.dense, *earlier.sparse)}
        free = [slot for slot in format.slots if plain(slot.name) in of_model]
    free = [slot for slot in free if slot.name not in reserved]
    dense, sparse = _choose_dense_and_sparse(config, names, free, format.hashes_keys)
    for name in (*dense, *sparse):
        if names.slots[name].left_out is LeftOut.EXCLUDED:
            raise InputError(f'--exclude names "{name}", which an option or the checkpoint makes a feature')
    for name in dense:
        if name in roles:
            raise InputError(f'--dense: slot "{name}" is the label, the show or the weight')
    for label in labels:
        if label in sparse:
            warn(f'--sparse names the label, "{label}", so the model is given the answer')

    coerced = _choose_coerced(config, format, names, dense, sparse)
    dense_features = tuple(_dense_feature(names.slots[name], name in coerced, earlier) for name in dense)
    widths = {feature.name: feature.width for feature in dense_features}
    bucketized = names.select("--bucketize", config.bucketize or (), dense)
    for name in bucketized:
        if name not in widths:
            raise InputError(
                f'--bucketize: slot "{name}" is not a dense feature. If it holds numbers, name it in --dense.'
            )
    read = [
        replace(feature, coerced=feature.name in coerced)
        for feature in read_features(config, format, names, sparse, earlier)
    ]
    unrouted = choose_features(config, names, read, {name: widths[name] for name in bucketized})
    if not unrouted:
        slots = [_with_reason(slot) for slot in format.slots]
        raise InputError(f"the data has no sparse slot to train; give --sparse or --bucketize. Slots: {listing(slots)}")
    if config.list_separator and not format.tabular:
        raise InputError(f"--list-separator is for tables, and this is {format.name} data")

    features = route_features(config, unrouted, tables)
    return Schema(
        features=features,
        dense_features=dense_features,
        targets=targets,
        tables=tuple(table_schema(table, features, bool(config.use_cvm)) for table in tables),
        show=show,
        weight=weight,
        bucketized=bucketized,
        dense_transform=config.dense_transform or ("log1p" if format.hashes_keys else "none"),
        list_separator=config.list_separator,
        click_counts=bool(config.click_counts),
        positive=config.positive if format.tabular else (),
    )


def guessed_features(config: JobOptions, names: Names, dense: Sequence[str], sparse: Sequence[str]) -> set[str]:
    """Return those of these features whose role no option gives."""
    guessed = {*(dense if config.dense is None else ()), *(sparse if config.sparse is None else ())}
    return guessed - _named_as_sparse(config, names) - set(names.matching(config.raw_keys or ()))


def without_excluded(format: Format, patterns: Sequence[str], must_match: bool) -> Format:
    names = Names(format.slots)
    excluded = set(names.select("--exclude", patterns, list(names.slots)) if must_match else names.matching(patterns))
    marked = [
        replace(slot, left_out=LeftOut.EXCLUDED, detail="") if slot.name in excluded else slot for slot in format.slots
    ]
    return replace(format, slots=tuple(marked))


def _with_reason(slot: Slot) -> str:
    return f"{slot.name} (not used, as {slot.left_out.value})" if slot.left_out else slot.name


def _named_as_sparse(config: JobOptions, names: Names) -> set[str | None]:
    return {names.find(name) for name in (*spelled_out(config.raw_keys or ()), *named_as_sparse(config))}


def _choose_coerced(
    config: JobOptions, format: Format, names: Names, dense: Sequence[str], sparse: Sequence[str]
) -> set[str]:
    """A guess must not cause a refusal, so by default these are the features whose roles are guessed."""
    if not format.tabular:
        return set()
    if config.coerce is None:
        return guessed_features(config, names, dense, sparse)
    features = dict.fromkeys([*dense, *sparse])
    coerced = names.select("--coerce", config.coerce, list(features))
    for name in coerced:
        if name not in features:
            raise InputError(f'--coerce: slot "{name}" is not a feature')
    return set(coerced)


def _dense_feature(slot: Slot, is_coerced: bool, earlier: Schema | None) -> DenseFeature:
    """Rows without a value do not show a width, and a job that comes from a checkpoint knows it."""
    if not (slot.numeric or is_coerced):
        raise InputError(f'--dense: column "{slot.name}" holds categories, not numbers')
    feature = DenseFeature(name=slot.name, width=slot.width or 1, separator=slot.separator, coerced=is_coerced)
    stored = earlier.dense_by_plain_name.get(plain(slot.name)) if earlier and slot.empty else None
    return replace(feature, width=stored.width, separator=stored.separator) if stored else feature


def _choose_show(config: JobOptions, names: Names) -> str | None:
    show = names.role("--show", config.show, "show")
    if show and not config.show and not names.slots[show].numeric:  # a column of text that happens to be named so
        return None
    return show


def _choose_dense_and_sparse(
    config: JobOptions, names: Names, free: list[Slot], hashes_keys: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the dense and the sparse slots. Globs and inference choose among the `free` ones."""
    dense: tuple[str, ...] = ()
    if config.dense is not None:
        if hashes_keys:
            may_be_dense = [slot.name for slot in free if slot.numeric]
        else:
            may_be_dense = [slot.name for slot in free if not slot.holds_keys]
        dense = names.select("--dense", config.dense, may_be_dense)

    named_dense = set(dense)
    not_dense = [slot for slot in free if slot.name not in named_dense]
    if config.sparse is not None:
        may_be_sparse = [slot.name for slot in not_dense if hashes_keys or slot.holds_keys]
        sparse = names.select("--sparse", config.sparse, may_be_sparse)
    else:
        named = _named_as_sparse(config, names)
        sparse = tuple(slot.name for slot in not_dense if (slot.holds_keys and not slot.left_out) or slot.name in named)

    if config.dense is None:
        chosen = set(sparse)
        dense = tuple(slot.name for slot in free if not (slot.holds_keys or slot.left_out or slot.name in chosen))

    for name in sparse:
        if not hashes_keys and not names.slots[name].holds_keys:
            raise InputError(f'--sparse: slot "{name}" holds floats, not keys')
    for name in dense:
        if names.slots[name].left_out is LeftOut.NESTED:
            raise InputError(f"--dense: column {names.slots[name].described} is neither numbers nor lists of them")
    return dense, sparse

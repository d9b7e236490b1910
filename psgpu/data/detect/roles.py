"""From the options and the slots of the data to a schema: which slots are labels, which dense and which sparse."""

from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.table_config import TableConfig
from psgpu.data.detect.features import choose_features, named_as_sparse, source_columns
from psgpu.data.detect.names import Names, spelled_out
from psgpu.data.detect.table_routing import route_features, table_schema
from psgpu.data.detect.targets import choose_targets
from psgpu.data.formats.parser import Format
from psgpu.errors import InputError, listing, warn
from psgpu.schema import DenseFeature, Schema


def infer_schema(
    config: JobOptions,
    format: Format,
    tables: Sequence[TableConfig],
    needs_label: bool = True,
    earlier: Schema | None = None,
) -> Schema:
    """Give the format's slots the roles that the options name, and infer the others.

    Without `needs_label`, the labels that the options name may be absent from the data. `earlier` is the schema of
    the checkpoint that the job comes from. What depends on the data's numbers is left to `fitting`.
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
    free = [slot for slot in format.slots if slot.used and slot.name not in reserved]
    dense, sparse = _choose_dense_and_sparse(config, names, free, format.hashes_keys)
    for name in dense:
        if name in roles:
            raise InputError(f'--dense: slot "{name}" is the label, the show or the weight')
    for label in labels:
        if label in sparse:
            warn(f'--sparse names the label, "{label}", so the model is given the answer')

    widths = {name: names.slots[name].width or 1 for name in dense}
    bucketized = names.select("--bucketize", config.bucketize or (), dense)
    for name in bucketized:
        if name not in dense:
            raise InputError(
                f'--bucketize: slot "{name}" is not a dense feature. If it holds numbers, name it in --dense.'
            )
    unrouted = choose_features(config, format, names, sparse, {name: widths[name] for name in bucketized})
    if not unrouted:
        raise InputError(
            f"the data has no sparse slot to train; give --sparse or --bucketize. Slots: {listing(names.slots)}"
        )
    if config.list_separator and not format.tabular:
        raise InputError(f"--list-separator is for tables, and this is {format.name} data")

    features = route_features(config, unrouted, tables)
    return Schema(
        features=features,
        dense_features=tuple(DenseFeature(name=name, width=width) for name, width in widths.items()),
        targets=targets,
        tables=tuple(table_schema(table, features, bool(config.use_cvm)) for table in tables),
        show=show,
        weight=weight,
        bucketized=bucketized,
        dense_transform=config.dense_transform or ("log1p" if format.hashes_keys else "none"),
        list_separator=config.list_separator,
        click_counts=bool(config.click_counts),
    )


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

    not_dense = [slot for slot in free if slot.name not in dense]
    if config.sparse is not None:
        may_be_sparse = [slot.name for slot in not_dense if hashes_keys or slot.holds_keys]
        sparse = names.select("--sparse", config.sparse, may_be_sparse)
    else:
        named = {names.find(name) for name in (*spelled_out(config.raw_keys or ()), *named_as_sparse(config))}
        sparse = tuple(slot.name for slot in not_dense if (slot.holds_keys and not slot.unique) or slot.name in named)

    if config.dense is None:
        dense = tuple(slot.name for slot in free if not (slot.holds_keys or slot.unique or slot.name in sparse))

    for name in sparse:
        if not hashes_keys and not names.slots[name].holds_keys:
            raise InputError(f'--sparse: slot "{name}" holds floats, not keys')
    for name in dense:
        if not names.slots[name].numeric:
            raise InputError(f'--dense: column "{name}" holds categories, not numbers')
    return dense, sparse

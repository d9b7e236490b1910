"""From the sparse slots and the options of the section [features] to the schema's features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from psgpu.config.job import JobOptions
from psgpu.data.detect.names import Names, spelled_out
from psgpu.data.formats.parser import Format
from psgpu.errors import InputError, listing, warn
from psgpu.schema import Feature, KeyMode, Schema, plain

_NO_TABLE = -1  # until `route_features` has chosen one


def named_as_sparse(config: JobOptions) -> list[str]:
    """Return the names that some option treats as a sparse feature. Such a slot is one, whatever it looks like.

    The parts of a cross are not among them: there a number may mean its values or its buckets.
    """
    weights = {plain(name) for name in config.key_weights.values()}
    names = [*config.share, *config.share.values(), *config.sequence, *config.pooling, *config.padding]
    names += [*config.key_weights, *config.lists, *config.slot_dim]
    return [name for name in spelled_out(names) if plain(name) not in weights]


def source_columns(config: JobOptions, format: Format, names: Names) -> list[str]:
    """Return the columns of times and of key weights. They are no features unless they are named as such."""
    for flag, given in (("--lists", config.lists), ("--time", config.time), ("--key-weights", config.key_weights)):
        if given and not format.tabular:
            raise InputError(f"{flag} is for tables, and this is {format.name} data")
    times = [names.require("--time", name) for name in config.time]
    return times + [names.require("--key-weights", name) for name in config.key_weights.values()]


def choose_features(
    config: JobOptions, names: Names, read: Sequence[Feature], bucketized: Mapping[str, int]
) -> list[Feature]:
    """Return the features without tables and edges: those that are `read` from the data, and those made of them.

    `bucketized` has the widths of those dense features.
    """
    features = _Features(names, read)
    _share_keys(features, config)
    features.set("--sequence", config.sequence, "length")
    features.set("--key-weights", {name: names.find(column) for name, column in config.key_weights.items()}, "weights")
    _set_separators(features, config, names)
    for name, value in features.matches("--padding", config.padding):
        features.change(name, padding_key=_padding_key(features.by_name[name], value))

    for name, width in bucketized.items():
        for bucket in _bucket_slots(name, width):
            features.add("--bucketize", bucket, "quantile" if config.quantiles else "bucket")
    for column in dict.fromkeys(names.require("--time", name) for name in config.time):
        features.add("--time", f"{column}_hour", "hour", sources=(column,))
        features.add("--time", f"{column}_weekday", "weekday", sources=(column,))
    for parts in dict.fromkeys(_cross_parts(features, cross) for cross in config.cross):
        features.add("--cross", "*".join(parts), "cross", sources=parts)

    for name, pooling in features.matches("--pooling", config.pooling):
        if features.by_name[name].length:
            raise InputError(f'--pooling: "{name}" is a --sequence, which is not pooled')
        features.change(name, pooling=pooling)
    return list(features.by_name.values())


class _Features:
    """The features so far, in the schema's order."""

    def __init__(self, slots: Names, features: Sequence[Feature]) -> None:
        self._slots = slots
        self.by_name = {feature.name: feature for feature in features}

    def select(self, flag: str, pattern: str) -> tuple[str, ...]:
        """Return the features that a name, a range or a glob stands for."""
        own = Names.of(self.by_name)
        if not own.find(pattern) and self._slots.find(pattern):
            raise InputError(
                f'{flag}: slot "{pattern}" is not a sparse feature. Name it in --sparse, or if it is an amount, give '
                f"--bucketize and use {pattern}_bucket. Sparse features: {listing(self.by_name)}"
            )
        return own.select(flag, [pattern], list(self.by_name))

    def one(self, flag: str, name: str) -> str:
        found = self.select(flag, name)
        if len(found) > 1:
            raise InputError(f'{flag}: "{name}" must be one feature, and is {listing(found)}')
        return found[0]

    def matches(self, flag: str, entries: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield each feature that an option's entries name, with its value."""
        for pattern, value in entries.items():
            for name in self.select(flag, pattern):
                yield name, value

    def set(self, flag: str, entries: Mapping[str, Any], field: str) -> None:
        for name, value in self.matches(flag, entries):
            self.change(name, **{field: value})

    def change(self, name: str, **fields: Any) -> None:
        self.by_name[name] = replace(self.by_name[name], **fields)

    def add(self, flag: str, name: str, key_mode: KeyMode, sources: tuple[str, ...] = ()) -> None:
        if name in self._slots.slots:
            raise InputError(f'{flag}: the data has a slot "{name}" already')
        if name in self.by_name:
            raise InputError(f'{flag}: two features would have the name "{name}". Rename one of their slots.')
        self.by_name[name] = Feature(name=name, table=_NO_TABLE, key_mode=key_mode, sources=sources)


def read_features(
    config: JobOptions, format: Format, names: Names, sparse: Sequence[str], earlier: Schema | None
) -> list[Feature]:
    """Return those whose keys are in the data. One that the `earlier` schema has keeps its way to read them."""
    raw = set(names.select("--raw-keys", config.raw_keys or (), sparse))
    if others := raw.difference(sparse):
        raise InputError(f'--raw-keys: slot "{min(others)}" is not a sparse feature')
    if raw and format.name == "criteo":
        raise InputError("--raw-keys: Criteo's categories are text, and always hashed")
    unsigned = [name for name in sparse if names.slots[name].unsigned]
    if unsigned and config.raw_keys is None:
        warn(f"these uint64 columns are hashed: {listing(unsigned)}. If they hold keys already, give --raw-keys.")

    stored = {plain(feature.name): feature for feature in earlier.features} if earlier else {}
    features = []
    for name in sparse:
        slot = names.slots[name]
        before = stored.get(plain(name))
        feature = Feature(
            name=name,
            table=_NO_TABLE,
            key_mode="hashed" if format.hashes_keys and name not in raw else "raw",
            spelling=before.spelling if before else slot.spelling,
            printed_lists=before.printed_lists if before else slot.has_lists,
        )
        features.append(feature)
    return features


def _share_keys(features: _Features, config: JobOptions) -> None:
    owner_of = {name: features.one("--share", owner) for name, owner in features.matches("--share", config.share)}
    for name, owner in owner_of.items():
        if name == owner:
            raise InputError(f'--share: "{name}" cannot share its own keys')
        if owner in owner_of:
            raise InputError(
                f'--share: "{name}" cannot use the keys of "{owner}", which uses those of "{owner_of[owner]}"'
            )
        key_mode = features.by_name[owner].key_mode
        if features.by_name[name].key_mode == "raw" and key_mode != "raw":
            raise InputError(f'--share: "{name}" has raw keys and "{owner}" has hashed ones. See --raw-keys.')
        features.change(name, shares=owner, key_mode=key_mode)


def _set_separators(features: _Features, config: JobOptions, names: Names) -> None:
    """A column of key weights is split like its feature, and a dense vector has its separator from the detector."""
    dense = set(names.matching(config.dense or ())) - features.by_name.keys()
    no_keys = {plain(name) for name in (*config.key_weights.values(), *dense)}
    features.set(
        "--lists", {name: text for name, text in config.lists.items() if plain(name) not in no_keys}, "separator"
    )
    for name, text in config.lists.items():
        for feature in features.by_name.values():
            is_its_weights = feature.weights is not None and plain(feature.weights) == plain(name)
            if is_its_weights and text != (feature.separator or config.list_separator):
                raise InputError(f'--lists: "{name}" is split like "{feature.name}", whose weights it holds')


def _padding_key(feature: Feature, value: str) -> int:
    import pyarrow as pa  # slow to import

    from psgpu.data.formats.cells.cell_arrays import keys_of
    from psgpu.data.formats.cells.cell_kernels import GOOD

    found = keys_of(pa.array([value]), feature.key_space, feature.key_mode == "raw", feature.spelling)
    if found.states[0] != GOOD:
        wanted = "a 64-bit key" if feature.key_mode == "raw" else "a value; empty cells give no key anyway"
        raise InputError(f'--padding: "{value}" for "{feature.name}" is not {wanted}')
    return int(found.values[0])


def _bucket_slots(name: str, width: int) -> list[str]:
    """Return the names of the sparse slots that --bucketize makes of a dense one."""
    if width > 1:
        return [f"{name}_{i}_bucket" for i in range(width)]
    return [f"{name}_bucket"]


def _cross_parts(features: _Features, cross: str) -> tuple[str, ...]:
    names = [name.strip() for name in cross.split("*")]
    if len(names) < 2 or not all(names):
        raise InputError(f'--cross is "{cross}"; it must be two or more features, as in city*device')
    return tuple(features.one("--cross", name) for name in names)

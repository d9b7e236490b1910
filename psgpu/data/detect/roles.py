"""From the options and the slots of the data to a schema."""

import fnmatch
import re
from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.table_config import TableConfig
from psgpu.data.formats.parser import Format
from psgpu.errors import InputError, listing, nearest, warn
from psgpu.schema import DenseFeature, Feature, KeyMode, Schema, TableSchema, Target, plain

MAX_SLOTS = 10_000
_RANGE = re.compile(r"(\D*)([0-9]+)\.\.\1([0-9]+)")


class Names:
    """Finds slots by name, whatever its case, by range or by glob."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        if len(slots) > MAX_SLOTS:
            raise InputError(f"the data has {len(slots):,} slots; the limit is {MAX_SLOTS:,}")
        self.slots = {slot.name: slot for slot in slots}
        self._plain = {plain(name): name for name in self.slots}

    def find(self, name: str | None) -> str | None:
        return name if name is None or name in self.slots else self._plain.get(plain(name))

    def role(self, flag: str, given: str | None, *usual: str) -> str | None:
        if given is not None:
            return self.find(given) or self._refuse(flag, given)
        found = (self.slots[name] for name in map(self.find, usual) if name)
        return next((slot.name for slot in found if slot.used), None)

    def select(self, flag: str, patterns: Sequence[str], free: Sequence[str]) -> tuple[str, ...]:
        """A name may choose any slot, a range any used one, and a glob the free ones."""
        chosen: list[str] = []
        for pattern in patterns:
            if name := self.find(pattern):
                matches = [name]
            elif _RANGE.fullmatch(pattern):
                matches = [name for name in map(self.find, spelled_out([pattern])) if name and self.slots[name].used]
            else:
                matches = [name for name in free if fnmatch.fnmatchcase(plain(name), plain(pattern))]
            chosen += matches or [self._refuse(flag, pattern)]
        return tuple(dict.fromkeys(chosen))

    def _refuse(self, flag: str, name: str) -> str:
        raise InputError(f'{flag}: no slot for "{name}".{nearest(name, self.slots)} Slots: {listing(self.slots)}')


def spelled_out(patterns: Sequence[str]) -> list[str]:
    """The names among the patterns, and those in their ranges."""
    names = []
    for pattern in patterns:
        if span := _RANGE.fullmatch(pattern):
            if int(span[3]) - int(span[2]) >= 100 * MAX_SLOTS:
                raise InputError(f"the range {pattern} is too long; the limit is {MAX_SLOTS:,} slots")
            names += [f"{span[1]}{number:0{len(span[2])}d}" for number in range(int(span[2]), int(span[3]) + 1)]
        elif not re.search(r"[*?[]", pattern):
            names.append(pattern)
    return names


def infer_schema(config: JobOptions, format: Format, tables: Sequence[TableConfig], needs_label: bool = True) -> Schema:
    names = Names(format.slots)
    label = (
        names.role("--label", config.label, "label", "click")
        if needs_label
        else names.find(config.label) or config.label
    )
    if label is None:
        raise InputError(f'no slot is named "label" or "click"; name one with --label. Slots: {listing(names.slots)}')
    show, weight = names.role("--show", config.show, "show"), names.role("--weight", config.weight)
    if show and not (config.show or names.slots[show].numeric):
        show = None
    roles = [name for name in (label, show, weight) if name]
    if len(set(roles)) < len(roles):
        raise InputError("--label, --show and --weight must be different slots")
    reserved = {*roles, names.role("--ins-id", config.ins_id), *map(names.find, ("label", "click", "show"))}
    free = [slot for slot in format.slots if slot.used and slot.name not in reserved]
    dense, sparse = _features(config, names, free, format.hashes_any)
    for name in set(dense) & set(roles):
        raise InputError(f'--dense: slot "{name}" is the label, the show or the weight')

    if label in sparse:
        warn(f'--sparse names the label, "{label}", so the model is given the answer')

    widths = {name: names.slots[name].width or 1 for name in dense}
    bucketized = names.select("--bucketize", config.bucketize or (), dense)
    for name in set(bucketized) - set(dense):
        raise InputError(f'--bucketize: slot "{name}" is not a dense feature')
    modes = _key_modes(config, format, names, sparse)
    for name in bucketized:
        for bucket in [f"{name}_{i}_bucket" for i in range(widths[name])] if widths[name] > 1 else [f"{name}_bucket"]:
            if bucket in names.slots:
                raise InputError(f'--bucketize: the data has a slot "{bucket}" already')
            modes[bucket] = "bucket"
    if not modes:
        raise InputError(
            f"the data has no sparse slot to train; give --sparse or --bucketize. Slots: {listing(names.slots)}"
        )
    if config.list_separator and not format.tabular:
        raise InputError(f"--list-separator is for tables, and this is {format.name} data")
    transform = config.dense_transform or ("log1p" if format.hashes_any else "none")
    routed = _route(config, tuple(modes), tables)
    table_of = {name: table.id for table in routed for name in table.slots}
    return Schema(
        features=tuple(Feature(name=name, table=table_of[name], key_mode=mode) for name, mode in modes.items()),
        dense_features=tuple(DenseFeature(name=name, width=width) for name, width in widths.items()),
        targets=(Target(name=label),),
        tables=routed,
        show=show,
        weight=weight,
        bucketized=bucketized,
        dense_transform=transform,
        list_separator=config.list_separator,
    )


def _features(
    config: JobOptions, names: Names, free: list[Slot], hashes_any: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    numbers = [slot.name for slot in free if (slot.numeric if hashes_any else not slot.holds_keys)]
    dense = () if config.dense is None else names.select("--dense", config.dense, numbers)
    others = [slot for slot in free if slot.name not in dense]
    if config.sparse is not None:
        sparse = names.select(
            "--sparse", config.sparse, [slot.name for slot in others if hashes_any or slot.holds_keys]
        )
    else:
        raw = {names.find(name) for name in spelled_out(config.raw_keys or ())}
        sparse = tuple(slot.name for slot in others if (slot.holds_keys and not slot.unique) or slot.name in raw)
    if config.dense is None:
        dense = tuple(slot.name for slot in free if not (slot.holds_keys or slot.unique or slot.name in sparse))
    for name in sparse:
        if not (hashes_any or names.slots[name].holds_keys):
            raise InputError(f'--sparse: slot "{name}" holds floats, not keys')
    for name in dense:
        if not names.slots[name].numeric:
            raise InputError(f'--dense: column "{name}" holds categories, not numbers')
    return dense, sparse


def _key_modes(config: JobOptions, format: Format, names: Names, sparse: tuple[str, ...]) -> dict[str, KeyMode]:
    raw = names.select("--raw-keys", config.raw_keys or (), sparse)
    for name in set(raw) - set(sparse):
        raise InputError(f'--raw-keys: slot "{name}" is not a sparse feature')
    if raw and format.name == "criteo":
        raise InputError("--raw-keys: Criteo's categories are text, and always hashed")
    unsigned = [name for name in sparse if names.slots[name].unsigned and name not in raw]
    if unsigned and config.raw_keys is None:
        warn(f"these uint64 columns are hashed: {listing(unsigned)}. If they hold keys already, give --raw-keys.")
    return {name: "hashed" if format.hashes_any and name not in raw else "raw" for name in sparse}


def _route(config: JobOptions, sparse: tuple[str, ...], tables: Sequence[TableConfig]) -> tuple[TableSchema, ...]:
    homes = {name: table.id for table in reversed(tables) for name in table.slots}
    names, ids = Names([Slot(name, True) for name in sparse]), [str(table.id) for table in tables]
    for number, given in config.table_slots.items():
        if str(number) not in ids:
            raise InputError(f"--table-slots: no sparse table {number}; the descriptor has {', '.join(ids)}")
        patterns = [str(item) for item in given] if isinstance(given, list | tuple) else str(given).split(",")
        homes |= dict.fromkeys(names.select("--table-slots", patterns, sparse), int(number))
    counts = 2 * bool(config.use_cvm)
    return tuple(
        TableSchema(
            table.id,
            tuple(name for name in sparse if homes.get(name, tables[0].id) == table.id),
            counts + table.width,
            counts if table.embed else None,
            counts + bool(table.embed),
        )
        for table in tables
    )

"""From the options and the slots of the data to a schema: which slot is the label, which are dense and which sparse."""

import fnmatch
import re
from collections.abc import Sequence

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.table_config import TableConfig
from psgpu.data.formats.parser import Format
from psgpu.errors import InputError, listing, nearest, warn
from psgpu.schema import CVM_COLUMNS, DenseFeature, Feature, KeyMode, Schema, TableSchema, Target, plain

MAX_SLOTS = 10_000
_MAX_RANGE = 100 * MAX_SLOTS  # slots may be numbered with gaps
_RANGE = re.compile(r"(?P<prefix>\D*)(?P<first>[0-9]+)\.\.(?P=prefix)(?P<last>[0-9]+)")  # such as C1..C26
_GLOB_CHARACTER = re.compile(r"[*?[]")


class Names:
    """Finds slots by name, whatever its case, by range or by glob. Results are spelled as in the data."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        if len(slots) > MAX_SLOTS:
            raise InputError(f"the data has {len(slots):,} slots; the limit is {MAX_SLOTS:,}")
        self.slots = {slot.name: slot for slot in slots}
        self._by_plain_name = {plain(name): name for name in self.slots}

    def find(self, name: str | None) -> str | None:
        """Return the slot of this name, or None."""
        if name is None or name in self.slots:
            return name
        return self._by_plain_name.get(plain(name))

    def role(self, flag: str, given: str | None, *usual: str) -> str | None:
        """Return the slot `given` with the flag, which must exist; or else the first used one with a `usual` name."""
        if given is None:
            used = self._used(usual)
            return used[0] if used else None
        name = self.find(given)
        if not name:
            raise self._no_slot(flag, given)
        return name

    def select(self, flag: str, patterns: Sequence[str], globbed: Sequence[str]) -> tuple[str, ...]:
        """Return the slots that the patterns match, in their order and each once. Every pattern must match.

        A name may choose any slot, a range any used one, and a glob only those in `globbed`.
        """
        chosen: list[str] = []
        for pattern in patterns:
            if name := self.find(pattern):
                matches = [name]
            elif _RANGE.fullmatch(pattern):
                matches = self._used(spelled_out([pattern]))
            else:
                matches = [name for name in globbed if fnmatch.fnmatchcase(plain(name), plain(pattern))]
            if not matches:
                raise self._no_slot(flag, pattern)
            chosen += matches
        return tuple(dict.fromkeys(chosen))

    def _used(self, names: Sequence[str]) -> list[str]:
        """Return the slots of these names that exist and are used."""
        return [name for name in map(self.find, names) if name and self.slots[name].used]

    def _no_slot(self, flag: str, name: str) -> InputError:
        return InputError(f'{flag}: no slot for "{name}".{nearest(name, self.slots)} Slots: {listing(self.slots)}')


def spelled_out(patterns: Sequence[str]) -> list[str]:
    """Return the plain names among the patterns and the names in their ranges. Globs are left out."""
    names = []
    for pattern in patterns:
        if match := _RANGE.fullmatch(pattern):
            numbers = range(int(match["first"]), int(match["last"]) + 1)
            if numbers.stop - numbers.start > _MAX_RANGE:
                raise InputError(f"the range {pattern} is too long; the limit is {MAX_SLOTS:,} slots")
            digits = len(match["first"])  # s01..s12 keeps its zeros
            names += [match["prefix"] + str(number).zfill(digits) for number in numbers]
        elif not _GLOB_CHARACTER.search(pattern):
            names.append(pattern)
    return names


def infer_schema(config: JobOptions, format: Format, tables: Sequence[TableConfig], needs_label: bool = True) -> Schema:
    """Give the format's slots the roles that the options name, and infer the others.

    Without `needs_label`, the label that the options name may be absent from the data.
    """
    names = Names(format.slots)
    label = _choose_label(config, names, needs_label)
    show = _choose_show(config, names)
    weight = names.role("--weight", config.weight)
    roles = [name for name in (label, show, weight) if name]
    if len(set(roles)) < len(roles):
        raise InputError("--label, --show and --weight must be different slots")

    # A slot with the usual name of a label or a show is no feature unless it is named, as it may give the answer away.
    reserved = {*roles, names.role("--ins-id", config.ins_id), *map(names.find, ("label", "click", "show"))}
    free = [slot for slot in format.slots if slot.used and slot.name not in reserved]
    dense, sparse = _choose_features(config, names, free, format.hashes_keys)
    for name in dense:
        if name in roles:
            raise InputError(f'--dense: slot "{name}" is the label, the show or the weight')
    if label in sparse:
        warn(f'--sparse names the label, "{label}", so the model is given the answer')

    widths = {name: names.slots[name].width or 1 for name in dense}
    bucketized = names.select("--bucketize", config.bucketize or (), dense)
    for name in bucketized:
        if name not in dense:
            raise InputError(f'--bucketize: slot "{name}" is not a dense feature')
    key_modes = _key_modes(config, format, names, sparse)
    for name in bucketized:
        for bucket in _bucket_slots(name, widths[name]):
            if bucket in names.slots:
                raise InputError(f'--bucketize: the data has a slot "{bucket}" already')
            key_modes[bucket] = "bucket"
    if not key_modes:
        raise InputError(
            f"the data has no sparse slot to train; give --sparse or --bucketize. Slots: {listing(names.slots)}"
        )
    if config.list_separator and not format.tabular:
        raise InputError(f"--list-separator is for tables, and this is {format.name} data")

    table_of = _choose_tables(config, tuple(key_modes), tables)
    features = tuple(Feature(name=name, table=table_of[name], key_mode=mode) for name, mode in key_modes.items())
    return Schema(
        features=features,
        dense_features=tuple(DenseFeature(name=name, width=width) for name, width in widths.items()),
        targets=(Target(name=label),),
        tables=tuple(_table_schema(table, features, bool(config.use_cvm)) for table in tables),
        show=show,
        weight=weight,
        bucketized=bucketized,
        dense_transform=config.dense_transform or ("log1p" if format.hashes_keys else "none"),
        list_separator=config.list_separator,
    )


def _choose_label(config: JobOptions, names: Names, needs_label: bool) -> str:
    if needs_label:
        label = names.role("--label", config.label, "label", "click")
    else:
        label = names.find(config.label) or config.label
    if label is None:
        raise InputError(f'no slot is named "label" or "click"; name one with --label. Slots: {listing(names.slots)}')
    return label


def _choose_show(config: JobOptions, names: Names) -> str | None:
    show = names.role("--show", config.show, "show")
    if show and not config.show and not names.slots[show].numeric:  # a column of text that happens to be named so
        return None
    return show


def _choose_features(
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
        raw = {names.find(name) for name in spelled_out(config.raw_keys or ())}
        sparse = tuple(slot.name for slot in not_dense if (slot.holds_keys and not slot.unique) or slot.name in raw)

    if config.dense is None:
        dense = tuple(slot.name for slot in free if not (slot.holds_keys or slot.unique or slot.name in sparse))

    for name in sparse:
        if not hashes_keys and not names.slots[name].holds_keys:
            raise InputError(f'--sparse: slot "{name}" holds floats, not keys')
    for name in dense:
        if not names.slots[name].numeric:
            raise InputError(f'--dense: column "{name}" holds categories, not numbers')
    return dense, sparse


def _bucket_slots(name: str, width: int) -> list[str]:
    """Return the names of the sparse slots that --bucketize makes of a dense one."""
    if width > 1:
        return [f"{name}_{i}_bucket" for i in range(width)]
    return [f"{name}_bucket"]


def _key_modes(config: JobOptions, format: Format, names: Names, sparse: tuple[str, ...]) -> dict[str, KeyMode]:
    raw = names.select("--raw-keys", config.raw_keys or (), sparse)
    for name in raw:
        if name not in sparse:
            raise InputError(f'--raw-keys: slot "{name}" is not a sparse feature')
    if raw and format.name == "criteo":
        raise InputError("--raw-keys: Criteo's categories are text, and always hashed")
    unsigned = [name for name in sparse if names.slots[name].unsigned]
    if unsigned and config.raw_keys is None:
        warn(f"these uint64 columns are hashed: {listing(unsigned)}. If they hold keys already, give --raw-keys.")
    return {name: "hashed" if format.hashes_keys and name not in raw else "raw" for name in sparse}


def _choose_tables(config: JobOptions, sparse: tuple[str, ...], tables: Sequence[TableConfig]) -> dict[str, int]:
    """Return the id of each sparse slot's table.

    That is the one from --table-slots, or else the first that lists the slot in the descriptor, or else the first.
    """
    listed: dict[str, int] = {}
    for table in tables:
        for name in table.slots:
            listed.setdefault(name, table.id)
    names = Names([Slot(name, holds_keys=True) for name in sparse])
    ids = [str(table.id) for table in tables]
    for table_id, given in config.table_slots.items():
        if str(table_id) not in ids:
            raise InputError(f"--table-slots: no sparse table {table_id}; the descriptor has {', '.join(ids)}")
        patterns = [str(item) for item in given] if isinstance(given, list | tuple) else str(given).split(",")
        for name in names.select("--table-slots", patterns, sparse):
            listed[name] = int(table_id)
    return {name: listed.get(name, tables[0].id) for name in sparse}


def _table_schema(table: TableConfig, features: Sequence[Feature], use_cvm: bool) -> TableSchema:
    first_weight = CVM_COLUMNS if use_cvm else 0
    return TableSchema(
        id=table.id,
        slots=tuple(feature.name for feature in features if feature.table == table.id),
        width=first_weight + table.width,
        embed_w=first_weight if table.embed else None,
        embedx=first_weight + 1 if table.embed else first_weight,
    )

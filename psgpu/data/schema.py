"""What each slot of the data is for."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from psgpu.config.feed import Slot
from psgpu.config.job import JobConfig
from psgpu.config.table import TableConfig
from psgpu.errors import InputError, nearest

LABEL, SHOW, WEIGHT, DENSE = range(4)  # columns of a sample's values


@dataclass(frozen=True)
class TableSchema:
    id: int
    slots: tuple[str, ...]
    width: int  # of a slot's pooled embedding
    embed_w: int | None  # its column there, if the table has one


@dataclass(frozen=True)
class Schema:
    """What a model is given: `Class(schema, **model_args)`."""

    label: str
    show: str | None
    dense: tuple[str, ...]
    dense_widths: tuple[int, ...]
    sparse: tuple[str, ...]
    tables: tuple[TableSchema, ...]

    @property
    def dense_dim(self) -> int:
        return sum(self.dense_widths)

    @property
    def input_dim(self) -> int:
        """Values per sample: the flattened embeddings of all tables, and the dense ones."""
        return sum(len(table.slots) * table.width for table in self.tables) + self.dense_dim

    def slot_number(self, name: str) -> int:
        """What a row records as its slot."""
        return int(name) if re.fullmatch(r"[0-9]{1,18}", name) else self.sparse.index(name)


@dataclass(frozen=True)
class Columns:
    """Where a parser puts the slots that a job reads."""

    values: dict[str, range]  # columns of Samples.values; the label's is 0 and the show's 1
    value_count: int
    keys: tuple[str, ...]  # slots of Samples.keys, in the files' order
    ins_id: str | None


def infer_schema(config: JobConfig, slots: Sequence[Slot], tables: Sequence[TableConfig], hashes_any: bool) -> Schema:
    """`hashes_any` says that the format can make keys from any slot, not only from those that hold keys."""
    named = {slot.name: slot for slot in slots}
    label = _role(named, "--label", config.label, ("label", "click"))
    if label is None:
        raise InputError(f'no slot is named "label" or "click"; name one with --label. Slots: {listing(named)}')
    show = _role(named, "--show", config.show, ("show",))
    if show == label:
        raise InputError(f'slot "{label}" cannot be both the label and the show')
    reserved = {label, show, _role(named, "--ins-id", config.ins_id, ()), "label", "click", "show"}
    free = [slot for slot in slots if slot.used and slot.name not in reserved]

    numbers = [slot.name for slot in free if not slot.holds_keys]
    dense = _select("--dense", config.dense, named, numbers) if config.dense is not None else None
    keyed = [slot for slot in free if slot.name not in (dense or ())]
    sparse = tuple(slot.name for slot in keyed if slot.holds_keys)
    if config.sparse is not None:
        sparse = _select("--sparse", config.sparse, named, [slot.name for slot in keyed] if hashes_any else sparse)
    if dense is None:
        dense = tuple(name for name in numbers if name not in sparse)

    for name in sparse:
        if not (hashes_any or named[name].holds_keys):
            raise InputError(f'--sparse: slot "{name}" holds floats, not keys')
    for name in dense:
        if name in (label, show):
            raise InputError(f'--dense: slot "{name}" is the label or the show')
        if hashes_any and named[name].holds_keys:
            raise InputError(f'--dense: column "{name}" holds categories, not numbers')
    if not sparse:
        raise InputError(f"the data has no sparse slot to train. Slots: {listing(named)}")
    widths = tuple(named[name].width or 1 for name in dense)
    return Schema(label, show, dense, widths, sparse, _route(sparse, tables))


def choose_columns(schema: Schema, slots: Sequence[Slot], ins_id: str | None, dumped: Sequence[str]) -> Columns:
    values = {schema.label: range(1)} | ({schema.show: range(1, 2)} if schema.show else {})
    extra = [
        slot for slot in slots if slot.name in dumped and slot.name not in (*values, *schema.dense, *schema.sparse)
    ]
    widths = [*zip(schema.dense, schema.dense_widths, strict=True)]
    widths += [(slot.name, slot.width or 1) for slot in extra if not slot.holds_keys]
    count = DENSE
    for name, width in widths:
        values[name] = range(count, count + width)
        count += width
    keyed = {*schema.sparse, *(slot.name for slot in extra if slot.holds_keys)}
    return Columns(values, count, tuple(slot.name for slot in slots if slot.name in keyed), ins_id)


def listing(names: Sequence[str] | dict[str, Slot], most: int = 60) -> str:
    names = list(names)
    return ", ".join(names if len(names) <= most else [*names[: most - 5], "...", *names[-4:]])


def _role(named: dict[str, Slot], flag: str, given: str | None, usual: tuple[str, ...]) -> str | None:
    if given is not None and given not in named:
        raise _unknown(flag, given, named)
    return given or next((name for name in usual if name in named and named[name].used), None)


def _unknown(flag: str, name: str, named: dict[str, Slot]) -> InputError:
    return InputError(f'{flag}: no slot for "{name}".{nearest(name, named)} Slots: {listing(named)}')


def _select(flag: str, patterns: Sequence[str], named: dict[str, Slot], free: Sequence[str]) -> tuple[str, ...]:
    """A name may choose any slot, a range any used one, and a glob the free ones."""
    chosen: list[str] = []
    for pattern in patterns:
        if pattern in named:
            matches = [pattern]
        elif span := re.fullmatch(r"(\D*)([0-9]+)\.\.\1([0-9]+)", pattern):
            numbered = (re.fullmatch(re.escape(span[1]) + "([0-9]+)", name) for name in named if named[name].used)
            inside = [match for match in numbered if match and int(span[2]) <= int(match[1]) <= int(span[3])]
            matches = [match[0] for match in sorted(inside, key=lambda match: int(match[1]))]
        else:
            matches = [name for name in free if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise _unknown(flag, pattern, named)
        chosen += matches
    return tuple(dict.fromkeys(chosen))


def _route(sparse: tuple[str, ...], tables: Sequence[TableConfig]) -> tuple[TableSchema, ...]:
    homes = {name: table.id for table in reversed(tables) for name in table.slots}
    return tuple(
        TableSchema(
            table.id,
            tuple(name for name in sparse if homes.get(name, tables[0].id) == table.id),
            table.width,
            0 if table.embed else None,
        )
        for table in tables
    )

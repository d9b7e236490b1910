"""What each slot of the data is for, as a model and a checkpoint know it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from psgpu.config.paddle.data_feed import Slot

LABEL, SHOW, WEIGHT, DENSE = range(4)  # columns of a sample's values


@dataclass(frozen=True)
class TableSchema:
    id: int
    slots: tuple[str, ...]
    width: int  # of a slot's pooled embedding
    embed_w: int | None  # its column there, if the table has one
    embedx: int = 1  # the column where embedx begins


@dataclass(frozen=True)
class Schema:
    """What a model is given: `Class(schema, **model_args)`."""

    label: str
    show: str | None
    dense: tuple[str, ...]
    dense_widths: tuple[int, ...]
    sparse: tuple[str, ...]
    tables: tuple[TableSchema, ...]
    key_modes: tuple[str, ...] = ()  # of each sparse slot: "raw", "hashed" or "bucket"
    weight: str | None = None
    bucketized: tuple[str, ...] = ()  # the dense slots behind the "bucket" ones
    dense_transform: str = "none"
    list_separator: str | None = None

    def with_mode(self, *modes: str) -> tuple[str, ...]:
        return tuple(name for name, mode in zip(self.sparse, self.key_modes, strict=True) if mode in modes)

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

    schema: Schema
    values: dict[str, range]  # columns of Samples.values
    value_count: int
    parsed: tuple[str, ...]  # slots whose keys are read from the files, in the files' order
    raw: frozenset[str]  # those that are not hashed
    ins_id: str | None

    @property
    def keys(self) -> tuple[str, ...]:
        """The slots of Samples.keys."""
        return self.parsed + self.schema.with_mode("bucket")

    @property
    def labelled(self) -> bool:
        return self.schema.label in self.values


def choose_columns(schema: Schema, slots: Sequence[Slot], ins_id: str | None, dumped: Sequence[str] = ()) -> Columns:
    present = {slot.name for slot in slots}
    roles = (schema.label, LABEL), (schema.show, SHOW), (schema.weight, WEIGHT)
    values = {name: range(place, place + 1) for name, place in roles if name and name in present}
    extra = [
        slot for slot in slots if slot.name in dumped and slot.name not in (*values, *schema.dense, *schema.sparse)
    ]
    widths = [*zip(schema.dense, schema.dense_widths, strict=True)]
    widths += [(slot.name, slot.width or 1) for slot in extra if not slot.holds_keys]
    count = DENSE
    for name, width in widths:
        values[name] = range(count, count + width)
        count += width
    keyed = {*schema.with_mode("raw", "hashed"), *(slot.name for slot in extra if slot.holds_keys)}
    parsed = tuple(slot.name for slot in slots if slot.name in keyed)
    return Columns(schema, values, count, parsed, frozenset(schema.with_mode("raw")), ins_id)


def plain(name: str) -> str:
    """What counts in a column's name."""
    return name.strip().lower()


def listing(names: Iterable[str], most: int = 60) -> str:
    names = list(names)
    return ", ".join(names if len(names) <= most else [*names[: most - 5], "...", *names[-4:]])

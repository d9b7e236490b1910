"""Where a parser puts the slots that a job reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from psgpu.config.paddle.data_feed import Slot
from psgpu.schema import Schema

LABEL, SHOW, WEIGHT, DENSE = range(4)  # columns of a sample's values


@dataclass(frozen=True)
class Columns:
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
    widths = [(feature.name, feature.width) for feature in schema.dense_features]
    widths += [(slot.name, slot.width or 1) for slot in extra if not slot.holds_keys]
    count = DENSE
    for name, width in widths:
        values[name] = range(count, count + width)
        count += width
    keyed = {*schema.with_mode("raw", "hashed"), *(slot.name for slot in extra if slot.holds_keys)}
    parsed = tuple(slot.name for slot in slots if slot.name in keyed)
    return Columns(schema, values, count, parsed, frozenset(schema.with_mode("raw")), ins_id)

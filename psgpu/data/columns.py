"""Where in `Samples` a parser puts each slot that a job reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from psgpu.config.paddle.data_feed import Slot
from psgpu.schema import Schema

LABEL, SHOW, WEIGHT, DENSE = range(4)  # columns of Samples.values; the dense features begin at DENSE


@dataclass(frozen=True)
class Columns:
    schema: Schema
    values: dict[str, range]  # for each slot that is read as numbers, its columns of Samples.values
    value_count: int  # the width of Samples.values
    parsed: tuple[str, ...]  # the slots whose keys are read from the files, in the files' order
    raw: frozenset[str]  # those of them that are not hashed
    ins_id: str | None  # the slot that holds the instance id

    @property
    def keys(self) -> tuple[str, ...]:
        """The slots of `Samples.keys`, in order."""
        return self.parsed + self.schema.with_mode("bucket")

    @property
    def labelled(self) -> bool:
        """Whether the data has the label. Data to predict on may lack it."""
        return self.schema.label in self.values


def choose_columns(schema: Schema, slots: Sequence[Slot], ins_id: str | None, dumped: Sequence[str] = ()) -> Columns:
    """Lay out the schema's slots, and those of the data's other `slots` that are `dumped`."""
    present = {slot.name for slot in slots}
    values = {}
    for name, column in ((schema.label, LABEL), (schema.show, SHOW), (schema.weight, WEIGHT)):
        if name and name in present:
            values[name] = range(column, column + 1)

    in_schema = {*values, *schema.dense, *schema.sparse}
    only_dumped = [slot for slot in slots if slot.name in dumped and slot.name not in in_schema]

    widths = [(feature.name, feature.width) for feature in schema.dense_features]
    widths += [(slot.name, slot.width or 1) for slot in only_dumped if not slot.holds_keys]
    value_count = DENSE
    for name, width in widths:
        values[name] = range(value_count, value_count + width)
        value_count += width

    with_keys = set(schema.with_mode("raw", "hashed")) | {slot.name for slot in only_dumped if slot.holds_keys}
    return Columns(
        schema=schema,
        values=values,
        value_count=value_count,
        parsed=tuple(slot.name for slot in slots if slot.name in with_keys),
        raw=frozenset(schema.with_mode("raw")),
        ins_id=ins_id,
    )

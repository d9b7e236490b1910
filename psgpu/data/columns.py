"""Where in `Samples` a parser puts each slot that a job reads.

A sample's values are

    click  show  weight  dense features  labels  lengths of sequences  other numbers that are dumped

The click is what its keys' rows count. A plain label is that click, and has no column of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from psgpu.config.slot import Slot
from psgpu.schema import Feature, Schema

LABEL, SHOW, WEIGHT, DENSE = range(4)  # the click, the show and the weight, and where the dense features begin


@dataclass(frozen=True)
class Columns:
    schema: Schema
    values: dict[str, range]  # for each slot that is read as numbers, its columns of Samples.values
    value_count: int  # the width of Samples.values
    parsed: tuple[str, ...]  # the slots whose keys are read from the files, in the files' order
    ins_id: str | None  # the slot that holds the instance id
    group: str | None = None  # the slot of keys that gauc goes by
    labels_are_optional: bool = False  # a label that is missing or not valid becomes NaN, and its row is kept

    @property
    def keys(self) -> tuple[str, ...]:
        """The slots of `Samples.keys`, in order."""
        times = self.schema.with_mode("hour", "weekday")
        buckets = self.schema.with_mode("bucket", "quantile")
        return self.parsed + times + buckets + self.schema.with_mode("cross")

    @property
    def labelled(self) -> bool:
        """Whether the data has any of the labels. Data to predict on may lack some or all."""
        return any(target.name in self.values for target in self.schema.targets)

    @property
    def may_lack_plain_label(self) -> bool:
        """Whether the click column can hold NaN."""
        return self.labels_are_optional and self.schema.has_plain_label

    def parsed_features(self) -> list[Feature]:
        """Return how each of the parsed slots gets its keys. One that is no feature is read like a plain one."""
        features = {feature.name: feature for feature in self.schema.features}
        return [features.get(name) or Feature(name=name, table=-1, key_mode="hashed") for name in self.parsed]

    def without_weight(self) -> "Columns":
        """Return the same layout for data in which every weight is 1, and none is read."""
        return replace(self, values={name: own for name, own in self.values.items() if name != self.schema.weight})


def label_columns(schema: Schema) -> range:
    """Return a column for each target. It holds the label as the data has it, and NaN where it is missing."""
    if schema.has_plain_label:
        return range(LABEL, LABEL + 1)
    return range(DENSE + schema.dense_dim, DENSE + schema.dense_dim + len(schema.targets))


def length_columns(schema: Schema) -> range:
    """Return a column for each of the schema's sequences. These are the last values that a model is given."""
    start = max(DENSE + schema.dense_dim, label_columns(schema).stop)
    return range(start, start + len(schema.sequences))


def choose_columns(
    schema: Schema, slots: Sequence[Slot], ins_id: str | None, dumped: Sequence[str] = (), group: str | None = None
) -> Columns:
    """Lay out the schema's slots, the `group`, and those of the data's other `slots` that are `dumped`."""
    present = {slot.name for slot in slots}
    values = {}
    labels = [(target.name, column) for target, column in zip(schema.targets, label_columns(schema), strict=True)]
    for name, column in (*labels, (schema.show, SHOW), (schema.weight, WEIGHT)):
        if name and name in present:
            values[name] = range(column, column + 1)

    in_schema = {*values, *schema.dense, *schema.sparse}
    only_dumped = [slot for slot in slots if slot.name in dumped and slot.name not in in_schema]

    values |= side_by_side({feature.name: feature.width for feature in schema.dense_features}, start=DENSE)
    dumped_widths = {slot.name: slot.width or 1 for slot in only_dumped if not slot.holds_keys}
    values |= side_by_side(dumped_widths, start=length_columns(schema).stop)

    with_keys = set(schema.with_mode("raw", "hashed")) | {slot.name for slot in only_dumped if slot.holds_keys}
    return Columns(
        schema=schema,
        values=values,
        value_count=length_columns(schema).stop + sum(dumped_widths.values()),
        parsed=tuple(slot.name for slot in slots if slot.name in with_keys or slot.name == group),
        ins_id=ins_id,
        group=group,
    )


def side_by_side(widths: Mapping[str, int], start: int) -> dict[str, range]:
    """Return the columns of slots of these widths that follow each other from `start` on."""
    columns = {}
    for name, width in widths.items():
        columns[name] = range(start, start + width)
        start += width
    return columns

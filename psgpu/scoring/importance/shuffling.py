"""Parsed samples as they would be if one column of their file had been shuffled."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from psgpu.analysis.importance_estimates import Rows
from psgpu.data.columns import Columns, length_columns
from psgpu.data.derived.crosses import Crosses
from psgpu.data.samples import Samples
from psgpu.native.ragged import Ragged, offsets_of


@dataclass
class InputColumn:
    """A column of the data that the model depends on, and all that moves with it. Key weights move with their keys."""

    name: str
    values: list[int] = field(default_factory=list)  # places in `Samples.values`
    slots: list[int] = field(default_factory=list)  # places in `Columns.keys`, without the crosses
    derived: list[str] = field(default_factory=list)  # the names of its buckets, hour, weekday and crosses
    is_crossed: bool = False


def input_columns(columns: Columns) -> list[InputColumn]:
    schema = columns.schema
    slot_of = {name: slot for slot, name in enumerate(columns.keys)}
    length_of = dict(zip((feature.name for feature in schema.sequences), length_columns(schema), strict=True))
    source_of = _sources(columns)

    inputs = {name: InputColumn(name) for name in (*schema.dense, *source_of.values())}
    for name in schema.dense:
        inputs[name].values += columns.values[name]
    for feature in schema.features:
        if feature.key_mode == "cross":
            for source in {source_of[part] for part in feature.sources}:
                inputs[source].derived.append(feature.name)
                inputs[source].is_crossed = True
            continue
        own = inputs[source_of[feature.name]]
        own.slots.append(slot_of[feature.name])
        if feature.length:
            own.values.append(length_of[feature.name])
        if feature.name != own.name:
            own.derived.append(feature.name)
    return list(inputs.values())


def _sources(columns: Columns) -> dict[str, str]:
    """Return for each feature but the crosses the column that it comes from."""
    schema = columns.schema
    sources = {name: name for name in schema.with_mode("raw", "hashed")}
    bucketized = [name for name in schema.bucketized for _ in columns.values[name]]  # a vector has a bucket for each
    sources.update(zip(schema.with_mode("bucket", "quantile"), bucketized, strict=True))
    for feature in schema.features:
        if feature.key_mode in ("hour", "weekday"):
            sources[feature.name] = feature.sources[0]
    return sources


class Shuffler:
    def __init__(self, columns: Columns, samples: Samples, batch_size: int) -> None:
        crosses = len(columns.schema.with_mode("cross"))
        self._crosses = Crosses(columns) if crosses else None
        self._samples = samples.with_slots(range(len(columns.keys) - crosses))  # they come last, and are made anew
        self._batch_size = batch_size
        self._bag_offsets = offsets_of(self._samples.sizes.ravel())  # a bag is one sample's keys in one slot
        self.unmoved: set[str] = set()  # the columns in which some sample has had to keep its own value

    def batches(self, column: InputColumn, donors: Rows) -> Iterator[Samples]:
        """Yield all samples in order. Sample i has that column of sample `donors[i]`."""
        for start in range(0, len(donors), self._batch_size):
            own_donors = donors[start : start + self._batch_size]
            rows = start + np.arange(len(own_donors))
            batch = self._with_column_of(column, rows, own_donors)
            if self._crosses is None:
                yield batch
                continue
            if refused := self._crosses.too_large(batch):
                self.unmoved.add(column.name)
                batch = self._with_column_of(column, rows, np.where(refused.rows, rows, own_donors))
            yield self._crosses.add_keys(batch)

    def _with_column_of(self, column: InputColumn, rows: Rows, donors: Rows) -> Samples:
        samples = self._samples
        values = samples.values[rows]
        values[:, column.values] = samples.values[donors[:, None], column.values]

        slot_count = samples.sizes.shape[1]
        row_of_bag = np.repeat(rows[:, None], slot_count, axis=1)
        row_of_bag[:, column.slots] = donors[:, None]
        bags = row_of_bag * slot_count + np.arange(slot_count)
        sizes = samples.sizes.take(bags)
        offsets = offsets_of(sizes.sum(axis=1, dtype=np.int64))

        def taken(by_sample: Ragged) -> Ragged:
            return Ragged(Ragged(by_sample.data, self._bag_offsets)[bags.ravel()].data, offsets)

        weights = None if samples.weights is None else taken(samples.weights)
        return Samples(values, samples.origin[rows], sizes, taken(samples.keys), weights=weights)

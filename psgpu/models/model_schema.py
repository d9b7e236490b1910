"""The schema as a model's class sees it. It is public, under the name `psgpu.models.Schema`."""

from dataclasses import dataclass
from typing import Self

from psgpu.schema import Feature, Schema, TableSchema, Target


@dataclass(frozen=True)
class SequenceSchema:
    """The shape of one of `batch.sequences`: [batch, length, width], with the columns of its table."""

    name: str
    table: int  # a position in `schema.tables` and `batch.embeddings`
    length: int
    width: int
    query: int | None  # the position among that table's slots of the feature whose keys it shares, if there is one


@dataclass(frozen=True)
class ModelSchema:
    """A model is built as `Class(schema, **model_args)`. Fields may be added at the end, and never change."""

    label: str
    show: str | None
    dense: tuple[str, ...]
    dense_widths: tuple[int, ...]
    sparse: tuple[str, ...]
    tables: tuple[TableSchema, ...]
    key_modes: tuple[str, ...] = ()  # of each sparse slot, such as "raw", "hashed" or "bucket"
    weight: str | None = None
    bucketized: tuple[str, ...] = ()  # the dense slots behind the "bucket" or "quantile" ones
    dense_transform: str = "none"
    list_separator: str | None = None
    sequences: tuple[SequenceSchema, ...] = ()
    targets: tuple[Target, ...] = ()  # `label` is the first

    def __post_init__(self) -> None:
        if not self.targets:
            object.__setattr__(self, "targets", (Target(name=self.label),))  # the class is frozen

    @classmethod
    def of(cls, schema: Schema) -> Self:
        return cls(
            label=schema.label,
            show=schema.show,
            dense=schema.dense,
            dense_widths=tuple(feature.width for feature in schema.dense_features),
            sparse=schema.sparse,
            tables=schema.tables,
            key_modes=tuple(feature.key_mode for feature in schema.features),
            weight=schema.weight,
            bucketized=schema.bucketized,
            dense_transform=schema.dense_transform,
            list_separator=schema.list_separator,
            sequences=tuple(_sequence_schema(feature, schema) for feature in schema.sequences),
            targets=schema.targets,
        )

    @property
    def dense_dim(self) -> int:
        return sum(self.dense_widths)

    @property
    def input_dim(self) -> int:
        """Values per sample: the flattened embeddings of all tables, and the dense ones. Sequences do not count."""
        return sum(len(table.slots) * table.width for table in self.tables) + self.dense_dim


def _sequence_schema(sequence: Feature, schema: Schema) -> SequenceSchema:
    position = [table.id for table in schema.tables].index(sequence.table)
    table = schema.tables[position]
    sharers = [feature.name for feature in schema.features if feature.shares == sequence.key_space]
    pooled = [name for name in (sequence.key_space, *sharers) if name in table.slots]
    query = table.slots.index(pooled[0]) if pooled else None
    return SequenceSchema(sequence.name, table=position, length=sequence.length, width=table.width, query=query)

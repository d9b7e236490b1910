"""The schema as a model's class sees it. It is public, under the name `psgpu.models.Schema`."""

from dataclasses import dataclass
from typing import Self

from psgpu.schema import Schema, TableSchema


@dataclass(frozen=True)
class ModelSchema:
    """A model is built as `Class(schema, **model_args)`. Fields may be added at the end, and never change."""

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
        )

    @property
    def dense_dim(self) -> int:
        return sum(self.dense_widths)

    @property
    def input_dim(self) -> int:
        """Values per sample: the flattened embeddings of all tables, and the dense ones."""
        return sum(len(table.slots) * table.width for table in self.tables) + self.dense_dim

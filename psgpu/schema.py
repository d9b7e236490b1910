"""What each slot of the data is for, as a model and a checkpoint know it."""

import re
from dataclasses import dataclass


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


def plain(name: str) -> str:
    """What counts in a column's name."""
    return name.strip().lower()

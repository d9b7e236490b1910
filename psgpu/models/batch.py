"""The input of a model's forward."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.schema import Schema

Floats = NDArray[np.float32]


class Batch(NamedTuple):
    """Later releases may add fields: use them by name. The methods are psgpu's own, and not public."""

    embeddings: tuple[Tensor, ...]  # sum-pooled [batch, slots, width] for each table, in id order
    dense: Tensor  # [batch, values]
    label: Tensor  # [batch]
    weight: Tensor  # [batch]; 0 for padding

    @classmethod
    def padding(cls, schema: Schema, size: int, device: torch.device) -> "Batch":
        """Return a batch of the right shapes that holds no sample."""
        with device:
            return cls(
                embeddings=tuple(torch.zeros(size, len(table.slots), table.width) for table in schema.tables),
                dense=torch.zeros(size, schema.dense_dim),
                label=torch.zeros(size),
                weight=torch.zeros(size),
            )

    @classmethod
    def of_arrays(cls, *, dense: Floats, label: Floats, weight: Floats) -> "Batch":
        """Return a batch without embeddings that shares the arrays' memory."""
        return cls(
            embeddings=(), dense=torch.from_numpy(dense), label=torch.from_numpy(label), weight=torch.from_numpy(weight)
        )

    def with_embeddings(self, embeddings: Iterable[Tensor]) -> "Batch":
        return self._replace(embeddings=tuple(embeddings))

    def split(self, count: int) -> list["Batch"]:
        """Return views of `count` equal parts. The batch's size is a multiple of that."""
        if count == 1:
            return [self]
        size = len(self.label) // count
        return [self._rows(slice(start, start + size)) for start in range(0, len(self.label), size)]

    def pack(self, share: Tensor) -> Tensor:
        """Return all but the embeddings as one tensor [batch, columns], with each sample's `share` of the loss."""
        return torch.column_stack([share, self.label, self.weight, self.dense])

    @classmethod
    def unpack(cls, packed: Tensor) -> tuple["Batch", Tensor]:
        """Return views of the batch, without embeddings, and of the shares that `pack` was given."""
        return cls(embeddings=(), label=packed[:, 1], weight=packed[:, 2], dense=packed[:, 3:]), packed[:, 0]

    def _rows(self, rows: slice) -> "Batch":
        return Batch(
            embeddings=tuple(table[rows] for table in self.embeddings),
            dense=self.dense[rows],
            label=self.label[rows],
            weight=self.weight[rows],
        )

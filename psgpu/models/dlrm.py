"""DLRM: the dense values become one more vector, and the perceptron sees the dot products of all pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psgpu.models.batch import Batch
from psgpu.models.dnn import HIDDEN, Dnn
from psgpu.models.model_schema import ModelSchema


class Dlrm(Dnn):
    """Vectors are paired within each table. Without dense values, the extra vector is a learned constant."""

    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        bottom: int = 64,
    ) -> None:
        super().__init__(schema, hidden, dropout, batch_norm)
        self.widths = [table.width for table in schema.tables]
        self.bottom = nn.Sequential(
            nn.Linear(schema.dense_dim or 1, bottom), nn.ReLU(), nn.Linear(bottom, sum(self.widths))
        )

    def feature_dim(self) -> int:
        return sum(table.width + len(table.slots) * (len(table.slots) + 1) // 2 for table in self.schema.tables)

    def features(self, batch: Batch) -> list[Tensor]:
        dense = self.bottom(batch.dense if self.schema.dense_dim else torch.ones_like(batch.weight)[:, None])
        features = [dense]
        for own, pooled in zip(dense.split(self.widths, 1), batch.embeddings, strict=True):
            vectors = torch.cat([own[:, None], pooled], 1)
            rows, columns = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1, device=vectors.device)
            features.append((vectors @ vectors.mT).flatten(1).index_select(1, rows * vectors.shape[1] + columns))
        return features

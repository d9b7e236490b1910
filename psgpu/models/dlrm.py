"""DLRM: the dense values become one more vector, and the perceptron sees the dot products of all pairs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psgpu.models.arguments import checked_count
from psgpu.models.batch import Batch
from psgpu.models.dnn import HIDDEN, Dnn
from psgpu.models.model_schema import ModelSchema
from psgpu.models.sequences import tables_with_means


class Dlrm(Dnn):
    """Vectors are paired within each table. Without dense values, the extra vector is a learned constant."""

    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        bottom: int = 64,
        dense_norm: bool = False,
    ) -> None:
        super().__init__(schema, hidden, dropout, batch_norm, dense_norm)
        bottom = checked_count("bottom", bottom, least=0)
        self.widths = [table.width for table in schema.tables]
        self.bottom = nn.Sequential(
            nn.Linear(schema.dense_dim or 1, bottom), nn.ReLU(), nn.Linear(bottom, sum(self.widths))
        )

    def feature_dim(self) -> int:
        counts = [len(table.slots) + 1 for table in self.schema.tables]
        for sequence in self.schema.sequences:
            counts[sequence.table] += 1
        pairs = sum(math.comb(count, 2) for count in counts)
        return sum(table.width for table in self.schema.tables) + pairs

    def features(self, batch: Batch) -> list[Tensor]:
        values = batch.dense if self.schema.dense_dim else torch.ones_like(batch.weight)[:, None]
        dense_vectors = self.bottom(values)
        features = [dense_vectors]
        for own, pooled in zip(dense_vectors.split(self.widths, 1), tables_with_means(self.schema, batch), strict=True):
            vectors = torch.cat([own[:, None], pooled], 1)
            count = vectors.shape[1]
            products = (vectors @ vectors.mT).flatten(1)
            rows, columns = torch.triu_indices(count, count, offset=1, device=vectors.device)  # each pair once
            features.append(products.index_select(1, rows * count + columns))
        return features

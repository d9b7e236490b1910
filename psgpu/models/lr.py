"""Logistic regression: the sum of every key's embed_w, plus a linear term of the dense values."""

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.model_schema import ModelSchema


def wide_terms(schema: ModelSchema, batch: Batch) -> list[Tensor]:
    """Return each table's sum of embed_w over the slots: [batch]."""
    tables = zip(schema.tables, batch.embeddings, strict=True)
    terms = [pooled[:, :, table.embed_w].sum(1) for table, pooled in tables if table.embed_w is not None]
    if not terms:
        raise InputError("this model needs embed_w, which DownpourSparseValueAccessor lacks. Use --model dnn.")
    return terms


class Lr(nn.Module):
    def __init__(self, schema: ModelSchema) -> None:
        super().__init__()
        self.schema = schema
        self.weight = nn.Parameter(torch.zeros(schema.dense_dim))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        return sum(wide_terms(self.schema, batch), start=batch.dense @ self.weight + self.bias)

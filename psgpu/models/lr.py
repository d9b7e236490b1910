"""Logistic regression: the sum of every key's embed_w, plus a linear term of the dense values."""

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.model_schema import ModelSchema
from psgpu.models.sequences import tables_with_means


def wide_terms(schema: ModelSchema, batch: Batch) -> list[Tensor]:
    """Return each table's sum of embed_w over the slots: [batch]. A sequence adds its mean."""
    tables = zip(schema.tables, tables_with_means(schema, batch), strict=True)
    terms = [pooled[:, :, table.embed_w].sum(1) for table, pooled in tables if table.embed_w is not None]
    if not terms:
        raise InputError("this model needs embed_w, which DownpourSparseValueAccessor lacks. Use --model dnn.")
    return terms


class Lr(nn.Module):
    def __init__(self, schema: ModelSchema) -> None:
        super().__init__()
        if len(schema.targets) > 1:
            names = ", ".join(target.name for target in schema.targets)
            raise InputError(
                f"--model lr has one weight for each key, so it cannot predict several labels ({names}). "
                "Give one label, or use --model wide_deep or mmoe."
            )
        self.schema = schema
        self.weight = nn.Parameter(torch.zeros(schema.dense_dim))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        return sum(wide_terms(self.schema, batch), start=batch.dense @ self.weight + self.bias)

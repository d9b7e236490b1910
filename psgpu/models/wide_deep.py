"""Wide and deep: the perceptron plus the sum of every key's embed_w."""

from collections.abc import Sequence

from torch import Tensor

from psgpu.data.schema import Schema
from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.dnn import Dnn


class WideDeep(Dnn):
    def __init__(self, schema: Schema, hidden: Sequence[int] = (400, 400, 400)) -> None:
        super().__init__(schema, hidden)
        self.wide_columns = {i: table.embed_w for i, table in enumerate(schema.tables) if table.embed_w is not None}
        if not self.wide_columns:
            raise InputError("wide_deep needs embed_w, which DownpourSparseValueAccessor lacks. Use --model dnn.")

    def forward(self, batch: Batch) -> Tensor:
        logits = super().forward(batch)
        for table, column in self.wide_columns.items():
            logits = logits + batch.embeddings[table][:, :, column].sum(1)
        return logits

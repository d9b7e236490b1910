"""A multi-layer perceptron over all embeddings and dense values."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from psgpu.data.schema import Schema
from psgpu.models.batch import Batch
from psgpu.models.linear import Linear


class Dnn(nn.Module):
    def __init__(self, schema: Schema, hidden: Sequence[int] = (400, 400, 400)) -> None:
        super().__init__()
        sizes = [*hidden, 1]
        self.input = Linear(schema.input_dim, sizes[0])
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.layers.extend([nn.ReLU(inplace=True), Linear(inputs, outputs)])

    def forward(self, batch: Batch) -> Tensor:
        flat = [table.flatten(1) for table in batch.embeddings]
        logits: Tensor = self.layers(self.input(*flat, batch.dense))
        return logits.squeeze(1)

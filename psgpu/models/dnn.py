"""A multi-layer perceptron over all embeddings and dense values."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from psgpu.data.schema import Schema
from psgpu.models.batch import Batch


class JoinedLinear(nn.Linear):
    """A linear layer over several inputs side by side, without the copies that concatenating them costs."""

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        weights = self.weight.split([part.shape[1] for part in (first, *others)], dim=1)
        out = nn.functional.linear(first, weights[0], self.bias)
        for part, weight in zip(others, weights[1:], strict=True):
            out = out.addmm_(part.to(out.dtype), weight.T.to(out.dtype))
        return out


class Dnn(nn.Module):
    def __init__(self, schema: Schema, hidden: Sequence[int] = (400, 400, 400)) -> None:
        super().__init__()
        sizes = [*hidden, 1]
        self.input = JoinedLinear(schema.input_dim, sizes[0])
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.layers.extend([nn.ReLU(inplace=True), nn.Linear(inputs, outputs)])

    def forward(self, batch: Batch) -> Tensor:
        flat = [table.flatten(1) for table in batch.embeddings]
        logits: Tensor = self.layers(self.input(*flat, batch.dense))
        return logits.squeeze(1)

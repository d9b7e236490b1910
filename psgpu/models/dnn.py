"""A multi-layer perceptron over all embeddings and dense values. The other deep models build on it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.layers import Layer
from psgpu.models.model_schema import ModelSchema

HIDDEN = (400, 400, 400)


class Dnn(nn.Module):
    def __init__(
        self, schema: ModelSchema, hidden: Sequence[int] = HIDDEN, dropout: float = 0, batch_norm: bool = False
    ) -> None:
        super().__init__()
        self.schema = schema
        sizes = enumerate(pairwise([self.feature_dim(), *hidden, 1]))
        self.layers = nn.ModuleList(Layer(*size, dropout, batch_norm, last=i == len(hidden)) for i, size in sizes)

    def feature_dim(self) -> int:
        return self.schema.input_dim

    def features(self, batch: Batch) -> list[Tensor]:
        """The perceptron's inputs, side by side."""
        return [*(table.flatten(1) for table in batch.embeddings), batch.dense]

    def shortcuts(self, batch: Batch) -> list[Tensor]:
        """Terms [batch] that are added to its logit."""
        return []

    def forward(self, batch: Batch) -> Tensor:
        return _through(list(self.layers), batch, self.features(batch), self.shortcuts(batch))[0]

    def stages(self, count: int) -> list[Callable[..., Any]]:
        """For pipelining: the layers in runs of about equal length."""
        layers = list(self.layers)
        if count > len(layers):
            raise InputError(
                f"--pipeline-stages {count} needs {count - 1} hidden layers, and there are {len(layers) - 1}"
            )
        first, *later = (layers[len(layers) * i // count : len(layers) * (i + 1) // count] for i in range(count))
        return [partial(self._first_stage, first), *map(_LaterStage, later)]

    def _first_stage(self, layers: list[Any], batch: Batch) -> tuple[Tensor, ...]:
        return _through(layers, batch, self.features(batch), self.shortcuts(batch))


class _LaterStage(nn.ModuleList):
    def forward(self, batch: Batch, hidden: Tensor, *shortcuts: Tensor) -> tuple[Tensor, ...]:
        return _through(list(self), batch, [hidden], [term.clone() for term in shortcuts])


def _through(layers: list[Any], batch: Batch, inputs: list[Tensor], shortcuts: list[Tensor]) -> tuple[Tensor, ...]:
    for layer in layers:
        inputs = [layer(batch.weight, *inputs)]
    return (sum(shortcuts, inputs[0].squeeze(1)),) if layers[-1].last else (*inputs, *shortcuts)

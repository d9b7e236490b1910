"""A multi-layer perceptron over all embeddings, dense values and sequences' means. Most deep models build on it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.arguments import check_layer_options, checked_sizes
from psgpu.models.batch import Batch
from psgpu.models.layers import DenseNorm, Layer, even_runs
from psgpu.models.model_schema import ModelSchema
from psgpu.models.sequences import tables_with_means

HIDDEN = (400, 400, 400)


class Dnn(nn.Module):
    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        dense_norm: bool = False,
    ) -> None:
        super().__init__()
        self.schema = schema
        check_layer_options(dropout, batch_norm)
        self.dense_norm = DenseNorm(schema.dense_dim, dense_norm)
        widths = [self.feature_dim(), *checked_sizes("hidden", hidden, least=0)]
        layers = [Layer(inputs, outputs, dropout, batch_norm) for inputs, outputs in pairwise(widths)]
        self.layers = nn.ModuleList([*layers, Layer(widths[-1], len(schema.targets), last=True)])

    def feature_dim(self) -> int:
        """Return the total width of `features`."""
        return self.schema.input_dim + sum(sequence.width for sequence in self.schema.sequences)

    def features(self, batch: Batch) -> list[Tensor]:
        """Return the perceptron's inputs, each [batch, width]."""
        return [*(table.flatten(1) for table in tables_with_means(self.schema, batch)), batch.dense]

    def shortcuts(self, batch: Batch) -> list[Tensor]:
        """Return terms [batch] that are added to the perceptron's logit for the first target."""
        return []

    def forward(self, batch: Batch) -> Tensor:
        (logits,) = self._first_stage(list(self.layers), batch)
        return logits

    def stages(self, count: int) -> list[Callable[..., Any]]:
        """Split the layers into runs of about equal length, for pipelining."""
        layers = list(self.layers)
        if count > len(layers):
            raise InputError(
                f"--pipeline-stages {count} needs {count - 1} hidden layers, and there are {len(layers) - 1}"
            )
        first, *later = even_runs(layers, count)
        return [partial(self._first_stage, first), *map(_LaterStage, later)]

    def _first_stage(self, layers: list[Any], batch: Batch) -> tuple[Tensor, ...]:
        batch = self.dense_norm(batch)
        return _through(layers, batch, self.features(batch), self.shortcuts(batch))


class _LaterStage(nn.ModuleList):
    def forward(self, batch: Batch, hidden: Tensor, *shortcuts: Tensor) -> tuple[Tensor, ...]:
        copies = [term.clone() for term in shortcuts]  # a stage's outputs must not be its inputs themselves
        return _through(list(self), batch, [hidden], copies)


def _through(layers: list[Any], batch: Batch, inputs: list[Tensor], shortcuts: list[Tensor]) -> tuple[Tensor, ...]:
    """Run some layers. Returns the logits after the last layer, and else the hidden values and the shortcuts."""
    for layer in layers:
        inputs = [layer(batch.weight, *inputs)]
    if not layers[-1].last:
        return (*inputs, *shortcuts)
    (logits,) = inputs
    if logits.shape[1] == 1:
        return (sum(shortcuts, start=logits.squeeze(1)),)
    if not shortcuts:
        return (logits,)
    return (torch.column_stack([sum(shortcuts, start=logits[:, 0]), logits[:, 1:]]),)

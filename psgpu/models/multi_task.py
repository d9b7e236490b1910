"""What the models with a tower for each target have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.errors import InputError
from psgpu.models.attention import Attention
from psgpu.models.batch import Batch
from psgpu.models.layers import DenseNorm, Layer, even_runs
from psgpu.models.linear import Linear
from psgpu.models.model_schema import ModelSchema
from psgpu.models.sequences import mean_of, query_of


class MultiTask(nn.Module):
    """A chain of `levels`, which a subclass fills.

    A level is called as `level(batch.weight, *inputs)`, and returns a tuple. The first gets one input of
    [batch, input_dim], and the last returns the logits.
    """

    def __init__(self, schema: ModelSchema, dense_norm: bool) -> None:
        super().__init__()
        self.schema = schema
        self.input_dim = schema.input_dim + sum(sequence.width for sequence in schema.sequences)
        self.dense_norm = DenseNorm(schema.dense_dim, dense_norm)
        self.attentions = nn.ModuleList(Attention(own.width) for own in schema.sequences if own.query is not None)
        self.levels = nn.ModuleList()

    def features(self, batch: Batch) -> Tensor:
        """Return [batch, input_dim]. A sequence is attended if it has a query, and else averaged."""
        features = [*(table.flatten(1) for table in batch.embeddings), batch.dense]
        attended = [own for own in self.schema.sequences if own.query is not None]
        for sequence, attention in zip(attended, self.attentions, strict=True):
            features.append(attention(batch.sequences[sequence.name], query_of(sequence, batch)))
        features += [mean_of(batch.sequences[own.name]) for own in self.schema.sequences if own.query is None]
        return torch.cat(features, 1)

    def forward(self, batch: Batch) -> Tensor:
        (logits,) = self._first_stage(list(self.levels), batch)
        return logits

    def stages(self, count: int) -> list[Callable[..., Any]]:
        """Split the levels into runs of about equal length, for pipelining."""
        if count > len(self.levels):
            raise InputError(f"--pipeline-stages {count}: with these layers the model has at most {len(self.levels)}")
        first, *later = even_runs(list(self.levels), count)
        return [partial(self._first_stage, first), *map(_LaterStage, later)]

    def _first_stage(self, levels: list[Any], batch: Batch) -> tuple[Tensor, ...]:
        return _through(levels, batch, (self.features(self.dense_norm(batch)),))


class _LaterStage(nn.ModuleList):
    def forward(self, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _through(list(self), batch, inputs)


def _through(levels: list[Any], batch: Batch, values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    for level in levels:
        values = level(batch.weight, *values)
    return values


def one_each(inputs: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    """Return an input for each of `count` branches. All get the same one at the first level."""
    return [inputs[0]] * count if len(inputs) == 1 else inputs


class TowerLevel(nn.ModuleList):
    """One hidden layer of each target's tower."""

    def forward(self, weight: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer(weight, own) for layer, own in zip(self, one_each(inputs, len(self)), strict=True))


def tower_levels(targets: int, widths: Sequence[int], dropout: float, batch_norm: bool) -> list[TowerLevel]:
    """`widths` begins with that of the towers' inputs."""
    return [
        TowerLevel(Layer(inputs, outputs, dropout, batch_norm) for _ in range(targets))
        for inputs, outputs in pairwise(widths)
    ]


class Logits(nn.Module):
    """The last level: [batch, targets] from the towers' outputs, or [batch] for one target."""

    def __init__(self, targets: int, width: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(Linear(width, 1) for _ in range(targets))

    def forward(self, weight: Tensor, *inputs: Tensor) -> tuple[Tensor]:
        logits = [head(own) for head, own in zip(self.heads, one_each(inputs, len(self.heads)), strict=True)]
        return (torch.cat(logits, 1).squeeze(1),)


class Gate(nn.Module):
    """Mixes the experts' outputs, in shares that depend on the sample."""

    def __init__(self, inputs: int, experts: int) -> None:
        super().__init__()
        self.linear = Linear(inputs, experts)

    def forward(self, input: Tensor, outputs: Tensor) -> Tensor:
        """Return [batch, width] for `outputs` of [batch, experts, width]."""
        shares: Tensor = self.linear(input).softmax(1)
        return (shares[:, :, None] * outputs).sum(1)

"""The layers of the built-in models, and how they are dealt to the stages of a pipeline."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from psgpu.models.arguments import checked_switch
from psgpu.models.batch import Batch
from psgpu.models.linear import Linear


class BatchNorm(nn.BatchNorm1d):
    """Leaves padding out of its statistics."""

    def forward(self, input: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None or not self.training:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        # Masks and clamps stand in for branches, so that a step needs no host sync and compiles into one graph.
        real = (weight > 0).float()[:, None]
        values = input.float()
        count = real.sum()
        mean = (values * real).sum(0) / count.clamp(min=1)
        variance = ((values - mean) ** 2 * real).sum(0) / count.clamp(min=1)
        with torch.no_grad():
            momentum = torch.where(count > 1, 0.1, 0.0)  # one sample has no variance
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
        return ((values - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(input.dtype)


class DenseNorm(nn.Module):
    """Batch norm of the dense values, if it is `wanted`. Rates beside counts are otherwise slow to be learned from."""

    def __init__(self, values: int, wanted: bool) -> None:
        super().__init__()
        self.norm = BatchNorm(values) if checked_switch("dense_norm", wanted) and values else None

    def forward(self, batch: Batch) -> Batch:
        return batch if self.norm is None else batch._replace(dense=self.norm(batch.dense, batch.weight))


class Layer(nn.Module):
    """Linear, batch norm, ReLU, dropout. The `last` one is linear alone."""

    def __init__(
        self, inputs: int, outputs: int, dropout: float = 0, batch_norm: bool = False, last: bool = False
    ) -> None:
        super().__init__()
        self.linear = Linear(inputs, outputs)
        self.dropout = dropout
        self.last = last
        self.norm = BatchNorm(outputs) if batch_norm and not last else None

    def forward(self, weight: Tensor, *inputs: Tensor) -> Tensor:
        """`weight` is the batch's, which tells padding from samples."""
        out: Tensor = self.linear(*inputs)
        if self.last:
            return out
        if self.norm is not None:
            out = self.norm(out, weight)
        out = out.relu_()
        return nn.functional.dropout(out, self.dropout, self.training) if self.dropout else out


def even_runs(layers: list[nn.Module], count: int) -> list[list[nn.Module]]:
    """Return `count` consecutive runs of about equal length."""
    cuts = [len(layers) * run // count for run in range(count + 1)]
    return [layers[start:stop] for start, stop in pairwise(cuts)]

"""Paddle's data_norm on all of a model's inputs, with the increments of its GPU operator."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.models import Batch
from psgpu.schema import Schema

_NAMES = ("data_norm/batch_size", "data_norm/batch_sum", "data_norm/batch_square_sum")
_EPSILON, _DECAY = 1e-5, 0.9999999


class DataNorm:
    """It stands in front of the model, so every model, compiled or pipelined, gets it in the same way."""

    def __init__(self, schema: Schema, device: torch.device, group: Group) -> None:
        self._sizes = [*(len(table.slots) * table.width for table in schema.tables), schema.dense_dim]
        self._group, start = group, torch.tensor([1e4, 0, 1e4], dtype=torch.float64, device=device)
        self._totals = start[:, None].repeat(1, sum(self._sizes))

    def variables(self) -> dict[str, Tensor]:
        return dict(zip(_NAMES, self._totals, strict=True))

    def load(self, stored: Mapping[str, Tensor]) -> None:
        self._totals.copy_(torch.stack([stored[name] for name in _NAMES]))

    def forward(self, batch: Batch, real: Tensor | None = None, samples: int = 0) -> Batch:
        """Given the rows that are `real` and their number over all workers, it updates the statistics too."""
        size, total, squares = self._totals
        mean, self._scale = (total / size).float(), (size / squares).sqrt().float()
        inputs = torch.cat([*(table.flatten(1) for table in batch.embeddings), batch.dense], 1)
        centred = inputs - mean
        if real is not None:
            sums = torch.stack(
                [part.where(real[:, None], 0).sum(0, dtype=torch.float64) for part in (inputs, centred.square())]
            )
            sums = self._group.sum(sums) / samples
            self._totals.mul_(_DECAY).add_(torch.stack([torch.ones_like(size), sums[0], sums[1] + _EPSILON]))
        *tables, dense = (centred * self._scale).split(self._sizes, 1)
        embeddings = tuple(
            table.reshape(like.shape).contiguous() for table, like in zip(tables, batch.embeddings, strict=True)
        )
        return batch._replace(embeddings=embeddings, dense=dense.contiguous())

    def backward(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return [
            grad * scale.view(grad.shape[1:])
            for grad, scale in zip(grads, self._scale.split(self._sizes), strict=False)
        ]

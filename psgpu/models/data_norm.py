"""Paddle's data_norm on all of a model's inputs but its sequences, with the increments of its GPU operator."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.models.batch import Batch
from psgpu.schema import Schema

# Paddle's three running totals of each input, with their initial values.
_TOTALS = {"data_norm/batch_size": 1e4, "data_norm/batch_sum": 0.0, "data_norm/batch_square_sum": 1e4}
_EPSILON = 1e-5
_DECAY = 0.9999999


class DataNorm:
    """It stands in front of the model, so every model, compiled or pipelined, gets it in the same way."""

    def __init__(self, schema: Schema, device: torch.device, group: Group) -> None:
        self._group = group
        self._widths = [len(table.slots) * table.width for table in schema.tables] + [schema.dense_dim]
        initial = torch.tensor(list(_TOTALS.values()), dtype=torch.float64, device=device)
        self.totals = initial[:, None].repeat(1, sum(self._widths))  # [3, inputs]

    def variables(self) -> dict[str, Tensor]:
        return dict(zip(_TOTALS, self.totals, strict=True))

    def load(self, stored: Mapping[str, Tensor]) -> None:
        self.totals.copy_(torch.stack([stored[name] for name in _TOTALS]))

    def forward(self, batch: Batch, real: Tensor | None = None, global_samples: Tensor | None = None) -> Batch:
        """Return the normalised batch. Given which rows are `real`, not padding, it also adds them to the totals."""
        size, total, squares = self.totals
        mean = (total / size).float()
        scale = (size / squares).sqrt().float()
        inputs = torch.cat([*(table.flatten(1) for table in batch.embeddings), batch.dense], 1)
        centred = inputs - mean
        if real is not None and global_samples is not None:
            self._training_scale = scale
            self._add(inputs, centred, real, global_samples)
        *tables, dense = (centred * scale).split(self._widths, 1)
        embeddings = tuple(
            table.reshape(before.shape).contiguous() for table, before in zip(tables, batch.embeddings, strict=True)
        )
        return batch._replace(embeddings=embeddings, dense=dense.contiguous())

    def backward(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Turn the gradients of the last training batch's normalised lookups into those of the plain ones."""
        *table_scales, _ = self._training_scale.split(self._widths)
        of_tables = [grad * scale.view(grad.shape[1:]) for grad, scale in zip(grads, table_scales, strict=False)]
        return [*of_tables, *grads[len(of_tables) :]]

    def _add(self, inputs: Tensor, centred: Tensor, real: Tensor, global_samples: Tensor) -> None:
        """A batch counts as 1, with the means of its samples over all workers."""
        input_sums = inputs.where(real[:, None], 0).sum(0, dtype=torch.float64)
        square_sums = centred.square().where(real[:, None], 0).sum(0, dtype=torch.float64)
        mean, variance = self._group.sum(torch.stack([input_sums, square_sums])) / global_samples
        self.totals.mul_(_DECAY).add_(torch.stack([torch.ones_like(mean), mean, variance + _EPSILON]))

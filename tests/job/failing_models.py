"""Models that are not finite in one step."""

import torch
from torch import nn


class Poisoned(nn.Module):
    """The sample whose dense value is `at` makes `what` NaN: "loss", "embeddings", "parameter" or "prediction"."""

    def __init__(self, schema, what, at):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.fragile = nn.Parameter(torch.zeros(()))
        self.what = what
        self.at = at

    def forward(self, batch):
        is_hit = batch.dense[:, 0] == self.at
        sums = batch.embeddings[0].sum((1, 2))
        if self.what == ("loss" if self.training else "prediction"):
            return (sums + self.bias).masked_fill(is_hit, torch.nan)
        if self.what == "embeddings":
            return sums + self.bias + with_nan_gradient(sums, is_hit)
        if self.what == "parameter":
            return sums + self.bias + with_nan_gradient(self.fragile, is_hit)
        return sums + self.bias


def with_nan_gradient(values, is_hit):
    """Return zeros. The root has no finite slope at 0."""
    return 0 * (values - values.detach() + ~is_hit).sqrt()


class Unbuildable(nn.Module):
    def __init__(self, schema):
        raise ZeroDivisionError("the model's own mistake")


class ForTwoProcesses(Poisoned):
    """It cannot be built without a process group."""

    def __init__(self, schema):
        assert torch.distributed.get_world_size() == 2
        super().__init__(schema, what=None, at=0)

    def forward(self, batch):
        return batch.embeddings[0].sum((1, 2)) + self.bias + self.fragile

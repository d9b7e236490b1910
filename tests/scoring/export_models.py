"""Users' models, some of which ONNX cannot express."""

import torch
from torch import nn


class ReadsAll(nn.Module):
    """It reads every part of a batch, counts in a buffer, prints, has a lazy layer, and squeezes too much."""

    def __init__(self, schema):
        super().__init__()
        self.hidden = nn.Sequential(nn.LazyLinear(6), nn.GELU(), nn.Dropout(0.2), nn.LayerNorm(6))
        self.out = nn.Linear(6, len(schema.targets))
        self.register_buffer("clicks", torch.tensor(0.0))
        print("the model is built")

    def forward(self, batch):
        self.clicks += (batch.label * batch.weight).sum()
        parts = [*(table.flatten(1) for table in batch.embeddings), batch.dense]
        for sequence in batch.sequences.values():
            parts += [sequence.embeddings.flatten(1), sequence.lengths[:, None] / 4]
        return self.out(self.hidden(torch.cat(parts, 1))).squeeze() * batch.weight.max()


class Plain(nn.Module):
    """It does not read the dense values. Its subclasses have the same weights, and trouble an export."""

    def __init__(self, schema):
        super().__init__()
        self.out = nn.Linear(len(schema.tables[0].slots) * schema.tables[0].width, 1)
        self.calls = 0

    def forward(self, batch):
        return self.finish(self.out(batch.embeddings[0].flatten(1)).squeeze(1))

    def finish(self, logits):
        return logits


class BranchesOnValues(Plain):
    def finish(self, logits):
        return logits if logits.max() < 100 else logits / 2


class TakesLen(Plain):
    def finish(self, logits):
        return logits + torch.zeros(len(logits))


class BranchesOnOneRow(Plain):
    def finish(self, logits):
        return logits + 1 if logits.shape[0] == 1 else logits


class BranchesOnManyRows(Plain):
    def finish(self, logits):
        return logits + 1 if logits.shape[0] > 100 else logits


class CountsCalls(Plain):
    def finish(self, logits):
        self.calls += 1
        return logits + self.calls % 2


class Draws(Plain):
    def finish(self, logits):
        return logits + torch.rand_like(logits)


class UsesNumpy(Plain):
    def finish(self, logits):
        return logits + torch.from_numpy(logits.detach().numpy())


class UsesRareOperator(Plain):
    def finish(self, logits):
        return torch.special.zeta(logits.abs() + 2, torch.ones_like(logits))


class Huge(Plain):
    def __init__(self, schema):
        super().__init__(schema)
        self.register_buffer("ballast", torch.zeros(1).expand(600_000_000), persistent=False)  # in no memory

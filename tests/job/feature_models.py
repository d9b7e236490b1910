"""Models that use sequences and several labels."""

import torch
from torch import nn


class Flat(nn.Module):
    """Every position has weights of its own, so a key in the wrong place changes the result. It has no kinks."""

    def __init__(self, schema):
        super().__init__()
        sequences = sum(sequence.length * sequence.width + 1 for sequence in schema.sequences)
        self.hidden = nn.Sequential(nn.Linear(schema.input_dim + sequences, 6), nn.Tanh())
        self.head = Head(6, len(schema.targets))

    def first_stage(self, batch):
        inputs = [*(table.flatten(1) for table in batch.embeddings), batch.dense]
        for sequence in batch.sequences.values():
            inputs += [sequence.embeddings.flatten(1), sequence.lengths[:, None] / 4]
        return self.hidden(torch.cat(inputs, 1))

    def forward(self, batch):
        return self.head(batch, self.first_stage(batch))

    def stages(self, count):
        return [self.first_stage, self.head]


class Head(nn.Linear):
    def forward(self, batch, hidden):
        lengths = sum(sequence.lengths[:, None] for sequence in batch.sequences.values())
        return (super().forward(hidden) + lengths / 10).squeeze(1)


class OneLogit(Flat):
    def forward(self, batch):
        return super().forward(batch)[:, 0]


class SummedLoss(Flat):
    def loss(self, logits, batch):
        return (logits - batch.labels).square().sum(1)

"""Models as users write them."""

import time
from pathlib import Path

import torch
from torch import nn


class Smooth(nn.Module):
    """Free of kinks, so that rounding stays small. `gate` pauses step `pause_at` until that file is removed."""

    def __init__(self, schema, nan_at=0, pause_at=0, gate=""):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(schema.input_dim, 6), nn.Tanh())
        self.out = nn.Linear(6, 1)
        self.unused = nn.Linear(1, 1)
        self.register_buffer("clicks", torch.tensor(100.0))
        self.register_buffer("local_samples", torch.tensor(0.0))
        self.nan_at, self.pause_at, self.gate, self.steps = nan_at, pause_at, gate, 0

    def forward(self, batch):
        self.clicks += (batch.label * batch.weight).sum()
        inputs = torch.cat([*(table.flatten(1) for table in batch.embeddings), batch.dense], 1)
        logits = self.out(self.hidden(inputs)).squeeze(1) + batch.embeddings[0][:, :, 0].sum(1)
        if self.training and (self.nan_at or self.pause_at):
            self.steps += 1
            if self.steps == self.pause_at:
                Path(self.gate).touch()
                while Path(self.gate).exists():
                    time.sleep(0.02)
            if self.steps == self.nan_at:
                return logits * torch.nan
        return logits


class Counting(Smooth):
    def forward(self, batch):
        self.local_samples += batch.weight.sum() * self.training
        return super().forward(batch)

    def loss(self, logits, batch):
        return (logits.sigmoid() - batch.label) ** 2


class WrongShape(Smooth):
    def forward(self, batch):
        return super().forward(batch)[:, None]


class Staged(nn.Module):
    """Two stages. With `log`, each notes its forwards and backwards there."""

    def __init__(self, schema, log="", crooked=False):
        super().__init__()
        self.first, self.second = nn.Sequential(nn.Linear(schema.input_dim, 6), nn.Tanh()), Second(log)
        self.log, self.crooked = log, crooked

    def start(self, batch):
        hidden = self.first(torch.cat([batch.embeddings[0].flatten(1), batch.dense], 1))
        return noted(hidden, self.log and f"{self.log}0", self.training), batch.embeddings[0][:, :, 0].sum(1)

    def forward(self, batch):
        return self.second(batch, *self.start(batch)) + self.crooked

    def stages(self, count):
        return [self.start, self.second]


class Second(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.hidden, self.out, self.log = nn.Sequential(nn.Linear(6, 5), nn.Tanh()), nn.Linear(5, 1), log
        self.register_buffer("clicks", torch.tensor(100.0))

    def forward(self, batch, hidden, wide):
        self.clicks += (batch.label * batch.weight).sum()
        return noted(self.out(self.hidden(hidden)).squeeze(1) + wide, self.log and f"{self.log}1", self.training)


def noted(tensor, path, training):
    def note(letter):
        with open(path, "a") as file:
            file.write(letter)

    if path and training:
        note("F")
        tensor.register_hook(lambda _: note("B"))
    return tensor


def doubled(bucket, group):
    yield torch.distributed.all_reduce(bucket, group=group, async_op=True)
    bucket.mul_(2)

"""Models as users write them."""

import time
from pathlib import Path

import torch
from torch import nn


class Smooth(nn.Module):
    """A model without kinks, so that rounding stays small.

    Training step `nan_at` gives NaN. Step `pause_at` adds a line to the file `gate`, and waits until that is removed.
    """

    def __init__(self, schema, nan_at=0, pause_at=0, gate=""):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(schema.input_dim, 6), nn.Tanh())
        self.out = nn.Linear(6, 1)
        self.unused = nn.Linear(1, 1)
        self.register_buffer("clicks", torch.tensor(100.0))
        self.register_buffer("local_samples", torch.tensor(0.0))
        self.nan_at = nan_at
        self.pause_at = pause_at
        self.gate = gate
        self.steps = 0

    def forward(self, batch):
        self.clicks += (batch.label * batch.weight).sum()
        inputs = torch.cat([*(table.flatten(1) for table in batch.embeddings), batch.dense], 1)
        logits = self.out(self.hidden(inputs)).squeeze(1) + batch.embeddings[0][:, :, 0].sum(1)
        if self.training and (self.nan_at or self.pause_at):  # counting steps would make torch.compile retrace
            self.steps += 1
            if self.steps == self.pause_at:
                self.pause()
            if self.steps == self.nan_at:
                return logits * torch.nan
        return logits

    def pause(self):
        wait_at(self.gate)


class OnePauses(Smooth):
    """Only the first worker to reach step `pause_at` waits there."""

    def pause(self):
        try:
            Path(self.gate).touch(exist_ok=False)
        except FileExistsError:
            return
        wait_at(self.gate)


class Wide(Smooth):
    """Its gradients fill several buckets."""

    def __init__(self, schema, width=1100):
        super().__init__(schema)
        self.hidden = nn.Sequential()
        for inputs in (schema.input_dim, width, width):
            self.hidden.extend([nn.Linear(inputs, width), nn.Tanh()])
        self.out = nn.Linear(width, 1)


class Counting(Smooth):
    """It has a loss of its own, and counts the samples that this worker trains on."""

    def forward(self, batch):
        if self.training:
            self.local_samples += batch.weight.sum()
        return super().forward(batch)

    def loss(self, logits, batch):
        return (logits.sigmoid() - batch.label) ** 2


class WrongShape(Smooth):
    def forward(self, batch):
        return super().forward(batch)[:, None]


class Staged(nn.Module):
    """A model of two stages.

    With `log`, stage N notes its forwards and backwards in the file `{log}N`. With `crooked`, the stages do not give
    what `forward` gives. The second stage's forward number `pause_at` waits until the file `gate` is removed.
    """

    def __init__(self, schema, log="", crooked=False, pause_at=0, gate=""):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(schema.input_dim, 6), nn.Tanh())
        self.second = SecondStage(log, pause_at, gate)
        self.log = log
        self.crooked = crooked

    def first_stage(self, batch):
        hidden = self.first(torch.cat([batch.embeddings[0].flatten(1), batch.dense], 1))
        if self.log and self.training:
            note_forward_and_backward(hidden, f"{self.log}0")
        return hidden, batch.embeddings[0][:, :, 0].sum(1)

    def forward(self, batch):
        logits = self.second(batch, *self.first_stage(batch))
        return logits + 1 if self.crooked else logits

    def stages(self, count):
        return [self.first_stage, self.second]


class SecondStage(nn.Module):
    def __init__(self, log, pause_at, gate):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(6, 5), nn.Tanh())
        self.out = nn.Linear(5, 1)
        self.register_buffer("clicks", torch.tensor(100.0))
        self.log = log
        self.pause_at = pause_at
        self.gate = gate
        self.forwards = 0

    def forward(self, batch, hidden, wide):
        self.clicks += (batch.label * batch.weight).sum()
        logits = self.out(self.hidden(hidden)).squeeze(1) + wide
        if self.log and self.training:
            note_forward_and_backward(logits, f"{self.log}1")
        if self.pause_at and self.training:
            self.forwards += 1
            if self.forwards == self.pause_at:
                wait_at(self.gate)
        return logits


class FailingStages(Staged):
    """In training it raises a RuntimeError, as gloo does for a lost peer. `where` is "first", "second" or "loss"."""

    def __init__(self, schema, where):
        super().__init__(schema)
        self.where = where
        self.first.register_forward_hook(lambda *_: self.fail_in("first"))
        self.second.register_forward_hook(lambda *_: self.fail_in("second"))

    def loss(self, logits, batch):
        self.fail_in("loss")
        return (logits.sigmoid() - batch.label) ** 2

    def fail_in(self, place):
        if self.training and place == self.where:
            raise RuntimeError(f"the model's own mistake in {place}")


def wait_at(gate):
    """Add a line to the file, so that a test can count who waits there, and wait until it is removed."""
    with open(gate, "a") as file:
        file.write("waiting\n")
    while Path(gate).exists():
        time.sleep(0.02)


def note_forward_and_backward(tensor, path):
    """Append F to the file at once, and B when the tensor's gradient arrives."""

    def note(letter):
        with open(path, "a") as file:
            file.write(letter)

    note("F")
    tensor.register_hook(lambda _: note("B"))


def doubled(bucket, group):
    """A communication hook that gives twice the sum."""
    yield torch.distributed.all_reduce(bucket, group=group, async_op=True)
    bucket.mul_(2)


class Ungraphable(Smooth):
    """It does something that a CUDA graph cannot repeat, as `how` says."""

    def __init__(self, schema, how):
        super().__init__(schema)
        self.how = how
        self.probe = nn.Identity()  # only a dump sees its output

    def forward(self, batch):
        self.steps += 1
        self.probe(batch.label + (self.steps if self.how == "counts in a dumped field" else 0))
        if self.how == "scales the embeddings' gradient":
            batch = batch.with_lookups(table + self.steps * (table - table.detach()) for table in batch.embeddings)
        logits = super().forward(batch)
        if self.how == "counts":
            return logits + self.steps
        if self.how == "rounds":  # far enough to move samples into other buckets of the AUC
            return logits * (1 + 1e-4 * (self.steps % 2))
        if self.how == "scales its gradient":
            return logits + self.steps * (logits - logits.detach())
        if self.how == "reads":
            return logits - logits.mean().item()
        if self.how == "replaces":
            self.local_samples = self.local_samples + 1
        if self.how == "counts quietly":
            self.local_samples += self.steps
        return logits

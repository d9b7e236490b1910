"""Models that have their job stopped by SIGTERM in the middle of a long pass."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from tests.user_models import Smooth, Staged


class Stopper:
    """It does what the JSON file `orders` says, if there is one as the job starts.

    From step `slow_from` on, each takes `seconds`. At `signal_at`, one process signals `launcher`, `signals` times.
    """

    def __init__(self, orders):
        self.path = Path(orders)
        self.orders = json.loads(self.path.read_text()) if self.path.exists() else None
        self.steps = 0

    def __call__(self, batch):
        if not (self.orders and batch.weight.any()):  # trial batches have no sample
            return
        self.steps += 1
        if self.steps >= self.orders["slow_from"]:
            time.sleep(self.orders["seconds"])
        if self.steps == self.orders["signal_at"]:
            with contextlib.suppress(FileNotFoundError):
                self.path.unlink()
                for _ in range(self.orders["signals"]):
                    os.kill(self.orders["launcher"], signal.SIGTERM)


class Stopping(Smooth):
    def __init__(self, schema, orders):
        super().__init__(schema)
        self.stopper = Stopper(orders)

    def forward(self, batch):
        self.stopper(batch)
        return super().forward(batch)


class Stateful(Stopping):
    """It draws random numbers, and its result depends on a buffer that differs among the workers."""

    def __init__(self, schema, orders):
        super().__init__(schema, orders)
        self.hidden.append(nn.Dropout(0.3))
        self.register_buffer("level", torch.tensor(0.0))

    def forward(self, batch):
        logits = super().forward(batch)
        if self.training:
            self.level.lerp_(logits.detach().mean(), 0.1)
        return logits - self.level


class StoppingStages(Staged):
    def __init__(self, schema, orders):
        super().__init__(schema)
        self.first.append(nn.Dropout(0.3))
        self.second.hidden.append(nn.Dropout(0.3))
        self.stopper = Stopper(orders)

    def first_stage(self, batch):
        self.stopper(batch)
        return super().first_stage(batch)

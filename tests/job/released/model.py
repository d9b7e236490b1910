"""A model written for the released `psgpu.models`. It must run unchanged, so do not adapt it to later code."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import psgpu
from psgpu.models import Batch, Dnn, Schema


class Scaled(Dnn):
    """Training step `pause_at` adds a line to the file `gate`, and waits until that is removed."""

    def __init__(self, schema: Schema, pause_at=0, gate=""):
        super().__init__(schema, hidden=[8, 4], dropout=0.1, batch_norm=True)
        print(f"the model runs on {psgpu.__file__}", file=sys.stderr)
        modes = dict(zip(schema.sparse, schema.key_modes, strict=True))
        assert set(modes.values()) == {"raw", "hashed", "bucket"}
        assert (schema.label, schema.show, schema.weight) == ("clicked", None, "importance")
        assert schema.dense == schema.bucketized == ("price",)
        self.raw_slots = [i for i, name in enumerate(schema.tables[0].slots) if modes[name] == "raw"]
        self.scale = nn.Parameter(torch.ones(sum(schema.dense_widths)))
        self.pause_at = pause_at
        self.gate = Path(gate)
        self.steps = 0

    def shortcuts(self, batch: Batch):
        embed_w = batch.embeddings[0][:, self.raw_slots, self.schema.tables[0].embed_w]
        return [embed_w.sum(1)]

    def forward(self, batch: Batch):
        if self.training:
            self.steps += 1
            if self.steps == self.pause_at:
                with self.gate.open("a") as file:
                    file.write("waiting\n")
                while self.gate.exists():
                    time.sleep(0.02)
        return super().forward(batch._replace(dense=batch.dense * self.scale))

    def loss(self, logits, batch: Batch):
        return (logits.sigmoid() - batch.label) ** 2 + 0.01 * batch.weight * logits**2

"""A small job with two binary labels, a squared one, missing labels and groups. Its model is here too."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch import nn

LABELS = ("click", "buy", "price")
TARGET_FIELDS = tuple(f"{kind}_{name}" for name in LABELS for kind in ("label", "prediction"))


class Heads(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.out = nn.Linear(schema.input_dim, len(schema.targets))

    def forward(self, batch):
        inputs = torch.cat([*(table.flatten(1) for table in batch.embeddings), batch.dense], 1)
        return self.out(inputs).squeeze(1)


def labelled_table(rows):
    """`buy` is soft. `users` is no feature, and has from 0 to 2 values, which may be the same."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)

    def with_gaps(values):
        return pyarrow.array(values, mask=rng.random(rows) < 0.2)

    columns = {
        "id": [f"r{row}" for row in range(rows)],
        "click": with_gaps((rng.random(rows) < 1 / (1 + np.exp(-2 * x))) * 1.0),
        "buy": with_gaps(rng.random(rows) * (x > 0)),
        "price": with_gaps(3 + x + rng.normal(size=rows)),
        "x": x,
        "item": [f"i{item}" for item in rng.integers(0, 9, rows)],
        "users": [[f"u{user}" for user in rng.integers(0, 6, size)] for size in rng.integers(0, 3, rows)],
    }
    return pyarrow.table(columns)


def job_options(directory, rows):
    path = directory / "data.parquet"
    pyarrow.parquet.write_table(labelled_table(rows), path)
    data = {"train": path, "eval": path, "ins_id": "id", "dense": "x", "sparse": "item", "group": "users"}
    targets = {"label": ",".join(LABELS), "loss": {"price": "squared"}}
    steps = {"dense_optimizer": "sgd", "dense_lr": 0.05, "batch_size": 32, "pass_size": 64}
    return data | targets | steps | {"model": f"{__file__}:Heads"}


def assert_same_labels(ours, theirs):
    """Compare the metrics of one phase in two jobs whose rounding may differ."""
    assert ours["samples"] == theirs["samples"]
    assert list(ours["labels"]) == list(theirs["labels"])
    for name, expected in theirs["labels"].items():
        assert ours["labels"][name] == pytest.approx(expected, abs=3e-4), name

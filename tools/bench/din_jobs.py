"""An epoch of DIN on Beauty, by psgpu and by Torch-RecHub, at the same sizes."""

import tempfile
import time
from pathlib import Path

from tools.bench.beauty_samples import HISTORY, training_samples
from tools.bench.probe import WORK, Figures, run_probe

_WIDTH = 16
_HIDDEN = [200, 80]
_ATTENTION = [36]
_BATCH = 1024
_WORST_LOSS = 0.69  # predicting the mean gives 0.693


def psgpu_din() -> Figures:
    """The rate runs from a Parquet file to rows back in the server, with shuffling and metrics."""
    import pyarrow as pa  # the peer's environment has neither of these
    import pyarrow.parquet as pq

    import psgpu

    samples = training_samples()
    histories = [[item for item in history if item] for history in samples.history.tolist()]
    table = pa.table({"click": samples.click, "user": samples.user, "item": samples.item, "history": histories})
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        pq.write_table(table, Path(directory, "train.parquet"))
        config = psgpu.JobConfig(
            train=Path(directory, "train.parquet"),
            sparse="user,item,history",
            share={"history": "item"},
            sequence={"history": HISTORY},
            embedding_dim=_WIDTH - 1,  # embed_w is one more
            model="din",
            hidden=_HIDDEN,
            batch_norm=True,  # the peer always has it
            model_arg={"attention": _ATTENTION},
            batch_size=_BATCH,
            device="cpu",
            output=Path(directory, "out"),
        )
        metrics = psgpu.train(config).metrics["train"]
    assert metrics["samples"] == len(samples.click)
    assert metrics["logloss"] < _WORST_LOSS, "the model did not learn"
    return {"rate": metrics["samples"] / metrics["seconds"], "logloss": metrics["logloss"]}


def rechub_din() -> Figures:
    """The peer gets batches of row numbers in memory, fused Adam, and ReLU in its attention in place of Dice."""
    import torch
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIN

    samples = training_samples()
    items = int(max(samples.item.max(), samples.history.max())) + 1
    model = DIN(
        features=[SparseFeature("user", int(samples.user.max()) + 1, _WIDTH)],
        history_features=[SequenceFeature("history", items, _WIDTH, pooling="concat", shared_with="item")],
        target_features=[SparseFeature("item", items, _WIDTH)],
        mlp_params={"dims": _HIDDEN},
        attention_mlp_params={"dims": _ATTENTION, "activation": "relu"},
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    columns = [torch.from_numpy(column.copy()).split(_BATCH) for column in samples]
    total_loss = 0.0
    began = time.perf_counter()
    for click, user, item, history in zip(*columns, strict=True):
        predictions = model({"user": user, "item": item, "history": history})
        loss = torch.nn.functional.binary_cross_entropy(predictions, click.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(click)
    seconds = time.perf_counter() - began
    logloss = total_loss / len(samples.click)
    assert logloss < _WORST_LOSS, "the model did not learn"
    return {"rate": len(samples.click) / seconds, "logloss": logloss}


if __name__ == "__main__":
    run_probe(psgpu_din, rechub_din)

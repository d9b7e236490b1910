"""Steps of the torch peers. Every one gets row numbers, one shared table, and psgpu's dense model."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psgpu.models import Batch, Dnn, Schema
from psgpu.schema import TableSchema
from tools.bench.probe import Figures, run_probe
from tools.bench.workloads import DENSE, WORKLOADS, Drawn

# A peer gives a function from (row numbers, offsets) to [samples, slots x width], and one to call after backward.
Peer = tuple[Callable[[Any], Tensor], Callable[[], None]]


def _fbgemm(rows: int, slots: int, width: int) -> Peer:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        EmbeddingLocation,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        feature_table_map=[0] * slots,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    return lambda batch: table(*batch), lambda: None


def _torchrec(rows: int, slots: int, width: int) -> Peer:
    import torchrec
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    names = [str(slot) for slot in range(slots)]
    config = torchrec.EmbeddingBagConfig(name="t", embedding_dim=width, num_embeddings=rows, feature_names=names)
    table = FusedEmbeddingBagCollection(
        [config], torchrec.optim.RowWiseAdagrad, {"lr": 0.05}, device=torch.device("cpu")
    )
    return lambda batch: table(torchrec.KeyedJaggedTensor(names, batch[0], offsets=batch[1])).values(), lambda: None


def _plain(rows: int, slots: int, width: int, device: str, bags: bool) -> Peer:
    kind = {"mode": "sum", "include_last_offset": True} if bags else {}
    table = (torch.nn.EmbeddingBag if bags else torch.nn.Embedding)(rows, width, sparse=True, device=device, **kind)
    torch.nn.init.uniform_(table.weight, -1e-4, 1e-4)
    optimizer = torch.optim.Adagrad(table.parameters(), 0.05)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return lambda batch: table(*batch[: 1 + bags]).view(-1, slots * width), update


def _batches(drawn: Drawn, size: int, count: int, by_slot: bool, device: str) -> list[tuple[Tensor, Tensor]]:
    """Row numbers and offsets, in the order that the peer wants them."""
    starts = (np.cumsum(drawn.sizes, dtype=np.int64) - drawn.sizes.reshape(-1)).reshape(drawn.sizes.shape)
    batches = []
    for start in range(0, size * count, size):
        first, sizes = (a[start : start + size].ravel("F" if by_slot else "C") for a in (starts, drawn.sizes))
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        rows = drawn.keys[np.repeat(first - offsets[:-1], sizes) + np.arange(offsets[-1])]
        batches.append((torch.tensor(rows, dtype=torch.int64, device=device), torch.tensor(offsets, device=device)))
    return batches


def peer_steps(
    peer: str,
    workload: str = "w",
    dim: int = 8,
    batch: int = 4096,
    hidden: list[int] | None = None,
    samples: int = 10**9,
    device: str = "cpu",
) -> Figures:
    """Without `hidden`, the embedding step alone. The peer "dense" has no table."""
    drawn = WORKLOADS[workload].numbered()
    rows, slots, count = int(drawn.keys.max()) + 1, drawn.sizes.shape[1], min(samples, len(drawn.label)) // batch
    fused = peer in ("fbgemm", "torchrec")
    width = -(-(dim + 1) // 4) * 4 if fused else dim + 1
    fixed = torch.randn(batch, slots * width, device=device) * 1e-3
    if peer == "dense":
        lookup, update = lambda _: fixed.detach().requires_grad_(), lambda: None
    elif fused:
        lookup, update = {"fbgemm": _fbgemm, "torchrec": _torchrec}[peer](rows, slots, width)
    else:
        lookup, update = _plain(rows, slots, width, device, bags=peer == "bag")
    batches = _batches(drawn, batch, count, fused, device)
    label, dense = (torch.from_numpy(array).to(device).split(batch) for array in drawn[:2])
    schema = Schema("label", None, ("dense",), (DENSE,), (), (TableSchema(0, ("",) * slots, width, 0),))
    model = Dnn(schema, hidden or []).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(i: int) -> None:
        pooled = lookup(batches[i])
        if hidden:
            logits = model(Batch((pooled,), dense[i], label[i], label[i]))
            torch.nn.functional.binary_cross_entropy_with_logits(logits, label[i]).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            pooled.backward(fixed)
        update()

    for numbers in (range(3), range(count)):
        began = time.perf_counter()
        for number in numbers:
            step(number)
        torch.get_device_module(device).synchronize()
    return {"rate": count * batch / (time.perf_counter() - began)}


if __name__ == "__main__":
    run_probe(peer_steps)

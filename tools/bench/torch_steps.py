"""Steps of the torch peers. Every one gets row numbers, one shared table, and psgpu's dense model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgpu.models import Batch, Dnn, Schema
from psgpu.schema import TableSchema
from tools.bench.probe import Figures, calls_per_second, run_probe
from tools.bench.workloads import DENSE, WORKLOADS, Drawn, bag_starts

_WARM_UP_BATCHES = 3
_FUSED_PEERS = ("fbgemm", "torchrec")  # they want the bags slot after slot, and a width that is a multiple of 4


class Peer(NamedTuple):
    lookup: Callable[[Tensor, Tensor], Tensor]  # from row numbers and the bags' offsets to [samples, slots x width]
    update: Callable[[], None] = lambda: None  # after backward; a fused peer has updated its rows by then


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
    return Peer(lookup=table)


def _torchrec(rows: int, slots: int, width: int) -> Peer:
    import torchrec
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    names = [str(slot) for slot in range(slots)]
    config = torchrec.EmbeddingBagConfig(name="t", embedding_dim=width, num_embeddings=rows, feature_names=names)
    table = FusedEmbeddingBagCollection(
        [config], torchrec.optim.RowWiseAdagrad, {"lr": 0.05}, device=torch.device("cpu")
    )

    def lookup(numbers: Tensor, offsets: Tensor) -> Tensor:
        return table(torchrec.KeyedJaggedTensor(names, numbers, offsets=offsets)).values()

    return Peer(lookup)


def _plain(rows: int, slots: int, width: int, device: str, bags: bool) -> Peer:
    """Use nn.EmbeddingBag or else nn.Embedding, which needs exactly one key in each slot."""
    table: torch.nn.EmbeddingBag | torch.nn.Embedding
    if bags:
        table = torch.nn.EmbeddingBag(rows, width, sparse=True, device=device, mode="sum", include_last_offset=True)
    else:
        table = torch.nn.Embedding(rows, width, sparse=True, device=device)
    torch.nn.init.uniform_(table.weight, -1e-4, 1e-4)
    optimizer = torch.optim.Adagrad(table.parameters(), 0.05)

    def lookup(numbers: Tensor, offsets: Tensor) -> Tensor:
        pooled = table(numbers, offsets) if bags else table(numbers)
        return pooled.view(-1, slots * width)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Peer(lookup, update)


def _batches(drawn: Drawn, size: int, count: int, by_slot: bool, device: str) -> list[tuple[Tensor, Tensor]]:
    """Return each batch's row numbers and offsets, with the bags slot after slot or else sample after sample."""
    starts = bag_starts(drawn.sizes)
    order = "F" if by_slot else "C"
    batches = []
    for start in range(0, size * count, size):
        own_starts = starts[start : start + size].ravel(order)
        sizes = drawn.sizes[start : start + size].ravel(order)
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        shifts = np.repeat(own_starts - offsets[:-1], sizes)  # from a key's place in the batch to that in `drawn`
        rows = drawn.keys[np.arange(offsets[-1]) + shifts]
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
    """Time "fbgemm", "torchrec", "embedding", "bag", or "dense", which has no table.

    Without `hidden`, time the embedding step alone.
    """
    drawn = WORKLOADS[workload].numbered()
    rows = int(drawn.keys.max()) + 1
    slots = drawn.sizes.shape[1]
    count = min(samples, len(drawn.label)) // batch
    is_fused = peer in _FUSED_PEERS
    width = 4 * math.ceil((dim + 1) / 4) if is_fused else dim + 1
    fixed = torch.randn(batch, slots * width, device=device) * 1e-3  # stands in for the embeddings, or their gradient
    if peer == "dense":
        table = Peer(lookup=lambda numbers, offsets: fixed.detach().requires_grad_())
    elif peer == "fbgemm":
        table = _fbgemm(rows, slots, width)
    elif peer == "torchrec":
        table = _torchrec(rows, slots, width)
    else:
        table = _plain(rows, slots, width, device, bags=peer == "bag")
    batches = _batches(drawn, size=batch, count=count, by_slot=is_fused, device=device)
    labels = torch.from_numpy(drawn.label).to(device).split(batch)
    dense = torch.from_numpy(drawn.dense).to(device).split(batch)
    shape = TableSchema(id=0, slots=("",) * slots, width=width, embed_w=0)
    schema = Schema(label="label", show=None, dense=("dense",), dense_widths=(DENSE,), sparse=(), tables=(shape,))
    model = Dnn(schema, hidden or []).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(i: int) -> None:
        pooled = table.lookup(*batches[i])
        if hidden:
            logits = model(
                Batch((pooled,), dense[i], label=labels[i], weight=labels[i])
            )  # only batch norm reads weight
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[i]).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            pooled.backward(fixed)
        table.update()

    def take(steps: int) -> None:
        for number in range(steps):
            step(number)

    take(min(count, _WARM_UP_BATCHES))
    finish = torch.get_device_module(device).synchronize
    least_seconds = 1 if device == "cuda" else 0  # on the CPU, psgpu's steps go through the workload once too
    return {"rate": count * batch * calls_per_second(lambda: take(count), finish, least_seconds)}


if __name__ == "__main__":
    run_probe(peer_steps)

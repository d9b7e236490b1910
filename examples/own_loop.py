"""A plain PyTorch loop on embeddings of any 64-bit ids. On two ranks: torchrun --nproc-per-node 2 own_loop.py"""

import contextlib
import os

import torch
import torch.distributed as dist

import psgpu


class Model(torch.nn.Module):
    def __init__(self, bag: torch.nn.Module) -> None:
        super().__init__()
        self.bag, self.head = bag, torch.nn.Linear(8, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.bag(ids)).squeeze(1)


def train(client: psgpu.Client, rank: int) -> None:
    bag = psgpu.nn.EmbeddingBag(client, mode="sum")
    model = torch.nn.parallel.DistributedDataParallel(Model(bag)) if dist.is_initialized() else Model(bag)
    optimizer, generator = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(rank)
    for step in range(201):
        words = torch.randint(100, (64, 3), generator=generator)
        ids, labels = words * 2**50 + 7, (words % 2).sum(1).ge(2).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bag.step()  # pushes the embeddings' gradients; the server applies its rule
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = int(os.environ.get("RANK", 0))
    with psgpu.serve(width=8, rule="naive", rate=5.0) if rank == 0 else contextlib.nullcontext() as address:
        shared = [address]
        if dist.is_initialized():
            dist.broadcast_object_list(shared)
        with psgpu.Client(shared[0]) as client:
            train(client, rank)
    if dist.is_initialized():
        dist.destroy_process_group()

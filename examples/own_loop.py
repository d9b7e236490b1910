"""A plain PyTorch loop on embeddings of any 64-bit ids. On two ranks: torchrun --nproc-per-node 2 own_loop.py"""

import contextlib
import os

import torch
import torch.distributed as dist

import psgpu


class Model(torch.nn.Module):
    def __init__(self, bag: torch.nn.Module) -> None:
        super().__init__()
        self.bag = bag
        self.head = torch.nn.Linear(8, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.bag(ids)).squeeze(1)


def train(client: psgpu.Client, rank: int) -> None:
    bag = psgpu.nn.EmbeddingBag(client, mode="sum")
    model: torch.nn.Module = Model(bag)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(rank)
    for step in range(201):
        words = torch.randint(100, (64, 3), generator=generator)
        ids = words * 2**50 + 7  # far too large for a torch.nn.EmbeddingBag
        labels = ((words % 2).sum(1) >= 2).float()  # whether most of a sample's words are odd
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bag.step()  # pushes the embeddings' gradients; the server applies its rule
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def address_of_rank_0(own: str | None) -> str:
    addresses = [own]
    if dist.is_initialized():
        dist.broadcast_object_list(addresses)
    return addresses[0]


def main() -> None:
    if "RANK" in os.environ:  # torchrun sets it
        dist.init_process_group("gloo")
    rank = int(os.environ.get("RANK", 0))
    server = psgpu.serve(width=8, rule="torch_adagrad", rate=0.1) if rank == 0 else contextlib.nullcontext()
    with server as address, psgpu.Client(address_of_rank_0(address)) as client:
        train(client, rank)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

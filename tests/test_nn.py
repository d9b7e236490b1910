"""psgpu.nn against torch's own modules. Run as a script, it is one rank of two."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import psgpu
from tests.running import ROOT, in_network

IDS = torch.arange(40) * 2**57 - 2**62  # some are negative: the bit patterns of large keys


@pytest.fixture
def client():
    with psgpu.serve(width=4, rule="naive", rate=0.5, initial_range=0.5) as address, psgpu.Client(address) as client:
        client.address = address
        yield client


def follow_torch(client, kind, **settings):
    ours, theirs = (
        getattr(psgpu.nn, kind)(client, **settings),
        getattr(nn, kind).from_pretrained(torch.tensor(client.pull(IDS)), False, **settings),
    )
    generator, shows = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0), torch.zeros(40)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    reference = nn.parallel.DistributedDataParallel(theirs) if dist.is_initialized() else theirs
    for _ in range(5):
        for _ in range(2):  # gradients accumulate
            rows, offsets = (
                torch.randint(40, (30,), generator=generator),
                [torch.tensor([0, 4, 4, 19])] * (kind != "Embedding"),
            )
            ours(IDS[rows], *offsets).sin().sum().backward()
            reference(rows, *offsets).sin().sum().backward()
            shows += rows.bincount(minlength=40)
            with torch.no_grad():
                ours(IDS[:30], *offsets)
            ours(IDS[:30], *offsets)  # and no backward
        ours.step()
        optimizer.step()
        optimizer.zero_grad()
    if dist.is_initialized():
        dist.all_reduce(shows)
    pulled = torch.tensor(client.pull(IDS, counts=True))
    torch.testing.assert_close(pulled[:, 2:], theirs.weight.detach())
    assert pulled[:, 0].equal(shows)


@pytest.mark.parametrize(
    ("kind", "settings"), [("Embedding", {}), ("EmbeddingBag", {"mode": "sum"}), ("EmbeddingBag", {})], ids=str
)
def test_the_naive_rule_is_torch_with_sgd(client, kind, settings):
    follow_torch(client, kind, **settings)


def torchrun(*words):
    place = ["--master-addr", "127.0.0.1", "--master-port", "29500"]
    done = subprocess.run(
        in_network(
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            "2",
            *place,
            *words,
        ),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_are_torchs_distributed_data_parallel(client):
    torchrun(__file__, client.address)


def test_the_example_learns_on_two_ranks():
    losses = [float(line.split()[-1]) for line in torchrun(ROOT / "examples/own_loop.py").splitlines()]
    assert losses[-1] < losses[0] / 3


def test_prefetched_rows_padding_and_a_bad_gradient(client):
    module, ids = psgpu.nn.Embedding(client, padding_idx=0), torch.tensor([0, 9])
    module.prefetch(ids)
    old = module(torch.tensor([9, 0]))
    module._ahead[0][1].result()
    old.sum().backward()
    module.step()
    assert module(ids).equal(old.flip(0)) and module(ids)[1].allclose(old[0] - 0.5) and not old[1].any()
    (module(ids) * torch.nan).sum().backward()
    with pytest.raises(psgpu.InputError, match="NaN"):
        module.step()
    assert client.pull(ids, counts=True)[:, 0].tolist() == [0, 1]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with psgpu.Client(sys.argv[1]) as own:
        follow_torch(own, "EmbeddingBag", mode="sum")
    dist.destroy_process_group()

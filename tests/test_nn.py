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
    """Train our module and torch's module of that name side by side, and compare their weights."""
    ours = getattr(psgpu.nn, kind)(client, **settings)
    theirs = getattr(nn, kind).from_pretrained(torch.tensor(client.pull(IDS)), freeze=False, **settings)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    reference = nn.parallel.DistributedDataParallel(theirs) if dist.is_initialized() else theirs
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    bags = {"offsets": torch.tensor([0, 4, 4, 19])} if kind == "EmbeddingBag" else {}
    shows = torch.zeros(len(IDS))
    for _ in range(5):
        for _ in range(2):  # gradients accumulate
            rows = torch.randint(len(IDS), (30,), generator=generator)
            ours(IDS[rows], **bags).sin().sum().backward()
            reference(rows, **bags).sin().sum().backward()
            shows += rows.bincount(minlength=len(IDS))
            # A forward without a backward must leave no trace.
            with torch.no_grad():
                ours(IDS[:30], **bags)
            ours(IDS[:30], **bags)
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
    """Run a script on two ranks, and return what it prints."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    master = ["--master-addr", "127.0.0.1", "--master-port", "29500"]
    command = in_network("env", "GLOO_SOCKET_IFNAME=lo", *launcher, *master, *words)
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_are_torchs_distributed_data_parallel(client):
    torchrun(__file__, client.address)


def test_the_example_learns_on_two_ranks():
    losses = [float(line.split()[-1]) for line in torchrun(ROOT / "examples/own_loop.py").splitlines()]
    assert losses[-1] < losses[0] / 3


def test_prefetched_rows_padding_and_a_bad_gradient(client):
    module = psgpu.nn.Embedding(client, padding_idx=0)
    ids = torch.tensor([0, 9])
    module.prefetch(ids)
    before = module(ids.flip(0))  # other ids, which leave the prefetched rows alone
    module._prefetcher._prefetches[0].rows.result()  # they must arrive before the step
    before.sum().backward()
    module.step()
    assert not before[1].any()
    assert module(ids).equal(before.flip(0))  # prefetched, so without the step
    assert module(ids)[1].allclose(before[0] - 0.5)  # pulled afresh

    (module(ids) * torch.nan).sum().backward()
    with pytest.raises(psgpu.InputError, match="NaN"):
        module.step()
    assert client.pull(ids, counts=True)[:, 0].tolist() == [0, 1]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with psgpu.Client(sys.argv[1]) as own:
        follow_torch(own, "EmbeddingBag", mode="sum")
    dist.destroy_process_group()

"""A table of psgpu's and a sparse embedding of torch's that take the same steps."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

import psgpu
from psgpu.config.paddle.descriptor import plain_descriptor
from tests.client.restarting import Restartable

IDS = torch.arange(200) * 2**55 - 2**62  # some are negative: the bit patterns of large keys
WIDTH = 4
RATE = 0.05
OPTIMIZERS = {"torch_adagrad": torch.optim.Adagrad, "torch_sparse_adam": torch.optim.SparseAdam}


def vectors(rule, rate=RATE, width=WIDTH, initial_range=0.5):
    """The descriptor that `psgpu.serve(width=...)` makes."""
    return plain_descriptor(width, rule, rate, vector=True, spread=initial_range)


@contextlib.contextmanager
def client_of(descriptor):
    """Its server runs in this process, which saves the start of another."""
    with Restartable(descriptor) as server, psgpu.Client(server.address) as client:
        yield client


class BesideTorch:
    """The table must be new. `settings` are those of torch's optimizer."""

    def __init__(self, client, rule, table=0, process_group=None, **settings):
        self.ours = psgpu.nn.Embedding(client, table, process_group=process_group)
        initial = torch.tensor(client.pull(IDS, table))
        self.theirs = nn.Embedding.from_pretrained(initial, freeze=False, sparse=True)
        self.optimizer = OPTIMIZERS[rule](self.theirs.parameters(), **{"lr": RATE} | settings)
        self._forward = self.theirs
        if process_group:
            self._forward = nn.parallel.DistributedDataParallel(self.theirs, process_group=process_group)
        self._generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)

    def losses(self, count):
        """Ours and theirs, on that many ids. The first ids come often and repeat, and the last miss most steps."""
        rows = (len(IDS) * torch.rand(count, generator=self._generator) ** 3).long()
        # They do not depend on the weights, so that both sides get the same gradients however long they go on.
        slopes = torch.randn(count, self.theirs.embedding_dim, generator=self._generator)
        return (self.ours(IDS[rows]) * slopes).mean(), (self._forward(rows) * slopes).mean()

    def train(self, steps):
        """Every other step has a single id, and so reaches one shard alone."""
        for step in range(steps):
            for loss in self.losses(1 if step % 2 else 24):
                loss.backward()
            self.ours.step()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def difference(self):
        """The largest between two weights."""
        pulled = torch.tensor(self.ours.client.pull(IDS, self.ours.table))
        return float((pulled - self.theirs.weight.detach()).abs().max())

    def assert_same(self):
        assert self.difference() < 5e-6  # weights reach about 2, where a float32 has steps of 2.4e-7

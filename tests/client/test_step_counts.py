"""torch_sparse_adam's count of steps on several shards, against torch. Run as a script, it is one rank of two."""

import contextlib
import sys

import grpc
import numpy as np
import pytest
import torch
import torch.distributed as dist

import psgpu
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.server.directory.reshard import reshard
from tests.beside_torch import IDS, OPTIMIZERS, WIDTH, BesideTorch, client_of, vectors
from tests.client.restarting import Restartable
from tests.test_nn import torchrun

ADAM = "torch_sparse_adam"


@contextlib.contextmanager
def service(shards, rule=ADAM, directory=None, **options):
    """Give the servers and a client. With a `directory`, each has its data directory there."""
    with contextlib.ExitStack() as stack:
        servers = []
        for shard in range(shards):
            durable = {"data_dir": str(directory / str(shard))} if directory else {}
            server = Restartable(vectors(rule), shard=f"{shard}/{shards}", **durable, **options)
            servers.append(stack.enter_context(server))
        yield servers, stack.enter_context(psgpu.Client([server.address for server in servers]))


def tables_of(servers):
    return psgpu.Tables([server.address for server in servers])


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_shards_that_steps_pass_by_follow_torch(rule):
    with service(3, rule) as (_, client):
        both = BesideTorch(client, rule)
        both.train(60)
        both.assert_same()
        assert client.steps() == (60 if rule == ADAM else 0)


def test_a_push_of_several_messages_is_one_step():
    keys = np.arange(2 * wire.keys_per_message(WIDTH))
    with client_of(vectors(ADAM, rate=1, initial_range=0)) as client:
        client.push(keys, np.ones((len(keys), WIDTH)))
        assert client.steps() == 1
        np.testing.assert_allclose(client.pull(keys), -1, rtol=1e-6)  # Adam's first step is as long as its rate


def test_a_repeated_message_and_a_refused_one_are_no_steps():
    with service(1) as ((server,), client), grpc.insecure_channel(server.address) as channel:
        request = pb.PushRequest(keys=bytes(8), grads=np.ones(WIDTH, np.float32).tobytes(), sender="a", sequence=1)
        push = channel.unary_unary("/psgpu.v1.ParameterServer/Push")
        for _ in range(2):
            push(request.SerializeToString(), timeout=60)
        with pytest.raises(psgpu.InputError, match="overflow"):
            client.push([1], np.full((1, WIDTH), 1e30))
        assert client.steps() == 1


@pytest.mark.parametrize("options", [{}, {"cache_memory": "64K"}], ids=["in memory", "on disk"])
def test_the_count_outlasts_restarts_and_a_reshard(tmp_path, options):
    with service(2, directory=tmp_path / "old", **options) as (servers, client):
        both = BesideTorch(client, ADAM)
        both.train(10)
        for server in servers:
            server.restart()
        both.train(10)
    reshard([f"{tmp_path}/old/{shard}" for shard in range(2)], [f"{tmp_path}/new/{shard}" for shard in range(3)])
    with service(3, directory=tmp_path / "new", **options) as (_, client):
        both.ours = psgpu.nn.Embedding(client)
        both.train(10)
        both.assert_same()


def test_a_load_takes_the_count_back_to_the_saves_on_any_number_of_shards(tmp_path):
    with service(2) as (servers, client):
        both = BesideTorch(client, ADAM)
        both.train(10)
        with tables_of(servers) as tables:
            saved = tables.save(tmp_path)
        for _ in range(5):  # steps that torch does not take
            client.push(IDS, np.ones((len(IDS), WIDTH)))
        with tables_of(servers) as tables:
            tables.load(saved)
        assert client.steps() == 10
    with service(3, load=saved) as (_, client):
        both.ours = psgpu.nn.Embedding(client)
        both.train(10)
        both.assert_same()


class OwnClient(psgpu.Client):
    """It was written before pushes had a `step`, and has a use of its own for the name `steps`."""

    steps = 0

    def push(self, keys, grads, show=None, click=None, slot=None, table=0):
        self.steps += 1
        super().push(keys, grads, show, click, slot, table)


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_a_subclass_need_not_know_of_steps(rule):
    with service(2, rule) as (servers, _), OwnClient([server.address for server in servers]) as client:
        both = BesideTorch(client, rule)
        both.train(5)
        both.assert_same()
        assert client.steps == 5


@pytest.mark.slow
def test_two_ranks_on_two_shards_take_each_step_and_skip_each_overflow_together(tmp_path):
    with (
        Restartable(vectors(ADAM), shard="0/2", listen=f"unix:{tmp_path}/0") as first,
        Restartable(vectors(ADAM), shard="1/2", listen=f"unix:{tmp_path}/1") as second,
        Restartable(vectors("torch_adagrad"), listen=f"unix:{tmp_path}/2") as uncounted,
    ):
        torchrun(__file__, f"{first.address},{second.address}", uncounted.address)


def run_rank(client):
    both = BesideTorch(client, ADAM, process_group=dist.new_group([0, 1]))
    both.train(30)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(both.ours(IDS[:1]).sum() * (torch.inf if dist.get_rank() == 1 else 1)).backward()
    both.ours.step(scale=scaler)
    scaler.update()
    assert scaler.get_scale() == 512
    both.train(10)
    both.assert_same()
    assert client.steps() == 40


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with psgpu.Client(sys.argv[1]) as own:
        run_rank(own)
    with OwnClient(sys.argv[2]) as own:
        pair = BesideTorch(own, "torch_adagrad", process_group=dist.new_group([0, 1]))
        pair.train(5)
        pair.assert_same()
    dist.destroy_process_group()

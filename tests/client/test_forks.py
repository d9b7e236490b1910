"""Clients and modules in forked children, and their pickles and copies.

Run as a script, it forks. The tests' own process must not, as it has servers and threads.
"""

import copy
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import psgpu
from psgpu import Client, LeaseError, ServiceError, Tables
from tests.client.restarting import Restartable

KEYS = np.arange(20)
ZEROS = np.zeros((20, 4))


def in_child(function):
    """Return the child's id. It leaves as a script does, with all of Python's cleaning up."""
    child = os.fork()
    if child == 0:
        signal.alarm(100)
        function()
        sys.exit(0)
    return child


def wait_for(*children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def shows(client):
    return set(client.pull(KEYS, counts=True)[:, 0].tolist())


def push_from_a_family(addresses):
    client = Client(addresses)
    assert os.environ["GRPC_ENABLE_FORK_SUPPORT"] == "0"

    def push():
        for _ in range(20):
            client.push(KEYS, ZEROS)

    def push_with_own_child():
        push()
        wait_for(in_child(push))
        client.close()

    def push_through_a_new_client():
        with Client(addresses, timeout=1e9) as own:  # more than poll() takes
            own.push(KEYS, ZEROS, show=20)

    push()
    meanwhile = threading.Thread(target=push)
    meanwhile.start()
    children = [in_child(function) for function in (push, push_with_own_child, push_through_a_new_client, client.close)]
    meanwhile.join()
    wait_for(*children)
    push()
    assert shows(client) == {7 * 20}


def connect_in_the_child_of_another_user_of_grpc(addresses):
    import grpc  # at the top, it would be loaded before psgpu's client

    def push():
        with Client(addresses) as client:
            client.push(KEYS, ZEROS)
            assert shows(client) == {1}
        os._exit(0)  # or it would close the parent's own channel, at which gRPC may abort

    with grpc.insecure_channel(addresses.partition(",")[0]) as channel:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
        wait_for(in_child(push))


def hold_tables_across_a_fork(addresses):
    tables = Tables(addresses)

    def use():
        with pytest.raises(ServiceError, match="forked.*Make a new one in the child"):
            tables.age()
        tables.close()

    wait_for(in_child(use))
    with pytest.raises(LeaseError):
        Client(addresses).push(KEYS, ZEROS)
    tables.age()
    tables.close()


def load_in_forked_workers(_):
    import torch

    with psgpu.serve(width=4) as address, Client(address) as client:
        embedding = psgpu.nn.Embedding(client)
        ids = torch.arange(20)
        embedding.prefetch(ids)

        def look_up(batch):
            embedding.prefetch(ids)
            return embedding(ids)[batch].detach()

        forking = multiprocessing.get_context("fork")
        loader = torch.utils.data.DataLoader(
            range(20), 5, collate_fn=look_up, num_workers=2, multiprocessing_context=forking, timeout=100
        )
        assert torch.equal(torch.cat(list(loader)), embedding(ids))
        wait_for(in_child(lambda: None))  # it leaves this block too, and must not take the server with it
        with Client(address) as later:
            assert later.width() == 4


@pytest.mark.parametrize(
    "script",
    [
        push_from_a_family,
        connect_in_the_child_of_another_user_of_grpc,
        hold_tables_across_a_fork,
        load_in_forked_workers,
    ],
)
def test_a_forked_child_neither_hangs_nor_harms_its_parent(script):
    with Restartable(shard="0/2") as first, Restartable(shard="1/2") as second:
        arguments = [sys.executable, __file__, script.__name__, f"{first.address},{second.address}"]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


# Not a function of this file, whose imports load numba.
FORK_DURING_THE_FIRST_PUSH = """
import os, signal, sys, threading, time
import psgpu

client = psgpu.Client(sys.argv[1])
push = (range(20), [[0] * 4] * 20)
thread = threading.Thread(target=client.push, args=push)
thread.start()
while "numba" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(100)
    client.push(*push)
else:
    thread.join()
    assert os.wait()[1] == 0
"""


def test_a_child_can_push_that_was_forked_while_a_thread_loaded_the_kernels():
    with Restartable(shard="0/2") as first, Restartable(shard="1/2") as second:
        addresses = f"{first.address},{second.address}"
        subprocess.run([sys.executable, "-c", FORK_DURING_THE_FIRST_PUSH, addresses], check=True, timeout=300)
        with Client(addresses) as client:
            assert shows(client) == {2}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda client: pickle.loads(pickle.dumps(client))])
def test_a_copy_of_a_client_pushes_for_itself(duplicate):
    with Restartable() as server, Client(server.address) as client:
        client.push(KEYS, ZEROS)
        with duplicate(client) as other:
            other.push(KEYS, ZEROS)
        client.push(KEYS, ZEROS)
        assert shows(client) == {3}


def test_a_pickle_holds_no_token_from_a_file_and_loads_without_a_server(tmp_path):
    (tmp_path / "token").write_text("the-secret")
    with Restartable(write_token_file=tmp_path / "token") as server:
        with Client(server.address, token_file=tmp_path / "token") as client:
            pickled = pickle.dumps(client)
        assert b"the-secret" not in pickled
        server.stop()
        with pickle.loads(pickled) as loaded:
            server.restart()
            assert shows(loaded) == {0}


def test_copies_of_a_model_train_its_table_without_its_gathered_gradients():
    import torch

    with Restartable() as server, Client(server.address) as client:
        model = torch.nn.Sequential(psgpu.nn.EmbeddingBag(client, mode="sum"), torch.nn.Linear(4, 1))
        ids = torch.arange(20).view(4, 5)
        model[0].prefetch(ids + 100)
        model(ids).sum().backward()
        saved = io.BytesIO()
        torch.save(model, saved)
        saved.seek(0)
        for other in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
            assert torch.equal(other(ids), model(ids))
            other(ids).sum().backward()
            other[0].step()
        assert shows(client) == {2}
        model[0].step()
        assert shows(client) == {3}


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])

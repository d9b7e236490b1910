"""What a server with a data directory keeps over kills, restarts and a reshard."""

import contextlib
import random
import resource
import threading
import time

import grpc
import numpy as np
import pytest

import psgpu
from psgpu import Client, ServiceError, Tables
from psgpu.protos import service_pb2 as pb
from tests.making import table_text
from tests.running import address_of, free_ports, refusal, run, saved_history, saved_lines, serving, started


def test_no_push_is_lost_or_doubled_over_twenty_kills(fleet_desc, tmp_path):
    options = {"fleet_desc": fleet_desc, "data_dir": tmp_path, "listen": f"127.0.0.1:{free_ports(1)[0]}"}
    acknowledged = np.zeros((8, 5000))  # pushes by thread and key
    errors = []
    done = threading.Event()
    directory_sizes = []

    def push(number, client):
        rng = np.random.default_rng(number)
        try:
            while not done.is_set():
                keys = rng.choice(5000, 2000, replace=False)
                client.push(keys, np.full((2000, 9), 0.01))
                acknowledged[number, keys] += 1
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(started("serve", **options))
        address = address_of(server)
        clients = [stack.enter_context(Client(address, timeout=120)) for _ in range(7)]
        clients.append(clients[0])  # two threads share one
        threads = [threading.Thread(target=push, args=(number, client)) for number, client in enumerate(clients)]
        stack.callback(done.set)
        for thread in threads:
            thread.start()
        for kill in range(20):
            before = acknowledged.sum()
            while acknowledged.sum() == before and not errors:
                time.sleep(0.01)
            time.sleep(random.Random(kill).uniform(0, 0.4))
            server.kill()
            server.wait()
            directory_sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*")))
            server = stack.enter_context(started("serve", **options))
            assert address_of(server) == address
        done.set()
        for thread in threads:
            thread.join()
        assert not errors
        shows = clients[0].pull(np.arange(5000), counts=True)[:, 0]
        assert (shows == acknowledged.sum(axis=0)).all()
    logged_bytes = 80 * acknowledged.sum()  # a key, its row and its history
    assert max(directory_sizes) < 50e6 < logged_bytes
    assert not (tmp_path / "segment-000001").exists()


def test_a_repeated_push_is_applied_once_across_a_restart_and_a_reshard(fleet_desc, tmp_path):
    request = pb.PushRequest(keys=np.uint64([3]).tobytes(), grads=bytes(36), sender="me", sequence=1)

    def shows_after_push(directory):
        with psgpu.serve(fleet_desc, data_dir=directory, fsync="always") as address, Client(address) as client:
            with grpc.insecure_channel(address) as channel:
                channel.unary_unary("/psgpu.v1.ParameterServer/Push")(request.SerializeToString(), timeout=30)
            return client.pull([3], counts=True)[0, 0]

    assert shows_after_push(tmp_path / "old") == 1
    assert shows_after_push(tmp_path / "old") == 1
    run("table", "reshard", tmp_path / "old", output=tmp_path / "new")
    assert shows_after_push(tmp_path / "new") == 1


@pytest.mark.slow
def test_whole_table_operations_survive_and_the_directory_is_guarded(tmp_path):
    (tmp_path / "fleet").write_text(table_text(threshold=1))
    (tmp_path / "other").write_text(table_text(dim=4))
    options = {"fleet_desc": tmp_path / "fleet", "data_dir": tmp_path / "data"}
    rng = np.random.default_rng(0)
    with serving(**options, seed=5) as address, Client(address) as client:
        for _ in range(3):
            client.push(rng.integers(0, 900, 500), rng.normal(size=(500, 9)), show=7)
            with Tables(address) as tables:
                assert tables.shrink()[0] > 0
                assert tables.publish_delta(tmp_path / "published")
                tables.age()
                before = tables.save(tmp_path / "saved")
        assert "in use by a running server" in refusal("serve", **options)
    assert "not empty" in refusal("serve", **options | {"data_dir": tmp_path})
    assert "holds shard 0/1, not 1/2" in refusal("serve", **options, shard="1/2")
    assert "embedx_dim is 4, not 8" in refusal("serve", **options | {"fleet_desc": tmp_path / "other"})
    new = [tmp_path / f"new-{i}" for i in range(3)]
    run("table", "reshard", tmp_path / "data", output=new)
    assert "give every shard once" in refusal("table", "reshard", *new[:2], output=tmp_path / "x")
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started("serve", data_dir=path, shard=f"{i}/3")) for i, path in enumerate(new)]
        with Tables([*map(address_of, servers)]) as tables:
            after = tables.save(tmp_path / "saved")
    assert saved_lines(after) == saved_lines(before)
    assert saved_history(after) == saved_history(before)


def test_a_push_that_cannot_be_logged_changes_nothing(fleet_desc, tmp_path):
    with started("serve", fleet_desc=fleet_desc, data_dir=tmp_path) as server, Client(address_of(server)) as client:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(ServiceError, match="segment-000001: cannot write"):
            client.push(np.arange(1000), np.ones((1000, 9)))
        client.push([1], np.ones((1, 9)))
    with psgpu.serve(data_dir=tmp_path) as address, Client(address) as client:
        assert client.pull([1, 2], counts=True)[:, 0].tolist() == [1, 0]

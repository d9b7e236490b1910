import contextlib
import os
import random
import resource
import threading
import time

import grpc
import numpy as np
import pytest

import psgpu
from psgpu import Client, InputError, ServiceError, Tables
from psgpu.checkpoint.records import OperationEntry
from psgpu.checkpoint.write_log import Log, read_log
from psgpu.protos import service_pb2 as pb
from psgpu.system.storage import locate
from tests.making import table_text
from tests.running import address_of, free_ports, refusal, run, saved_history, saved_lines, serving, started


def test_no_push_is_lost_or_doubled_over_twenty_kills(fleet_desc, tmp_path):
    options = {"fleet_desc": fleet_desc, "data_dir": tmp_path, "listen": f"127.0.0.1:{free_ports(1)[0]}"}
    acknowledged, errors, done, sizes = np.zeros((8, 5000)), [], threading.Event(), []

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
        clients = [stack.enter_context(Client(address, timeout=120)) for address in [address_of(server)] * 7]
        threads = [threading.Thread(target=push, args=pair) for pair in enumerate([*clients, clients[0]])]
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
            sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*")))
            address_of(server := stack.enter_context(started("serve", **options)))
        done.set()
        for thread in threads:
            thread.join()
        assert not errors and (clients[0].pull(np.arange(5000), counts=True)[:, 0] == acknowledged.sum(0)).all()
    assert not (tmp_path / "000001").exists() and max(sizes) < 50e6 < 80 * acknowledged.sum()


def test_a_repeated_push_is_applied_once_across_a_restart_and_a_reshard(fleet_desc, tmp_path):
    request = pb.PushRequest(
        keys=np.uint64([3]).tobytes(), grads=bytes(36), sender="me", sequence=1
    ).SerializeToString()
    for directory in ("a", "a", "b"):
        if directory == "b":
            run("table", "reshard", tmp_path / "a", output=tmp_path / "b")
        with (
            psgpu.serve(fleet_desc, data_dir=tmp_path / directory, fsync="always") as address,
            Client(address) as client,
        ):
            with grpc.insecure_channel(address) as channel:
                channel.unary_unary("/psgpu.v1.ParameterServer/Push")(request, timeout=30)
            assert client.pull([3], counts=True)[0, 0] == 1


@pytest.mark.slow
def test_whole_table_operations_survive_and_the_directory_is_guarded(tmp_path):
    (tmp_path / "fleet").write_text(table_text(threshold=1))
    (tmp_path / "other").write_text(table_text(dim=4))
    options, rng = {"fleet_desc": tmp_path / "fleet", "data_dir": tmp_path / "data"}, np.random.default_rng(0)
    with serving(**options, seed=5) as address, Client(address) as client:
        for _ in range(3):
            client.push(rng.integers(0, 900, 500), rng.normal(size=(500, 9)), show=7)
            with Tables(address) as tables:
                assert tables.shrink()[0] and tables.publish_delta(tmp_path / "published")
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
    assert saved_lines(after) == saved_lines(before) and saved_history(after) == saved_history(before)


def test_a_push_that_cannot_be_logged_changes_nothing(fleet_desc, tmp_path):
    with started("serve", fleet_desc=fleet_desc, data_dir=tmp_path) as server, Client(address_of(server)) as client:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(ServiceError, match="log-000001: cannot write"):
            client.push(np.arange(1000), np.ones((1000, 9)))
        client.push([1], np.ones((1, 9)))
    with psgpu.serve(data_dir=tmp_path) as address, Client(address) as client:
        assert client.pull([1, 2], counts=True)[:, 0].tolist() == [1, 0]


def test_a_torn_end_is_cut_off_and_other_damage_is_refused(tmp_path):
    path = locate(tmp_path / "log")
    with contextlib.closing(Log(path)) as log:
        ends = [log.append(OperationEntry(fleet_desc=str(n)), os.urandom(9), sync=False) or log.size for n in range(3)]
    whole = path.read()
    for size in range(ends[0], len(whole)):
        (tmp_path / "log").write_bytes(whole[:size])
        assert len(list(read_log(path, last=True))) == sum(end <= size for end in ends) and len(path.read()) in ends
        (tmp_path / "log").write_bytes(whole[:size] + bytes([whole[size] ^ 4]) + whole[size + 1 :])
        with pytest.raises(InputError, match="damaged at byte"):
            list(read_log(path, last=True))

"""Servers, `Tables` and psgpu-table, when another process has the directory that they are to write."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psgpu import Client, InputError, JobError, Tables
from psgpu.checkpoint.copies import atomic_output, shrink_checkpoint
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.directory.reshard import reshard
from psgpu.server.server import Server
from psgpu.system.locks.directory_lock import LOCK_NAME, lock_directory
from psgpu.system.storage import locate

VECTORS = plain_descriptor(4, "naive", rate=1, vector=True, spread=0)


@contextlib.contextmanager
def address_of_server(keys=0, descriptor=VECTORS, **options):
    server = Server(ServerConfig(**options), descriptor)
    try:
        with Client(server.address) as client:
            client.push(np.arange(keys), np.ones((keys, 4)))
        yield server.address
    finally:
        server.stop()


@pytest.mark.parametrize("method", ["publish_base", "publish_delta", "save"])
def test_two_sets_of_tables_take_turns_at_one_directory(tmp_path, method):
    def write(address):
        with Tables(address) as tables:
            return [getattr(tables, method)(tmp_path) for _ in range(4)]

    with address_of_server(5000) as first, address_of_server(9000) as second, ThreadPoolExecutor(2) as pool:
        firsts, seconds = pool.map(write, [first, second])
    assert len({*firsts, *seconds}) == 8
    for path in tmp_path.iterdir():
        open_checkpoint(path).verify()


def test_tables_wait_for_a_directory_only_until_their_timeout(tmp_path):
    with address_of_server() as address, Tables(address, timeout=2) as tables:
        with lock_directory(locate(tmp_path), "a job"), pytest.raises(JobError, match="in use by a job .process"):
            tables.publish_base(tmp_path)
        assert tables.publish_base(tmp_path) == f"{tmp_path}/000001"


def test_a_running_servers_directory_is_refused_to_a_server_and_to_a_reshard(tmp_path):
    holder = f"in use by a running server .process {os.getpid()} on "
    with address_of_server(10, data_dir=tmp_path / "data"):
        with pytest.raises(InputError, match=holder):
            Server(ServerConfig(data_dir=tmp_path / "data"))
        with pytest.raises(InputError, match=holder):
            reshard([str(tmp_path / "data")], [str(tmp_path / "new")])
    assert reshard([str(tmp_path / "data")], [str(tmp_path / "new")]) == 10
    assert not list(tmp_path.rglob(LOCK_NAME))


def test_a_server_whose_lock_was_taken_leaves_the_catalog_alone(tmp_path, caplog):
    with address_of_server(10, data_dir=tmp_path):
        catalog = (tmp_path / "catalog.json").read_bytes()
        (tmp_path / LOCK_NAME).write_text("another machine's, after the file server has given up on this one")
    assert "has lost its lock" in caplog.text
    assert (tmp_path / "catalog.json").read_bytes() == catalog
    assert (tmp_path / LOCK_NAME).exists()


@pytest.mark.parametrize(
    ("mistake", "message"), [({"load": "absent"}, "no such directory"), ({"shard": "1/2"}, "holds shard 0/1")], ids=str
)
def test_a_start_that_fails_frees_the_directory(tmp_path, mistake, message):
    if "shard" in mistake:
        with address_of_server(data_dir=tmp_path):
            pass
    with pytest.raises(InputError, match=message) as kept_alive:
        Server(ServerConfig(data_dir=tmp_path, **mistake), VECTORS)
    with address_of_server(10, data_dir=tmp_path):
        assert kept_alive


def test_an_output_that_is_being_written_is_refused_to_other_commands(tmp_path):
    with address_of_server(10) as address, Tables(address) as tables:
        stored = open_checkpoint(tables.save(tmp_path / "saved"))
    output = locate(tmp_path / "output")
    with atomic_output(output) as staging:
        staging.replace(b"the first")
        with pytest.raises(InputError, match="output is in use by a running command"), atomic_output(output):
            pass
        with pytest.raises(InputError, match="output is in use by a running command"):
            shrink_checkpoint(stored, stored.descriptor(), output)
    assert output.read() == b"the first"
    assert sorted(os.listdir(tmp_path)) == ["output", "saved"]


def test_a_start_that_fails_at_its_port_frees_the_directory(tmp_path):
    descriptor = plain_descriptor(4, "naive", rate=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for option in ("listen", "metrics_listen"):
            with pytest.raises(InputError, match="in use") as refusal:  # it keeps the failed server alive
                Server(ServerConfig(data_dir=tmp_path, **{option: address}), descriptor)
            Server(ServerConfig(data_dir=tmp_path), descriptor).stop()
            assert address in str(refusal.value)

"""A data directory that is damaged, or whose disk is full."""

import contextlib
import json
import os
import shutil
import subprocess
import tarfile
import urllib.request
from functools import partial

import numpy as np
import pytest

import psgpu
from psgpu import Client, InputError, JobError, ServiceError, Tables
from psgpu.checkpoint.files.checked_json import write_json
from psgpu.checkpoint.manifest import complete_numbers
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.protos import service_pb2 as pb
from psgpu.server.directory.data_directory import DataDirectory
from psgpu.server.server import Server
from psgpu.system.storage import locate
from tests.making import write_log
from tests.running import (
    ROOT,
    address_of,
    assert_same_model,
    command,
    in_background,
    isolated,
    refusal,
    run,
    saved_lines,
    started,
    train_here,
    wait_until,
)
from tools.bench.probe import nameless_bytes

pytestmark = pytest.mark.xdist_group("disk troubles")

VECTORS = plain_descriptor(32, "naive", rate=1, vector=True, spread=0)  # a weight is minus the sum of its gradients
KEYS = np.arange(40_000)


@contextlib.contextmanager
def server_of(directory, descriptor=VECTORS, **options):
    server = Server(ServerConfig(data_dir=directory, **options), descriptor)
    try:
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def client_of(directory, **options):
    with server_of(directory, **options) as server, Client(server.address) as client:
        yield client


def push_all(client, keys=KEYS):
    for some in np.array_split(keys, 10):
        client.push(some, -np.ones((len(some), 32)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    with client_of(directory) as client:
        push_all(client)
    assert len(list(directory.glob("segment-*"))) == 3
    return directory


def flip(path, place):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 16]))


def zero_end(path):
    size = path.stat().st_size
    os.truncate(path, size - 8192)
    os.truncate(path, size)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "zeroed": zero_end,
    "another's": lambda path: shutil.copy(path.with_name("segment-000002"), path),
}


@pytest.mark.parametrize("name", ["segment-000001", "segment-000003"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_missing_or_damaged_segment_is_named_and_nothing_is_changed(original, tmp_path, name, damage):
    directory = shutil.copytree(original, tmp_path / "data")
    DAMAGES[damage](directory / name)
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(InputError, match=f"{directory / name}(: damaged| is missing)"), client_of(directory):
        pass
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped"])
def test_a_missing_or_damaged_catalog_is_named(original, tmp_path, damage):
    directory = shutil.copytree(original, tmp_path / "data")
    DAMAGES[damage](directory / "catalog.json")
    with pytest.raises(InputError, match=f"{directory}/catalog.json"):
        DataDirectory(str(directory))


@pytest.mark.parametrize("first", ["../../elsewhere", -1, 10**400], ids=["a path", "negative", "huge"])
def test_a_catalog_with_a_right_checksum_cannot_name_other_files(original, tmp_path, first):
    directory = shutil.copytree(original, tmp_path / "data")
    content = json.loads((directory / "catalog.json").read_text())
    fields = {name: content[name] for name in ("shard", "fleet_desc", "sizes")} | {"first": first}
    write_json(locate(directory / "catalog.json"), content["format"], content["version"], fields)
    with pytest.raises(InputError, match=f"^{directory}/"), server_of(directory):
        pass


def test_the_mark_of_an_upgrade_cannot_remove_files_outside_the_directory(original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "data")
    (tmp_path / "000001").mkdir()
    (tmp_path / "000001/manifest.json").touch()
    (directory / "000002").symlink_to(tmp_path / "000001")
    (directory / ".filling").write_bytes(f"../000001 {tmp_path}/000001 000002 ".encode() + b"\xff")
    with server_of(directory):
        assert (tmp_path / "000001/manifest.json").exists()


def test_a_killed_servers_newest_segment_is_missed_and_its_torn_end_passed_over(tmp_path, caplog):
    with client_of(tmp_path / "running") as client:
        for _ in range(3):
            client.push(KEYS[:1000], -np.ones((1000, 32)))
        directory = shutil.copytree(tmp_path / "running", tmp_path / "killed")  # its catalog knows of no push
    newest = (directory / "segment-000001").rename(tmp_path / "newest")
    with pytest.raises(InputError, match="segment-000001 is missing"), server_of(directory):
        pass
    zero_end(newest.rename(directory / "segment-000001"))
    with client_of(directory) as client:
        assert (client.pull(KEYS[:1000]) == 2).all()
    assert "passing over an unfinished write" in caplog.text


def test_frequent_publications_do_not_keep_stale_rows_on_the_disk(tmp_path):
    with server_of(tmp_path / "data", fsync="never") as server, Client(server.address) as client:
        for _ in range(6):
            push_all(client)
            with Tables(server.address) as tables:
                tables.publish_delta(tmp_path / "published")
        size = server._shard.state.tier.segments.size
    assert size < 2.5 * len(KEYS) * (32 + 4 * 32)


def test_an_outdated_catalog_is_refused(original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "data")
    with client_of(directory) as client:
        push_all(client, KEYS + len(KEYS))
    shutil.copy(original / "catalog.json", directory)
    with pytest.raises(InputError, match="catalog.json: damaged or outdated: it does not list segment-"):
        DataDirectory(str(directory))


@pytest.mark.parametrize(("fsync", "keys"), [("second", KEYS[:10]), ("never", KEYS[:16_000])], ids=["second", "full"])
@pytest.mark.parametrize("is_restart", [False, True])
def test_a_segment_is_synced_in_the_background_after_a_second_or_when_it_is_full(tmp_path, fsync, keys, is_restart):
    if is_restart:
        with server_of(tmp_path):
            pass
    with server_of(tmp_path, fsync=fsync) as server, Client(server.address) as client:
        client.push(keys, np.ones((len(keys), 32)))
        _, log = server._shard.state.tier.segments._newest
        wait_until(lambda: log.synced == (tmp_path / "segment-000001").stat().st_size)


def test_a_restart_gives_the_index_its_size_back(tmp_path):
    """Compaction has joined the writes, so replaying them would grow the index in other steps."""
    options = {"data_dir": tmp_path / "data", "cache_memory": "0"}
    (tmp_path / "fleet").write_text(VECTORS.text)
    with psgpu.serve(tmp_path / "fleet", **options) as address, Client(address) as client, Shards(address, 9) as shards:
        client.push(KEYS[:1000], np.zeros((1000, 32)))
        push_all(client)
        for _ in range(3):
            client.push(KEYS, np.zeros((len(KEYS), 32)))
        wait_until(lambda: not (tmp_path / "data/segment-000003").exists())
        size = shards.sizes()[0]["bytes"]
    with psgpu.serve(**options) as address, Client(address) as client, Shards(address, 9) as shards:
        assert shards.sizes()[0]["bytes"] == pytest.approx(size, rel=0.03)
        client.push([len(KEYS)], np.zeros((1, 32)))
        assert shards.sizes()[0]["bytes"] == pytest.approx(size, rel=0.03)
        assert (client.pull(KEYS) == 1).all()


def test_each_shard_that_loads_a_checkpoint_has_an_index_just_large_enough(tmp_path):
    with psgpu.serve(width=32) as address, Client(address) as client:
        push_all(client, np.arange(400_000))
        with Tables(address) as tables:
            saved = tables.save(tmp_path / "saved")
    for shard in range(4):
        options = {"load": saved, "shard": f"{shard}/4", "cache_memory": "0"}
        with server_of(tmp_path / str(shard), descriptor=None, **options) as server:
            store = server._shard.state.tables[0].store
            assert len(store) < store.useful_room < 1.03 * len(store)


def test_the_room_that_is_kept_back_falls_with_the_table(tmp_path, fleet_desc):
    options = {"fleet_desc": fleet_desc, "data_dir": tmp_path / "data", "cache_memory": "100K"}
    with started("serve", **options) as server, Client(address := address_of(server)) as client:
        for start in range(0, 10**6, len(KEYS)):
            client.push(start + KEYS, np.ones((len(KEYS), 9)))
        assert nameless_bytes(server.pid) > 10 << 20
        with Tables(address) as tables:
            assert tables.shrink() == {0: 10**6}
        wait_until(lambda: nameless_bytes(server.pid) < 6 << 20, 30)


def test_verify_reads_a_data_directory(original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "data")
    assert "a sound data directory of 3 segments" in run("table", "verify", directory).stdout
    flip(directory / "segment-000002", 5000)
    assert "segment-000002: damaged at byte" in refusal("table", "verify", directory)


@pytest.mark.parametrize(("damage", "message"), [("flipped", "a row's checksum is wrong"), ("cut", "it was cut short")])
def test_damage_under_a_running_server_fails_only_the_calls_that_meet_it(original, tmp_path, damage, message):
    directory = shutil.copytree(original, tmp_path / "data")
    with client_of(directory, cache_memory="0") as client:
        DAMAGES[damage](directory / "segment-000001")
        with pytest.raises(ServiceError, match=f"segment-000001: damaged: {message}, at byte"):
            client.pull(KEYS)
        assert (client.pull(KEYS[-20_000:]) == 1).all()


def test_rows_that_are_all_in_memory_heal_a_damaged_segment(original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "data")
    with psgpu.serve(data_dir=directory) as address:
        flip(directory / "segment-000002", 5000)
        with Tables(address) as tables:
            with pytest.raises(ServiceError, match="segment-000002: damaged"):
                tables.save(tmp_path / "saved")
            wait_until(lambda: not (directory / "segment-000002").exists())
            tables.save(tmp_path / "saved")
    assert len(saved_lines(tmp_path / "saved")) == len(KEYS)
    with client_of(directory) as client:
        assert (client.pull(KEYS) == 1).all()


def test_a_stop_finishes_the_healing(original, tmp_path):
    directory = shutil.copytree(original, tmp_path / "data")
    server = Server(ServerConfig(data_dir=directory))
    flip(directory / "segment-000003", 5000)
    with pytest.raises(JobError, match="segment-000003: damaged"):
        server._shard.state.tables[0].scan(0, len(KEYS))
    server.stop()
    with client_of(directory) as client:
        assert (client.pull(KEYS) == 1).all()


@pytest.fixture
def released(tmp_path):
    """A data directory of version 1."""
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "server"


def test_a_damaged_directory_of_version_1_is_named_and_not_upgraded(released):
    assert "a sound data directory of version 1" in run("table", "verify", released).stdout
    flip(released / "log-000001", 500)
    assert "log-000001: damaged at byte" in refusal("table", "verify", released)
    assert "log-000001: damaged at byte" in refusal("serve", data_dir=released)
    assert sorted(os.listdir(released)) == ["000001", "log-000001"]


def test_a_server_removes_only_its_own_files_and_keeps_the_last_thresholds(released):
    (released / "20270102").mkdir()
    for options in ({}, {"delete_threshold": 0.25}, {}):
        with psgpu.serve(data_dir=released, **options) as address, Shards(address, 60) as shards:
            threshold = shards.descriptor().tables[0].delete_threshold
    assert threshold == 0.25
    assert sorted(os.listdir(released)) == [".psgpu-lock", "20270102", "catalog.json", "segment-000001"]


@pytest.fixture
def disk(tmp_path):
    """The path of a file system of 24 MiB."""
    (tmp_path / "disk").mkdir()
    mounting = f"mount -t tmpfs -o size=24m tmpfs {tmp_path}/disk && echo mounted && exec sleep 600"
    with in_background([*isolated("mount"), "sh", "-c", mounting]) as holder:
        assert holder.stdout.readline() == "mounted\n"
        yield f"/proc/{holder.pid}/root{tmp_path}/disk"  # as its namespace sees it


@pytest.mark.parametrize("kept", [(0, 100), (0, 60_000), (20_000, 10**6)], ids=["nearly all", "the newer", "few"])
def test_a_shrink_frees_a_disk_that_the_rows_have_filled(disk, fleet_desc, kept):
    def push(start):
        keys = start + KEYS[:2000]
        client.push(keys, np.ones((2000, 9)), show=np.where((kept[0] <= keys) & (keys < kept[1]), 1000, 1))

    def is_accepted():
        with contextlib.suppress(ServiceError):
            push(10**6)
            return True

    with psgpu.serve(fleet_desc, data_dir=disk, cache_memory="100K") as address, Client(address) as client:
        with pytest.raises(ServiceError, match="No space left on device"):
            for start in range(0, 10**6, 2000):
                push(start)
        with Shards(address, 60) as shards:  # a scan that is given up
            assert shards.connections[0].call("ScanRows", pb.ScanRowsRequest()).next
        with Tables(address) as tables:
            assert tables.shrink() == {0: start - (min(start, kept[1]) - kept[0])}
        wait_until(is_accepted, 30)
        assert client.pull([kept[0]], counts=True)[0, 0] == 980


def test_a_disk_with_little_room_for_stale_rows_frees_itself(disk):
    keys = np.arange(95_000)  # 15 MB

    def is_accepted(some):
        with contextlib.suppress(ServiceError):
            client.push(some, -np.ones((len(some), 32)))
            return True

    with client_of(disk, cache_memory="100K") as client:
        for some in np.array_split(keys, 30) * 3:
            wait_until(partial(is_accepted, some), 30)
        assert (client.pull(keys) == 3).all()


def test_on_a_full_disk_pulls_go_on_also_after_a_restart_and_writes_resume_with_room(disk, tmp_path):
    (tmp_path / "fleet").write_text(VECTORS.text)
    options = {"fleet_desc": tmp_path / "fleet", "data_dir": f"{disk}/data", "cache_memory": "100K"}
    refused = pytest.raises(ServiceError, match="cannot write: No space left on device")
    with started("serve", **options) as server, Client(address_of(server)) as client:
        push_all(client)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
        with refused:
            push_all(client)
        assert (client.pull(KEYS) == 1).all()
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)  # what the server had kept back
    with started("serve", **options) as server, Client(address_of(server)) as client:
        assert (client.pull(KEYS) == 1).all()
        with refused:
            push_all(client)
        os.unlink(f"{disk}/filler")
        for _ in range(8):  # twice the disk's size
            push_all(client)
    with psgpu.serve(**options) as address, Client(address) as client:
        assert (client.pull(KEYS) == 9).all()


def test_a_job_that_fills_its_table_directory_fails_and_resumes_to_the_same_bits(disk, tmp_path):
    log = write_log(tmp_path, [1500])
    job = log.options | {"model": "lr", "embedding_dim": 256, "batch_size": 32, "pass_size": 96, "checkpoint_every": 1}
    train_here(**job, output=tmp_path / "plain")

    job |= {"table_dir": disk, "cache_memory": "100K", "output": tmp_path / "out"}
    with open(f"{disk}/filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, 22 << 20)
    with pytest.raises(JobError, match=f"{disk}: cannot write: No space left on device"):
        train_here(**job)
    assert complete_numbers(locate(tmp_path / "out/checkpoint"))
    os.unlink(f"{disk}/filler")
    train_here(**job, resume=True)
    assert_same_model(tmp_path / "out", tmp_path / "plain", tolerance=0)


def test_the_metrics_tell_of_the_cache_the_disk_and_compaction(tmp_path):
    (tmp_path / "fleet").write_text(VECTORS.text)
    options = {"data_dir": tmp_path / "data", "cache_memory": "1M", "metrics_listen": "127.0.0.1:0"}
    with in_background(command("serve", fleet_desc=tmp_path / "fleet", **options)) as server:
        address = address_of(server)
        url = server.stdout.readline().split()[-1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def metric(name):
            lines = opener.open(url, timeout=10).read().decode().splitlines()
            return next(float(line.split()[1]) for line in lines if line.startswith(f"psgpu_{name}"))

        with Client(address) as client:
            push_all(client)
            for _ in range(4):
                push_all(client, KEYS[20_000:])
            wait_until(lambda: metric("disk_bytes") < 1.7 * metric("disk_live_bytes"))
            cold = KEYS[-50:]
            client.pull(np.append(cold, -1))
            assert (metric("cache_hits_total"), metric("cache_misses_total")) == (0, 50)
            for _ in range(20):
                client.pull(cold)
            assert metric("cache_hits_total") > 800
        assert metric("disk_live_bytes") == len(KEYS) * (32 + 4 * 32)
        assert 0.9 * 2**20 < metric("cache_bytes") <= 2**20
        assert metric("compaction_moved_bytes_total") > 0 and metric("compacted_segments_total") > 0
        assert metric("disk_written_bytes_total") > metric("disk_bytes")
        assert metric("compaction_failing") == 0

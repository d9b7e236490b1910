"""Two machines under torchrun, each a network namespace; and an S3 server."""

import os
import signal
import socket
import subprocess
import time

import pyarrow.fs
import pytest

import psgpu
from psgpu import InputError
from psgpu.system.storage import locate, stores
from tests.data.reading import parquet, read_paths
from tests.job.namespaces import ip, torchrun, two_machines
from tests.making import write_log
from tests.running import (
    SMOOTH_SGD,
    assert_same_model,
    children_of,
    dumped,
    free_ports,
    in_background,
    pausing_config,
    program,
    published,
    saved_lines,
    train_here,
    wait_for_pause,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("machines")


@pytest.fixture
def options(fleet_desc, tmp_path):
    log = write_log(tmp_path, [400, 177], compress=[1])
    job = {"fleet_desc": fleet_desc, "device": "cpu", "batch_size": 32, "pass_size": 96}
    return log.options | SMOOTH_SGD | job | {"dump_fields": "label", "dump_file_num": 5}


@pytest.fixture
def machines():
    with two_machines() as both:
        yield both


def test_two_machines_give_one_machines_model(options, machines, tmp_path):
    train_here(**options, output=tmp_path / "one")
    with torchrun(machines, **options, output=tmp_path / "two") as nodes:
        for node in nodes:
            printed, _ = node.communicate(timeout=200)
            assert node.returncode == 0, printed
    assert_same_model(tmp_path / "two", tmp_path / "one")
    names = ["part-000-00000", "part-000-00001", "part-000-00002", "part-001-00000", "part-001-00001"]
    assert sorted(os.listdir(tmp_path / "two/dump/train")) == names
    assert len(dumped(tmp_path / "two/dump/train")) == 577


@pytest.mark.slow
def test_a_cut_link_ends_both_and_one_machine_resumes_by_itself(options, machines, tmp_path):
    gate = tmp_path / "gate"
    output = tmp_path / "out"
    settings = options | {"config": pausing_config(gate, step=8), "checkpoint_every": 1, "output": output}
    with torchrun(machines, **settings, timeout=12) as nodes:
        wait_for_pause(nodes[0], gate, workers=2)
        wait_until((output / "checkpoint/000002").exists)  # it is written while the job goes on
        ip(machines[1], "link set net0 down")
        gate.unlink()
        for node in nodes:
            printed, _ = node.communicate(timeout=45)
            assert node.returncode != 0 and ": error: " in printed

    ip(machines[1], "link set net0 up")
    with torchrun(machines[:1], "--max-restarts", "1", "--nproc-per-node", "2", **settings) as (node,):
        wait_for_pause(node, gate, workers=2)
        wait_until((output / "checkpoint/000004").exists)  # from there, too few steps are left to pause again
        os.kill(children_of(node)[0], signal.SIGKILL)
        time.sleep(0.5)
        gate.unlink()
        printed, _ = node.communicate(timeout=200)
        assert node.returncode == 0 and printed.count("resuming from") == 2, printed
    train_here(**options, output=tmp_path / "one")
    assert_same_model(output, tmp_path / "one")
    assert len(dumped(output / "dump/train")) == 577


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """An empty bucket in a SeaweedFS server on loopback, which the environment points to."""
    services = ("master", "volume", "filer", "s3")
    port_flags = [f"{service}.{kind}" for service in services for kind in ("port", "port.grpc")]
    ports = dict(zip(port_flags, free_ports(len(port_flags)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")

    words = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
    words += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false", "-s3.port.iceberg=0"]
    words += [f"-{flag}={port}" for flag, port in ports.items()]
    (tmp_path / "s3").mkdir()
    with in_background(words, cwd=tmp_path / "s3", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        wait_until(lambda: server.poll() is not None or is_listening(ports["s3.port"]))
        pyarrow.fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True).create_dir("bucket")
        stores.store_at.cache_clear()  # it may have the address of an earlier test's server
        yield locate("s3://bucket")


def test_data_checkpoints_dumps_and_publications_on_s3(options, bucket, tmp_path):
    for path in (tmp_path / "data").iterdir():
        (bucket / "data" / path.name).replace(path.read_bytes())
    options |= {"checkpoint_every": 2, "keep_checkpoints": 3, "publish_every": 3}
    train_here(**options, output=tmp_path / "local", publish=tmp_path / "published")
    remote = options | {
        "train": "s3://bucket/data/part-*",
        "output": "s3://bucket/out",
        "publish": "s3://bucket/published",
    }
    train_here(**remote, shards=2)
    assert sorted((bucket / "out/checkpoint").names()) == ["000002", "000003", "000004"]
    for name in ("summary.json", "checkpoint/000004/manifest.json", "checkpoint/000003"):
        (bucket / "out" / name).remove()
    train_here(**remote, resume=True)
    assert_same_model("s3://bucket/out", tmp_path / "local")
    ins_ids = psgpu.read_dump("s3://bucket/out/dump/train")["ins_id"].to_pylist()
    assert sorted(ins_ids) == sorted(f"id{i}" for i in range(577))
    with psgpu.serve(follow="s3://bucket/published") as address, psgpu.Client(address) as client:
        _, found = client.pull(list(published(tmp_path / "published")), found=True)
    assert found.all()
    with pytest.raises(psgpu.InputError, match="must not hold a password"):
        locate("s3://test:test-secret@bucket/data")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_of_changes_on_s3_outlives_the_one_before(bucket, fleet_desc, tmp_path, on_disk):
    options = {"data_dir": tmp_path / "rows", "cache_memory": "10K"} if on_disk else {}
    with psgpu.serve(fleet_desc, **options) as address, psgpu.Client(address) as client:
        for count in (5000, 50):
            client.push(range(count), [[1] * 9] * count)
            with psgpu.Tables(address) as tables:
                tables.save("s3://bucket/saved")
    (bucket / "saved/000001").remove()
    assert (bucket / "saved/000002/table-0-shard-0-change-1.arrow").status().size < 10_000
    shows = {key: line[1] for key, line in saved_lines("s3://bucket/saved").items()}
    assert shows == {key: 2 if key < 50 else 1 for key in range(5000)}


def test_globs_partitions_and_logged_tables_on_s3(bucket, tmp_path):
    bucket.make_directory()
    content = parquet(label=[1, 0], city=["a", "b"])
    for name in ("t/country=de/deep/a.parquet", "t/country=fr/b.parquet", "t/_temporary/c.parquet"):
        (bucket / name).replace(content)
    found = read_paths(tmp_path, "s3://bucket/t/**/*.parquet")
    assert len(found.samples) == 4 and found.schema.sparse == ("city", "country")
    (bucket / "t/_delta_log/0.json").replace(b"{}")
    with pytest.raises(InputError, match="s3://bucket/t: Delta tables are not read"):
        read_paths(tmp_path, "s3://bucket/t/country=de")

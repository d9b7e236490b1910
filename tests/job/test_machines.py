"""Two machines under torchrun, each a network namespace; and an S3 server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pyarrow.fs
import pytest

import psgpu
from psgpu.system.storage import locate
from tests.making import write_log
from tests.running import (
    MODELS,
    assert_same_model,
    children_of,
    command,
    dumped,
    free_ports,
    isolated,
    program,
    published,
    saved_lines,
    train_here,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("machines")


@pytest.fixture
def options(fleet_desc, tmp_path):
    model = {
        "model": f"{MODELS}:Smooth",
        "dense_optimizer": "sgd",
        "dense_lr": 0.1,
        "stat_vars": "clicks",
        "device": "cpu",
    }
    job = {"fleet_desc": fleet_desc, "batch_size": 32, "pass_size": 96, "dump_fields": "label", "dump_file_num": 5}
    return write_log(tmp_path, [400, 177], compress=[1]).options | model | job


@pytest.fixture
def machines():
    """The start of a command on each of two machines, 10.0.0.1 and 10.0.0.2, that see only each other."""
    ip, hold = program("ip"), ["sh", "-c", "echo; exec sleep 600"]

    def enter(holder):
        return ["nsenter", "-t", str(holder.pid), "--net", *["--user", "--preserve-credentials"] * bool(os.geteuid())]

    with contextlib.ExitStack() as stack:
        holders = []
        for _ in range(2):
            prefix = [*enter(holders[0]), "unshare", "--net"] if holders else isolated("net")
            holders.append(stack.enter_context(subprocess.Popen([*prefix, *hold], stdout=subprocess.PIPE)))
            stack.callback(holders[-1].kill)
            holders[-1].stdout.readline()
        if subprocess.run(
            [*enter(holders[0]), ip, *f"link add net0 type veth peer name net0 netns {holders[1].pid}".split()]
        ).returncode:
            pytest.skip("this machine has no veth links")
        for number, holder in enumerate(holders, 1):
            for words in (f"addr add 10.0.0.{number}/24 dev net0", "link set net0 up", "link set lo up"):
                subprocess.run([*enter(holder), ip, *words.split()], check=True)
        yield [enter(holder) for holder in holders]


@contextlib.contextmanager
def torchrun(machines, *flags, **options):
    with contextlib.ExitStack() as stack:
        nodes = []
        for rank, machine in enumerate(machines):
            place = f"--nnodes {len(machines)} --node-rank {rank} --master-addr 10.0.0.1 --master-port 29500".split()
            words = [
                *machine,
                sys.executable,
                "-m",
                "torch.distributed.run",
                *place,
                *flags,
                *command("train", **options)[1:],
            ]
            nodes.append(
                stack.enter_context(
                    subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                )
            )
            stack.callback(nodes[-1].kill)
        yield nodes


def test_two_machines_give_one_machines_model(options, machines, tmp_path):
    train_here(**options, output=tmp_path / "one")
    with torchrun(machines, **options, output=tmp_path / "two") as nodes:
        for node in nodes:
            printed = node.communicate(timeout=200)[0]
            assert node.returncode == 0, printed
    assert_same_model(tmp_path / "two", tmp_path / "one")
    names = [f"part-{machine:03d}-{index:05d}" for machine, count in enumerate((3, 2)) for index in range(count)]
    assert sorted(os.listdir(tmp_path / "two/dump/train")) == names and len(dumped(tmp_path / "two/dump/train")) == 577


@pytest.mark.slow
def test_a_cut_link_ends_both_and_one_machine_resumes_by_itself(options, machines, tmp_path):
    gate, output = tmp_path / "gate", tmp_path / "out"
    (tmp_path / "pause.toml").write_text(f'model_arg = {{ pause_at = 8, gate = "{gate}" }}')
    settings = options | {"config": tmp_path / "pause.toml", "checkpoint_every": 1, "output": output}
    with torchrun(machines, **settings, timeout=12) as nodes:
        wait_until(lambda: gate.exists() or nodes[0].poll() is not None)
        time.sleep(0.5)  # the other machine reaches the gate too
        subprocess.run([*machines[1], program("ip"), "link", "set", "net0", "down"], check=True)
        gate.unlink()
        for node in nodes:
            assert ": error: " in node.communicate(timeout=45)[0] and node.returncode

    subprocess.run([*machines[1], program("ip"), "link", "set", "net0", "up"], check=True)
    with torchrun(machines[:1], "--max-restarts", "1", "--nproc-per-node", "2", **settings) as (node,):
        wait_until(lambda: gate.exists() or node.poll() is not None)
        os.kill(children_of(node)[0], signal.SIGKILL)
        time.sleep(0.5)
        gate.unlink()
        printed = node.communicate(timeout=200)[0]
        assert node.returncode == 0 and printed.count("resuming from") == 2, printed
    train_here(**options, output=tmp_path / "one")
    assert_same_model(output, tmp_path / "one")
    assert len(dumped(output / "dump/train")) == 577


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    names = [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port",
        "s3.port.grpc",
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "us-east-1",
    }
    for name, value in (settings | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3").mkdir()
    flags = [
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=.",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=50",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    words = [program("weed"), "server", *flags, *(f"-{name}={port}" for name, port in ports.items())]
    with subprocess.Popen(words, cwd=tmp_path / "s3", stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:

            def listens():
                with socket.socket() as probe:
                    return server.poll() is not None or not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

            wait_until(listens)
            pyarrow.fs.S3FileSystem(
                endpoint_override=settings["AWS_ENDPOINT_URL"], allow_bucket_creation=True
            ).create_dir("bucket")
            yield locate("s3://bucket")
        finally:
            server.kill()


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
    assert sorted(psgpu.read_dump("s3://bucket/out/dump/train")["ins_id"].to_pylist()) == sorted(
        f"id{i}" for i in range(577)
    )
    keys = list(saved_lines(tmp_path / "local"))
    with psgpu.serve(follow="s3://bucket/published") as address, psgpu.Client(address) as client:
        assert {key for key, found in zip(keys, client.pull(keys, found=True)[1], strict=True) if found} >= published(
            tmp_path / "published"
        ).keys()
    with pytest.raises(psgpu.InputError, match="must not hold a password"):
        locate("s3://test:test-secret@bucket/data")

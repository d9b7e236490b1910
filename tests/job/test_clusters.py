"""The ordinary troubles of a cluster: replaced machines, IPv6, a delayed view of files, and a job's last moments."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.job.cluster import Cluster
from tests.job.namespaces import IPV6, named, remembering_absence, torchrun, two_machines
from tests.making import write_log
from tests.running import (
    ROOT,
    SMOOTH_SGD,
    assert_same_model,
    command,
    dumped,
    in_background,
    isolated,
    pausing_config,
    published,
    saved_lines,
    summary_of,
    train_here,
    wait_for_pause,
    wait_until,
)
from tests.user_models import Smooth

pytestmark = pytest.mark.xdist_group("machines")

OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


@pytest.fixture
def options(fleet_desc, tmp_path):
    log = write_log(tmp_path, [400, 177])
    job = {"fleet_desc": fleet_desc, "device": "cpu", "batch_size": 32, "pass_size": 96}
    return log.options | SMOOTH_SGD | job | {"dump_fields": "label"}


def assert_all_succeed(nodes):
    for node in nodes:
        printed, _ = node.communicate(timeout=300)
        assert node.returncode == 0, printed


def test_restarts_on_several_machines_warn_of_the_missing_variable(monkeypatch, caplog):
    config = psgpu.JobConfig(train="data", output="out")
    monkeypatch.delenv(OWN_STORE, raising=False)
    Cluster(size=2).allowing_restarts(config)
    Cluster(max_restarts=3).allowing_restarts(config)
    assert not caplog.text
    Cluster(size=2, max_restarts=3).allowing_restarts(config)
    monkeypatch.setenv(OWN_STORE, "1")
    Cluster(size=2, max_restarts=3).allowing_restarts(config)
    assert caplog.text.count(f"without {OWN_STORE}=1") == 1


def documented_command(options):
    """Return the shell's line for the torchrun command of the docs, with these options for psgpu-train."""
    text = (ROOT / "docs/scaling.md").read_text().partition("## Several machines")[2]
    line = re.search(r"```sh\n(.*?psgpu-train) ", text, re.DOTALL)[1]
    return ["sh", "-c", f'exec env {line} "$@"', "sh", *command("train", **options)[3:]]


@pytest.mark.slow
def test_the_documented_command_takes_in_a_replaced_machine(options, tmp_path):
    gate = tmp_path / "gate"
    output = tmp_path / "out"
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 localhost\n10.0.0.1 first-host\n10.0.0.2 second-host\n")
    words = documented_command(options | {"config": pausing_config(gate, step=14), "output": output})
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    with two_machines() as machines, contextlib.ExitStack() as stack:

        def start(machine, name):
            arguments = [*named(machine, name, hosts), *words]
            return stack.enter_context(in_background(arguments, stderr=subprocess.STDOUT, env=environment))

        first = start(machines[0], "first-host")
        evicted = start(machines[1], "second-host")
        wait_for_pause(first, gate, workers=2)
        evicted.terminate()
        assert any("SIGTERM" in line for line in evicted.stdout)
        time.sleep(1)  # for torchrun to pass it on, and the launcher to tell its worker
        gate.unlink()
        wait_until(lambda: evicted.poll() is not None)
        assert open_checkpoint(output).manifest.progress.place
        assert_all_succeed([first, start(machines[1], "second-host")])

    assert len(summary_of(output)["workers"]) == 2
    train_here(**options, output=tmp_path / "one")
    assert_same_model(output, tmp_path / "one")
    assert len(dumped(output / "dump/train")) == 577


def test_machines_that_have_only_ipv6_train(options, tmp_path):
    with two_machines(IPV6) as machines, torchrun(machines, master="fd00::1", **options, output=tmp_path) as nodes:
        assert_all_succeed(nodes)
    summary = summary_of(tmp_path)
    assert summary["train"]["samples"] == 577 and len(summary["workers"]) == 2


@contextlib.contextmanager
def looking_for(paths):
    """Ask for the paths all the time, so that their machine has always just seen them absent."""
    done = threading.Event()

    def look():
        while not done.wait(0.01):
            for path in paths:
                os.path.exists(path)

    thread = threading.Thread(target=look)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_machine_that_sees_new_files_late_trains_saves_and_publishes(options, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    options |= {"publish_every": 100}
    new_names = ["out/job.id", "out/dump/train", "out/checkpoint/.000001.partial", "models/.000001.partial"]
    with (
        two_machines() as (first, second),
        remembering_absence(second, shared, seconds=2) as (late, view),
        looking_for([view / name for name in new_names]),
        torchrun([first, late], **options, output=shared / "out", publish=shared / "models") as nodes,
    ):
        assert_all_succeed(nodes)
    train_here(**options, output=tmp_path / "one", publish=tmp_path / "models")
    assert_same_model(shared / "out", tmp_path / "one")
    assert published(shared / "models").keys() == published(tmp_path / "models").keys()
    assert len(dumped(shared / "out/dump/train")) == 577


def test_a_layout_beyond_the_cgroups_memory_is_refused(options, tmp_path):
    limit = f"mount -t tmpfs none /sys/fs/cgroup && echo {2**29} > /sys/fs/cgroup/memory.max"
    job = command("train", **options, workers=2, output=tmp_path / "out")
    words = [*isolated("mount"), "sh", "-c", f'{limit} && exec "$@"', "sh", *job]
    done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert done.returncode == 2 and "0.6 GiB of memory, and there are 0.5" in done.stderr


class NarrowBuffers(Smooth):
    def __init__(self, schema):
        super().__init__(schema)
        self.register_buffer("brain", torch.tensor([1.5], dtype=torch.bfloat16))
        self.register_buffer("byte", torch.tensor([2.0]).to(torch.float8_e4m3fn))


def test_a_finished_job_resumes_with_buffers_of_types_that_numpy_lacks(options, tmp_path):
    options |= {"model": f"{__file__}:NarrowBuffers", "workers": 0, "resume": True, "output": tmp_path / "out"}
    trained, resumed = (psgpu.train(psgpu.JobConfig(**options)).root_scope for _ in range(2))
    np.testing.assert_equal(resumed, trained)
    assert (resumed["brain"], resumed["byte"]) == (1.5, 2) and resumed["brain"].dtype == np.float32


class BlocksSummary(Smooth):
    def __init__(self, schema, output):
        super().__init__(schema)
        self.obstacle = Path(output) / "summary.json/obstacle"

    def forward(self, batch):
        if self.training:
            self.obstacle.mkdir(parents=True, exist_ok=True)
        return super().forward(batch)


def test_a_failure_after_training_says_where_the_model_is_and_resuming_completes_it(options, tmp_path):
    output = tmp_path / "out"
    options |= {"model": f"{__file__}:BlocksSummary", "model_arg": {"output": str(output)}, "output": output}
    with pytest.raises(psgpu.JobError, match=f"cannot write.*The trained model is in {output}/checkpoint"):
        train_here(**options)
    rows = saved_lines(output)
    os.removedirs(output / "summary.json/obstacle")
    assert train_here(**options, resume=True)["train"]["samples"] == 577
    assert saved_lines(output) == rows

"""What a job must write is tried before it trains, and what it can do without may fail."""

import itertools
import json
import os
import shlex
import subprocess
import sys

import pytest

from psgpu import InputError, JobError
from psgpu.job.directories import probe
from tests.faulty_s3 import faulty_s3
from tests.running import command, isolated, saved_scope, train_here

TALKING_MODEL = """
import sys
from psgpu.models import Lr

class Talking(Lr):
    def forward(self, batch):
        print("a step", flush=True)
        print("a step", file=sys.stderr)
        return super().forward(batch)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data.csv").write_text("label,city\n" + "1,a\n0,b\n" * 20)
    return {"train": tmp_path / "data.csv", "model": "lr", "device": "cpu", "output": tmp_path / "out"}


def destination(name, directory):
    needs = {"publish": {"end_of_day": True}, "table_dir": {"cache_memory": "64M"}}
    return {name: directory, **needs.get(name, {})}


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_publication_that_cannot_be_written_is_refused_at_the_start(job, dry_run):
    with pytest.raises(InputError, match="^--publish .* is not a directory"):
        train_here(**job, **destination("publish", job["train"] / "models"), dry_run=dry_run)
    assert not job["output"].exists()


@pytest.mark.parametrize("name", ["output", "publish", "table_dir", "tensorboard"])
def test_a_full_disk_is_found_before_training(job, tmp_path, name):
    disk = tmp_path / "disk"
    disk.mkdir()
    train = shlex.join(command("train", **job | destination(name, disk / "new")))
    script = f"mount -t tmpfs -o size=4k none {disk} && echo > {disk}/filler && {train}"
    done = subprocess.run([*isolated("mount"), "sh", "-c", script], capture_output=True, text=True, timeout=200)
    flag = name.replace("_", "-")
    assert done.stderr.endswith(f"error: --{flag} {disk}/new: cannot write in {disk}: No space left on device\n")
    assert done.returncode == 1 and not job["output"].exists()


def test_a_probe_leaves_nothing(tmp_path):
    probe("--output", f"{tmp_path}/new/out")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["output", "publish"])
def test_a_store_that_refuses_writes_is_found_before_training(job, monkeypatch, name):
    with faulty_s3(monkeypatch) as store:
        probe(f"--{name}", f"{store.root}/new")
        assert store.count("put") and store.files() == []

        store.fail("denied", action="put")
        writes = store.count("put")
        train_here(**job | destination(name, f"{store.root}/new"), dry_run=True)
        assert store.count("put") == writes
        with pytest.raises(InputError, match=f"^--{name} {store.root}/new: cannot write"):
            train_here(**job | destination(name, f"{store.root}/new"))
    assert not job["output"].exists()


def test_a_remote_tensorboard_that_cannot_be_reached_is_refused(job):
    with pytest.raises(InputError, match="^--tensorboard nowhere://board"):
        train_here(**job, tensorboard="nowhere://board")


def test_a_job_without_any_temporary_directory_says_so(job, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/proc/absent")
    with pytest.raises(JobError, match="cannot make a temporary directory in /proc/absent"):
        train_here(**job)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "workers"),
    [
        (">/dev/full 2>&1", 1),
        pytest.param(">/dev/full 2>&1", 0, marks=pytest.mark.slow),
        pytest.param("<&- >&- 2>&-", 1, marks=pytest.mark.slow),
        pytest.param("2>&1 | true", 1, marks=pytest.mark.slow),
    ],
)
def test_a_job_whose_log_is_lost_ends_well(job, tmp_path, redirection, workers):
    (tmp_path / "talking.py").write_text(TALKING_MODEL)
    train = command("train", **job | {"model": f"{tmp_path}/talking.py:Talking"}, workers=workers, epochs=2)
    subprocess.run(["bash", "-o", "pipefail", "-c", f"{shlex.join(train)} {redirection}"], check=True, timeout=400)
    assert saved_scope(job["output"])


def test_a_caller_with_a_closed_standard_error_gets_its_model(job, tmp_path, monkeypatch):
    with open(tmp_path / "log", "w") as closed:
        pass
    monkeypatch.setattr("sys.stderr", closed)
    assert train_here(**job, epochs=2)["train"]["samples"] == 40


def test_damaged_and_unwritable_side_files_only_give_warnings(job, tmp_path, caplog):
    output = job["output"]
    train_here(**job, epochs=2)
    first, second = (line for line in (output / "metrics.jsonl").read_text().splitlines() if '"end"' in line)
    (output / "metrics.jsonl").write_bytes(f"{first}\n[]\n{{}}\n{second[:30]}".encode() + b"\xff\0")
    (output / "summary.json").unlink()
    (output / "profile").write_text("in the way")
    assert train_here(**job, epochs=2, resume=True, profile=True)["train"]["samples"] == 40
    assert caplog.text.count("metrics.jsonl:2: damaged") == caplog.text.count("damaged. ") == 1
    assert "worker-0.json: cannot write the trace" in caplog.text


def test_a_history_and_curves_that_fail_in_mid_job_only_give_warnings(job, tmp_path, caplog):
    (tmp_path / "spoiler.py").write_text(
        f"""
import pathlib
from psgpu.models import Lr

class Spoiler(Lr):
    def forward(self, batch):
        for events in pathlib.Path({str(tmp_path)!r}).glob("board/events.*"):
            if events.is_file():
                events.unlink()
                events.mkdir()
                pathlib.Path({str(job["output"])!r}, "metrics.jsonl/in the way").mkdir(parents=True)
        return super().forward(batch)
"""
    )
    train_here(**job | {"model": f"{tmp_path}/spoiler.py:Spoiler"}, epochs=3, tensorboard=tmp_path / "board")
    assert caplog.text.count("metrics.jsonl: cannot write") == 1
    assert caplog.text.count(f"--tensorboard {tmp_path}/board: cannot write") == 1
    assert len(json.loads((job["output"] / "summary.json").read_text())["epochs"]) == 3


def test_a_job_of_a_few_seconds_records_its_progress_at_growing_intervals(job, tmp_path):
    (tmp_path / "slow.py").write_text(
        """
import time
from psgpu.models import Lr

class Slow(Lr):
    def forward(self, batch):
        time.sleep(0.01)
        return super().forward(batch)
"""
    )
    job["train"].write_text("label,city\n" + "1,a\n0,b\n" * 200)  # a worker reports at most once in 64 steps
    train_here(**job | {"model": f"{tmp_path}/slow.py:Slow", "batch_size": 1})
    records = [json.loads(line) for line in (job["output"] / "metrics.jsonl").read_text().splitlines()]
    times = [record["time"] for record in records if record["event"] == "progress"]
    assert len(times) >= 2
    assert all(later - earlier > 0.9 * 2**n for n, (earlier, later) in enumerate(itertools.pairwise(times)))

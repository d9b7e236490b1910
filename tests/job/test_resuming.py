"""Checkpoints: resuming, starting the next day, and servers that outlive a job."""

import os
import re
import shlex
import shutil
import subprocess
import tarfile
import time

import numpy as np
import pytest

import psgpu
from psgpu import Client, InputError
from psgpu.checkpoint.manifest import open_checkpoint
from tests.making import EDGE_KEYS, table_text, write_log
from tests.running import (
    ROOT,
    SMOOTH_SGD,
    assert_same_model,
    command,
    dumped,
    isolated,
    pausing_config,
    refusal,
    run,
    saved_lines,
    saved_scope,
    serving,
    started,
    train,
    train_here,
    wait_for_pause,
)

pytestmark = pytest.mark.xdist_group("resuming")


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [400, 177], compress=[1])
    job = {"fleet_desc": fleet_desc, "device": "cpu", "batch_size": 32, "pass_size": 96, "dump_fields": "label"}
    return log.options | SMOOTH_SGD | job


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    """The output of an uninterrupted job, with a checkpoint after every pass."""
    output = tmp_path_factory.mktemp("whole")
    train(**options, workers=2, shards=3, checkpoint_every=1, keep_checkpoints=9, output=output)
    return output


def as_of(whole, target, number):
    """Copy an output as a crash after checkpoint `number` could leave it, with the later dump lines still there."""
    shutil.copytree(whole, target)
    (target / "summary.json").unlink()
    for path in sorted((target / "checkpoint").iterdir())[number:]:
        shutil.rmtree(path)
    return target


@pytest.mark.parametrize(("number", "layout"), [(2, {"workers": 0}), (5, {"workers": 3, "shards": 2})])
def test_any_layout_resumes_to_the_same_model(options, whole, tmp_path, number, layout):
    output = as_of(whole, tmp_path / "out", number)
    assert train(**options, **layout, resume=True, output=output)["train"]["samples"] == 577
    assert_same_model(output, whole)
    assert len(dumped(output / "dump/train")) == 577 and len(os.listdir(output / "checkpoint")) == 2


def test_a_finished_job_is_left_alone_and_changes_are_refused_by_name(options, whole, tmp_path):
    def modification_times():
        return {path: path.stat().st_mtime_ns for path in whole.rglob("*")}

    before = modification_times()
    options = options | {"resume": True, "output": whole}
    assert train_here(**options)["train"]["samples"] == 577
    data = shutil.copytree(options["train"], tmp_path / "data")
    (data / "part-0").write_text((data / "part-0").read_text().replace("id399", "id999"))
    (tmp_path / "fleet").write_text(table_text(dim=4))
    for change, message in (
        ({"train": data}, "part-0 is changed"),
        ({"train": f"{options['train']}/part-0"}, "part-1 is missing"),
        ({"fleet_desc": tmp_path / "fleet"}, "embedx_dim is 8, not 4"),
        ({"batch_size": 16}, "--batch-size is 16"),
        ({"sparse": "7,3"}, "has sparse"),
    ):
        with pytest.raises(InputError, match=message):
            train_here(**options | change)
    assert modification_times() == before


def test_sigterm_saves_a_checkpoint_to_resume_from(options, whole, tmp_path):
    gate = tmp_path / "gate"
    with started("train", **options, config=pausing_config(gate, step=11), output=tmp_path / "out") as job:
        wait_for_pause(job, gate)
        job.terminate()
        time.sleep(0.5)  # for the launcher to tell the worker
        gate.unlink()
        _, errors = job.communicate(timeout=60)
        assert "stopped by SIGTERM. --resume" in errors and job.returncode == 1
    assert open_checkpoint(tmp_path / "out").manifest.progress.passes == 4
    train_here(**options, resume=True, output=tmp_path / "out")
    assert_same_model(tmp_path / "out", whole)


def saved_shows(output):
    return {key: line[1] for key, line in saved_lines(output).items()}


def test_two_days_are_one_long_job(options, tmp_path):
    settings = {"dense_lr": 0.01, "shuffle": False, "batch_size": 40}
    options = options | settings | {"dense_optimizer": "adam"}
    train_here(**options, output=tmp_path / "both")
    train_here(**options | {"train": f"{options['train']}/part-0"}, output=tmp_path / "1")
    # The descriptor, the feed and the model are inherited.
    second_day = settings | {"train": f"{options['train']}/part-1", "init_from": tmp_path / "1"}
    summary = train_here(**second_day, shards=2, output=tmp_path / "2")
    assert saved_lines(tmp_path / "2") == saved_lines(tmp_path / "both")
    assert (saved_scope(tmp_path / "2")["out.weight"] == saved_scope(tmp_path / "both")["out.weight"]).all()

    old_shows = saved_shows(tmp_path / "1")
    new_shows = saved_shows(tmp_path / "2")
    second_days_keys = {key for key, shows in new_shows.items() if shows > old_shows.get(key, 0)}
    assert summary["keys_found"] == len(second_days_keys & old_shows.keys()) / len(second_days_keys) < 1

    with pytest.raises(InputError, match="which the model has"):
        train_here(**second_day, model="dnn", output=tmp_path / "3")
    train_here(**second_day, model="dnn", hidden=[3], init_parts="tables", output=tmp_path / "3")
    assert saved_shows(tmp_path / "3") == new_shows


def test_servers_know_what_they_hold_and_who_wrote(options, whole, fleet_desc, tmp_path):
    with serving(2, fleet_desc=fleet_desc) as servers, Client(servers) as client:
        options = options | {"servers": servers}
        train_here(**options, resume=True, output=as_of(whole, tmp_path / "a", 2))
        train_here(**options, resume=True, output=as_of(whole, tmp_path / "b", 3))  # the same job: its rows are reset
        assert_same_model(tmp_path / "b", whole)
        shows = client.pull(EDGE_KEYS, counts=True)[:, 0]
        next_day = run("train", **options, workers=0, init_from=tmp_path / "b", output=tmp_path / "c")
        assert "the servers hold" in next_day.stderr and "100.0% of the first pass's keys" in next_day.stderr
        client.push([5], np.ones((1, 9)))
        with pytest.raises(InputError, match="has written to server"):
            train_here(**options, resume=True, output=as_of(whole, tmp_path / "d", 3))
        with pytest.raises(InputError, match="--tables keep"):
            train_here(**options, output=tmp_path / "e")
        for tables, times in (("keep", 3), ("replace", 1)):
            train_here(**options, tables=tables, checkpoint=False, output=tmp_path / tables)
            assert (client.pull(EDGE_KEYS, counts=True)[:, 0] == times * shows).all()
        assert not (tmp_path / "keep/checkpoint").exists()
        (tmp_path / "replace/summary.json").unlink()  # with no checkpoint to go back to, the rows are all there is
        train_here(**options, tables="keep", resume=True, output=tmp_path / "replace")
        assert (client.pull(EDGE_KEYS, counts=True)[:, 0] == 2 * shows).all()


def test_a_damaged_checkpoint_is_named_and_the_one_before_loads(options, whole, tmp_path):
    output = as_of(whole, tmp_path / "out", 3)
    path = output / "checkpoint/000003/table-0-shard-1.arrow"
    path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    with pytest.raises(InputError, match=f"{path}: damaged"):
        train_here(**options, resume=True, output=output)
    assert refusal("table", "verify", output).startswith(f"{path}: damaged")
    shutil.rmtree(path.parent)
    train_here(**options, resume=True, output=output)
    assert_same_model(output, whole)


@pytest.mark.parametrize(
    ("full_by", "reason"),
    [("estimate", r"it needs about [\d,]+ bytes, and [\d,]+ are free"), ("write", "File too large")],
    ids=["estimate", "write"],
)
def test_a_full_disk_is_named_and_the_checkpoint_before_loads(options, whole, tmp_path, full_by, reason):
    before = as_of(whole, tmp_path / "before", 1)
    output = tmp_path / "out"
    output.mkdir()
    if full_by == "estimate":
        shell = [*isolated("mount"), "bash"]
        prepare = f"mount -t tmpfs -o size=7m none {output}; cp -r {before}/* {output}"  # room for one checkpoint
    else:
        shell = ["bash"]
        prepare = f"cp -r {before}/* {output}; ulimit -f 2000"
    job = shlex.join(command("train", **options, workers=0, resume=True, output=output))
    verify = shlex.join(command("table", "verify", output))
    # One shell does it all, because the small file system exists only in that shell's mount namespace.
    script = f'set -e; {prepare}; {job} || echo "the job exited with $?"; {verify}'
    done = subprocess.run([*shell, "-c", script], capture_output=True, text=True, timeout=200)

    assert "the job exited with 1\n" in done.stdout, done.stderr
    assert re.search(rf"error: {re.escape(str(output))}/checkpoint/\S+: cannot write: .*{reason}", done.stderr)
    assert done.returncode == 0, done.stderr
    assert f"{output}/checkpoint/000001" in done.stdout and "a sound checkpoint" in done.stdout


def test_format_1_still_opens(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = np.load(tmp_path / "expected.npz")
    for option, folder in (("load", "finished"), ("follow", "published"), ("data_dir", "server")):
        with psgpu.serve(**{option: tmp_path / folder}) as address, Client(address) as client:
            assert (client.pull(expected["keys"], counts=True) == expected[option]).all()

    inputs = {
        "config": tmp_path / "stopped/job.toml",
        "train": tmp_path / "clicks.csv",
        "eval": tmp_path / "clicks.csv",
    }
    run("train", **inputs, workers=0, resume=True, output=tmp_path / "stopped", publish=tmp_path / "published")
    assert_same_model(tmp_path / "stopped", tmp_path / "finished")
    assert psgpu.read_dump(tmp_path / "stopped/dump/train").num_rows == 200

    prediction = psgpu.load(tmp_path / "finished").predict({"user": [3], "item": ["i1"], "price": [0.5]})
    np.testing.assert_allclose(prediction, expected["prediction"], rtol=1e-5)

"""Checkpoints: resuming, starting the next day, and servers that outlive a job."""

import os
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
    MODELS,
    ROOT,
    assert_same_model,
    command,
    dumped,
    isolated,
    refusal,
    run,
    saved_lines,
    saved_scope,
    serving,
    started,
    train,
    train_here,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("resuming")


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [400, 177], compress=[1])
    model = {
        "model": f"{MODELS}:Smooth",
        "dense_optimizer": "sgd",
        "dense_lr": 0.1,
        "stat_vars": "clicks",
        "device": "cpu",
    }
    return log.options | model | {"fleet_desc": fleet_desc, "batch_size": 32, "pass_size": 96, "dump_fields": "label"}


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    train(**options, workers=2, shards=3, checkpoint_every=1, keep_checkpoints=9, output=output)
    return output


def as_of(whole, target, number):
    """The output as a crash after that checkpoint could leave it, with later dump lines."""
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
    def files():
        return {path: path.stat().st_mtime_ns for path in whole.rglob("*")}

    before, options = files(), options | {"resume": True, "output": whole}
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
    assert files() == before


def test_sigterm_saves_a_checkpoint_to_resume_from(options, whole, tmp_path):
    gate, config = tmp_path / "gate", tmp_path / "pause.toml"
    config.write_text(f'model_arg = {{ pause_at = 11, gate = "{gate}" }}')
    with started("train", **options, config=config, output=tmp_path / "out") as job:
        wait_until(gate.exists)
        job.terminate()
        time.sleep(0.5)
        gate.unlink()
        assert "stopped by SIGTERM. --resume" in job.communicate(timeout=60)[1] and job.returncode == 1
    assert open_checkpoint(tmp_path / "out").manifest.progress.passes == 4
    train_here(**options, resume=True, output=tmp_path / "out")
    assert_same_model(tmp_path / "out", whole)


def test_two_days_are_one_long_job(options, tmp_path):
    options = options | {"dense_optimizer": "adam", "dense_lr": 0.01, "shuffle": False, "batch_size": 40}
    first, second = (f"{options['train']}/part-{day}" for day in range(2))
    train_here(**options, output=tmp_path / "both")
    train_here(**options | {"train": first}, output=tmp_path / "1")
    day = {"train": second, "init_from": tmp_path / "1", "shuffle": False, "batch_size": 40, "dense_lr": 0.01}
    found = train_here(**day, shards=2, output=tmp_path / "2")["keys_found"]  # descriptor, feed and model are inherited
    assert saved_lines(tmp_path / "2") == saved_lines(tmp_path / "both")
    assert (saved_scope(tmp_path / "2")["out.weight"] == saved_scope(tmp_path / "both")["out.weight"]).all()
    old, new = saved_lines(tmp_path / "1"), saved_lines(tmp_path / "2")
    seen = [key for key in new if key not in old or new[key][1] > old[key][1]]
    assert found == sum(key in old for key in seen) / len(seen) < 1

    with pytest.raises(InputError, match="which the model has"):
        train_here(**day, model="dnn", output=tmp_path / "3")
    train_here(**day, model="dnn", hidden=[3], init_parts="tables", output=tmp_path / "3")
    assert {key: line[1] for key, line in saved_lines(tmp_path / "3").items()} == {
        key: line[1] for key, line in new.items()
    }


def test_servers_know_what_they_hold_and_who_wrote(options, whole, fleet_desc, tmp_path):
    with serving(2, fleet_desc=fleet_desc) as servers, Client(servers) as client:
        options, output = options | {"servers": servers}, as_of(whole, tmp_path / "a", 2)
        train_here(**options, resume=True, output=output)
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


@pytest.mark.parametrize("full_by", ["estimate", "write"])
def test_a_full_disk_is_named_and_the_checkpoint_before_loads(options, whole, tmp_path, full_by):
    output = as_of(whole, tmp_path / "out", 1)
    job = subprocess.list2cmdline(command("train", **options, workers=0, resume=True, output=output))
    if full_by == "write":
        shell = ["bash", "-c", f"ulimit -f 2000; {job}"]
    else:
        fill = f"mount -t tmpfs -o size=7m none {output}; cp -r {tmp_path}/copy/* {output}"
        shutil.copytree(output, tmp_path / "copy")
        shell = [*isolated("mount"), "bash", "-c", f"{fill}; {job}"]
    done = subprocess.run(shell, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1 and f"error: {output}/checkpoint/" in done.stderr and "cannot write" in done.stderr
    assert "a sound checkpoint" in run("table", "verify", output).stdout


def test_format_1_still_opens(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = np.load(tmp_path / "expected.npz")
    for source in (
        {"load": tmp_path / "finished"},
        {"follow": tmp_path / "published"},
        {"data_dir": tmp_path / "server"},
    ):
        with psgpu.serve(**source) as address, Client(address) as client:
            assert (client.pull(expected["keys"], counts=True) == expected[next(iter(source))]).all()
    data = {"train": tmp_path / "clicks.csv", "eval": tmp_path / "clicks.csv"}
    run(
        "train",
        workers=0,
        **data,
        config=tmp_path / "stopped/job.toml",
        resume=True,
        output=tmp_path / "stopped",
        publish=tmp_path / "published",
    )
    assert_same_model(tmp_path / "stopped", tmp_path / "finished")
    assert psgpu.read_dump(tmp_path / "stopped/dump/train").num_rows == 200
    np.testing.assert_allclose(
        psgpu.load(tmp_path / "finished").predict({"user": [3], "item": ["i1"], "price": [0.5]}),
        expected["prediction"],
        1e-5,
    )

"""A job's directories when others write there too, and when the files beside its checkpoint are damaged."""

import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import psgpu
from psgpu import InputError
from psgpu.system.locks.directory_lock import LOCK_NAME, lock_directory
from psgpu.system.locks.holder import Holder
from psgpu.system.storage import locate
from tests.making import write_log
from tests.running import (
    MODELS,
    assert_same_model,
    pausing_config,
    started,
    summary_of,
    train_here,
    wait_for_pause,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("output")


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [100])
    return log.options | {"fleet_desc": fleet_desc, "model": f"{MODELS}:Smooth", "batch_size": 50, "end_of_day": True}


@pytest.fixture(scope="module")
def finished(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    train_here(**options, output=output)
    return output


def test_a_directory_that_is_in_use_is_refused_before_anything_is_removed(options, finished, fleet_desc, tmp_path):
    output = shutil.copytree(finished, tmp_path / "out")
    job = options | {"output": output, "overwrite": True, "publish": tmp_path / "models"}
    with psgpu.serve(fleet_desc) as address:
        for directory, servers in ((output, address), (tmp_path / "models", ())):
            refused = pytest.raises(InputError, match=f"{directory} is in use by another job .process {os.getpid()} on")
            with lock_directory(locate(directory), "another job", servers="other:7000"), refused:
                train_here(**job, servers=servers)
    assert summary_of(output) == summary_of(finished)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.slow
def test_a_job_that_resumes_waits_for_the_lock_of_a_machine_that_may_be_dead(options, tmp_path, caplog):
    with open(tmp_path / LOCK_NAME, "wb", buffering=0) as file, ThreadPoolExecutor(1) as pool:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(Holder(role="a job", host="lost", process=7).new_record())
        with pytest.raises(InputError, match="in use by a job .process 7 on lost"):
            train_here(**options, output=tmp_path)

        def give_up_on_the_machine():
            wait_until(lambda: "on lost). Waiting up to 100 s" in caplog.text)
            file.close()

        pool.submit(give_up_on_the_machine)
        assert train_here(**options, output=tmp_path, resume=True)["train"]["samples"] == 100


def test_a_job_may_publish_to_its_own_output(options, tmp_path):
    train_here(**options, output=tmp_path, publish=f"{tmp_path}/.")
    assert (tmp_path / "000001/manifest.json").exists()


@pytest.mark.slow
def test_a_job_holds_its_directories_for_its_whole_run(options, tmp_path):
    gate = tmp_path / "gate"
    directories = {"output": tmp_path / "out", "publish": tmp_path / "models"}
    with started("train", **options, **directories, device="cpu", config=pausing_config(gate, step=2)) as job:
        wait_for_pause(job, gate)
        for directory in directories.values():
            with pytest.raises(InputError, match=f"in use by a job that is still running .process {job.pid} on"):
                lock_directory(locate(directory), "a rival")
    train_here(**options, **directories)  # the first job was killed


@pytest.mark.parametrize("content", [b"", b"\xff\x00" * 9, b"[]"], ids=["empty", "binary", "another's"])
def test_damaged_files_beside_a_checkpoint_are_written_anew(options, finished, tmp_path, content, caplog):
    output = shutil.copytree(finished, tmp_path / "out")
    for name in ("summary.json", "job.id", "job.toml"):
        (output / name).write_bytes(content)
    train_here(**options, output=output, resume=True)
    assert "summary.json is damaged" in caplog.text
    assert_same_model(output, finished, tolerance=0)
    assert summary_of(output)["epochs"] == summary_of(finished)["epochs"]
    assert (output / "job.id").read_text().split()[0] == (finished / "job.id").read_text().split()[0]
    assert "batch_size = 50" in (output / "job.toml").read_text()


def test_without_a_checkpoint_a_damaged_summary_is_refused_and_a_damaged_id_replaced(options, tmp_path, caplog):
    (tmp_path / "summary.json").write_text("{")
    (tmp_path / "job.id").write_bytes(b"\xff")
    with pytest.raises(InputError, match="summary.json is damaged, and the job has no checkpoint"):
        train_here(**options, output=tmp_path, resume=True)
    (tmp_path / "summary.json").unlink()
    train_here(**options, output=tmp_path, resume=True)
    assert "job.id is damaged, so the job gets a new id" in caplog.text

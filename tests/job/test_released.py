"""Today's code against the released code: it computes the same bits, and takes what that stored and sends."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from tests.making import table_text
from tests.running import (
    ROOT,
    address_of,
    assert_same_model,
    command,
    dumped,
    in_background,
    pausing_config,
    published,
    run,
    saved_history,
    saved_lines,
    serving,
    summary_of,
    wait_for_pause,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("released")]

RELEASE = "ae14e70"
PROGRAMS = Path(__file__).with_name("released")  # written for that release
MODEL = f"{PROGRAMS / 'model.py'}:Scaled"
SAMPLES = 600

# Like `python -m`, after a check that `psgpu` is the package on PYTHONPATH, and not an installed one.
_RUN_MODULE = """
import os, runpy, sys
import psgpu
assert psgpu.__file__ == os.path.join(os.environ["PYTHONPATH"], "psgpu", "__init__.py"), psgpu.__file__
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


class Release:
    """The released code in a directory outside the checkout, and the files that it has written there.

    finished, stopped: a whole job, and one stopped by SIGTERM. Each has `out` and `published`.
    predictions.npy:   the finished job's, for its data.
    server:            `data` of a server that was killed, and what its client saved and saw.
    """

    def __init__(self, directory):
        self.directory = directory
        self.code = directory / "code"
        self.data = directory / "clicks.csv"
        self.fleet_desc = directory / "fleet.prototxt"

    def job_options(self, directory):
        files = {"train": self.data, "eval": self.data, "fleet_desc": self.fleet_desc}
        columns = {"label": "clicked", "ins_id": "id", "weight": "importance", "raw_keys": "user", "bucketize": True}
        model = {"model": MODEL, "data_norm": True, "dense_lr_decay": 0.99, "batch_size": 25, "pass_size": 100}
        layout = {"device": "cpu", "workers": 2, "shards": 1, "threads_per_worker": 1}
        outputs = {"output": directory / "out", "dump_fields": "label,prediction"}
        publishing = {"publish": directory / "published", "publish_every": 2, "end_of_day": True}
        return files | columns | model | layout | outputs | publishing

    def start(self, module, *words):
        environment = os.environ | {"PYTHONPATH": str(self.code), "NUMBA_CACHE_DIR": str(self.directory / "kernels")}
        arguments = [sys.executable, "-c", _RUN_MODULE, module, *map(str, words)]
        return in_background(arguments, cwd=self.directory, env=environment)

    def run(self, module, *words):
        """Run a module to its successful end, and return its standard error."""
        with self.start(module, *words) as process:
            _, errors = process.communicate(timeout=400)
        assert process.returncode == 0, errors
        return errors


def module_and_flags(name, **options):
    _python, _dash_m, *words = command(name, **options)
    return words


def extract(release):
    has_commit = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(has_commit, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"the released code needs git and the commit {RELEASE}")
    archive = release.directory / "code.tar"
    subprocess.run(["git", "archive", "--output", archive, RELEASE], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(release.code, filter="data")
    shutil.copytree(PROGRAMS, release.code / "programs")


def write_inputs(release):
    rng = np.random.default_rng(0)
    lines = ["id,clicked,importance,price,user,item"]
    for number in range(SAMPLES):
        user, item = rng.zipf(1.4, size=2)
        clicked = int(rng.random() < (0.6 if user % 2 else 0.1))
        lines.append(f"r{number},{clicked},{rng.integers(1, 3)},{rng.exponential(9):.2f},{user},i{item}")
    release.data.write_text("\n".join(lines) + "\n")
    score = "base_threshold: 1 delta_threshold: 0.5 delete_threshold: 0.3"
    release.fleet_desc.write_text(table_text(threshold=1, score=score))


def finish_a_job(release):
    finished = release.directory / "finished"
    errors = release.run(*module_and_flags("train", **release.job_options(finished)))
    assert errors.count(f"the model runs on {release.code}/psgpu/__init__.py") == 2, errors  # in both workers
    release.run("programs.predict", finished / "out", MODEL, release.data, release.directory / "predictions.npy")


def stop_a_job(release):
    gate = release.directory / "gate"
    options = release.job_options(release.directory / "stopped")
    with release.start(*module_and_flags("train", **options, config=pausing_config(gate, step=18))) as job:
        wait_for_pause(job, gate, workers=2)
        job.terminate()
        time.sleep(1)  # for the launcher to tell both
        gate.unlink()
        _, errors = job.communicate(timeout=120)
    assert "stopped by SIGTERM" in errors, errors


def kill_a_server(release):
    directory = release.directory / "server"
    with release.start(
        *module_and_flags("serve", fleet_desc=release.fleet_desc, data_dir=directory / "data")
    ) as server:
        release.run("programs.client", address_of(server), directory)
    assert server.returncode == -signal.SIGKILL


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    release = Release(tmp_path_factory.mktemp("release"))
    extract(release)
    write_inputs(release)
    finish_a_job(release)
    stop_a_job(release)
    kill_a_server(release)
    return release


def assert_same_bits_as_finished_job(directory, release):
    finished = release.directory / "finished"
    assert_same_model(directory / "out", finished / "out", tolerance=0)
    assert published(directory / "published") == published(finished / "published")
    for phase in ("train", "eval"):
        samples = dumped(directory / "out/dump" / phase)
        assert len(samples) == SAMPLES
        assert samples == dumped(finished / "out/dump" / phase)
        ours = summary_of(directory / "out")[phase]
        theirs = summary_of(finished / "out")[phase]
        for name in theirs.keys() - {"seconds"}:
            assert ours[name] == theirs[name], name


def test_a_job_with_a_model_class_for_the_release_gives_its_bits(release, tmp_path):
    errors = run("train", **release.job_options(tmp_path)).stderr
    assert errors.count(f"the model runs on {psgpu.__file__}") == 2
    assert_same_bits_as_finished_job(tmp_path, release)


def test_its_stopped_job_resumes_to_the_same_bits(release, tmp_path):
    directory = shutil.copytree(release.directory / "stopped", tmp_path / "stopped")
    assert open_checkpoint(directory / "out").manifest.progress.passes == 5  # of 6
    assert "resuming from" in run("train", **release.job_options(directory), resume=True).stderr
    assert_same_bits_as_finished_job(directory, release)


def test_its_finished_job_loads_and_predicts_the_same(release):
    predictions = psgpu.load(release.directory / "finished/out", MODEL).predict(pyarrow.csv.read_csv(release.data))
    assert len(predictions) == SAMPLES and predictions.std() > 0
    np.testing.assert_array_equal(predictions, np.load(release.directory / "predictions.npy"))


@pytest.mark.parametrize(("job", "newest"), [("stopped", "delta"), ("finished", "base")])
def test_its_publications_are_followed(release, job, newest):
    directory = release.directory / job / "published"
    assert open_checkpoint(directory).manifest.kind == newest
    expected = published(directory)
    assert len(expected) > 10
    with psgpu.serve(follow=directory) as address, psgpu.Client(address) as client:
        rows, found = client.pull(list(expected), counts=True, found=True)
    assert found.all()
    for row, values in zip(rows.tolist(), expected.values(), strict=True):
        absent_embedx = [0.0] * (len(row) - len(values))
        assert row == values + absent_embedx


def test_the_directory_of_its_killed_server_serves_the_same_rows(release, tmp_path):
    data = shutil.copytree(release.directory / "server/data", tmp_path / "data")
    seen = np.load(release.directory / "server/seen.npz")
    with serving(data_dir=data) as address, psgpu.Client(address) as client:
        rows, found = client.pull(seen["keys"], counts=True, found=True)
    assert found.any() and not found.all()
    np.testing.assert_array_equal(found, seen["found"])
    np.testing.assert_array_equal(rows, seen["rows"])


def test_its_client_gets_from_todays_servers_what_it_got_from_its_own(release, tmp_path):
    with serving(2, fleet_desc=release.fleet_desc) as addresses:
        release.run("programs.client", addresses, tmp_path)
    own_server = release.directory / "server"
    seen = np.load(tmp_path / "seen.npz")
    assert seen["deleted"] > 0
    for name, expected in np.load(own_server / "seen.npz").items():
        np.testing.assert_array_equal(seen[name], expected, err_msg=name)
    assert saved_lines(tmp_path / "saved") == saved_lines(own_server / "saved")
    assert saved_history(tmp_path / "saved") == saved_history(own_server / "saved")


def test_a_released_model_keeps_the_keys_that_new_jobs_spell_otherwise(release, tmp_path):
    (tmp_path / "a.tsv").write_text("label\tid\tsize\n1\t7\t1,5\n0\t\\N\tM\n1\t5e-05\tL\n")
    binary = pyarrow.table({"label": [1, 0], "id": [float("nan"), 7.0], "size": [b"\x01a", b"b\x00"]})
    pyarrow.parquet.write_table(binary, tmp_path / "b.parquet")
    job = {"train": [tmp_path / "a.tsv", tmp_path / "b.parquet"], "model": "lr", "workers": 0, "device": "cpu"}
    release.run(*module_and_flags("train", **job, sparse="id,size", output=tmp_path / "old"))
    run("train", **job, init_from=tmp_path / "old", output=tmp_path / "continued")
    assert saved_lines(tmp_path / "continued").keys() == saved_lines(tmp_path / "old").keys()
    assert all(psgpu.hash_keys("id", [text])[0] in saved_lines(tmp_path / "old") for text in ("\\N", "nan"))
    run("train", **job, sparse="id,size", output=tmp_path / "new")
    assert psgpu.hash_keys("id", ["\\N"])[0] not in saved_lines(tmp_path / "new")

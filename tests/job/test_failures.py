"""How a job ends when its input is wrong, or one of its processes dies or hangs."""

import contextlib
import os
import re
import signal
import sys
import time

import numpy as np
import pytest

from psgpu import Client, LeaseError
from tests.making import table_text, write_log
from tests.running import (
    MODELS,
    children_of,
    dumped,
    is_running,
    pausing_config,
    refusal,
    serving,
    started,
    train,
    wait_for_pause,
    wait_until,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

TWO_WORKERS = {"workers": 2, "shards": 1}  # the launcher's children: worker 0, worker 1, server 0
TWO_STAGES = {"model": f"{MODELS}:Staged", "pipeline_stages": 2, "shards": 1}  # stage 0, stage 1, server 0
SHORT_TIMEOUT = {"timeout": 15}


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path, [1500, 300], compress=[1])


@pytest.fixture
def options(log, fleet_desc, tmp_path):
    job = {"fleet_desc": fleet_desc, "model": f"{MODELS}:Smooth", "device": "cpu", "output": tmp_path / "out"}
    return log.options | job | {"batch_size": 100, "pass_size": 200}


def keys_of(log):
    return sorted({key for sample in log.bags for bag in sample for key in bag})


@contextlib.contextmanager
def paused(options, tmp_path, **more):
    """Run a job that waits in its model's fifth forward until the gate is removed. A pass has two steps."""
    gate = tmp_path / "gate"
    with started("train", config=pausing_config(gate, step=5), **options | more) as job:
        wait_for_pause(job, gate)
        yield job, gate


def test_a_late_bad_line_is_found_by_any_worker(options, tmp_path):
    path = tmp_path / "data/part-0"
    lines = path.read_text().splitlines() * 4
    lines[5432] = "1 id 1 0 2 0 0 1 5 3 6"
    path.write_text("\n".join(lines))
    assert refusal("train", **options, workers=2, shards=1).startswith(f'{path}:5433: slot "tags" announces 3 values')
    assert not (tmp_path / "out/summary.json").exists()


def test_a_truncated_gzip_file_is_refused(options, tmp_path):
    path = tmp_path / "data/part-1"
    path.write_bytes(path.read_bytes()[:-100])
    assert refusal("train", **options).startswith(f"{path}: the gzip data is truncated")


def test_a_result_is_kept_until_its_replacement_can_start(options, tmp_path):
    (tmp_path / "out").mkdir()
    notes = tmp_path / "out/notes"
    notes.write_text("mine")
    train(**options, dump_fields="label")
    summary = (tmp_path / "out/summary.json").read_text()
    assert "--overwrite" in refusal("train", **options)
    options["overwrite"] = True
    assert "is an input" in refusal("train", **options, eval=tmp_path / "out/dump/train")
    assert "Known: label, prediction, hidden, hidden.0" in refusal("train", **options, dump_fields="predicton")
    assert "returned shape [100, 1]" in refusal("train", **options | {"model": f"{MODELS}:WrongShape"})
    assert (tmp_path / "out/summary.json").read_text() == summary
    train(**options)
    assert notes.read_text() == "mine" and not (tmp_path / "out/dump").exists()


def test_a_nan_stops_the_job_before_it_reaches_a_table(log, options, fleet_desc, tmp_path):
    with serving(fleet_desc=fleet_desc) as servers, Client(servers) as client:
        message = refusal("train", **options, servers=servers, workers=2, model_arg="nan_at=6", status=1)
        assert "the loss became NaN or Inf in epoch 1, pass 3, step 2 (step 6 of the epoch)" in message
        rows = client.pull(keys_of(log), counts=True)
        shows_of_two_passes = sum(len(bag) for sample in log.bags[:400] for bag in sample)
        assert np.isfinite(rows).all()
        assert 0 < rows[:, 0].sum() <= shows_of_two_passes

        (tmp_path / "other").write_text(table_text(dim=4))
        message = refusal("train", **options | {"fleet_desc": tmp_path / "other"}, servers=servers)
        assert "embedx_dim is 4, not 8" in message


def last_words(job, children):
    """Assert that a job fails within 30 s, with no traceback and no process left, and return its last line."""
    deadline = time.monotonic() + 30
    _, errors = job.communicate(timeout=30)
    wait_until(lambda: not any(map(is_running, children)), deadline - time.monotonic())
    assert len(children) == 3
    assert job.returncode != 0 and "Traceback" not in errors, errors
    return errors.splitlines()[-1]


@linux
@pytest.mark.parametrize(
    ("layout", "child", "name"),
    [(TWO_WORKERS, 1, "worker 1"), (TWO_WORKERS, 2, "server 0"), (TWO_STAGES, 1, "worker 0 stage 1")],
    ids=["worker", "server", "stage"],
)
def test_a_killed_process_ends_the_job_and_is_named(options, tmp_path, layout, child, name):
    with paused(options, tmp_path, **layout) as (job, _):
        children = children_of(job)
        os.kill(children[child], signal.SIGKILL)
        assert f"{name} (process {children[child]}) was killed by SIGKILL" in last_words(job, children)


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name"), [(TWO_WORKERS, "worker 1"), (TWO_STAGES, "worker 0 stage 1")], ids=["worker", "stage"]
)
def test_a_stopped_process_ends_the_job_and_is_named(options, tmp_path, layout, name):
    with paused(options, tmp_path, **layout, **SHORT_TIMEOUT) as (job, _):
        children = children_of(job)
        os.kill(children[1], signal.SIGSTOP)
        # The launcher or the waiting peer may be the first to time out.
        assert re.search(f"{name} (has been|is) silent", last_words(job, children))


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "waiting", "hanging"),
    [
        (TWO_WORKERS | {"model": f"{MODELS}:OnePauses"}, r"worker \d", r"worker \d is in train\w* epoch 1, pass 3"),
        (TWO_STAGES, "worker 0 stage 0", "worker 0 stage 1 is following its first stage"),
    ],
    ids=["worker", "stage"],
)
def test_a_peer_that_hangs_in_its_model_is_lost_and_named(options, tmp_path, layout, waiting, hanging):
    """Its heartbeats go on, so only the peer that waits for it can notice."""
    with paused(options, tmp_path, **layout, **SHORT_TIMEOUT) as (job, _):
        message = last_words(job, children_of(job))
    assert re.search(f"error: {waiting}: lost touch with another worker: .*; {hanging}", message)


@linux
def test_ctrl_c_ends_the_whole_job(options, tmp_path):
    with paused(options, tmp_path, **TWO_WORKERS) as (job, _):
        children = children_of(job)
        for pid in (*children, job.pid):  # as a terminal does
            os.kill(pid, signal.SIGINT)
        assert "interrupted by Ctrl-C" in last_words(job, children)


@linux
def test_no_process_outlives_a_killed_launcher(options, tmp_path):
    with paused(options, tmp_path, **TWO_WORKERS) as (job, _):
        children = children_of(job)
        job.kill()
        last_words(job, children)


@linux
def test_one_writer_at_a_time_and_a_replaced_trainer_changes_no_row(log, options, fleet_desc, tmp_path):
    options["dump_fields"] = "label"
    with serving(2, fleet_desc=fleet_desc) as servers, Client(servers) as client:
        with paused(options, tmp_path, servers=servers) as (job, gate):
            holder = f"output {tmp_path / 'out'}, process {job.pid}"
            assert holder in refusal("train", **options | {"output": tmp_path / "rival"}, servers=servers, status=1)
            with pytest.raises(LeaseError, match=holder):
                client.push([1], np.ones((1, 9)))
            assert client.pull(keys_of(log)).any()

            job.send_signal(signal.SIGSTOP)
            train(**options, servers=servers, tables="keep")
            rows = client.pull(keys_of(log), counts=True)
            summary = (tmp_path / "out/summary.json").read_text()
            gate.unlink()
            time.sleep(1)  # its worker runs on, and tries to write back
            job.send_signal(signal.SIGCONT)
            _, errors = job.communicate(timeout=30)
            assert "no longer holds the lease" in errors and job.returncode == 1
        assert (client.pull(keys_of(log), counts=True) == rows).all()
        assert (tmp_path / "out/summary.json").read_text() == summary
        client.push([1], np.ones((1, 9)))
        assert len(dumped(tmp_path / "out/dump/train")) == 1800

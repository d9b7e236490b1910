import contextlib
import os
import signal
import sys
import time

import numpy as np
import pytest

from psgpu import Client, LeaseError
from tests.making import table_text, write_log
from tests.running import MODELS, children_of, dumped, is_running, refusal, serving, started, train, wait_until

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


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
    """A job that waits in its third pass until the gate is removed."""
    gate = tmp_path / "gate"
    (tmp_path / "pause.toml").write_text(f'model_arg = {{ pause_at = 5, gate = "{gate}" }}')
    with started("train", config=tmp_path / "pause.toml", **options | more) as job:
        wait_until(lambda: gate.exists() or job.poll() is not None)
        assert job.poll() is None, job.stderr.read()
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
        assert "NaN or Inf in epoch 1, pass 3" in message
        rows = client.pull(keys_of(log), counts=True)
        assert np.isfinite(rows).all() and 0 < rows[:, 0].sum() <= sum(len(b) for s in log.bags[:400] for b in s)
        (tmp_path / "other").write_text(table_text(dim=4))
        assert "embedx_dim is 4, not 8" in refusal(
            "train", **options | {"fleet_desc": tmp_path / "other"}, servers=servers
        )


@linux
@pytest.mark.parametrize(
    ("victim", "sent", "message"),
    [
        (1, signal.SIGKILL, "worker 1 (process {pid}) was killed by SIGKILL"),
        (2, signal.SIGKILL, "server 0 (process {pid}) was killed by SIGKILL"),
        pytest.param(1, signal.SIGSTOP, "worker 1 ", marks=pytest.mark.slow),
        ("all", signal.SIGINT, "interrupted by Ctrl-C"),
        ("launcher", signal.SIGKILL, ""),
    ],
)
def test_any_death_ends_the_whole_job_with_its_cause(options, tmp_path, victim, sent, message):
    with paused(options, tmp_path, workers=2, shards=1, timeout=15 if sent == signal.SIGSTOP else 300) as (job, _):
        children, began = children_of(job), time.monotonic()
        victims = {"all": [*children, job.pid], "launcher": [job.pid]}.get(victim) or [children[victim]]
        for pid in victims:
            os.kill(pid, sent)
        errors = job.communicate(timeout=30)[1]
        wait_until(lambda: not any(map(is_running, children)), 30 - (time.monotonic() - began))
    assert len(children) == 3 and job.returncode and "Traceback" not in errors
    assert message.format(pid=victims[0]) in errors.splitlines()[-1]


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
            rows, summary = client.pull(keys_of(log), counts=True), (tmp_path / "out/summary.json").read_text()
            gate.unlink()
            time.sleep(1)  # its worker runs on, and tries to write back
            job.send_signal(signal.SIGCONT)
            assert "no longer holds the lease" in job.communicate(timeout=30)[1] and job.returncode == 1
        assert (client.pull(keys_of(log), counts=True) == rows).all()
        assert (tmp_path / "out/summary.json").read_text() == summary
        client.push([1], np.ones((1, 9)))
        assert len(dumped(tmp_path / "out/dump/train")) == 1800

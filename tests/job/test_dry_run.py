"""A dry run refuses what the run would, and leaves nothing."""

import os
from pathlib import Path

import pytest
import torch

from psgpu import InputError, JobError
from tests.making import table_text
from tests.running import MODELS, run, train_here


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data.csv").write_text("label,città\n1,a\n0,b\n", encoding="utf-8")
    return {"train": tmp_path / "data.csv", "output": tmp_path / "out"}


@pytest.mark.parametrize(
    "mistake",
    [
        {"model": "DEEPFM"},
        {"model": "absent_module:Mine"},
        {"model": f"{MODELS}:WrongShape"},
        {"model_arg": {"depht": 3}},
        {"dump_fields": "predicton"},
        {"dump_param": "weight"},
        {"stat_vars": "clicks"},
        {"comm_hook": "fp8"},
        {"servers": "unix:absent.sock", "token_file": "absent.txt"},
        {"servers": "unix:absent.sock", "tls_ca": "absent.pem"},
    ],
    ids=str,
)
def test_a_dry_run_gives_the_runs_own_refusal(job, mistake):
    with pytest.raises(InputError) as dry:
        train_here(**job, **mistake, dry_run=True)
    assert not job["output"].exists()
    with pytest.raises(InputError) as real:
        train_here(**job, **mistake)
    assert str(dry.value) == str(real.value)


def test_a_dry_run_refuses_directories_that_cannot_be_made(job, tmp_path):
    for output in (job["train"] / "out", tmp_path / ("x" * 300) / "out", "/proc/psgpu/out"):
        with pytest.raises(InputError, match="^--output"):
            train_here(**job | {"output": output}, dry_run=True)
    pytest.importorskip("tensorboard")
    with pytest.raises(InputError, match="^--tensorboard .* is not a directory"):
        train_here(**job, tensorboard=job["train"], dry_run=True)


def test_a_dry_run_gives_the_model_a_process_group_where_the_run_would(job, caplog, monkeypatch):
    job |= {"model": f"{Path(__file__).with_name('failing_models.py')}:ForTwoProcesses", "dry_run": True}
    train_here(**job, workers=2)
    assert not torch.distributed.is_initialized()
    with pytest.raises(JobError, match="process group"):
        train_here(**job, workers=1)

    monkeypatch.delattr(torch.distributed.Backend, "FAKE", raising=False)
    train_here(**job, workers=2)
    assert "the model was not tried" in caplog.text


def test_a_dry_run_tries_the_stages_and_the_stored_weights(job, tmp_path):
    pipeline = job | {"model": f"{MODELS}:Staged", "workers": 1, "pipeline_stages": 2, "dry_run": True}
    train_here(**pipeline)
    with pytest.raises(InputError, match="do not give the logits"):
        train_here(**pipeline, model_arg={"crooked": True})

    train_here(**job | {"output": tmp_path / "first"}, hidden=(4,))
    with pytest.raises(InputError, match=r"of shape .*4.*, and the model has .*5"):
        train_here(**job, init_from=tmp_path / "first", hidden=(5,), dry_run=True)


def test_a_dry_run_judges_a_model_as_a_workers_process_would(job):
    unbuildable = f"{Path(__file__).with_name('failing_models.py')}:Unbuildable"
    with pytest.raises(JobError, match="ZeroDivisionError: the model's own mistake"):
        train_here(**job, model=unbuildable, workers=1, dry_run=True)
    with pytest.raises(InputError, match="another __main__"):
        train_here(**job, model="__main__:Mine", workers=1, dry_run=True)


def test_a_dry_run_warns_of_the_descriptor_and_escapes_names_in_an_ascii_locale(job, tmp_path):
    (tmp_path / "fleet").write_text(table_text() + 'fs_client_param { uri: "hdfs" }')
    (tmp_path / "mine.py").write_text("from psgpu.models import Lr\nprint('from the model')\n")
    before = set(os.listdir(tmp_path))
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run("train", **job, fleet_desc=tmp_path / "fleet", model=f"{tmp_path}/mine.py:Lr", dry_run=True, env=locale)
    assert "citt\\xe0" in done.stdout and "from the model" not in done.stdout
    assert "fs_client" in done.stderr
    assert set(os.listdir(tmp_path)) == before

"""SIGTERM within a long pass, or while one is awaited: the job saves at once, and resumes to the same bits."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from tests.gpus import train_on_gpus
from tests.making import table_text, write_log
from tests.running import (
    SMOOTH_SGD,
    address_of,
    assert_same_model,
    dump_lines,
    dumped,
    published,
    run,
    saved_lines,
    serving,
    started,
    train_here,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("stopping")

MODELS = Path(__file__).with_name("stopping_models.py")


def options_for(directory, fleet_desc, model, samples, batch_size):
    """Each phase has two passes."""
    log = write_log(directory, [samples])
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"], "resume": True}
    job = {"batch_size": batch_size, "pass_size": samples // 2, "dump_fields": "prediction", "readers": 1}
    return files | SMOOTH_SGD | job | {"model": f"{MODELS}:{model}", "model_arg": {"orders": f"{directory}/orders"}}


def stop(run_job=train_here, *, signal_at=4, slow_from=0, seconds=0.06, signals=1, **options):
    """Run a job that is stopped at that call of its model. Returns its checkpoint's pass and the steps taken of it."""
    orders = {"launcher": os.getpid(), "signal_at": signal_at, "slow_from": slow_from, "seconds": seconds}
    Path(options["model_arg"]["orders"]).write_text(json.dumps(orders | {"signals": signals}))
    passed_on = []  # such a signal would end a command at once
    previous = signal.signal(signal.SIGTERM, lambda number, _: passed_on.append(number))
    try:
        with pytest.raises(psgpu.JobError, match="stopped by SIGTERM"):
            run_job(**options)
    finally:
        signal.signal(signal.SIGTERM, previous)
    progress = open_checkpoint(options["output"]).manifest.progress
    assert progress.steps > 0 and not passed_on
    return (progress.place.phase, progress.place.number), progress.steps


def assert_same_bits(output, baseline):
    assert_same_model(output, baseline, tolerance=0)
    ours, theirs = (json.loads((path / "summary.json").read_text()) for path in (output, baseline))
    assert ours.keys() == theirs.keys() and ours["tables"] == theirs["tables"]
    for phase in ("train", "eval"):
        assert ours[phase] | {"seconds": 0} == theirs[phase] | {"seconds": 0}
        assert sorted(dump_lines(output / "dump" / phase)) == sorted(dump_lines(baseline / "dump" / phase))


def test_a_job_that_stops_within_passes_again_and_again_gives_the_same_bits(fleet_desc, tmp_path, caplog):
    options = options_for(tmp_path, fleet_desc, "Stateful", samples=1600, batch_size=2)
    options |= {"dense_optimizer": "adam", "dense_lr": 0.01, "admit_after": 2, "max_keys": 250}
    options |= {"data_norm": True, "dump_param": "out.bias", "group": "3"}
    train_here(**options, output=tmp_path / "whole")

    options["output"] = output = tmp_path / "out"
    first_pass, steps = stop(**options)
    same_pass, more_steps = stop(**options)
    assert first_pass == same_pass == ("train", 0) and steps < more_steps
    assert json.loads((open_checkpoint(output).directory / "manifest.json").read())["version"] == 3
    train_here(**options | {"output": tmp_path / "next", "eval": (), "group": None}, init_from=output)
    assert f"its tables lack that pass's {more_steps} steps" in caplog.text

    before = 400 - more_steps
    second_pass, steps = stop(**options, slow_from=before + 319, signal_at=before + 319)
    assert second_pass == ("train", 1) and steps > 256  # in its second window
    before = 400 - steps
    assert stop(**options, slow_from=before + 63, signal_at=before + 63)[0] == ("eval", 0)
    train_here(**options)
    assert_same_bits(output, tmp_path / "whole")


@pytest.mark.parametrize("accessor", ["CtrCommonAccessor", "CtrDoubleAccessor"])
def test_rows_that_earlier_passes_have_left_unwritten_keep_their_delta_score(tmp_path, accessor):
    (tmp_path / "fleet").write_text(table_text(threshold=1, accessor=accessor))
    options = options_for(tmp_path, tmp_path / "fleet", "Stopping", samples=1024, batch_size=4)
    options |= {"epochs": 2, "eval": (), "dump_fields": ()}
    train_here(**options, output=tmp_path / "whole")
    stop(**options, slow_from=3 * 128 + 63, signal_at=3 * 128 + 63, output=tmp_path / "out")
    train_here(**options, output=tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "whole", tolerance=0)


def test_a_stop_within_the_first_pass_keeps_the_share_of_found_keys(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=512, batch_size=4) | {"eval": ()}
    train_here(**options, output=tmp_path / "first")
    options |= {"init_from": tmp_path / "first", "output": tmp_path / "out"}
    stop(**options)
    assert train_here(**options)["keys_found"] == 1


def test_the_history_keeps_the_progress_within_the_stopped_pass(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=512, batch_size=4) | {"output": tmp_path / "out"}
    _, steps = stop(**options)
    saved, lost = ({"event": "progress", "phase": "train", "epoch": 1, "samples": 4 * n} for n in (steps, steps + 1))
    history = tmp_path / "out/metrics.jsonl"
    history.write_text(f"{json.dumps(saved)}\n{json.dumps(lost)}\n")
    train_here(**options)
    records = list(map(json.loads, history.read_text().splitlines()))
    assert saved in records and lost not in records


def test_whoever_takes_the_tables_without_the_unfinished_pass_is_warned(fleet_desc, tmp_path, caplog):
    output = tmp_path / "out"
    _, steps = stop(**options_for(tmp_path, fleet_desc, "Stopping", samples=512, batch_size=4), output=output)
    warning = f"its tables lack that pass's {steps} steps"
    psgpu.load(output)
    assert warning in caplog.text
    assert warning in run("table", "export", output, to="parquet", output=tmp_path / "rows").stderr
    assert warning in run("table", "shrink", output, output=tmp_path / "shrunk").stderr
    with started("serve", load=output, listen="127.0.0.1:0") as server:
        caplog.clear()
        with psgpu.Tables([address_of(server)]) as tables:
            tables.load(output)
        assert warning in caplog.text
        server.terminate()
        assert warning in server.stderr.read()


def test_a_signal_from_the_scheduler_and_from_torchrun_is_one_request(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=512, batch_size=4)
    assert stop(**options, signals=2, output=tmp_path / "out")[0] == ("train", 0)


@pytest.mark.parametrize("lines", [4, 400])
def test_a_job_resumes_within_a_pass_for_which_its_pipe_command_gives_other_lines(fleet_desc, tmp_path, caplog, lines):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=1024, batch_size=4)
    options |= {"allow_pipe_command": True, "eval": (), "output": tmp_path / "out"}
    with (tmp_path / "feed").open("a") as feed:
        feed.write(f'pipe_command: "sh {tmp_path}/sample.sh"\n')
    (tmp_path / "sample.sh").write_text("cat")
    _, steps = stop(**options)
    (tmp_path / "sample.sh").write_text(f"tail -n {lines}")
    assert train_here(**options)["train"]["samples"] == max(lines, 4 * (steps + 1))
    assert "has other keys now" in caplog.text


def test_two_workers_stop_within_a_pass_and_one_resumes(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=600, batch_size=5)
    train_here(**options, output=tmp_path / "whole")
    stop(**options, workers=2, shards=1, output=tmp_path / "out")
    summary = train_here(**options, output=tmp_path / "out")
    assert summary["train"]["samples"] == len(dumped(tmp_path / "out/dump/train")) == 600
    assert_same_model(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("Stateful", {"workers": 2}),
        ("StoppingStages", {"workers": 1, "pipeline_stages": 2, "accumulate_steps": 2, "stat_vars": "second.clicks"}),
    ],
    ids=["workers", "stages"],
)
def test_several_processes_stop_within_a_pass_and_give_the_same_bits(fleet_desc, tmp_path, model, layout):
    options = options_for(tmp_path, fleet_desc, model, samples=240, batch_size=4) | layout | {"shards": 1}
    train_here(**options, output=tmp_path / "whole")
    stop(**options, signal_at=5, seconds=0.15, output=tmp_path / "out")
    train_here(**options, output=tmp_path / "out")
    assert_same_bits(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
def test_a_job_on_running_servers_stops_twice_within_a_pass_and_publishes_the_same(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stateful", samples=1024, batch_size=2) | {"publish_every": 1}
    train_here(**options, output=tmp_path / "whole", publish=tmp_path / "expected")
    with serving(2, fleet_desc=fleet_desc, listen="127.0.0.1:0") as servers:
        options |= {"servers": servers, "output": tmp_path / "out", "publish": tmp_path / "models"}
        assert stop(**options, slow_from=256 + 63, signal_at=256 + 63)[0] == ("train", 1)
        assert stop(**options)[0] == ("train", 1)
        train_here(**options)
    assert_same_bits(tmp_path / "out", tmp_path / "whole")
    assert published(tmp_path / "models") == published(tmp_path / "expected")
    assert sorted(os.listdir(tmp_path / "models")) == sorted(os.listdir(tmp_path / "expected"))


@pytest.mark.slow
def test_a_gpu_stops_within_a_pass_and_resumes_with_a_graph(fleet_desc, tmp_path):
    options = options_for(tmp_path, fleet_desc, "Stopping", samples=96, batch_size=8) | {"eval": ()}
    train_here(**options, output=tmp_path / "whole")
    stop(train_on_gpus, **options, signal_at=2, seconds=0.6, output=tmp_path / "out")
    assert train_on_gpus(**options, cuda_graph=True, output=tmp_path / "out")["train"]["samples"] == 96
    assert_same_model(tmp_path / "out", tmp_path / "whole")
    assert len(dumped(tmp_path / "out/dump/train")) == 96


def test_a_job_that_waits_for_its_data_saves_at_once(fleet_desc, tmp_path):
    gate = tmp_path / "gate"
    log = write_log(tmp_path, [400, 177])
    output = tmp_path / "out"
    wait = f"while [ -e {gate} ] && [ -e {output}/job.id ]; do sleep 0.05; done"  # the launcher's look does not
    (tmp_path / "slow.sh").write_text(f'read -r line; case "$line" in *id400*) {wait};; esac; echo "$line"; cat')
    with (tmp_path / "feed").open("a") as feed:
        feed.write(f'pipe_command: "sh {tmp_path}/slow.sh"\n')
    options = log.options | SMOOTH_SGD | {"fleet_desc": fleet_desc, "allow_pipe_command": True, "device": "cpu"}
    options |= {"batch_size": 32, "pass_size": 96, "dump_fields": "label"}
    gate.touch()
    with started("train", **options, output=output) as job:
        wait_until(lambda: job.poll() is not None or len(dump_lines(output / "dump/train")) == 4 * 96)
        time.sleep(0.5)  # for the fourth pass to end
        job.terminate()
        _, errors = job.communicate(timeout=60)
    assert "stopped by SIGTERM. --resume" in errors
    assert open_checkpoint(output).manifest.progress.passes == 4

    gate.unlink()
    train_here(**options, resume=True, output=output)
    train_here(**options, output=tmp_path / "whole")
    assert saved_lines(output) == saved_lines(tmp_path / "whole")


def test_a_job_that_stops_before_its_first_step_names_no_checkpoint(fleet_desc, tmp_path):
    output = tmp_path / "out"
    options = write_log(tmp_path, [400]).options | {"fleet_desc": fleet_desc, "allow_pipe_command": True}
    with (tmp_path / "feed").open("a") as feed:
        feed.write(f'pipe_command: "if [ -e {output}/job.id ]; then touch {tmp_path}/waits; sleep 300; fi; cat"\n')
    with started("train", **options, device="cpu", workers=0, output=output) as job:
        wait_until(lambda: job.poll() is not None or (tmp_path / "waits").exists())
        job.terminate()
        _, errors = job.communicate(timeout=60)
    assert errors.endswith("error: stopped by SIGTERM before the first step\n")

"""Pipeline stages and communication hooks."""

import subprocess

import numpy as np
import pytest

import psgpu
from psgpu import InputError, JobConfig
from psgpu.job.resolve.placement import Hardware, place
from tests.job.test_step_options import assert_same_job
from tests.making import write_log
from tests.running import (
    MODELS,
    assert_same_model,
    command,
    dump_lines,
    in_network,
    refusal,
    run,
    saved_scope,
    train,
    train_here,
)

pytestmark = pytest.mark.xdist_group("pipelining")


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [197])
    model = {"model": f"{MODELS}:Staged", "dense_optimizer": "sgd", "dense_lr": 0.1, "stat_vars": "second.clicks"}
    job = {
        "batch_size": 32,
        "pass_size": 64,
        "dump_fields": "prediction,first,second.hidden",
        "dump_param": "second.out.bias",
    }
    return (
        log.options
        | model
        | job
        | {"fleet_desc": fleet_desc, "eval": log.options["train"], "device": "cpu", "shards": 1}
    )


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    train_here(**options, output=(output := tmp_path_factory.mktemp("baseline")))
    return output


@pytest.mark.parametrize(
    ("schedule", "workers", "orders"),
    [("1f1b", 1, ["FFBFBFBB", "FBFBFBFB"]), ("fthenb", 1, ["FFFFBBBB"] * 2), ("1f1b", 2, None)],
)
def test_schedules_keep_their_order_and_give_the_plain_model(options, baseline, tmp_path, schedule, orders, workers):
    log = f'log="{tmp_path}/order"' if workers == 1 else None
    train(**options, workers=workers, pipeline_stages=2, pipeline_schedule=schedule, model_arg=log, output=tmp_path)
    assert_same_job(tmp_path, baseline)
    ours, theirs = (
        [line.split(")") for line in sorted(dump_lines(path / "dump/train")) if line[0] == "("]
        for path in (tmp_path, baseline)
    )
    assert {name: float(value) for name, value in ours} == pytest.approx(
        {name: float(value) for name, value in theirs}, abs=1e-5
    )
    assert not log or [(tmp_path / f"order{stage}").read_text() for stage in range(2)] == [
        order * 7 for order in orders
    ]


@pytest.mark.slow
def test_a_built_in_models_checkpoint_loads_under_any_number_of_stages(options, tmp_path):
    options = options | {
        "model": "deepfm",
        "hidden": "6,5",
        "dense_optimizer": "adam",
        "dense_lr": 0.001,
        "dump_fields": "layers.1",
    }
    options = {name: value for name, value in options.items() if name not in ("stat_vars", "dump_param")}
    train_here(**options, epochs=2, shuffle=False, output=tmp_path / "plain")
    train(**options, shuffle=False, pipeline_stages=3, output=tmp_path / "first")
    train(
        **options,
        shuffle=False,
        pipeline_stages=2,
        compile="forward-train",
        compile_backend="aot_eager",
        init_from=tmp_path / "first",
        output=tmp_path / "second",
    )
    assert_same_model(tmp_path / "second", tmp_path / "plain")


def test_a_model_without_sound_stages_is_refused(options, tmp_path):
    assert "do not give the logits" in refusal(
        "train", **options, pipeline_stages=2, model_arg="crooked=true", output=tmp_path
    )


@pytest.mark.slow
def test_16_bit_hooks_halve_the_bytes_sent(options, tmp_path):
    options = {name: options[name] for name in ("train", "data_feed", "parse_ins_id", "batch_size", "device", "shards")}
    sent = {}
    for hook in ("allreduce", "bf16"):
        job = subprocess.list2cmdline(
            command("train", **options, workers=2, hidden="1100,1100,1100", comm_hook=hook, output=tmp_path / hook)
        )
        counters = subprocess.check_output(
            in_network("sh", "-c", f"{job} >&2 && grep lo: /proc/net/dev"), text=True, timeout=200
        )
        sent[hook] = int(counters.split(":")[1].split()[0])
        assert_same_model(tmp_path / hook, tmp_path / "allreduce", tolerance=0.01)
    start = 4 * sum(value.size for name, value in saved_scope(tmp_path / "bf16").items() if "/" not in name) + (9 << 20)
    assert 0.45 < (sent["bf16"] - start) / (sent["allreduce"] - start) < 0.53


def test_a_users_hook_decides_the_gradient(options, tmp_path):
    settings = options | {"batch_size": 256, "pass_size": 256, "dump_param": ()}
    train_here(**settings | {"dense_lr": 0.2}, output=tmp_path / "plain")
    train(**settings | {"dump_param": None}, workers=2, comm_hook=f"{MODELS}:doubled", output=tmp_path / "hooked")
    assert_same_model(tmp_path / "hooked", tmp_path / "plain")


@pytest.mark.parametrize(
    ("settings", "placements"),
    [
        ({}, [[0], [0, 1], [*range(8)]]),
        ({"workers": 0}, [[0]] * 3),
        ({"accumulate_steps": 4, "workers": 2}, ["needs 2 GPUs", [0, 1], [0, 1]]),
        ({"gpus_per_worker": 0.5}, [[0, 0], [0, 0, 1, 1], [i // 2 for i in range(16)]]),
        ({"gpus_per_worker": 2}, ["needs 2 GPUs, and 1 are visible", [0, 1], [*range(8)]]),
        ({"pipeline_stages": 3}, ["needs 3 GPUs", "needs 3 GPUs", [*range(6)]]),
        ({"pipeline_stages": 2, "workers": 2}, ["needs 4 GPUs", "needs 4 GPUs", [0, 1, 2, 3]]),
        ({"pipeline_stages": 2, "gpus_per_worker": 0.5}, ["exactly one GPU"] * 3),
        ({"gpus_per_worker": 1.5}, ["exactly one GPU"] * 3),
        ({"pipeline_stages": 2, "compile": "complete-update"}, ["do not go with --compile complete-update"] * 3),
        ({"pipeline_stages": 2, "accumulate_steps": 1}, ["at least 2 micro-batches"] * 3),
        ({"threads_per_worker": 16}, [[0], [0, 1], "need 128 CPUs, and 32 are allowed"]),
    ],
    ids=str,
)
def test_placement_on_one_two_and_eight_gpus(settings, placements):
    config = JobConfig(train="t", output="o", **settings)
    for gpus, expected in zip((1, 2, 8), placements, strict=True):
        hardware = Hardware(cpus=32, gpus=gpus)
        if isinstance(expected, str):
            with pytest.raises(InputError, match=expected):
                place(config, hardware)
        else:
            assert place(config, hardware).process_devices == tuple(f"cuda:{gpu}" for gpu in expected)


def test_a_dry_run_names_every_process_and_starts_nothing(options, tmp_path):
    printed = run("train", **options, workers=2, pipeline_stages=2, dry_run=True, output=tmp_path / "out").stdout
    assert all(
        text in printed
        for text in ("worker 1 stage 1: cpu", "server 0: cpu", "table 0: CtrCommon", "sparse (raw): 7, tags, 3")
    )
    assert not (tmp_path / "out").exists()


def test_in_this_process_a_models_own_exception_arrives(options, tmp_path):
    with pytest.raises(FileNotFoundError):
        train_here(**options, model_arg={"log": str(tmp_path / "absent/x")}, output=tmp_path)
    assert np.isfinite(
        psgpu.train(JobConfig(**options, workers=0, output=tmp_path)).root_scope["second.out.bias"]
    ).all()

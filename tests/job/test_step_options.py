"""Options that change how a step is computed, and must not change what it computes."""

import re

import numpy as np
import pytest
import torch

from psgpu import InputError, JobConfig
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, check_room
from psgpu.job.resolve.placement import Hardware, place
from psgpu.job.resolve.resolution import step_plan
from psgpu.models import Batch, Schema, WideDeep
from psgpu.models.loader import load_variables
from psgpu.schema import TableSchema
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from tests.making import write_log
from tests.running import DEVICE, MODELS, assert_same_model, dumped, refusal, run, saved_scope, train, train_here

pytestmark = pytest.mark.xdist_group("step")
TWO = {"workers": 2, "shards": 1, "gpus_per_worker": 0.5 if DEVICE == "cuda" else None}


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [197])
    model = {"model": f"{MODELS}:Smooth", "dense_optimizer": "sgd", "dense_lr": 0.1, "dense_lr_decay": 0.9}
    job = {"batch_size": 32, "pass_size": 64, "dump_fields": "prediction,hidden", "stat_vars": "clicks"}
    return log.options | model | job | {"fleet_desc": fleet_desc, "eval": log.options["train"]}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train_here(**options, output=output)
    return output


def assert_same_job(output, baseline):
    assert_same_model(output, baseline)
    for phase in ("train", "eval"):
        ours, theirs = (
            {key: ",".join(row.values()).split(",") for key, row in sorted(dumped(path / "dump" / phase).items())}
            for path in (output, baseline)
        )
        assert ours.keys() == theirs.keys()
        np.testing.assert_allclose(np.float64([*ours.values()]), np.float64([*theirs.values()]), atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [TWO, *[{}] * (DEVICE == "cuda")], ids=str)
def test_triton_gives_numbas_model(options, baseline, tmp_path, layout):
    pytest.importorskip("triton")
    train(**options, **layout, kernels="triton", output=tmp_path)
    assert_same_job(tmp_path, baseline)


CASES = [
    ({"compile": "forward-train", "compile_backend": "aot_eager"}, 1),
    ({"compile": "complete-update"}, 1),
    ({"compile": "complete-update", "compile_backend": "aot_eager", "accumulate_steps": 3, **TWO}, 4),
]
if DEVICE == "cuda":
    CASES += [({"compile": "complete-update", "compile_mode": "reduce-overhead"}, 1)]
    CASES += [({"compile": "forward-train", "compile_backend": "cudagraphs", "accumulate_steps": 2}, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("settings", "graphs"), CASES, ids=str)
def test_compiled_steps_give_eagers_model_and_compile_once(options, baseline, tmp_path, settings, graphs):
    done = run(
        "train", **options, **settings, device=DEVICE, output=tmp_path, env={"TORCH_LOGS": "recompiles,graph_code"}
    )
    assert len(re.findall(r"\[\d+/\d+\] .* TRACED GRAPH", done.stderr)) == graphs and "Recompiling" not in done.stderr
    assert_same_job(tmp_path, baseline)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("choice", "optimizer"), [("forward-train", "sgd"), ("complete-update", "adam"), ("complete-update", "adagrad")]
)
def test_a_compiled_step_follows_a_weight_load_without_a_retrace(choice, optimizer):
    schema, device = Schema("label", None, ("x",), (2,), (), (TableSchema(0, ("a", "b"), 3, 0),)), torch.device(DEVICE)
    torch.compiler.reset()
    results = []
    for settings in ({}, {"compile": choice, "compile_backend": "inductor" if DEVICE == "cuda" else "aot_eager"}):
        torch.manual_seed(0)
        config = JobConfig(
            train="t", output="o", dense_optimizer=optimizer, dense_lr=0.01, dense_lr_decay=0.9, **settings
        )
        model, other = (WideDeep(schema, [4], batch_norm=False).to(device) for _ in range(2))
        dense = DenseStep(
            model,
            dict(model.named_parameters()),
            step_plan(config, micro_batches=1),
            bf16=False,
            capture=Capture(model),
            group=Group(),
            device=Device(device),
        )
        for step in range(6):
            if step == 3:
                load_variables(model, other.state_dict(), "other")
            with device:
                inputs = Batch((torch.randn(8, 2, 3),), torch.randn(8, 2), torch.rand(8).round(), torch.ones(8))
                share = inputs.weight / 8
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                results.append(dense.train(inputs, share)[0].clone())
    torch.testing.assert_close(results[6:], results[:6])


@pytest.mark.gpu
def test_bf16_is_close_and_keeps_float32_weights(options, baseline, tmp_path):
    train_here(**options, precision="bf16", device=DEVICE, output=tmp_path)
    assert_same_model(tmp_path, baseline, tolerance=0.02)
    ours, theirs = saved_scope(tmp_path)["out.weight"], saved_scope(baseline)["out.weight"]
    assert ours.dtype == np.float32 and np.abs(ours - theirs).max() > 1e-6


@pytest.mark.parametrize("layout", [{}, TWO], ids=str)
def test_gradient_merge_gives_the_plain_model(options, baseline, tmp_path, layout):
    train(**options, **layout, accumulate_steps=5, output=tmp_path)
    assert_same_job(tmp_path, baseline)


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"device": "cuda"}, 0, "--device cuda: (no GPU is visible|this build of torch has no CUDA)"),
        ({"workers": 3}, 2, "needs 3 GPUs, and 2 are visible"),
        ({"workers": 5, "gpus_per_worker": 0.5}, 2, "needs 3 GPUs"),
        ({"gpus_per_worker": 0.5}, 0, "needs a GPU"),
        ({"kernels": "numba"}, 1, "only on the CPU"),
        ({"compile": "forward-train", "compile_backend": "cudagraphs"}, 0, "need a GPU"),
        ({"compile": "forward-train", "compile_backend": "aot_eager", "compile_mode": "max-autotune"}, 1, "no mode"),
        ({"compile_backend": "inductor"}, 1, "no effect without --compile"),
    ],
)
def test_what_the_machine_or_the_backend_lacks_is_refused(settings, gpus, message):
    with pytest.raises(InputError, match=message):
        place(JobConfig(fleet_desc="f", train="t", output="o", **settings), Hardware(cpus=16, gpus=gpus))


def test_a_model_that_cannot_be_compiled_is_refused(options, tmp_path):
    settings = options | {"model_arg": "pause_at=1", "compile": "complete-update", "compile_backend": "aot_eager"}
    assert "cannot be compiled" in refusal("train", **settings, device="cpu", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_pass_size_that_a_refusal_names_fits():
    keys = np.random.default_rng(0).zipf(1.3, 400_000)
    room = 100 * len(np.unique(keys))
    with pytest.raises(InputError, match=r"a pass of 400,000 samples needs .* --pass-size \d+") as refused:
        check_room(room, 72 * len(np.unique(keys)), len(keys), 512)
    size = int(str(refused.value).split("--pass-size ")[1].split(",")[0])
    assert size > 50_000 and size % 512 == 0
    check_room(room, 72 * len(np.unique(keys[:size])), size, 512)

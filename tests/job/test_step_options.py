"""Options that change how a step is computed, and must not change what it computes."""

import re

import numpy as np
import pytest
import torch

from psgpu import JobConfig
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.job.resolve.resolution import step_plan
from psgpu.models import Batch, Schema, WideDeep
from psgpu.models.loader import load_variables
from psgpu.schema import TableSchema
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from tests.making import write_log
from tests.running import (
    DEVICE,
    SMOOTH_SGD,
    assert_same_job,
    assert_same_model,
    refusal,
    run,
    saved_scope,
    train,
    train_here,
)

pytestmark = pytest.mark.xdist_group("step")

ONE_WORKER = {}
TWO_WORKERS = {"workers": 2, "shards": 1, "gpus_per_worker": 0.5 if DEVICE == "cuda" else None}
TRITON_LAYOUTS = [TWO_WORKERS]
COMPILED_CASES = [  # the options, and how many graphs all workers together compile
    ({"compile": "forward-train", "compile_backend": "aot_eager"}, 1),
    ({"compile": "complete-update"}, 1),
    ({"compile": "complete-update", "compile_backend": "aot_eager", "accumulate_steps": 3, **TWO_WORKERS}, 4),
]
if DEVICE == "cuda":
    TRITON_LAYOUTS.append(ONE_WORKER)
    COMPILED_CASES.append(({"compile": "complete-update", "compile_mode": "reduce-overhead"}, 1))
    COMPILED_CASES.append(({"compile": "forward-train", "compile_backend": "cudagraphs", "accumulate_steps": 2}, 1))


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [197])
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"]}
    job = {"batch_size": 32, "pass_size": 64, "dense_lr_decay": 0.9, "dump_fields": "prediction,hidden"}
    return files | SMOOTH_SGD | job


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train_here(**options, output=output)
    return output


@pytest.mark.gpu
@pytest.mark.parametrize("layout", TRITON_LAYOUTS, ids=str)
def test_triton_gives_numbas_model(options, baseline, tmp_path, layout):
    pytest.importorskip("triton")
    train(**options, **layout, kernels="triton", output=tmp_path)
    assert_same_job(tmp_path, baseline)


@pytest.mark.gpu
@pytest.mark.parametrize(("settings", "graphs"), COMPILED_CASES, ids=str)
def test_compiled_steps_give_eagers_model_and_compile_once(options, baseline, tmp_path, settings, graphs):
    logging = {"TORCH_LOGS": "recompiles,graph_code"}
    log = run("train", **options, **settings, device=DEVICE, output=tmp_path, env=logging).stderr
    assert len(re.findall(r"\[\d+/\d+\] .* TRACED GRAPH", log)) == graphs
    assert "Recompiling" not in log
    assert_same_job(tmp_path, baseline)


def logits_around_a_weight_load(**settings):
    """Take six steps, with other weights loaded after the third. Only the first step may compile."""
    table = TableSchema(id=0, slots=("a", "b"), width=3, embed_w=0)
    schema = Schema(label="label", show=None, dense=("x",), dense_widths=(2,), sparse=(), tables=(table,))
    device = torch.device(DEVICE)
    torch.manual_seed(0)
    model = WideDeep(schema, hidden=[4]).to(device)
    other_model = WideDeep(schema, hidden=[4]).to(device)
    config = JobConfig(train="t", output="o", dense_lr=0.01, dense_lr_decay=0.9, **settings)
    dense = DenseStep(
        model,
        dict(model.named_parameters()),
        step_plan(config, micro_batches=1),
        targets=schema.targets,
        bf16=False,
        capture=Capture(model),
        group=Group(),
        device=Device(device),
    )
    logits = []
    for step in range(6):
        if step == 3:
            load_variables(model, other_model.state_dict(), "other")
        with device:
            pooled = torch.randn(8, 2, 3)
            batch = Batch((pooled,), dense=torch.randn(8, 2), label=torch.rand(8).round(), weight=torch.ones(8))
        share = batch.weight / 8
        with torch.compiler.set_stance("default" if step == 0 else "fail_on_recompile"):
            logits.append(dense.train(batch, share).logits.clone())
    return logits


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("choice", "optimizer"), [("forward-train", "sgd"), ("complete-update", "adam"), ("complete-update", "adagrad")]
)
def test_a_compiled_step_follows_a_weight_load_without_a_retrace(choice, optimizer):
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    torch.compiler.reset()
    eager = logits_around_a_weight_load(dense_optimizer=optimizer)
    compiled = logits_around_a_weight_load(dense_optimizer=optimizer, compile=choice, compile_backend=backend)
    torch.testing.assert_close(compiled, eager)


@pytest.mark.gpu
def test_bf16_is_close_and_keeps_float32_weights(options, baseline, tmp_path):
    train_here(**options, precision="bf16", device=DEVICE, output=tmp_path)
    assert_same_model(tmp_path, baseline, tolerance=0.02)
    ours = saved_scope(tmp_path)["out.weight"]
    theirs = saved_scope(baseline)["out.weight"]
    assert ours.dtype == np.float32 and np.abs(ours - theirs).max() > 1e-6


@pytest.mark.parametrize("layout", [ONE_WORKER, TWO_WORKERS], ids=str)
def test_gradient_merge_gives_the_plain_model(options, baseline, tmp_path, layout):
    train(**options, **layout, accumulate_steps=5, output=tmp_path)
    assert_same_job(tmp_path, baseline)


def test_a_model_that_cannot_be_compiled_is_refused(options, tmp_path):
    settings = options | {"model_arg": "pause_at=1", "compile": "complete-update", "compile_backend": "aot_eager"}
    assert "cannot be compiled" in refusal("train", **settings, device="cpu", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()

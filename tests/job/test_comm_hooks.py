"""Summing the dense gradients over workers: in several buckets, in 16 bits, and by a user's hook."""

import shlex
import subprocess

import numpy as np
import pytest
import torch

from psgpu.models import Schema
from psgpu.schema import TableSchema
from psgpu.worker.dense.reducer import BUCKET_BYTES
from tests.making import write_log
from tests.running import MODELS, SMOOTH_SGD, assert_same_model, command, in_network, saved_scope, train, train_here
from tests.user_models import Wide

pytestmark = pytest.mark.xdist_group("hooks")


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [197])  # seven steps
    job = {"fleet_desc": fleet_desc, "batch_size": 32, "device": "cpu", "shards": 1}
    return log.options | SMOOTH_SGD | job | {"model": f"{MODELS}:Wide"}


@pytest.fixture(scope="module")
def one_worker(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("one_worker")
    train_here(**options, output=output)
    return output


@pytest.fixture(scope="module")
def initial_weights():
    """Those of the hidden layers, as a job with seed 0 draws them."""
    table = TableSchema(id=0, slots=("7", "tags", "3"), width=9, embed_w=0)
    torch.manual_seed(0)
    model = Wide(Schema(label="label", show=None, dense=("x",), dense_widths=(2,), sparse=(), tables=(table,)))
    return {name: value.numpy() for name, value in model.state_dict().items() if name.startswith("hidden.")}


def assert_same_updates(output, expected, initial_weights, share):
    """Each layer may be off by this share of what training changed it by, which for a wide layer is little."""
    ours = saved_scope(output)
    theirs = saved_scope(expected)
    for name, initial in initial_weights.items():
        update = np.linalg.norm(theirs[name] - initial)
        assert 0 < update < 0.5 * np.linalg.norm(initial), "these are not the job's initial weights"
        assert np.linalg.norm(ours[name] - theirs[name]) < share * update, name


def test_several_buckets_on_two_workers_give_one_workers_model(options, one_worker, initial_weights, tmp_path):
    assert sum(weights.nbytes > BUCKET_BYTES for weights in initial_weights.values()) == 2  # so there are three buckets
    train(**options, workers=2, output=tmp_path)
    assert_same_model(tmp_path, one_worker, tolerance=1e-5)
    assert_same_updates(tmp_path, one_worker, initial_weights, share=1e-3)


def bytes_sent_by_job(**options):
    """Train in a network namespace, whose loopback then has carried nothing else."""
    job = shlex.join(command("train", **options))
    line = subprocess.check_output(in_network("sh", "-c", f"{job} >&2 && grep lo: /proc/net/dev"), timeout=200)
    counters = line.partition(b":")[2].split()
    return int(counters[0])


@pytest.mark.slow
def test_16_bit_hooks_halve_the_bytes_sent(options, one_worker, initial_weights, tmp_path):
    weight_bytes = sum(value.nbytes for name, value in saved_scope(one_worker).items() if "/" not in name)
    other_bytes = weight_bytes + (9 << 20)  # the first worker's initial weights, and the metrics' histograms
    gradient_bytes = {}
    for hook in ("allreduce", "fp16", "bf16"):
        sent = bytes_sent_by_job(**options, workers=2, comm_hook=hook, output=tmp_path / hook)
        gradient_bytes[hook] = sent - other_bytes
    for hook, share in (("fp16", 0.003), ("bf16", 0.02)):  # they keep 11 and 8 bits
        assert 0.45 < gradient_bytes[hook] / gradient_bytes["allreduce"] < 0.53
        assert_same_model(tmp_path / hook, one_worker, tolerance=0.01)
        assert_same_updates(tmp_path / hook, one_worker, initial_weights, share)


def test_a_users_hook_decides_the_gradient(options, tmp_path):
    one_step = options | {"model": f"{MODELS}:Smooth", "batch_size": 256}
    train_here(**one_step | {"dense_lr": 2 * options["dense_lr"]}, output=tmp_path / "plain")
    train(**one_step, workers=2, comm_hook=f"{MODELS}:doubled", output=tmp_path / "hooked")
    assert_same_model(tmp_path / "hooked", tmp_path / "plain")

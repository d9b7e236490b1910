"""--sparse-l2, --weight-decay and --grad-clip in whole jobs, against a plain loop with autograd and torch.optim."""

import numpy as np
import pytest
import torch
from torch import nn

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.paddle.descriptor import read_descriptor
from tests.gpus import train_on_gpus
from tests.making import table_text, write_log
from tests.running import MODELS, assert_same_model, saved_lines, saved_scope, train, train_here

pytestmark = pytest.mark.xdist_group("regularisation")

SAMPLES = 70
BATCH_SIZE = 24
WIDTH = 3
SPARSE_RATE = 0.05
DENSE_RATE = 0.1
RATE_DECAY = 0.8
SPARSE_L2 = 0.5
WEIGHT_DECAY = 0.3
LARGEST_NORM = 0.05
WEIGHTS = slice(3, None)  # in a line of a table with the naive rule


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"), [SAMPLES])


@pytest.fixture(scope="module")
def options(log):
    """They start from a trained checkpoint, in which every key has its embedx."""
    fleet_desc = log.directory / "fleet"
    fleet_desc.write_text(table_text("naive", dim=WIDTH - 1, learning_rate=SPARSE_RATE, initial_range=0.5))
    plain = log.options | {"fleet_desc": fleet_desc, "model": f"{MODELS}:Staged", "shuffle": False}
    plain |= {"batch_size": BATCH_SIZE, "dense_optimizer": "sgd", "dense_lr": DENSE_RATE, "stat_vars": "second.clicks"}
    train_here(**plain, output=log.directory / "start")
    start = {"init_from": log.directory / "start", "init_parts": "tables,dense", "dense_lr_decay": RATE_DECAY}
    return plain | start | {"sparse_l2": SPARSE_L2, "weight_decay": WEIGHT_DECAY, "grad_clip": LARGEST_NORM}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train_here(**options, output=output)
    return output


def staged_logits(parameters, pooled, dense):
    """What the model Staged computes."""

    def linear(name, inputs):
        return nn.functional.linear(inputs, parameters[f"{name}.weight"], parameters[f"{name}.bias"])

    hidden = linear("first.0", torch.cat([pooled.flatten(1), dense], 1)).tanh()
    return linear("second.out", linear("second.hidden.0", hidden).tanh()).squeeze(1) + pooled[:, :, 0].sum(1)


def plain_training(log, start):
    """Return the weights of each key, and the dense parameters, after one epoch."""
    rows = {key: nn.Parameter(torch.tensor(line[WEIGHTS])) for key, line in saved_lines(start).items()}
    scope = saved_scope(start)
    names = [f"{layer}.{kind}" for layer in ("first.0", "second.hidden.0", "second.out") for kind in ("weight", "bias")]
    parameters = {name: nn.Parameter(torch.tensor(scope[name])) for name in names}
    sparse = torch.optim.SGD(rows.values(), lr=SPARSE_RATE)
    dense = torch.optim.SGD(parameters.values(), lr=DENSE_RATE, weight_decay=WEIGHT_DECAY)  # decoupled, for SGD
    for first in range(0, SAMPLES, BATCH_SIZE):
        own = slice(first, first + BATCH_SIZE)
        bags = [bag for sample in log.bags[own] for bag in sample]
        pooled = torch.stack([sum((rows[key] for key in bag), torch.zeros(WIDTH)) for bag in bags]).view(-1, 3, WIDTH)
        logits = staged_logits(parameters, pooled, torch.tensor(log.dense[own]).float())
        labels = torch.tensor(log.labels[own]).float()
        summed_loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        touched = {key for bag in bags for key in bag}
        (summed_loss + SPARSE_L2 / 2 * sum(rows[key].square().sum() for key in touched)).backward()

        for parameter in parameters.values():
            parameter.grad /= len(labels)
        assert nn.utils.clip_grad_norm_(parameters.values(), LARGEST_NORM) > LARGEST_NORM
        for optimizer in (sparse, dense):
            optimizer.step()
            optimizer.zero_grad()
        dense.param_groups[0]["lr"] *= RATE_DECAY
    return rows, parameters


def test_a_job_follows_autograd_on_the_penalised_loss(log, options, baseline):
    rows, parameters = plain_training(log, options["init_from"])
    lines = saved_lines(baseline)
    scope = saved_scope(baseline)
    assert lines.keys() == rows.keys()
    for key, row in rows.items():
        np.testing.assert_allclose(lines[key][WEIGHTS], row.detach(), atol=2e-6)
    for name, parameter in parameters.items():
        np.testing.assert_allclose(scope[name], parameter.detach(), atol=2e-6, err_msg=name)


def test_the_penalty_is_not_stored_with_the_tables(options, baseline):
    assert open_checkpoint(baseline).descriptor().tables == read_descriptor(str(options["fleet_desc"])).tables


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_compiled_update_gives_the_plain_model(options, baseline, tmp_path, micro_batches):
    torch.compiler.reset()
    compiled = {"compile": "complete-update", "compile_backend": "aot_eager"}
    train_here(**options, **compiled, accumulate_steps=micro_batches, output=tmp_path)
    assert_same_model(tmp_path, baseline)


@pytest.mark.gpu
def test_replayed_steps_give_the_plain_model(options, baseline, tmp_path):
    summary = train_on_gpus(**options, cuda_graph=True, output=tmp_path)
    assert summary["workers"][0]["graphs"] >= 1
    assert_same_model(tmp_path, baseline)


@pytest.mark.slow
def test_two_workers_of_two_stages_give_the_plain_model(options, baseline, tmp_path):
    train(**options, workers=2, pipeline_stages=2, shards=1, device="cpu", output=tmp_path)
    assert_same_model(tmp_path, baseline)

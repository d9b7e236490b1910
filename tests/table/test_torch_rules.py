"""The rules torch_adagrad and torch_sparse_adam on one server, against torch.optim."""

import numpy as np
import pytest
import torch

import psgpu
from psgpu.config.paddle.descriptor import parse_descriptor, read_descriptor
from psgpu.table.layout import MOST_STEPS
from psgpu.table.sparse_table import Table
from tests.beside_torch import IDS, OPTIMIZERS, WIDTH, BesideTorch, client_of, vectors
from tests.making import table_config, table_text
from tests.running import ROOT


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_a_served_table_follows_torch_with_its_defaults(rule):
    with psgpu.serve(width=WIDTH, rule=rule) as address, psgpu.Client(address) as client:
        both = BesideTorch(client, rule, lr=OPTIMIZERS[rule]([torch.zeros(1)]).defaults["lr"])
        both.train(500)
        assert both.difference() < 2e-7
        assert both.theirs.weight.abs().max() > 0.025  # they began within 0.01


@pytest.mark.parametrize(
    ("rule", "ours", "theirs"),
    [
        ("torch_adagrad", {"initial_g2sum": 0.1, "ada_epsilon": 0.01}, {"initial_accumulator_value": 0.1, "eps": 0.01}),
        ("torch_sparse_adam", {"beta1_decay_rate": 0, "beta2_decay_rate": 0.9}, {"betas": (0.0, 0.9)}),
        ("torch_sparse_adam", {"ada_epsilon": 0.01}, {"eps": 0.01}),
    ],
    ids=str,
)
def test_a_descriptors_settings_are_torchs(rule, ours, theirs):
    text = table_text(rule, WIDTH, accessor="DownpourSparseValueAccessor", **ours)
    with client_of(parse_descriptor(text, "test")) as client:
        both = BesideTorch(client, rule, **theirs)
        both.train(100)
        both.assert_same()


def test_the_examples_tables_follow_torch():
    descriptor = read_descriptor(str(ROOT / "examples/torch.prototxt"))
    assert descriptor.warning is None
    with client_of(descriptor) as client:
        for table, (rule, rate) in enumerate({"torch_adagrad": 0.05, "torch_sparse_adam": 0.001}.items()):
            both = BesideTorch(client, rule, table, lr=rate)
            both.train(20)
            both.assert_same()


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_the_first_push_counts_whatever_its_shows_and_no_bound_stops_it(rule):
    with client_of(vectors(rule, rate=1000, initial_range=0)) as client:
        client.push([7], [[3, -0.25, 0, 1]], show=50)
        np.testing.assert_allclose(client.pull([7]), [[-1000, 1000, 0, -1000]], rtol=1e-5)


def test_paddles_adam_is_not_torchs_where_rows_miss_steps():
    with client_of(vectors("adam")) as client:
        both = BesideTorch(client, "torch_sparse_adam")
        both.train(20)
        assert both.difference() > 0.01


def test_a_step_without_an_id_does_not_count_though_torchs_does():
    with client_of(vectors("torch_sparse_adam")) as client:
        both = BesideTorch(client, "torch_sparse_adam")
        both.train(3)
        both.ours(IDS[:0]).sum().backward()
        both.ours.step()
        both.train(3)  # torch has been spared the empty one
        both.assert_same()


def push_one(table, key, step=0):
    table.push(np.uint64([key]), np.float32([[1, 0, -1]]), np.ones((1, table.config.width), np.float32), step=step)


@pytest.mark.parametrize(
    "case",
    [
        {"rule": "torch_sparse_adam"},
        {"rule": "torch_sparse_adam", "accessor": "DownpourSparseValueAccessor", "dim": WIDTH},
        {"rule": "adagrad", "embed_rule": "torch_sparse_adam"},
    ],
    ids=str,
)
def test_the_rows_bring_the_count_of_steps_along(case):
    config = table_config(**case)
    table = Table(config, seed=0)
    for key, step in ((1, 0), (2, 7), (3, 0), (4, 5)):  # the last is a late part of an earlier step
        push_one(table, key, step)
    assert table.steps == 8
    stored = table.scan(0, 10).rows

    restored = Table(config, seed=0)
    restored.restore(stored)
    written = Table(config, seed=0)
    written.write(stored.keys, stored.rows, config)
    reopened = Table(config, seed=0, store=table.store)
    reopened.recount_steps()
    assert restored.steps == written.steps == reopened.steps == 8

    without_newest = Table(config, seed=0)
    without_newest.restore(stored.take(np.flatnonzero(stored.keys != 3)))
    assert without_newest.steps == 7


def test_the_count_stays_at_its_limit():
    table = Table(table_config("torch_sparse_adam"), seed=0)
    push_one(table, key=1, step=2**64 - 1)
    push_one(table, key=1)
    assert table.steps == MOST_STEPS


@pytest.mark.parametrize("step", [0, -1, 1.5, 2**64, "1"])
def test_a_wrong_number_of_a_step_is_refused(step):
    with client_of(vectors("torch_sparse_adam")) as client:
        with pytest.raises(psgpu.InputError, match="it must be a whole number from 1"):
            client.push([7], np.ones((1, WIDTH)), step=step)
        assert not client.pull([7], found=True)[1].any()

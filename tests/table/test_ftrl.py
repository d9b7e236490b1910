"""FTRL-Proximal against its paper: McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches"."""

import math

import numpy as np
import pytest
import torch

from psgpu.table import layout
from psgpu.table.rules import apply_pushes
from psgpu.table.sparse_table import Table
from tests.making import table_config

WIDTH = 9


class Row:
    """One row of a table, whose embedx exists."""

    def __init__(self, **settings):
        self.config = table_config("ftrl", **settings)
        self.keys = np.uint64([7])
        table = Table(self.config, seed=0)
        self.layout = table.layout
        self.rows = table.read(self.keys)
        self.push(np.zeros(WIDTH))

    @property
    def weights(self):
        return self.rows[0, self.layout.weights : self.layout.embed_state].copy()

    def push(self, grad):
        apply_pushes(self.layout)(
            settings=layout.settings(self.config),
            seed=np.uint64(0),
            keys=self.keys,
            rows=self.rows,
            targets=np.int32([0]),
            counts=np.float32([[3, 1, 0]]),  # the rule does not divide by show
            grads=np.float32([grad]),
            scale=1.0,
        )


def algorithm_1(examples, labels, alpha, beta, lambda1, lambda2):
    """Per-coordinate FTRL-Proximal with L1 and L2 regularisation for logistic regression. Yields each round's w."""
    z = [0.0] * WIDTH
    n = [0.0] * WIDTH
    for x, y in zip(examples, labels, strict=True):
        w = [0.0] * WIDTH
        for i in range(WIDTH):
            if abs(z[i]) > lambda1:
                w[i] = -(z[i] - math.copysign(lambda1, z[i])) / ((beta + math.sqrt(n[i])) / alpha + lambda2)
        yield w
        p = 1 / (1 + math.exp(-np.dot(x, w)))
        for i in np.flatnonzero(x):
            g = (p - y) * x[i]
            sigma = (math.sqrt(n[i] + g * g) - math.sqrt(n[i])) / alpha
            z[i] += g - sigma * w[i]
            n[i] += g * g


@pytest.mark.parametrize(("alpha", "beta", "l1", "l2"), [(0.1, 1, 0, 0), (0.5, 0.25, 4, 2)])
def test_a_logistic_regression_takes_the_published_steps(alpha, beta, l1, l2):
    rng = np.random.default_rng(0)
    examples = rng.normal(size=(300, WIDTH)) * (rng.random((300, WIDTH)) < 0.5)
    labels = 2 * examples[:, 0] - 2 * examples[:, 1] + rng.logistic(size=300) > 0
    row = Row(learning_rate=alpha, beta=beta, l1=l1, l2=l2, initial_range=0)
    for x, y, expected in zip(examples, labels, algorithm_1(examples, labels, alpha, beta, l1, l2), strict=True):
        np.testing.assert_allclose(row.weights, expected, atol=2e-6)
        assert ((row.weights == 0) == (np.array(expected) == 0)).all()
        row.push((1 / (1 + np.exp(-x @ row.weights)) - y) * x)
    assert row.weights[0] > 0.5 > -0.5 > row.weights[1]
    assert (row.weights == 0).any() == (l1 > 0)


def test_without_penalties_it_is_adagrad_from_the_initial_weights_also_when_the_rate_changes():
    row = Row(beta=0.5, initial_range=0.5)
    expected = torch.tensor(row.weights)
    assert expected[1:].all()
    adagrad = torch.optim.Adagrad([expected], eps=0.5)
    grads = np.random.default_rng(0).normal(size=(6, WIDTH)).astype(np.float32)
    grads[:2, 3] = 0
    for rate, grad in zip([0.2, 0.2, 0.01, 0, 0, 0.3], grads, strict=True):
        row.config = table_config("ftrl", beta=0.5, learning_rate=rate)
        row.push(grad)
        adagrad.param_groups[0]["lr"] = rate
        expected.grad = torch.tensor(grad)
        adagrad.step()
        np.testing.assert_allclose(row.weights, expected, atol=1e-6)

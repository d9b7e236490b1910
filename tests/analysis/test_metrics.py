"""The metrics that a job sums over its steps, against scikit-learn's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from psgpu.analysis.metrics import auc, bucket_error, summarise
from psgpu.distributed.collectives import Group
from psgpu.schema import Schema, Target
from psgpu.worker.record.outcome import Outcome
from psgpu.worker.record.statistics import Statistics


def measure(logits, labels):
    """The metrics of one batch, which ends in a sample of padding that must not count."""
    real = torch.tensor([True] * len(labels) + [False])
    logits = torch.tensor([*logits, 9.0], dtype=torch.float32)
    labels = torch.tensor([*labels, 1.0], dtype=torch.float32)
    schema = Schema(features=(), dense_features=(), targets=(Target(name="click"),), tables=())
    statistics = Statistics(schema, negative_rate=1, device=torch.device("cpu"))
    statistics.add([Outcome(logits, labels[:, None], real[:, None], torch.ones_like(labels), real, [])], trains=True)
    return summarise(**{name: tensor.numpy() for name, tensor in statistics.summed(Group()).items()})


@pytest.mark.parametrize(("mean", "spread"), [(-1, 1.5), (-7.4, 1), (-6.9, 0.1)])
def test_metrics_match_scikit_learn_also_when_clicks_are_rare(mean, spread):
    rng = np.random.default_rng(0)
    logits = rng.normal(mean, spread, 200_000).astype(np.float32)
    rates = 1 / (1 + np.exp(-logits.astype(float)))
    labels = (rng.random(len(logits)) < rates).astype(float)
    found = measure(logits.tolist(), labels.tolist())
    assert found["auc"] == pytest.approx(sk.roc_auc_score(labels, logits), abs=2e-5)
    expected = {
        "samples": len(labels),
        "logloss": sk.log_loss(labels, rates),
        "mae": sk.mean_absolute_error(labels, rates),
        "rmse": sk.root_mean_squared_error(labels, rates),
        "actual_ctr": labels.mean(),
        "predicted_ctr": rates.mean(),
        "copc": labels.mean() / rates.mean(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(-120, 120), st.sampled_from([0, 1])), min_size=1, max_size=30))
def test_any_batch_has_scikit_learns_metrics(samples):
    eighths, labels = np.array(samples).T
    logits = eighths / 8  # no two of these share a bucket, so the AUC is exact
    rates = 1 / (1 + np.exp(-logits))
    expected = {
        "samples": len(labels),
        "clicks": labels.sum(),
        "logloss": sk.log_loss(labels, rates, labels=[0, 1]),
        "mae": sk.mean_absolute_error(labels, rates),
        "rmse": sk.root_mean_squared_error(labels, rates),
        "predicted_ctr": rates.mean(),
    }
    if len(set(labels)) == 2:
        expected["auc"] = sk.roc_auc_score(labels, logits)
    found = measure(logits.tolist(), labels.tolist())
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6, abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 10**12)), min_size=1, max_size=20))
def test_the_auc_of_buckets_is_scikit_learns_weighted_one(counts):
    buckets = np.array(counts)
    if not buckets.sum(axis=0).all():
        assert auc(buckets) is None
        return
    labels = np.tile([0, 1], len(buckets))
    scores = np.repeat(np.arange(len(buckets)), 2)
    assert auc(buckets) == pytest.approx(sk.roc_auc_score(labels, scores, sample_weight=buckets.ravel()), abs=1e-12)


def test_one_class_has_no_auc():
    assert measure([0.0, 1.0], [0.0, 0.0])["auc"] is None


def test_bucket_error_weighs_the_windows_that_have_enough_samples():
    buckets = np.zeros((4096, 2), np.int64)
    buckets[1024] = 7000, 3000  # 25% are predicted, and 20% more click
    buckets[2048] = 550, 450  # 50% are predicted, and 10% fewer click
    buckets[3072] = 0, 5  # too few
    assert bucket_error(buckets) == pytest.approx((0.2 * 10_000 + 0.1 * 1000) / 11_000)

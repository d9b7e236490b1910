import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from psgpu.analysis.metrics import bucket_error, summarise
from psgpu.worker.record.statistics import Statistics


def measure(logits, labels):
    statistics, logits = Statistics(torch.device("cpu")), torch.tensor([*logits, 9.0], dtype=torch.float32)
    real = torch.tensor([True] * len(labels) + [False])
    statistics.add(logits, logits.sigmoid(), torch.tensor([*labels, 1.0], dtype=torch.float32), real)
    return summarise(**{name: tensor.numpy() for name, tensor in vars(statistics).items()})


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


def test_one_class_has_no_auc():
    assert measure([0.0, 1.0], [0.0, 0.0])["auc"] is None


def test_bucket_error_weighs_the_windows_that_have_enough_samples():
    buckets = np.zeros((4096, 2), np.int64)
    buckets[1024], buckets[2048], buckets[3072] = (7000, 3000), (550, 450), (0, 5)
    assert bucket_error(buckets) == pytest.approx((0.2 * 10_000 + 0.1 * 1000) / 11_000)

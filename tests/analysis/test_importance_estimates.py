"""Importance from shuffled predictions: its value against scikit-learn, and its interval by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

from psgpu.analysis.importance_estimates import Baseline, Blocks
from psgpu.analysis.scored_rows import ScoredRows

EFFECTS = np.array([1.0, 0.0])  # on the true logit: a feature that makes the label, and pure noise
LEARNED = np.array([0.8, 0.3])  # the model leans on the noise too


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def simulate(rng, samples, kind, repeats=3, bias=-1.0):
    """Return a baseline, its rows, and for each of the two features the predictions with it shuffled."""
    features = rng.normal(size=(samples, 2))
    logits = features @ EFFECTS + bias
    shows = rng.geometric(0.2, samples).astype(float) if kind == "counts" else None
    if kind == "squared":
        labels = logits + rng.normal(size=samples)
    elif kind == "counts":
        labels = rng.binomial(shows.astype(int), sigmoid(logits)) / shows
    else:
        labels = (rng.random(samples) < sigmoid(logits)).astype(float)
    if kind == "missing":
        labels[rng.random(samples) < 0.5] = np.nan

    def model(inputs):
        return inputs @ LEARNED + bias if kind == "squared" else sigmoid(inputs @ LEARNED + bias)

    blocks = Blocks(samples, repeats)
    shuffled = [
        np.array([model(np.where(is_moved, features[blocks.donors(repeat)], features)) for repeat in range(repeats)])
        for is_moved in np.eye(2, dtype=bool)
    ]
    rows = ScoredRows(labels, model(features), shows)
    return Baseline("squared" if kind == "squared" else "binary", rows, blocks), rows, shuffled


def estimates(baseline, shuffled):
    both = [measure(own) for own in shuffled for measure in (baseline.loss_rise, baseline.auc_fall)]
    return [estimate for estimate in both if estimate]


def coverage(kind, samples, trials, truth_samples=1_000_000, **settings):
    """Return for each estimate the share of its intervals that hold the value of `truth_samples`."""
    rng = np.random.default_rng(1)
    baseline, _, shuffled = simulate(rng, truth_samples, kind, **settings)
    truths = [estimate.value for estimate in estimates(baseline, shuffled)]
    hits = []
    for _ in range(trials):
        baseline, _, shuffled = simulate(rng, samples, kind, **settings)
        pairs = zip(estimates(baseline, shuffled), truths, strict=True)
        hits.append([own.interval[0] <= truth <= own.interval[1] for own, truth in pairs if own.interval])
    return np.mean([own for own in hits if own], axis=0)


@given(samples=st.integers(2, 60), repeats=st.integers(1, 12))
def test_each_repeat_is_a_permutation_within_blocks_that_gives_every_sample_a_new_donor(samples, repeats):
    repeats = min(repeats, samples - 1)
    blocks = Blocks(samples, repeats)
    donors = np.array([blocks.donors(repeat) for repeat in range(repeats)])
    assert (np.sort(donors, axis=1) == np.arange(samples)).all()
    assert (blocks.of_sample[donors] == blocks.of_sample).all()
    assert all(len({sample, *own}) == repeats + 1 for sample, own in enumerate(donors.T))


@pytest.mark.parametrize("kind", ["clicks", "missing", "counts"])
def test_logloss_and_auc_change_as_scikit_learn_says(kind):
    baseline, rows, (shuffled, _) = simulate(np.random.default_rng(0), 503, kind)
    known = ~np.isnan(rows.labels)
    shows = np.ones(503) if rows.shows is None else rows.shows
    weights = np.concatenate([(shows * (1 - rows.labels))[known], (shows * rows.labels)[known]])

    def by(metric, predictions):
        return metric(np.repeat([0, 1], known.sum()), np.tile(predictions[known], 2), sample_weight=weights)

    assert baseline.samples == known.sum()
    assert baseline.loss == pytest.approx(by(log_loss, rows.predictions))
    assert baseline.auc == pytest.approx(by(roc_auc_score, rows.predictions))
    rise = np.mean([by(log_loss, own) for own in shuffled]) - baseline.loss
    fall = baseline.auc - np.mean([by(roc_auc_score, own) for own in shuffled])
    assert baseline.loss_rise(shuffled).value == pytest.approx(rise)
    assert baseline.auc_fall(shuffled).value == pytest.approx(fall)


def test_an_amount_has_the_squared_error_and_no_auc():
    baseline, rows, (shuffled, _) = simulate(np.random.default_rng(0), 500, "squared")
    errors = [mean_squared_error(rows.labels, own) for own in (rows.predictions, *shuffled)]
    assert baseline.loss_rise(shuffled).value == pytest.approx(np.mean(errors[1:]) - errors[0])
    assert baseline.auc is None and baseline.auc_fall(shuffled) is None


@pytest.mark.parametrize("kind", ["clicks", "missing", "counts", "squared"])
def test_95_of_100_intervals_hold_the_truth(kind):
    shares = coverage(kind, samples=1000, trials=400, truth_samples=200_000)
    assert shares.min() >= 0.91 and shares.max() <= 0.98, shares  # 400 trials have a standard error of 0.011


def test_few_clicks_give_no_interval_and_none_give_no_auc():
    baseline, _, (shuffled, _) = simulate(np.random.default_rng(0), 2000, "clicks", bias=-6)
    assert baseline.loss_rise(shuffled).interval is None and baseline.auc_fall(shuffled).interval is None
    baseline, _, (shuffled, _) = simulate(np.random.default_rng(0), 2000, "clicks", bias=-30)
    assert baseline.auc is None and baseline.auc_fall(shuffled) is None

"""Soft, missing and counted labels in a job's statistics and in dumps, against scikit-learn and expanded rows."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from psgpu.analysis.comparison import compare
from psgpu.analysis.group_auc import group_aucs, mean_auc
from psgpu.analysis.metric_changes import changes
from psgpu.analysis.quality import assess, measure
from psgpu.analysis.scored_rows import ScoredRows
from psgpu.analysis.scores import read_scores
from psgpu.config.slot import Slot
from psgpu.data.columns import choose_columns
from psgpu.distributed.collectives import Group
from psgpu.dump.dump_reader import Dump
from psgpu.dump.number_format import as_written
from psgpu.errors import InputError
from psgpu.schema import Schema, Target
from psgpu.worker.record.outcome import Outcome
from psgpu.worker.record.phase_metrics import phase_metrics
from psgpu.worker.record.statistics import Statistics
from tests.analysis.dumps import write_dump
from tests.running import run

CPU = torch.device("cpu")
CLICK = Target(name="click")
BUY = Target(name="buy")
PRICE = Target(name="price", loss="squared")
SHARED = ("clicks", "auc", "logloss", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc", "bucket_error")


def schema_of(*targets, click_counts=False):
    return Schema(features=(), dense_features=(), targets=targets, tables=(), click_counts=click_counts)


def outcome_of(logits, labels, shows=None):
    """NaN is a missing label. A row of padding is added, which must not count."""
    rows = len(labels)
    logits = torch.tensor(np.vstack([logits.reshape(rows, -1), logits.reshape(rows, -1)[:1]])).float()
    labels = torch.tensor(np.vstack([labels.reshape(rows, -1), labels.reshape(rows, -1)[:1]])).float()
    show = torch.tensor(np.append(np.ones(rows) if shows is None else shows, 1)).float()
    real = torch.arange(rows + 1) < rows
    return Outcome(logits.squeeze(1), labels.nan_to_num(), ~labels.isnan() & real[:, None], show, real, captured=[])


def job_metrics(schema, logits, labels, shows=None, *, negative_rate=1, trains=True, in_data=None):
    statistics = Statistics(schema, negative_rate, CPU)
    statistics.add([outcome_of(logits, labels, shows)], trains)
    names = [target.name for target in schema.targets] if in_data is None else in_data
    columns = choose_columns(schema, [Slot(name, holds_keys=False) for name in names], ins_id=None)
    return phase_metrics(columns, statistics.summed(Group()), gaucs={})


def random_logits(rng, *shape):
    return rng.integers(-24, 8, shape) / 8  # no two of these share a bucket, so the AUC is exact


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def as_two_samples(labels, predictions):
    """scikit-learn's arguments for soft labels."""
    return {
        "y_true": np.repeat([1, 0], len(labels)),
        "y_score": np.tile(predictions, 2),
        "sample_weight": np.concatenate([labels, 1 - labels]),
    }


def only(metrics, names=SHARED):
    return {name: metrics[name] for name in names}


def test_a_soft_label_is_that_part_of_a_click():
    rng = np.random.default_rng(0)
    logits = random_logits(rng, 20_000)
    labels = np.float32(sigmoid(logits + rng.normal(0, 1, len(logits)))).astype(float)
    exact = measure(ScoredRows(labels, sigmoid(logits)))
    assert exact["auc"] == pytest.approx(sk.roc_auc_score(**as_two_samples(labels, logits)), abs=1e-12)
    assert exact["pr_auc"] == pytest.approx(sk.average_precision_score(**as_two_samples(labels, logits)), abs=1e-12)
    assert exact["clicks"] == pytest.approx(labels.sum()) and 0 < exact["bucket_error"] < 1
    assert only(job_metrics(schema_of(CLICK), logits, labels)) == pytest.approx(only(exact), rel=1e-5)


def test_click_counts_have_the_metrics_of_the_expanded_rows():
    rng = np.random.default_rng(1)
    logits = random_logits(rng, 3000)
    shows = rng.integers(1, 50, len(logits))
    clicks = rng.binomial(shows, sigmoid(logits + 0.2))
    rates = np.float32(clicks) / np.float32(shows)
    single_labels = np.concatenate([np.arange(show) < click for show, click in zip(shows, clicks, strict=True)]) * 1.0
    expanded = job_metrics(schema_of(CLICK), logits.repeat(shows), single_labels)

    in_job = job_metrics(schema_of(CLICK, click_counts=True), logits, rates, shows)
    in_dump = measure(ScoredRows(as_written(rates), sigmoid(logits), shows * 1.0))
    for found in (in_job, in_dump):
        assert only(found) == pytest.approx(only(expanded), rel=1e-5)
        counts = [found["samples"], found["shows"], found["clicks"]]
        assert counts == [len(logits), shows.sum(), clicks.sum()] and {type(count) for count in counts} == {int}
    assert job_metrics(schema_of(CLICK), logits, rates, shows) == job_metrics(schema_of(CLICK), logits, rates)

    groups = rng.integers(0, 200, len(logits), dtype=np.int32)
    of_rows = group_aucs(ScoredRows(as_written(rates), logits, shows * 1.0), groups)
    assert mean_auc(of_rows) == mean_auc(
        group_aucs(ScoredRows(single_labels, logits.repeat(shows)), groups.repeat(shows))
    )


def test_each_target_is_measured_on_the_rows_that_have_its_label():
    rng = np.random.default_rng(2)
    logits = random_logits(rng, 500, 3)
    labels = np.column_stack([rng.random((500, 2)) < sigmoid(logits[:, :2]), rng.normal(3, 2, 500)])
    labels[rng.random(labels.shape) < 0.3] = np.nan
    found = job_metrics(schema_of(CLICK, BUY, PRICE), logits, labels)
    has = ~np.isnan(labels)

    assert found == found["labels"]["click"] | {"samples": 500, "labels": found["labels"]}
    for column, target in enumerate((CLICK, BUY)):
        alone = job_metrics(schema_of(target), logits[has[:, column], column], labels[has[:, column], column])
        assert found["labels"][target.name] == pytest.approx(alone["labels"][target.name], rel=1e-6)
    prices = labels[has[:, 2], 2]
    predicted = logits[has[:, 2], 2]
    expected = dict.fromkeys(SHARED) | {
        "samples": len(prices),
        "mae": sk.mean_absolute_error(prices, predicted),
        "rmse": sk.root_mean_squared_error(prices, predicted),
        "actual_mean": prices.mean(),
        "predicted_mean": predicted.mean(),
    }
    assert found["labels"]["price"] == pytest.approx(expected, abs=1e-6)


def test_a_target_without_labels_has_only_its_mean_prediction():
    logits = np.array([[0.0, 2], [0, 4]])
    undefined = dict.fromkeys(SHARED) | {"samples": 0}
    found = job_metrics(schema_of(CLICK, PRICE), logits, np.array([[np.nan, 1], [np.nan, 5]]), in_data=["price"])
    assert found["labels"]["click"] == undefined | {"predicted_ctr": 0.5}
    assert (found["samples"], found["auc"], found["labels"]["price"]["rmse"]) == (2, None, 1)

    found = job_metrics(schema_of(CLICK), logits[:, 0], np.zeros(2), in_data=[])
    assert found == {"samples": 2, "predicted_ctr": 0.5, "labels": {"click": undefined | {"predicted_ctr": 0.5}}}


@pytest.mark.parametrize("targets", [(CLICK,), (CLICK, BUY)])
def test_in_training_a_kept_negative_stands_for_the_dropped_ones(targets):
    rng = np.random.default_rng(3)
    schema = schema_of(*targets)
    logits = random_logits(rng, 400, len(targets))
    labels = (rng.random(logits.shape) < sigmoid(logits)) * 1.0
    if len(targets) > 1:
        labels[:50, 0] = np.nan
    times = np.where(labels[:, 0] == 0, 4, 1)
    full = job_metrics(schema, logits.repeat(times, axis=0), labels.repeat(times, axis=0))
    found = job_metrics(schema, logits, labels, negative_rate=0.25)
    assert found["samples"] == found["labels"][targets[-1].name]["samples"] == 400
    for target in targets:
        assert only(found["labels"][target.name]) == pytest.approx(only(full["labels"][target.name]), rel=1e-6)
    assert job_metrics(schema, logits, labels, negative_rate=0.25, trains=False) == job_metrics(schema, logits, labels)


@pytest.mark.parametrize("negative_rate", [1, 0.3])
def test_soft_buckets_do_not_depend_on_the_order_of_the_steps(negative_rate):
    rng = np.random.default_rng(4)
    steps = [outcome_of(random_logits(rng, 999), rng.random(999) ** 30 * (rng.random(999) < 0.5)) for _ in range(8)]
    buckets = []
    for order in (steps, steps[::-1]):
        statistics = Statistics(schema_of(CLICK), negative_rate, CPU)
        statistics.add(order, trains=True)
        buckets.append(statistics.summed(Group())["auc_buckets"])
    assert buckets[0].dtype == torch.float64 and torch.equal(*buckets)


def test_a_prediction_that_is_nan_shows_even_in_a_row_without_that_label():
    statistics = Statistics(schema_of(CLICK, BUY), 1, CPU)
    statistics.add([outcome_of(np.array([[0, np.nan]]), np.array([[1, np.nan]]))], trains=False)
    assert statistics.all_sums().isnan().any()


def test_soft_gauc_is_scikit_learns_in_any_order():
    rng = np.random.default_rng(5)
    rows = ScoredRows(rng.random(600) * (rng.random(600) < 0.7), rng.random(600).round(1))
    groups = rng.integers(0, 20, 600, dtype=np.int32)
    own_rows = [rows.take(groups == group) for group in range(20)]
    aucs = [sk.roc_auc_score(**as_two_samples(own.labels, own.predictions)) for own in own_rows]
    found = mean_auc(group_aucs(rows, groups))
    assert found == pytest.approx(np.average(aucs, weights=np.bincount(groups)), abs=1e-12)
    order = rng.permutation(600)
    assert mean_auc(group_aucs(rows.take(order), 19 - groups[order])) == found


@given(st.lists(st.floats(2**-50, 2**60, width=32) | st.sampled_from([0.0, -1 / 3, np.nan]), max_size=20))
def test_six_digits_are_those_of_c(values):
    values = np.array(values, np.float32)
    np.testing.assert_array_equal(as_written(values), [float(f"{float(value):g}") for value in values])


def test_the_change_in_a_soft_auc_lies_in_its_interval_95_times_in_100():
    rng = np.random.default_rng(6)

    def sample(count):
        logits = rng.normal(-1, 1.2, count)
        return [sigmoid(logits + rng.normal(0, noise, count)) for noise in (1.5, 1, 0.6)]

    labels, a, b = sample(200_000)
    truth = changes(labels, a, b)["auc"]
    assert truth["b"] == pytest.approx(sk.roc_auc_score(**as_two_samples(labels, b)), abs=1e-10)
    intervals = [changes(*sample(300))["auc"]["interval"] for _ in range(600)]
    assert 0.92 < np.mean([low < truth["change"] < high for low, high in intervals]) < 0.98


def test_a_dump_is_read_as_if_it_lacked_its_instances_without_a_label(tmp_path, caplog):
    rng = np.random.default_rng(7)
    fields = {"label": rng.integers(0, 2, 300) * 1.0, "prediction": rng.random(300), "user": rng.integers(0, 9, 300)}
    kept = (rng.random(300) < 0.7) & (fields["user"] != 3)
    fields["label"][~kept] = np.nan
    whole = Dump(write_dump(tmp_path / "whole", **fields))
    part = Dump(
        write_dump(tmp_path / "part", np.flatnonzero(kept), **{name: own[kept] for name, own in fields.items()})
    )

    found, expected = (assess(read_scores(dump, "label", "prediction", "user", "user")) for dump in (whole, part))
    assert found == expected | {"unlabelled": (~kept).sum()}
    assert f"left out {(~kept).sum()} of 300 instances" in caplog.text
    diff = compare((whole, part), "label", "prediction", by="user", tolerance=1e-6, top=3)
    assert (diff["samples"], diff["auc"]["change"], diff["first_different_field"]) == (kept.sum(), 0, None)
    with pytest.raises(InputError, match="none of its 1 instances has a label"):
        read_scores(Dump(write_dump(tmp_path / "none", label=["nan"], prediction=[0.5])), "label", "prediction")


def test_the_command_takes_shows_and_a_squared_loss(tmp_path):
    path = write_dump(tmp_path / "d", label=[-1, 7, 2], prediction=[1, 3, 9], shows=[3, 1, 0], bad=[1, -1, 1])
    found = json.loads(run("dump", "metrics", path, loss="squared", show="shows", by="shows", json=True).stdout)
    expected = {"samples": 2, "shows": 4, "unlabelled": 1, "mae": 2.5, "actual_mean": 1, "predicted_mean": 1.5}
    assert only(found, expected) == expected
    assert [segment["rmse"] for segment in found["segments"]] == [4, 2]
    with pytest.raises(InputError, match='d:2: "bad" is -1, and a show is'):
        read_scores(Dump(path), "label", "prediction", show="bad", loss="squared")

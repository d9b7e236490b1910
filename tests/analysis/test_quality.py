"""The exact metrics of a dump, against scikit-learn's."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from psgpu.analysis.parameter_drift import profile_parameters
from psgpu.analysis.quality import assess, measure
from psgpu.analysis.scored_rows import ScoredRows
from psgpu.analysis.scores import read_scores
from psgpu.dump.dump_reader import Dump
from tests.analysis.dumps import random_fields, write_dump
from tests.guard_page import guarded_allocations
from tests.running import refusal, run

LABELS = st.sampled_from([0.0, 1.0])
PREDICTIONS = st.sampled_from([0.0, -0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)  # the few values give ties


def assert_metrics_match(found, labels, predictions):
    logloss = sk.log_loss(labels, predictions, labels=[0, 1])
    expected = {
        "samples": len(labels),
        "clicks": sum(labels),
        "logloss": logloss,
        "mae": sk.mean_absolute_error(labels, predictions),
        "rmse": sk.root_mean_squared_error(labels, predictions),
    }
    if len(set(labels)) == 2:
        expected["auc"] = sk.roc_auc_score(labels, predictions)
        expected["pr_auc"] = sk.average_precision_score(labels, predictions)
        expected["normalized_entropy"] = logloss / sk.log_loss(labels, [np.mean(labels)] * len(labels))
    else:
        assert found["auc"] is found["pr_auc"] is found["normalized_entropy"] is None
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)


@given(st.lists(st.tuples(LABELS, PREDICTIONS), min_size=1, max_size=40))
def test_any_labels_and_predictions_have_scikit_learns_metrics(instances):
    labels, predictions = np.array(instances).T.copy()
    measure(ScoredRows(labels, predictions))  # compiles the kernels
    with guarded_allocations():
        found = measure(ScoredRows(labels, predictions))
    assert_metrics_match(found, labels, predictions)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(0, 1), PREDICTIONS), min_size=1, max_size=40))
def test_a_soft_label_weighs_the_losses_of_a_click_and_of_none(instances):
    labels, predictions = np.array(instances).T.copy()
    expected = sk.log_loss(
        np.repeat([1, 0], len(labels)), np.tile(predictions, 2), sample_weight=np.concatenate([labels, 1 - labels])
    )
    found = measure(ScoredRows(labels, predictions))
    assert found["logloss"] == pytest.approx(expected, abs=1e-9)
    assert found["mae"] == pytest.approx(sk.mean_absolute_error(labels, predictions), abs=1e-9)


@settings(max_examples=30)
@given(st.lists(st.tuples(LABELS, PREDICTIONS, st.lists(st.integers(0, 2), max_size=3)), min_size=1, max_size=25))
def test_an_instance_counts_once_in_the_group_and_segment_of_each_of_its_keys(tmp_path_factory, instances):
    path = tmp_path_factory.getbasetemp() / "grouped-dump"
    with path.open("w") as file:
        for label, prediction, keys in instances:
            file.write(f"id\t\tlabel:1:{label}\tp:1:{prediction:g}\tkeys:{len(keys)}:{','.join(map(str, keys))}\n")
    scores = read_scores(Dump(path), "label", "p", by="keys", group="keys")
    found = assess(scores)

    members = {}
    for row, (_, _, keys) in enumerate(instances):
        for key in set(keys):
            members.setdefault(str(key), []).append(row)
    assert sorted(segment["segment"] for segment in found["segments"]) == sorted(members)
    aucs = []
    sizes = []
    for segment in found["segments"]:
        rows = members[segment["segment"]]
        assert_metrics_match(segment, scores.labels[rows], scores.predictions[rows])
        if segment["auc"] is not None:
            aucs.append(segment["auc"])
            sizes.append(len(rows))
    assert found["gauc"] == (pytest.approx(np.average(aucs, weights=sizes), abs=1e-9) if aucs else None)


def test_paddles_dump_has_scikit_learns_metrics(shared):
    folder = shared / "paddle-golden/ctr_job/dump_infer"
    found = json.loads(run("dump", "metrics", folder, label="label", prediction="sigmoid_0.tmp_0", json=True).stdout)
    lines = [line for path in folder.iterdir() for line in path.read_text().splitlines()]
    rows = [line.split("\t") for line in lines if not line.startswith("(")]
    labels = [float(row[2].split(":")[2]) for row in rows]
    predictions = [float(row[-1].split(":")[2]) for row in rows]
    assert found["samples"] == len(rows) == 200
    assert_metrics_match(found, labels, predictions)
    assert len(profile_parameters(Dump(folder))["fc_1.w_0"]) == 25


def test_ties_groups_and_segments_of_a_large_dump_have_scikit_learns_metrics(tmp_path):
    fields = random_fields(120_000)
    fields["city"] = 2**62 + fields["user"] % 3
    in_worst_city = fields["city"] == 2**62 + 1
    fields["prediction"][in_worst_city] = (1 - fields["prediction"][in_worst_city]).round(2)
    dump = Dump(write_dump(tmp_path / "d", **fields))
    found = assess(read_scores(dump, "label", "prediction", by="city", group="user"))

    labels = fields["label"]
    predictions = fields["prediction"]
    assert_metrics_match(found, labels, predictions)
    users = [fields["user"] == user for user in range(300)]
    aucs = [sk.roc_auc_score(labels[rows], predictions[rows]) for rows in users]
    assert found["gauc"] == pytest.approx(np.average(aucs, weights=np.sum(users, axis=1)), abs=1e-9)
    assert found["segments"][0]["segment"] == str(2**62 + 1)
    assert_metrics_match(found["segments"][0], labels[in_worst_city], predictions[in_worst_city])


def test_a_cut_line_one_class_and_a_missing_field_get_a_message(tmp_path):
    (tmp_path / "d").write_text("a\t\tlabel:1:0\tprediction:1:0.25\nb\t\tlabel:1:1\tprediction:1:0.")
    done = run("dump", "metrics", tmp_path / "d", json=True)
    assert "last line has no end" in done.stderr and "one class only" in done.stderr
    assert [json.loads(done.stdout)[name] for name in ("samples", "auc", "pr_auc")] == [1, None, None]
    assert 'Did you mean "prediction"' in refusal("dump", "metrics", tmp_path / "d", prediction="predictio")


def test_a_label_without_its_own_prediction_gets_a_warning(tmp_path, caplog):
    dump = Dump(write_dump(tmp_path / "d", label=[1], prediction=[0.5], label_buy=[0], prediction_buy=[0.1]))
    read_scores(dump, "label_buy", "prediction_buy")
    read_scores(dump, "label", "prediction")
    assert not caplog.text
    read_scores(dump, "label_buy", "prediction")
    assert "Did you mean --prediction prediction_buy?" in caplog.text

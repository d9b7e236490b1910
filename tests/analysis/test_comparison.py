"""psgpu-dump diff."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from psgpu.analysis.comparison import compare
from psgpu.analysis.metric_changes import changes
from psgpu.dump.dump_reader import Dump
from tests.analysis.dumps import random_fields, write_dump
from tests.running import run

PREDICTIONS = st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 1)


def test_diff_finds_what_moved_and_nothing_in_a_run_against_itself(tmp_path):
    fields = random_fields(500)
    a = write_dump(tmp_path / "a", **fields)
    assert "500 joined instances: no change" in run("dump", "diff", a, a).stdout

    fields["user"][7] = 2**62
    fields["prediction"][7] = 0.001
    fields["prediction"][9] += 1e-7  # within the tolerance
    ids = ["new", 2, *range(2, 500)]
    b = write_dump(tmp_path / "b", ids[::-1], **{name: values[::-1] for name, values in fields.items()})
    diff = compare((Dump(a), Dump(b)), "label", "prediction", by="label", tolerance=1e-6, top=10)

    left_out = {reason: found["examples"] for reason, found in diff["ids"].items() if found["count"]}
    assert left_out == {"only_in_a": ["0", "1"], "only_in_b": ["new"], "repeated_in_b": ["2"]}
    assert diff["samples"] == 497
    assert diff["first_different_field"] == "user"
    assert [instance["ins_id"] for instance in diff["instances"]] == ["7"]
    assert diff["auc"]["b"] == pytest.approx(sk.roc_auc_score(fields["label"][3:], fields["prediction"][3:]), abs=1e-12)
    assert diff["segments"][0]["segment"] == str(fields["label"][7])
    assert diff["fields"]["prediction"]["different"] == 1


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from([0.0, 1.0]), PREDICTIONS, PREDICTIONS), min_size=1, max_size=30))
def test_the_changes_are_those_of_scikit_learns_metrics(instances):
    labels, a, b = np.array(instances).T
    found = changes(labels, a, b)
    expected = {"logloss": [sk.log_loss(labels, predictions, labels=[0, 1]) for predictions in (a, b)]}
    if len(set(labels)) == 2:
        expected["auc"] = [sk.roc_auc_score(labels, predictions) for predictions in (a, b)]
    else:
        assert found["auc"] is None
    for name, (before, after) in expected.items():
        values = [found[name]["a"], found[name]["b"], found[name]["change"]]
        assert values == pytest.approx([before, after, after - before], abs=1e-9)


def test_the_intervals_cover_the_true_change_95_times_in_100():
    rng = np.random.default_rng(0)

    def sampled_changes(count):
        logits = rng.normal(-1, 1.2, count)
        a, b, true_rates = (1 / (1 + np.exp(-logits - rng.normal(0, noise, count))) for noise in (1, 0.6, 0))
        labels = np.float64(rng.random(count) < true_rates)
        return changes(labels, a.round(2).clip(0.01, 0.99), b)

    truth = sampled_changes(2_000_000)
    samples = [sampled_changes(1000) for _ in range(1000)]
    for name in ("auc", "logloss"):
        intervals = [sample[name]["interval"] for sample in samples]
        coverage = np.mean([low < truth[name]["change"] < high for low, high in intervals])
        assert 0.93 < coverage < 0.97


def test_a_squared_loss_is_compared_by_its_errors(tmp_path):
    labels, a, b = np.random.default_rng(0).normal(5, 3, (3, 400)).round(3)
    city = np.arange(400) % 2
    b[city == 0] = a[city == 0]
    dumps = [write_dump(tmp_path / name, label=labels, prediction=p, city=city) for name, p in (("a", a), ("b", b))]
    found = json.loads(run("dump", "diff", *dumps, loss="squared", by="city", json=True).stdout)
    for name, measure in (("mse", sk.mean_squared_error), ("mae", sk.mean_absolute_error)):
        assert [found[name]["a"], found[name]["b"]] == pytest.approx([measure(labels, a), measure(labels, b)])
    standard_error = np.std((b - labels) ** 2 - (a - labels) ** 2, ddof=1) / np.sqrt(400)
    assert np.diff(found["mse"]["interval"]) == pytest.approx(2 * 1.96 * standard_error, rel=1e-4)
    assert [segment["segment"] for segment in found["segments"]] == ["1"]

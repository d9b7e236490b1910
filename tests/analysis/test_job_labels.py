"""psgpu-dump measures a job's labels as the job has: with its losses, and weighted by its impressions."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from psgpu.analysis.metric_changes import changes
from tests.analysis.test_report import row, sections
from tests.running import refusal, run, summary_of, train_here


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Two jobs on click counts. Only that in `with` has dumped the impressions."""
    folder = tmp_path_factory.mktemp("counts")
    rng = np.random.default_rng(0)
    lines = ["click,price,views,city"]
    for city in rng.integers(0, 4, 400):
        views = rng.integers(1, 2 + 20 * city)
        lines.append(f"{rng.binomial(views, 0.6 - city / 6)},{rng.random() * 9:.2f},{views},c{city}")
    data = folder / "counts.csv"
    data.write_text("\n".join(lines) + "\n")
    options = {"train": data, "eval": data, "label": "click,price", "loss": {"price": "squared"}, "show": "views"}
    options |= {"click_counts": True, "hidden": "4", "batch_size": 50}
    fields = "label,prediction,label_price,prediction_price"
    train_here(**options, dump_fields=f"{fields},views", output=folder / "with")
    train_here(**options, dump_fields=fields, seed=1, output=folder / "without")
    return folder


def printed(*words, **options):
    done = run("dump", *words, json=True, **options)
    return json.loads(done.stdout), done.stderr


def test_metrics_and_diff_have_the_jobs_weights_and_loss(jobs):
    output = jobs / "with"
    expected = summary_of(output)["eval"]["labels"]
    found, _ = printed("metrics", output / "dump/eval")
    for name in ("shows", "copc", "logloss"):
        assert found[name] == pytest.approx(expected["click"][name], rel=1e-4)
    price = {"label": "label_price", "prediction": "prediction_price"}
    assert printed("metrics", output, **price)[0]["rmse"] == pytest.approx(expected["price"]["rmse"], rel=1e-4)
    diff, _ = printed("diff", output, output, **price)
    assert diff["mse"]["a"] == pytest.approx(expected["price"]["rmse"] ** 2, rel=1e-4)


def test_the_report_has_the_jobs_weights_or_says_that_it_lacks_them(jobs, tmp_path):
    done = run("dump", "report", jobs / "with", jobs / "without", output=tmp_path / "r.html")
    section = sections((tmp_path / "r.html").read_text())["click"]
    assert float(row(section, "COPC")[0]) == pytest.approx(summary_of(jobs / "with")["eval"]["copc"], abs=1e-4)
    for text in (section, done.stderr):
        assert text.count("with/dump/eval: its job") == 0 and "without/dump/eval: its job weights" in text
        assert "comparison counts each sample once" in text
    assert 'has no field "views"' in printed("metrics", jobs / "without")[1]


def test_a_predictions_dump_is_weighted_by_the_models_own_column(jobs, tmp_path):
    data = jobs / "counts.csv"
    run("predict", checkpoint=jobs / "with", data=data, dump_fields="label,prediction,views", output=tmp_path)
    assert printed("metrics", tmp_path)[0]["shows"] == summary_of(tmp_path)["eval"]["shows"]


def test_the_report_does_without_a_training_dump_that_has_been_emptied(jobs, tmp_path):
    output = shutil.copytree(jobs / "with", tmp_path / "out")
    for part in (output / "dump/train").iterdir():
        part.unlink()
    (output / "dump/train/epoch-1").mkdir()
    run("dump", "report", output, output=tmp_path / "r.html")
    assert row(sections((tmp_path / "r.html").read_text())["click"], "COPC")


def test_jobs_with_different_losses_are_not_compared_unasked(jobs, tmp_path):
    other = shutil.copytree(jobs / "with", tmp_path / "other")
    history = other / "metrics.jsonl"
    history.write_text(history.read_text().replace("predicted_ctr", "predicted_mean"))
    assert "Choose one with --loss" in refusal("dump", "diff", jobs / "with", other)


def test_weighted_changes_are_scikit_learns_and_their_intervals_the_bootstraps():
    rng = np.random.default_rng(0)
    shows = rng.integers(1, 60, 500).astype(float)
    chances = rng.uniform(0.1, 0.6, 500)
    labels = rng.binomial(shows.astype(int), chances) / shows
    a, b = np.clip(chances + rng.normal(0, [[0.2], [0.1]], (2, 500)), 0.01, 0.99)
    found = changes(labels, a, b, shows)
    resampled = [changes(labels[i], a[i], b[i], shows[i]) for i in rng.integers(0, 500, (400, 500))]
    weights = np.concatenate([shows * labels, shows * (1 - labels)])
    for name, metric in (("auc", roc_auc_score), ("logloss", log_loss)):
        assert found[name]["b"] == pytest.approx(metric(np.repeat([1, 0], 500), np.tile(b, 2), sample_weight=weights))
        low, high = found[name]["interval"]
        assert high - low == pytest.approx(3.92 * np.std([own[name]["change"] for own in resampled]), rel=0.12)

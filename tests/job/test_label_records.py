"""The metrics, dumps and predictions of jobs with several labels, click counts or groups."""

import json
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import psgpu
from psgpu.analysis.quality import assess
from psgpu.analysis.scores import read_scores
from psgpu.config.predict_options import PredictConfig
from psgpu.dump.dump_reader import Dump
from psgpu.job.launch import predict
from psgpu.job.report.display import metrics_text
from psgpu.worker.job_state import Phase, Place
from psgpu.worker.schedule import Schedule
from tests.job.several_labels import LABELS, TARGET_FIELDS, assert_same_labels, job_options, labelled_table
from tests.running import assert_same_model, saved_scope, train_here

pytestmark = pytest.mark.xdist_group("label records")

ROWS = 301


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return job_options(tmp_path_factory.mktemp("data"), ROWS)


@pytest.fixture(scope="module")
def job(options, tmp_path_factory):
    """Its output and its summary."""
    output = tmp_path_factory.mktemp("job")
    fields = ("label", "prediction", *TARGET_FIELDS, "users")
    return output, train_here(**options, dump_fields=fields, tensorboard=output / "board", output=output)


def predict_here(checkpoint, data, output, **options):
    layout = {"workers": 0, "device": "cpu", "threads_per_worker": 1}
    summary = predict(PredictConfig(checkpoint=checkpoint, data=data, output=output, **layout, **options)).metrics
    return summary["eval"], pyarrow.parquet.read_table(output / "predictions.parquet")


def assert_dump_gives(expected, dump, label, **settings):
    found = assess(read_scores(Dump(dump), f"label_{label}", f"prediction_{label}", **settings))
    defined = {name: value for name, value in expected.items() if value is not None}
    assert {name: found[name] for name in defined} == pytest.approx(defined, abs=1e-4)
    assert found.get("gauc") == expected.get("gauc")


def test_the_dump_gives_the_jobs_figures_for_each_label(job):
    output, summary = job
    table = labelled_table(ROWS)
    for phase, group in (("train", None), ("eval", "users")):
        labels = summary[phase]["labels"]
        assert summary[phase] == summary[phase] | labels["click"] | {"samples": ROWS}
        assert [own["samples"] for own in labels.values()] == [ROWS - table[name].null_count for name in LABELS]
        assert_dump_gives(labels["click"], output / "dump" / phase, "click", group=group)
        assert_dump_gives(labels["buy"], output / "dump" / phase, "buy", group=group)
        assert_dump_gives(labels["price"], output / "dump" / phase, "price", loss="squared")
    assert summary["eval"]["gauc"] > 0.6 and summary["eval"]["labels"]["price"]["predicted_mean"] > 1
    dump = psgpu.read_dump(output / "dump/eval")
    for kind in ("label", "prediction"):
        np.testing.assert_array_equal(dump[kind], dump[f"{kind}_click"])


def test_the_history_and_the_display_have_each_label(job):
    output, summary = job
    last = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["labels"] == summary["eval"]["labels"]
    tags = set(EventAccumulator(str(output / "board")).Reload().Tags()["tensors"])
    assert {"eval/gauc", "eval/labels/buy/gauc", "train/labels/price/rmse"} <= tags
    _, click, _, price = metrics_text("eval", summary["eval"]).splitlines()
    assert "click: " in click and "gauc" in click and "actual_mean" in price and "undefined" not in price


def test_predictions_reproduce_the_evaluation_for_each_label(job, options, tmp_path):
    output, summary = job
    dumping = {"dump_fields": (*TARGET_FIELDS, "users"), "dump_format": "parquet"}
    metrics, table = predict_here(output, options["eval"], tmp_path, group="users", **dumping)
    assert table.column_names == ["ins_id", "prediction", *(f"prediction_{name}" for name in LABELS)]
    assert table["prediction"] == table["prediction_click"]
    for name in LABELS:
        assert metrics["labels"][name] | {"gauc": 0} == summary["eval"]["labels"][name] | {"gauc": 0}
    # In Parquet, a sample without a user is in no group.
    assert_dump_gives(metrics["labels"]["buy"], tmp_path / "dump/eval", "buy", group="users")

    model = psgpu.load(output)
    loaded = model.predict(labelled_table(ROWS).select(["x", "item"]))
    assert model.predict(labelled_table(ROWS).slice(0, 0)).shape == (0, 3)
    dump = psgpu.read_dump(output / "dump/eval")
    rows = [int(ins_id.removeprefix("r")) for ins_id in dump["ins_id"].to_pylist()]
    for column, name in enumerate(LABELS):
        np.testing.assert_allclose(loaded[:, column], table[f"prediction_{name}"], atol=1e-5)
        np.testing.assert_allclose(loaded[rows, column], dump[f"prediction_{name}"], atol=2e-5)


def test_data_to_predict_on_may_lack_some_labels(job, tmp_path):
    output, summary = job
    pyarrow.parquet.write_table(labelled_table(ROWS).drop_columns(["click", "price"]), tmp_path / "data.parquet")
    metrics, table = predict_here(output, tmp_path / "data.parquet", tmp_path / "out", group="users")
    assert metrics["labels"]["buy"] == summary["eval"]["labels"]["buy"]
    assert (metrics["samples"], metrics["auc"], metrics["gauc"]) == (ROWS, None, None)
    assert metrics["labels"]["price"]["predicted_mean"] == pytest.approx(np.mean(table["prediction_price"]), abs=1e-5)
    assert "click: 0 labelled, predicted_ctr" in metrics_text("eval", metrics)


def test_data_without_labels_gives_the_mean_predictions_and_no_gauc(job, tmp_path, caplog):
    pyarrow.parquet.write_table(labelled_table(ROWS).drop_columns(list(LABELS)), tmp_path / "data.parquet")
    metrics, table = predict_here(job[0], tmp_path / "data.parquet", tmp_path / "out", group="users")
    assert metrics.keys() == {"samples", "predicted_ctr", "labels", "bad_lines", "seconds"}
    assert metrics["labels"]["buy"]["predicted_ctr"] == pytest.approx(np.mean(table["prediction_buy"]), abs=1e-6)
    assert "--group has no effect" in caplog.text


def pause_after(place, **options):
    """Run a job as if SIGTERM came during that pass."""
    due = Schedule.due

    def due_with_pause(schedule, state, done, **flags):
        return due(schedule, state, done, pause_asked=done == place)

    with mock.patch.object(Schedule, "due", due_with_pause), pytest.raises(psgpu.JobError, match="stopped by SIGTERM"):
        train_here(**options)


def test_a_job_that_pauses_within_each_phase_gives_the_same_bits(job, options, tmp_path):
    output, expected = job
    options = options | {"output": tmp_path, "resume": True}
    pause_after(Place(Phase.TRAIN, epoch=1, number=1), **options)
    pause_after(Place(Phase.EVAL, epoch=1, number=2), **options)
    summary = train_here(**options)
    assert_same_model(tmp_path, output, tolerance=0)
    for phase in ("train", "eval"):
        assert summary[phase] | {"seconds": 0} == expected[phase] | {"seconds": 0}
    scope = saved_scope(output)
    assert (scope["metrics/auc_buckets"].dtype, scope["metrics/labels/buy/auc_buckets"].dtype) == (np.int64, np.float64)


def test_two_workers_resume_one_workers_evaluation(job, options, tmp_path):
    pause_after(Place(Phase.EVAL, epoch=1, number=1), **options, output=tmp_path)
    summary = train_here(**options, workers=2, shards=1, resume=True, output=tmp_path)
    assert_same_labels(summary["eval"], job[1]["eval"])


def test_click_counts_are_dumped_as_rates_and_weigh_by_their_shows(options, tmp_path):
    rng = np.random.default_rng(1)
    shows = rng.integers(1, 9, ROWS)
    clicks = rng.binomial(shows, 0.3)
    table = labelled_table(ROWS).append_column("shows", [shows]).append_column("clicks", [clicks])
    path = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(table.append_column("prediction_clicks", [np.full(ROWS, 0.25)]), path)
    counts = {"train": path, "eval": path, "label": "clicks", "loss": {}, "show": "shows"}
    fields = ("label", "prediction", "label_clicks", "prediction_clicks", "clicks", "shows", "users")
    metrics = train_here(**options | counts, dump_fields=fields, output=tmp_path / "out")["eval"]
    assert (metrics["samples"], metrics["shows"], metrics["clicks"]) == (ROWS, shows.sum(), clicks.sum())

    dump = psgpu.read_dump(tmp_path / "out/dump/eval")
    np.testing.assert_allclose(dump["label_clicks"], np.divide(dump["clicks"], dump["shows"]), atol=1e-6)
    assert set(dump["prediction_clicks"].to_pylist()) == {0.25}  # the slot of that name
    found = assess(read_scores(Dump(tmp_path / "out/dump/eval"), "label", "prediction", group="users", show="shows"))
    expected = metrics["labels"]["clicks"]
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert found["gauc"] == expected["gauc"]


def test_a_squared_first_label_shows_its_progress_and_stops_early_by_rmse(options, tmp_path, capsys):
    options = options | {"label": "price,click", "epochs": 2, "early_stop": 1, "early_stop_metric": "gauc"}
    with (
        mock.patch("psgpu.worker.record.recorder._PROGRESS_SECONDS", 0),
        mock.patch("psgpu.job.report.display._LOG_SECONDS", 0),
    ):
        summary = train_here(**options, output=tmp_path)
    errors = [epoch["eval"]["rmse"] for epoch in summary["epochs"]]
    assert (summary["early_stop_metric"], summary["best_epoch"]) == ("rmse", np.argmin(errors) + 1)
    assert summary["eval"]["auc"] is None and summary["eval"]["labels"]["click"]["gauc"] > 0.6
    assert "samples/s, RMSE " in capsys.readouterr().err

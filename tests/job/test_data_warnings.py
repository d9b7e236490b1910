"""Warnings where the data makes a job's results misleading, and silence where it does not."""

import numpy as np
import pyarrow.parquet
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import psgpu
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from tests.gpus import train_on_gpus
from tests.running import dumped, train_here

pytestmark = pytest.mark.xdist_group("data warnings")
ROWS = 24


def write(path, **changes):
    """Write the same table each time, but for the changed columns, and return the path."""
    columns = {
        "label": [row % 2 for row in range(ROWS)],
        "user": [f"u{row}" for row in range(ROWS)],
        "item": [f"i{row % 5}" for row in range(ROWS)],
        "seen": [f"i{row % 3}|i4" for row in range(ROWS)],
    } | changes
    lines = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def others(prefix, count=ROWS):
    return [f"{prefix}{row % count}" for row in range(ROWS)]


def warnings(caplog, about):
    return [message for message in caplog.messages if about in message]


def predict_here(checkpoint, data, output, **options):
    config = PredictConfig(checkpoint=checkpoint, data=data, output=output, workers=0, device="cpu", **options)
    return predict(config).metrics


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    features = {"sparse": "user,item,seen", "lists": "seen=|", "sequence": "seen:2", "share": "seen=item"}
    data = {"train": write(tmp_path_factory.mktemp("data") / "train.csv"), "batch_size": 4, "pass_size": 8}
    return data | features | {"hidden": (4,)}


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained")
    train_here(**options, output=output)
    return output


@pytest.mark.parametrize(
    "layout",
    [{"resident_memory": "1M", "prefetch": True}, {"resident_memory": "0"}, {"workers": 2}, {"gpu": True}],
    ids=["resident", "evicted", "two workers", "gpu"],
)
def test_evaluation_names_the_slots_without_a_known_key_once(options, layout, tmp_path, caplog):
    """The one known user comes last, and its row is still on the device. The unknown history's rows stay there too."""
    later = write(tmp_path / "later.csv", user=[*others("new")[1:], "u23"], seen=["x|y"] * ROWS)
    job = options | {"eval": later, "output": tmp_path / "out"}
    summary = train_on_gpus(**job | {"batch_size": 8}) if "gpu" in layout else train_here(**job, **layout, epochs=2)
    (warning,) = warnings(caplog, "key")
    assert "no key was found for this slot of the evaluation data: seen." in warning
    assert "keys_found" not in summary


def test_held_out_rows_of_unknown_keys_give_the_total_too(tmp_path, caplog):
    data = write(tmp_path / "data.csv", item=others("i"))
    train_here(train=data, sparse="user,item", eval_fraction=0.4, output=tmp_path / "out")
    (warning,) = warnings(caplog, "key")
    assert "only 0.0% of the evaluation data's keys" in warning and "these 2 slots: user, item." in warning


def test_known_keys_and_two_classes_give_no_warning(options, trained, tmp_path, caplog):
    train_here(**options, eval=options["train"], init_from=trained, output=tmp_path / "out")
    assert predict_here(trained, options["train"], tmp_path / "scored")["keys_found"] == 1
    assert caplog.messages == []


def test_prediction_and_a_later_job_name_a_slot_of_unknown_keys(options, trained, tmp_path, caplog):
    later = write(tmp_path / "later.csv", user=others("U"))
    summary = predict_here(trained, later, tmp_path / "scored", batch_size=4, pass_size=8)
    assert summary["keys_found"] == 5 / (5 + 8)  # in each pass, all items and eight users
    train_here(**options | {"train": later}, init_from=trained, output=tmp_path / "out")
    predicted, continued = warnings(caplog, "key")
    assert "this slot of the data: user." in predicted and "this slot of the first pass: user." in continued


def request(users):
    return {"user": users, "item": others("i", 5)[: len(users)], "seen": ["i1"] * len(users)}


def test_a_predictor_warns_once_of_unknown_keys_and_not_of_a_new_user(trained, caplog):
    predictor = psgpu.load(trained)
    for users in (["new"], ["newer"] * ROWS, others("u"), *([user] for user in others("new"))):
        predictor.predict(request(users))
    predictor.predict(request(others("U")))
    assert caplog.messages == []
    predictor = psgpu.load(trained)
    for _ in range(2):
        predictor.predict(request(others("U", 2)))
    (warning,) = caplog.messages
    assert "this slot of the data: user." in warning


def test_a_predictor_warns_of_single_requests_that_never_have_a_known_key(trained, caplog):
    predictor = psgpu.load(trained)
    for user in others("U"):
        predictor.predict(request([user]))
    assert len(warnings(caplog, ": user.")) == 1


def test_a_label_of_one_class_is_named_once_in_each_phase(options, tmp_path, caplog):
    data = {"train": write(tmp_path / "a.csv", label=[1] * ROWS), "eval": write(tmp_path / "b.csv", label=[0] * ROWS)}
    summary = train_here(**options | data, epochs=2, early_stop=1, output=tmp_path / "out")
    training, evaluation = warnings(caplog, "one class only")
    assert '"label" is 1 in all of the training data, so AUC is undefined' in training
    assert "is 0 in all" in evaluation and evaluation.endswith(f"--early-stop goes by {summary['early_stop_metric']}")


@pytest.mark.parametrize(("rows", "count"), [(3, 0), (100, 1)])
def test_a_prediction_of_a_few_rows_may_have_one_class(trained, tmp_path, caplog, rows, count):
    (tmp_path / "data.csv").write_text("label,user,item,seen\n" + "0,u1,i1,i1\n" * rows)
    predict_here(trained, tmp_path / "data.csv", tmp_path / "scored")
    assert len(warnings(caplog, "one class only")) == count


def test_prediction_scores_rows_without_a_valid_label_and_leaves_them_out_of_the_metrics(
    options, trained, tmp_path, caplog
):
    labels = [row % 2 for row in range(ROWS)]
    kept = np.arange(ROWS) % 5 > 0
    data = write(tmp_path / "data.csv", label=[labels[row] if kept[row] else ("", 7)[row % 2] for row in range(ROWS)])
    predict_here(trained, options["train"], tmp_path / "whole")
    metrics = predict_here(trained, data, tmp_path / "partly", dump_fields="label", group="item")["eval"]

    whole, partly = (
        pyarrow.parquet.read_table(tmp_path / name / "predictions.parquet") for name in ("whole", "partly")
    )
    assert partly["prediction"] == whole["prediction"]
    truth = np.array(labels)[kept]
    predictions = whole["prediction"].to_numpy()[kept]
    assert metrics["samples"] == ROWS and metrics["labels"]["label"]["samples"] == kept.sum()
    assert metrics["logloss"] == pytest.approx(log_loss(truth, predictions), abs=1e-6)
    assert metrics["auc"] == pytest.approx(roc_auc_score(truth, predictions), abs=0.02)
    assert 0 <= metrics["gauc"] <= 1
    assert [own["label"] for own in dumped(tmp_path / "partly/dump/eval").values()].count("nan") == 5
    (warning,) = caplog.messages
    assert '"label" in 5 of 24 rows' in warning


def test_prediction_leaves_out_counts_that_lack_their_shows_or_exceed_them(tmp_path, caplog):
    counts = {"show": "shows", "click_counts": True, "sparse": "item"}
    train_here(train=write(tmp_path / "a.csv", shows=[2] * ROWS), **counts, output=tmp_path / "out")
    data = write(tmp_path / "b.csv", shows=["", 0.5, -1, *[2] * (ROWS - 3)])  # the second row has a click
    metrics = predict_here(tmp_path / "out", data, tmp_path / "scored")["eval"]
    assert (metrics["samples"], metrics["shows"], metrics["clicks"]) == (ROWS, 2 * (ROWS - 3), ROWS / 2 - 1)
    assert '"label" in 3 of 24 rows' in caplog.text

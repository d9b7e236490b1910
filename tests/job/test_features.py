"""Whole jobs with sequences, shared keys, weights and several labels, against autograd and against each other."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import psgpu
from psgpu import InputError, hash_keys
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.model_record import stored_schema
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from psgpu.models import Batch
from psgpu.models.batch import SequenceBatch
from psgpu.models.model_schema import ModelSchema
from tests.gpus import train_on_gpus
from tests.job.feature_models import Flat
from tests.making import table_config, table_text
from tests.reference import ReferenceTable
from tests.running import assert_same_model, run, saved_lines, saved_scope, summary_of, train_here

pytestmark = pytest.mark.xdist_group("features")

MODELS = Path(__file__).with_name("feature_models.py")
TABLE = {"rule": "naive", "dim": 3, "accessor": "DownpourSparseValueAccessor", "initial_range": 0.5}
ITEMS = 9
LENGTH = 4
BATCH = 24
FEATURES = {
    "label": "click,stars",
    "loss": "stars=squared",
    "loss_weight": "stars=0.25",
    "sparse": "item,seen,summed,averaged,scaled,both",
    "dense": "x",
    "dense_transform": "none",
    "share": ["seen=item", "summed=item", "averaged=item", "scaled=item", "both=item"],
    "sequence": f"seen:{LENGTH}",
    "padding": "seen=0,averaged=0",
    "pooling": "averaged=mean,both=mean",
    "key_weights": "scaled=scores,both=scores",
}


def make_frame(rows, seed=0):
    """Its lists are empty, longer than LENGTH, and repeat values. Value 0 is padding where the options say so."""
    rng = np.random.default_rng(seed)
    lists = [rng.integers(0, ITEMS, rng.integers(0, 2 * LENGTH)) for _ in range(rows)]
    return pd.DataFrame(
        {
            "click": np.where(rng.random(rows) < 0.2, np.nan, rng.integers(0, 2, rows)),
            "stars": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
            "x": rng.normal(size=rows),
            "item": rng.integers(0, ITEMS, rows),
            **dict.fromkeys(["seen", "summed", "averaged", "scaled", "both"], lists),
            "scores": [rng.random(len(own)) + 0.1 for own in lists],
        }
    )


@pytest.fixture(scope="module")
def frame():
    return make_frame(3 * BATCH + 1)


@pytest.fixture(scope="module")
def options(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    frame.to_parquet(directory / "data.parquet", row_group_size=10)
    (directory / "fleet").write_text(table_text(**TABLE))
    files = {"train": directory / "data.parquet", "eval": directory / "data.parquet", "fleet_desc": directory / "fleet"}
    model = {"model": f"{MODELS}:Flat", "dense_optimizer": "sgd", "dense_lr": 0.1}
    return FEATURES | files | model | {"batch_size": BATCH, "pass_size": 2 * BATCH, "shuffle": False}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    train_here(**options, cache_dir=directory / "cache", output=directory / "out")
    return directory / "out"


def plain_batch(rows, embedding):
    pooled = []
    sequences = []
    lengths = []
    for row in rows.itertuples():
        values = torch.tensor(row.seen)
        unpadded = embedding(values[values != 0])
        scores = torch.tensor(row.scores).float()
        scaled = scores @ embedding(values)
        mean = unpadded.sum(0) / max(1, len(unpadded))
        weighted_mean = scaled / scores.sum() if len(scores) else scaled
        pooled.append(torch.stack([embedding.weight[row.item], embedding(values).sum(0), mean, scaled, weighted_mean]))
        last = unpadded[-LENGTH:]
        sequences.append(functional.pad(last, (0, 0, 0, LENGTH - len(last))))
        lengths.append(len(last))
    seen = SequenceBatch(torch.stack(sequences), torch.tensor(lengths))
    return Batch((torch.stack(pooled),), torch.tensor(rows[["x"]].values).float(), None, None, {"seen": seen})


def test_the_rows_are_those_of_autograd_and_sgd_on_torchs_embedding(frame, baseline):
    keys = hash_keys("item", list(range(ITEMS))).tolist()
    initial = torch.from_numpy(ReferenceTable(table_config(**TABLE)).pull(keys))
    embedding = torch.nn.Embedding.from_pretrained(initial.clone(), freeze=False)
    torch.manual_seed(0)
    model = Flat(ModelSchema.of(stored_schema(open_checkpoint(baseline).manifest.model)))
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": embedding.parameters()}], lr=0.1)
    for start in range(0, len(frame), BATCH):
        rows = frame[start : start + BATCH]
        logits, amounts = model(plain_batch(rows, embedding)).unbind(1)
        clicks, stars = torch.tensor(rows[["click", "stars"]].values).float().unbind(1)
        has_click, has_stars = ~clicks.isnan(), ~stars.isnan()
        loss = functional.binary_cross_entropy_with_logits(logits[has_click], clicks[has_click], reduction="sum")
        loss += 0.25 * functional.mse_loss(amounts[has_stars], stars[has_stars], reduction="sum")
        optimizer.param_groups[1]["lr"] = 0.05 * len(rows)  # the sparse rules take the gradient of the sum
        optimizer.zero_grad()
        (loss / len(rows)).backward()
        optimizer.step()

    lines = saved_lines(baseline)
    assert lines.keys() == set(keys)
    assert (embedding.weight - initial).abs().max() > 0.01
    np.testing.assert_allclose([lines[key][-3:] for key in keys], embedding.weight.detach(), atol=1e-5)
    np.testing.assert_allclose(saved_scope(baseline)["head.weight"], model.head.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        {"workers": 2, "accumulate_steps": 3, "pipeline_stages": 2, "pipeline_schedule": "1f1b"},
        {"accumulate_steps": 5},
        {"compile": "complete-update", "compile_backend": "aot_eager"},
    ],
)
def test_every_layout_gives_one_workers_model_and_evaluation(options, baseline, tmp_path, layout):
    summary = train_here(**options, **layout, output=tmp_path)
    assert_same_model(tmp_path, baseline)
    for label, metrics in summary_of(baseline)["eval"]["labels"].items():
        assert summary["eval"]["labels"][label]["rmse"] == pytest.approx(metrics["rmse"], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{"cuda_graph": True}, {"gpus": 2, "workers": 2}])
def test_gpus_give_the_cpus_model(options, baseline, tmp_path, layout):
    train_on_gpus(**options, **layout, output=tmp_path)
    assert_same_model(tmp_path, baseline)


@pytest.mark.gpu
def test_show_and_click_columns_are_plain_sums_on_both_backends(frame, tmp_path):
    """Each bag has one key here, which is a case of its own in the kernels."""
    frame.assign(score=-frame.x).to_parquet(tmp_path / "data.parquet")
    options = {"train": tmp_path / "data.parquet", "label": "click,stars", "loss": "stars=squared", "use_cvm": True}
    options |= {"sparse": "item", "dense": "x", "key_weights": "item=score", "model": f"{MODELS}:Flat"}
    options |= {"batch_size": BATCH, "dense_optimizer": "sgd"}
    train_here(**options, output=tmp_path / "cpu")  # a weighted count would be negative, and its logarithm NaN
    train_on_gpus(**options, output=tmp_path / "gpu")
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


def test_the_cache_keeps_sequences_and_weights(options, baseline, tmp_path):
    summary = train_here(**options, cache_dir=baseline.parent / "cache", output=tmp_path)
    assert summary["workers"][0]["bytes"] == 0  # nothing was parsed
    assert_same_model(tmp_path, baseline, tolerance=0)


def test_job_toml_repeats_the_job_and_flags_add_up(baseline, tmp_path):
    run("train", "--sequence", f"seen:{LENGTH}", config=baseline / "job.toml", output=tmp_path)
    assert_same_model(tmp_path, baseline, tolerance=0)


def test_only_a_checkpoint_that_needs_it_has_version_2(options, baseline, tmp_path):
    train_here(
        train=options["train"], label="item", loss="item=squared", sparse="seen", dense="x", output=tmp_path / "a"
    )
    assert '"version": 2' in (open_checkpoint(tmp_path / "a").directory / "manifest.json").read().decode()
    assert '"version": 2' in (open_checkpoint(baseline).directory / "manifest.json").read().decode()
    (tmp_path / "plain.txt").write_text("click:1 item:7\n")
    train_here(train=tmp_path / "plain.txt", hidden=2, output=tmp_path / "b")
    assert '"version": 1' in (open_checkpoint(tmp_path / "b").directory / "manifest.json").read().decode()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model": f"{MODELS}:OneLogit"}, r"logits for click, stars, of shape \[batch, targets\], here \[24, 2\]"),
        ({"sequence": "seen:5", "init_parts": "dense"}, "has sequences {'seen': 4}, and this job has {'seen': 5}"),
        ({"model": f"{MODELS}:SummedLoss", "loss_weight": "stars=0.5"}, r"with --loss-weight .* \[batch, targets\]"),
        ({"label": "stars,click", "init_parts": "dense"}, '"stars" has another place .* which has click,stars'),
        ({"pooling": {}, "init_parts": "dense"}, "has pooling by mean for"),
        ({"share": {}, "init_parts": "tables"}, '"seen" has the keys of "seen" here and those of "item" in'),
    ],
)
def test_what_does_not_fit_is_refused_before_training(options, baseline, tmp_path, changed, message):
    start = {"init_from": baseline} if "init_parts" in changed else {}
    with pytest.raises(InputError, match=message):
        train_here(**options | changed | start, output=tmp_path)
    assert not (tmp_path / "checkpoint").exists()


def write_days(directory):
    rng = np.random.default_rng(0)
    for day, scale in (("monday", 1), ("tuesday", 100)):
        rows = {"click": rng.integers(0, 2, 60), "user": rng.integers(0, 5, 60), "price": rng.random(60) * scale}
        rows |= {"ts": pd.date_range("2026-01-05", periods=60, freq="5h"), "tags": rng.choice(["a|b", "b", ""], 60)}
        pd.DataFrame(rows).to_csv(directory / f"{day}.csv", index=False)


def test_made_features_and_widths_reach_prediction_and_later_jobs_as_they_were_fitted(tmp_path):
    write_days(tmp_path)
    features = {"bucketize": True, "quantiles": 4, "time": "ts", "cross": "tags*price_bucket", "lists": "tags=|"}
    job = {"slot_dim": "user=3,ts_*=2", "hidden": 4, "batch_size": 16, "dump_fields": "prediction,tags*price_bucket"}
    train_here(train=tmp_path / "monday.csv", eval=tmp_path / "tuesday.csv", **features, **job, output=tmp_path / "a")
    evaluated = psgpu.read_dump(tmp_path / "a/dump/eval")["prediction"].to_pylist()
    predict(PredictConfig(checkpoint=tmp_path / "a", data=tmp_path / "tuesday.csv", workers=0, output=tmp_path / "p"))
    predicted = pd.read_parquet(tmp_path / "p/predictions.parquet").prediction
    np.testing.assert_allclose(np.sort(predicted), np.sort(np.ravel(evaluated)), atol=1e-6)
    loaded = psgpu.load(tmp_path / "a").predict(pd.read_csv(tmp_path / "tuesday.csv", parse_dates=["ts"]))
    np.testing.assert_allclose(loaded, predicted, atol=1e-6)

    train_here(train=tmp_path / "tuesday.csv", init_from=tmp_path / "a", output=tmp_path / "b")
    first, second = (stored_schema(open_checkpoint(tmp_path / job).manifest.model) for job in "ab")
    assert second == first
    assert [table.width for table in first.tables] == [9, 3, 4]
    with pytest.raises(InputError, match="--quantiles is 8, and the rows in .* were fitted for 4"):
        train_here(
            train=tmp_path / "tuesday.csv", init_from=tmp_path / "a", bucketize=True, quantiles=8, output=tmp_path / "c"
        )


def test_one_file_is_enough_and_evaluation_needs_no_weights(tmp_path):
    write_days(tmp_path)
    monday = pd.read_csv(tmp_path / "monday.csv").assign(w=2.5)
    monday.to_csv(tmp_path / "weighted.csv", index=False)
    job = {"train": tmp_path / "weighted.csv", "weight": "w", "hidden": 4, "epochs": 2}
    assert train_here(**job, eval=tmp_path / "tuesday.csv", output=tmp_path / "a")["eval"]["samples"] == 60
    summary = train_here(**job, eval_fraction=0.25, output=tmp_path / "b")
    assert summary["train"]["samples"] + summary["eval"]["samples"] == 60
    assert 5 < summary["eval"]["samples"] < 25


def test_predictions_stay_calibrated_for_every_label_when_negatives_are_sampled(tmp_path):
    rng = np.random.default_rng(0)
    item = rng.integers(0, 4, 60_000)
    click = rng.random(len(item)) < np.array([0.05, 0.1, 0.2, 0.3])[item]
    bought = click & (rng.random(len(item)) < 0.5)
    pd.DataFrame({"click": click, "bought": bought, "item": item}).to_parquet(tmp_path / "data.parquet")
    job = {"train": tmp_path / "data.parquet", "label": "click,bought", "eval_fraction": 0.3, "model": f"{MODELS}:Flat"}
    job |= {
        "epochs": 4,
        "dense_lr": 0.05,
        "dense_lr_decay": 0.98,
        "sparse_lr": 0.005,
        "batch_size": 256,
        "checkpoint": False,
    }
    full = train_here(**job, output=tmp_path / "full")
    sampled = train_here(**job, negative_rate=0.25, output=tmp_path / "sampled")
    assert sampled["train"]["samples"] < 0.4 * full["train"]["samples"]
    assert sampled["eval"]["samples"] == full["eval"]["samples"]
    for label in ("click", "bought"):
        assert sampled["eval"]["labels"][label]["copc"] == pytest.approx(
            full["eval"]["labels"][label]["copc"], abs=0.05
        )

"""psgpu-predict --importance, against shuffling a table's column by hand and scoring it with psgpu.load."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import psgpu
from psgpu.analysis.importance_file import read_importance
from psgpu.analysis.report.page import make_report
from psgpu.analysis.report.run_findings import Choices, RunFiles
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.predict_options import PredictConfig
from psgpu.errors import InputError, JobError
from psgpu.job.launch import predict
from psgpu.native.key_index import KeyIndex
from psgpu.scoring.model_rows import pull_of_chosen_keys
from psgpu.system.storage import locate
from tests.faulty_s3 import faulty_s3
from tests.making import write_log
from tests.running import MODELS, command, in_network, run, saved_lines, train_here
from tests.scoring import shop

FEW = 30  # samples. With one repeat less, each gets every other's value, whatever their order

FUSSY_MODEL = '''
from torch import nn

class Fussy(nn.Linear):
    """It predicts NaN unless its two numbers are equal."""

    def __init__(self, schema):
        super().__init__(schema.input_dim, 1)

    def forward(self, batch):
        logits = batch.embeddings[0].sum((1, 2)) + self.bias
        return logits.where(batch.dense[:, 0] == batch.dense[:, 1], float("nan"))
'''


def saved(table, path):
    pyarrow.parquet.write_table(table, path)
    return path


def importance_of(checkpoint, data, output, **options):
    settings = {"importance": True, "workers": 0, "device": "cpu", "threads_per_worker": 1}
    predict(PredictConfig(checkpoint=checkpoint, data=data, output=output, **(settings | options)))
    return read_importance(locate(output) / "importance.json")


def loss_of(label, table, predictions):
    labels = table[label.name].to_numpy().astype(float)
    shows = table["shows"].to_numpy() if "shows" in table.column_names else np.ones(len(table))
    if label.loss == "squared":
        sums = shows * (predictions - labels) ** 2
    else:
        sums = -labels * np.log(predictions) - (shows - labels) * np.log1p(-predictions)
    return np.nansum(sums) / shows[~np.isnan(labels)].sum()


def assert_as_by_hand(checkpoint, table, directory, weights_of=None):
    """`weights_of` has the columns of key weights, by their features. Returns the importance."""
    data = saved(table, directory / "few.parquet")
    importance = importance_of(checkpoint, data, directory / "scored", importance_repeats=FEW - 1, batch_size=13)
    model = psgpu.load(checkpoint)
    rows = np.tile(np.arange(FEW), FEW - 1)
    donors = np.concatenate([np.roll(np.arange(FEW), shift) for shift in range(1, FEW)])

    def loss_with(number, moved):
        columns = {name: table[name].take(donors if name in moved else rows) for name in table.column_names}
        predictions = model.predict(columns).reshape(len(rows), -1)[:, number].astype(float)
        return loss_of(importance.labels[number], pa.table(columns), predictions)

    for number, label in enumerate(importance.labels):
        if not label.samples:
            continue
        assert label.base_loss == pytest.approx(loss_with(number, []), rel=1e-5)
        for feature in label.features:
            rise = loss_with(number, [feature.name, (weights_of or {}).get(feature.name)]) - label.base_loss
            assert abs(rise) > 1e-5, f"{feature.name} must matter for this to be a test"
            assert feature.loss_rise.value == pytest.approx(rise, abs=1e-6), feature.name
    return importance


def made_by_two_features(samples, seed):
    """The city and the price make the label. The colour and the height are pure noise."""
    rng = np.random.default_rng(seed)
    city, colour = rng.integers(0, 20, (2, samples))
    price, height = rng.normal(size=(2, samples))
    logits = np.linspace(-2, 2, 20)[city] - 0.5 * price - 1
    clicked = rng.random(samples) < 1 / (1 + np.exp(-logits))
    texts = {"colour": [f"colour {own}" for own in colour], "city": [f"city {own}" for own in city]}
    return pa.table({"clicked": clicked.astype(int), "height": height, "price": price, **texts})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A directory with a trained job in out, and held-out data."""
    directory = tmp_path_factory.mktemp("made")
    train = saved(made_by_two_features(20_000, seed=1), directory / "train.parquet")
    train_here(
        train=train, label="clicked", output=directory / "out", batch_size=256, model=f"{MODELS}:Smooth", dense_lr=0.02
    )
    pyarrow.csv.write_csv(made_by_two_features(8000, seed=2), directory / "held-out.csv")
    return directory


@pytest.fixture(scope="module")
def of_a_part(made):
    return importance_of(made / "out", made / "held-out.csv", made / "part", importance_samples=3000)


def test_the_features_that_make_the_label_rank_above_noise_whose_interval_holds_zero(made, tmp_path):
    options = {"checkpoint": made / "out", "data": made / "held-out.csv", "output": tmp_path, "workers": 0}
    printed = run("predict", importance=True, device="cpu", **options).stdout
    importance = read_importance(locate(tmp_path / "importance.json"))
    (label,) = importance.labels
    city, price, *noise = label.features
    assert (city.name, price.name, {own.name for own in noise}) == ("city", "price", {"colour", "height"})
    for measure in ("loss_rise", "auc_fall"):
        for feature in noise:
            low, high = getattr(feature, measure).interval
            assert low < 0 < high < getattr(price, measure).interval[0]

    metrics = json.loads((tmp_path / "summary.json").read_text())["eval"]
    assert (importance.samples, importance.samples_in_data, label.samples) == (8000, 8000, 8000)
    assert (label.base_loss, label.base_auc) == pytest.approx((metrics["logloss"], metrics["auc"]), abs=1e-5)
    header, *rows = [line.split() for line in printed.splitlines()[4:9]]
    assert header[:3] == ["feature", "logloss", "rise"]
    assert [row[0] for row in rows] == [feature.name for feature in label.features]
    assert [row[-1] for row in rows] == ["yes", "yes", "unclear", "unclear"]
    assert float(rows[0][1]) == pytest.approx(city.loss_rise.value, abs=1e-5)


def shop_with_times_and_weights(rows, seed):
    rng = np.random.default_rng(seed)
    table = shop.clicks(rows, seed, values=20 + 2 * seed)
    more = {
        "tag_weights": [rng.random(len(tags)) + 0.5 for tags in table["tags"].to_pylist()],
        "when": np.datetime64("2024-01-01T00:00:00") + rng.integers(0, 10**6, rows),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)


def test_a_column_moves_with_all_that_is_made_of_it(tmp_path):
    derived = {"bucketize": "price,vector", "time": "when", "cross": ["tags*price_bucket", "user*when_hour"]}
    bags = {"key_weights": "tags=tag_weights", "pooling": "tags=mean", "slot_dim": "user=4"}
    train = saved(shop_with_times_and_weights(600, seed=0), tmp_path / "train.parquet")
    learning = {"label": "click", "model": "din", "batch_size": 50, "dense_lr": 0.01, "sparse_lr": 0.5, "epochs": 2}
    train_here(train=train, output=tmp_path / "out", **learning, **shop.FEATURES, **derived, **bags)

    table = shop_with_times_and_weights(FEW, seed=1)
    (label,) = assert_as_by_hand(tmp_path / "out", table, tmp_path, weights_of={"tags": "tag_weights"}).labels
    assert {feature.name: feature.derived for feature in label.features} == {
        "user": ("user*when_hour",),
        "item": (),
        "history": (),
        "tags": ("tags*price_bucket",),
        "price": ("price_bucket", "tags*price_bucket"),
        "vector": ("vector_0_bucket", "vector_1_bucket"),
        "when": ("when_hour", "when_weekday", "user*when_hour"),
    }


def counts_of_three_labels(rows, seed):
    rng = np.random.default_rng(seed)
    shows = rng.integers(1, 9, rows)
    item = rng.integers(0, 8, rows)
    price = rng.normal(size=rows)
    return pa.table(
        {
            "shows": shows,
            "clicks": rng.binomial(shows, (item + 1) / 10),
            "buys": rng.binomial(shows, 0.2),
            "spend": pa.array(item / 4 + price, mask=rng.random(rows) < 0.3),
            "item": item,
            "price": price,
        }
    )


def test_counts_amounts_and_missing_labels_of_a_published_base(tmp_path):
    labels = {"label": "clicks,buys,spend", "loss": "spend=squared", "show": "shows", "click_counts": True}
    publishing = {"end_of_day": True, "publish": tmp_path / "published", "publish_precision": "int8"}
    learning = {
        "sparse": "item",
        "dense": "price",
        "model": "mmoe",
        "batch_size": 50,
        "dense_lr": 0.01,
        "use_cvm": True,
    }
    train = saved(counts_of_three_labels(600, seed=0), tmp_path / "train.parquet")
    train_here(train=train, output=tmp_path / "out", **labels, **learning, **publishing)

    table = counts_of_three_labels(FEW, seed=1).drop_columns("buys")
    clicks, buys, spend = assert_as_by_hand(tmp_path / "published", table, tmp_path).labels
    assert (clicks.samples, buys.samples, spend.samples) == (FEW, 0, FEW - table["spend"].null_count)
    assert buys.features == () and spend.base_auc is None and spend.features[0].auc_fall is None


def test_lines_of_multislot_are_read_as_the_job_reads_them(tmp_path):
    log = write_log(tmp_path / "log", [900, 0, 600], compress=[2])
    train_here(**log.options, output=tmp_path / "out", batch_size=50, dense_lr=0.01)
    with (tmp_path / "log/data/part-0").open("a") as file:
        file.write("a bad line\n")
    (label,) = importance_of(tmp_path / "out", log.options["train"], tmp_path / "scored", max_bad_lines=1).labels
    metrics = json.loads((tmp_path / "scored/summary.json").read_text())["eval"]
    assert (label.samples, label.base_loss) == (1500, pytest.approx(metrics["logloss"], rel=1e-5))
    assert {feature.name for feature in label.features} == {"x", "7", "tags", "3"}


def test_workers_readers_the_format_and_a_table_on_disk_change_nothing(made, of_a_part, tmp_path):
    assert (of_a_part.samples, of_a_part.samples_in_data) == (3000, 8000)
    table = made_by_two_features(8000, seed=2)
    data = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(table.select(table.column_names[::-1]), data, row_group_size=700)
    layout = {"workers": 2, "readers": 2, "shards": 1, "table_dir": tmp_path / "rows", "cache_memory": "8M"}
    assert importance_of(made / "out", data, tmp_path / "scored", importance_samples=3000, **layout) == of_a_part


@pytest.mark.slow
def test_torchrun_measures_once(made, of_a_part, tmp_path):
    options = {"checkpoint": made / "out", "data": made / "held-out.csv", "output": tmp_path, "device": "cpu"}
    python, *program = command("predict", importance=True, importance_samples=3000, threads_per_worker=1, **options)
    assert python == sys.executable
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    done = subprocess.run(in_network(*launcher, *program), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("importance: drawing") == done.stdout.count("importance for") == 1
    assert read_importance(locate(tmp_path / "importance.json")) == of_a_part


def test_a_remote_output_gets_the_file_and_overwrite_removes_it(made, of_a_part, monkeypatch):
    with faulty_s3(monkeypatch) as store:
        job = (made / "out", made / "held-out.csv", str(store.root / "scored"))
        assert importance_of(*job, importance_samples=3000) == of_a_part
        with pytest.raises(InputError, match=r"importance\.json"):
            importance_of(*job, importance=False, overwrite=True)
        assert (store.root / "scored/summary.json").kind and not (store.root / "scored/importance.json").kind


def test_rows_without_a_label_are_left_out(made, tmp_path):
    table = made_by_two_features(100, seed=3)
    labels = pa.array(table["clicked"].to_numpy(), mask=np.arange(100) >= 3)
    importance = importance_of(
        made / "out", saved(table.set_column(0, "clicked", labels), tmp_path / "a"), tmp_path / "b"
    )
    assert (importance.samples, importance.samples_in_data, importance.repeats) == (3, 3, 2)
    assert all(feature.loss_rise.interval is None for feature in importance.labels[0].features)


def test_data_without_labels_is_refused_before_anything_is_removed_or_predicted(made, tmp_path):
    data = saved(made_by_two_features(100, seed=3).drop_columns("clicked"), tmp_path / "data.parquet")
    (tmp_path / "importance.json").write_text("an earlier result")
    with pytest.raises(InputError, match='the data has no values for "clicked"'):
        importance_of(made / "out", data, tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"data.parquet", "importance.json"}


def test_a_failure_keeps_the_predictions_and_leaves_neither_importance_nor_summary(tmp_path):
    (tmp_path / "fussy.py").write_text(FUSSY_MODEL)
    table = made_by_two_features(200, seed=3)
    data = saved(table.set_column(1, "height", table["price"]), tmp_path / "data.parquet")
    train_here(train=data, label="clicked", model=f"{tmp_path}/fussy.py:Fussy", output=tmp_path / "out")
    with pytest.raises(JobError, match=r'with "height" shuffled, the model predicts NaN .* predictions are complete'):
        importance_of(tmp_path / "out", data, tmp_path / "scored")
    assert len(pyarrow.parquet.read_table(tmp_path / "scored/predictions.parquet")) == 200
    assert not list((tmp_path / "scored").glob("*.json"))


def test_a_sample_keeps_its_value_where_a_cross_would_be_too_large(tmp_path, caplog):
    many = list(range(300))
    table = pa.table({"clicked": [0, 1, 1, 0], "a": [many, [1], [2], [3]], "b": [[1], many, [2], [3]]})
    data = saved(table, tmp_path / "data.parquet")
    train_here(train=data, label="clicked", sparse="a,b", cross="a*b", model="lr", output=tmp_path / "out")
    assert importance_of(tmp_path / "out", data, tmp_path / "scored").samples == 4
    assert "the importance of a, b is too low" in caplog.text


def test_only_the_rows_of_the_chosen_keys_are_held(made):
    lines = saved_lines(made / "out")
    keys = np.array(list(lines), np.uint64)
    chosen = KeyIndex()
    chosen.insert(keys[:5])
    values, found = pull_of_chosen_keys(open_checkpoint(made / "out"), chosen)(0, keys, True)
    assert found.tolist() == [True] * 5 + [False] * 35
    assert values[:5, 0].tolist() == [line[1] for line in list(lines.values())[:5]]


@pytest.mark.parametrize("option", ["importance_samples", "importance_repeats"])
def test_its_options_need_importance(option):
    with pytest.raises(InputError, match="needs --importance"):
        PredictConfig(checkpoint="out", data="data", output="scored", **{option: 7})


def test_a_report_says_if_the_importance_is_of_another_model(made, tmp_path, caplog):
    data = saved(made_by_two_features(200, seed=3), tmp_path / "data.parquet")
    published = {"end_of_day": True, "publish": tmp_path / "models"}
    train_here(train=data, label="clicked", model=f"{MODELS}:Smooth", **published, output=tmp_path / "own")
    importance_of(tmp_path / "models", data, tmp_path / "ranked")
    for output, differs in ((tmp_path / "own", False), (made / "out", True)):
        page = make_report([RunFiles(None, locate(output), locate(tmp_path / "ranked"))], Choices())
        assert f"{tmp_path}/ranked/importance.json" in page and f"{tmp_path}/models/000001" in page
        assert ("another model" in page) == ("another model" in caplog.text) == differs


def test_only_data_with_labels_gets_a_line_of_evaluation(made, tmp_path):
    table = made_by_two_features(20, seed=3)
    for name, own in (("eval", table), ("predicted", table.drop_columns("clicked"))):
        data = saved(own, tmp_path / f"{name}.parquet")
        done = run("predict", checkpoint=made / "out", data=data, output=tmp_path / name, workers=0, device="cpu")
        assert done.stdout.startswith(f"{name}: 20 samples")

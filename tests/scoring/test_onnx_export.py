"""onnxruntime gives psgpu-predict's scores from an export.

The inputs are built by examples/onnx_scoring.py, from the description, `hash_keys` and `Client.pull` alone.
"""

import datetime
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from psgpu.models.loader import BUILT_IN
from psgpu.scoring.onnx_export import export_onnx
from psgpu.system.storage import locate
from tests.making import table_text
from tests.running import ROOT, refusal, run, train_here

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.xdist_group("onnx")

EXAMPLE = ROOT / "examples/onnx_scoring.py"
OnnxScorer = runpy.run_path(str(EXAMPLE))["OnnxScorer"]
MODELS = Path(__file__).with_name("export_models.py")
KNOWN_VALUES = 12  # of each column, in training

EVERY_FEATURE = {
    "sparse": "user,item,seen,asked,tags,genres,topics,code",
    "dense": "price,place",
    "raw_keys": "code",
    "share": "seen=item",
    "sequence": "seen:4",
    "padding": "seen=0,tags=0",
    "pooling": "tags=mean,topics=mean",
    "key_weights": "topics=scores,asked=scores",
    "lists": "genres=|",
    "cross": "user*seen,price_bucket*ts_hour",
    "time": "ts",
    "bucketize": True,
}
TWO_LABELS = {"label": "click,bought"}
WITH_AN_AMOUNT = {"label": "click,stars,bought", "loss": "stars=squared"}
SMALL = {"hidden": "8,4"}
# What each model's job has beyond EVERY_FEATURE. Between them, they have all that the description or the graph can.
JOBS = {
    "dnn": SMALL | WITH_AN_AMOUNT | {"batch_norm": True, "dropout": 0.2, "model_arg": {"dense_norm": True}},
    "wide_deep": SMALL | TWO_LABELS | {"use_cvm": True, "data_norm": True, "sequence": "seen:4,asked:3"},
    "deepfm": SMALL | {"slot_dim": "user=5", "quantiles": 4},
    "dcn_v2": SMALL | {"dense_transform": "none", "label": "stars", "loss": "stars=squared"},
    "dlrm": SMALL | {"dense": None, "exclude": "price,place", "bucketize": None, "cross": "user*item"},
    "lr": {"slot_dim": "asked=2", "sequence": "seen:4,asked:3"},  # a table that has only a sequence
    "din": SMALL | {"use_cvm": True},
    "bst": SMALL | {"model_arg": {"blocks": 2}},
    "mmoe": SMALL | WITH_AN_AMOUNT,
    "ple": SMALL | TWO_LABELS | {"data_norm": True},
    "esmm": SMALL | TWO_LABELS,
}
FEW_FEATURES = {"label": "click", "sparse": "user,item", "dense": "price"}


def make_table(rows, values):
    """Each column of keys has that many different values. All columns but the labels have missing cells."""
    rng = np.random.default_rng(values)

    def with_missing(cells):
        return [None if rng.random() < 0.15 else cell for cell in cells]

    def numbers(count):
        return rng.integers(0, values, count).tolist()

    def lists():
        return [numbers(rng.integers(0, 7)) for _ in range(rows)]

    topics = lists()
    start = datetime.datetime(2026, 1, 1)
    columns = {
        "user": [f"u{number}" for number in numbers(rows)],
        "item": numbers(rows),
        "seen": lists(),
        "asked": topics,
        "tags": [with_missing(own) for own in lists()],
        "genres": ["|".join(f"g{number}" for number in own) for own in lists()],
        "topics": topics,
        "code": [2**64 - 1 - number for number in numbers(rows)],
        "price": rng.normal(0, 3, rows).round(1).tolist(),
        "place": rng.normal(size=(rows, 2)).tolist(),
        "ts": [start + datetime.timedelta(hours=7 * number) for number in numbers(rows)],
    }
    table = {name: with_missing(cells) for name, cells in columns.items()}
    table["code"] = pa.array(table["code"], pa.uint64())
    table["scores"] = [(rng.random(len(own)) + 0.1).tolist() for own in topics]
    click = rng.integers(0, 2, rows)
    return pa.table(table | {"click": click, "bought": click * rng.integers(0, 2, rows), "stars": rng.random(rows)})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Half of the values in `new.parquet` are not in `train.parquet`. Rare keys get no embedx."""
    directory = tmp_path_factory.mktemp("data")
    pyarrow.parquet.write_table(make_table(96, KNOWN_VALUES), directory / "train.parquet")
    pyarrow.parquet.write_table(make_table(20, 2 * KNOWN_VALUES), directory / "new.parquet")
    return directory


def train(data, output, **options):
    given = {"label": "click", "batch_size": 16, "dense_lr": 0.01, "embedx_threshold": 2} | options
    train_here(train=data / "train.parquet", output=output, **given)
    return output


def predicted(directory):
    """Return what psgpu-predict has written, in the shape of the export's output."""
    table = pyarrow.parquet.read_table(directory / "predictions.parquet")
    columns = [table[name] for name in table.column_names if name.startswith("prediction_")]
    return np.column_stack(columns) if columns else table["prediction"].to_numpy()


def scores_of_psgpu(data, checkpoint, output):
    predict(PredictConfig(checkpoint=checkpoint, data=data / "new.parquet", output=output, workers=0, device="cpu"))
    return predicted(output)


def scores_of_export(data, file, checkpoint):
    """Return the scores of all new rows at once, and those of one row at a time."""
    rows = pyarrow.parquet.read_table(data / "new.parquet").to_pylist()
    with psgpu.serve(load=checkpoint, read_only=True) as address, psgpu.Client(address) as client:
        scorer = OnnxScorer(file, client)
        inputs = scorer.inputs(rows)
    assert_graph_is_as_described(scorer.session, scorer.description)
    alone = [{name: values[row : row + 1] for name, values in inputs.items()} for row in range(len(rows))]
    return scorer.session.run(None, inputs)[0], np.concatenate([scorer.session.run(None, own)[0] for own in alone])


def assert_graph_is_as_described(session, description):
    types = {"tensor(float)": "float32", "tensor(int64)": "int64"}
    found = [(value.name, types[value.type], value.shape) for value in session.get_inputs() + session.get_outputs()]
    assert found == [
        (own["name"], own["type"], own["shape"]) for own in [*description["inputs"], description["output"]]
    ]


def assert_same_scores(ours, expected):
    assert ours.shape == expected.shape
    assert expected.std(axis=0).min() > 1e-4  # or wrong inputs would not show
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
def test_a_built_in_model_gives_its_scores(data, tmp_path, caplog, model):
    output = train(data, tmp_path / "out", model=model, **(EVERY_FEATURE | JOBS[model]))
    export_onnx(open_checkpoint(output), locate(tmp_path / "model.onnx"))
    assert "cannot run the export" not in caplog.text
    expected = scores_of_psgpu(data, output, tmp_path / "scored")
    for scores in scores_of_export(data, tmp_path / "model.onnx", output):
        assert_same_scores(scores, expected)


@pytest.mark.slow
def test_the_commands_export_a_users_model_that_has_moved(data, tmp_path):
    first_place = shutil.copy(MODELS, tmp_path / "moving.py")
    output = train(data, tmp_path / "out", model=f"{first_place}:ReadsAll", **EVERY_FEATURE, **WITH_AN_AMOUNT)
    run("predict", checkpoint=output, data=data / "new.parquet", output=tmp_path / "scored", workers=0, device="cpu")
    first_place.unlink()
    file = tmp_path / "model.onnx"
    with pytest.raises(InputError, match="--model: .*moving.py: no such file"):
        export_onnx(open_checkpoint(output), locate(file))

    done = run("table", "export", output, to="onnx", output=file, model=f"{MODELS}:ReadsAll")
    assert done.stderr == "the model is built\n"
    assert [(entry.key, json.loads(entry.value)) for entry in onnx.load(file).metadata_props] == [
        ("psgpu", json.loads(done.stdout))
    ]
    assert MODELS.name.encode() not in file.read_bytes()
    for scores in scores_of_export(data, file, output):
        assert_same_scores(scores, predicted(tmp_path / "scored"))


@pytest.mark.slow
def test_a_delta_gives_its_own_dense_weights(data, tmp_path):
    publications = tmp_path / "published"
    (tmp_path / "fleet").write_text(table_text(score="base_threshold: 0 delta_threshold: 0"))  # all rows are published
    options = {"publish": publications, "publish_every": 1, "pass_size": 32, "embedx_threshold": None}
    output = train(data, tmp_path / "out", fleet_desc=tmp_path / "fleet", **FEW_FEATURES, **SMALL, **options)
    newest = open_checkpoint(publications).manifest
    file = tmp_path / "model.onnx"
    description = json.loads(run("table", "export", publications, to="onnx", output=file).stdout)
    assert description["source"] == {"kind": "delta", "number": newest.sequence, "id": newest.id}
    with psgpu.serve(follow=publications) as address:
        printed = subprocess.check_output([sys.executable, EXAMPLE, file, address, data / "new.parquet"], text=True)
    assert_same_scores(np.float32(printed.split()), scores_of_psgpu(data, output, tmp_path / "scored"))


@pytest.mark.slow
def test_a_bf16_model_is_exported_in_float32_with_a_warning(data, tmp_path, caplog):
    output = train(data, tmp_path / "out", precision="bf16", **FEW_FEATURES, **SMALL)
    export_onnx(open_checkpoint(output), locate(tmp_path / "model.onnx"))
    assert "trained with --precision bf16, and the export computes in float32" in caplog.text
    scores, _ = scores_of_export(data, tmp_path / "model.onnx", output)
    assert 1e-6 < np.abs(scores - scores_of_psgpu(data, output, tmp_path / "scored")).max() < 5e-3


@pytest.fixture(scope="module")
def plain_job(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("plain") / "out", model=f"{MODELS}:Plain", **FEW_FEATURES)


def test_the_description_of_version_1_and_its_scores(data, plain_job, tmp_path):
    stored = open_checkpoint(plain_job)
    description = export_onnx(stored, locate(tmp_path / "model.onnx"))
    shape = {"type": "float32", "shape": ["batch", 2, 9]}
    columns = [{"name": "price", "width": 1, "separator": None}]
    dense = {"type": "float32", "shape": ["batch", 1], "columns": columns, "transform": "log1p"}
    feature = {"table": 0, "keys": "hashed", "separator": None, "padding_key": None, "weights": None, "pooling": "sum"}
    labels = [{"name": "click", "loss": "binary"}]
    assert description == {
        "format": "psgpu-onnx",
        "version": 1,
        "source": {"kind": "checkpoint", "number": 1, "id": stored.manifest.id},
        "inputs": [
            {"name": "embeddings_0", "holds": "pooled", **shape, "features": ["user", "item"]},
            {"name": "dense", "holds": "dense", **dense},
        ],
        "output": {"name": "prediction", "type": "float32", "shape": ["batch"], "labels": labels},
        "cvm": False,
        "features": {
            "user": feature | {"column": "user", "hashed_as": "user", "spelling": "text"},
            "item": feature | {"column": "item", "hashed_as": "item", "spelling": "number"},
        },
    }
    expected = psgpu.load(plain_job).predict(pyarrow.parquet.read_table(data / "new.parquet"))
    for scores in scores_of_export(data, tmp_path / "model.onnx", plain_job):
        assert_same_scores(scores, expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("BranchesOnValues", r"export_models.py:\d+: what it computes depends on a tensor's values"),
        ("TakesLen", "it depends on the number of rows"),
        ("BranchesOnManyRows", "it depends on the number of rows"),
        ("BranchesOnOneRow", "the graph gives other predictions than its forward, for a batch of 1"),
        ("CountsCalls", "the graph gives other predictions"),
        ("Draws", "the graph gives other predictions"),
        ("UsesNumpy", r"export_models.py:\d+: .*numpy"),
        ("UsesRareOperator", "No ONNX function found .*zeta"),
    ],
)
def test_a_model_that_cannot_be_exported_gets_one_line_and_no_file(plain_job, tmp_path, capfd, name, reason):
    with pytest.raises(InputError, match=f"^the model .*:{name} cannot be exported: .*{reason}[^\n]*$"):
        export_onnx(open_checkpoint(plain_job), locate(tmp_path / "model.onnx"), f"{MODELS}:{name}")
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_a_graph_that_cannot_be_checked_is_written_with_a_warning(plain_job, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise NotImplementedError("no such operator here")

    monkeypatch.setattr("onnx.reference.ReferenceEvaluator.run", fail)
    export_onnx(open_checkpoint(plain_job), locate(tmp_path / "model.onnx"))
    assert "compare its predictions yourself: no such operator here" in caplog.text
    onnx.checker.check_model(tmp_path / "model.onnx")


def test_weights_beyond_the_size_of_a_file_are_refused(plain_job, tmp_path):
    with pytest.raises(InputError, match="has 2,400,000,076 bytes of weights; an ONNX file takes 2,000,000,000"):
        export_onnx(open_checkpoint(plain_job), locate(tmp_path / "model.onnx"), f"{MODELS}:Huge")


def test_an_existing_output_is_kept(plain_job, tmp_path):
    file = tmp_path / "model.onnx"
    file.write_text("mine")
    with pytest.raises(InputError, match="model.onnx exists already"):
        export_onnx(open_checkpoint(plain_job), locate(file))
    assert file.read_text() == "mine"


def test_an_empty_directory_is_no_output(plain_job, tmp_path):
    with pytest.raises(InputError, match="is a directory; --output names the file"):
        export_onnx(open_checkpoint(plain_job), locate(tmp_path))


@pytest.mark.parametrize("package", ["onnx", "onnxscript"])
def test_a_missing_extra_is_named(plain_job, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"--to onnx needs an extra: pip install 'psgpu\[onnx\]'"):
        export_onnx(open_checkpoint(plain_job), locate(tmp_path / "model.onnx"))


def test_a_model_is_refused_for_an_export_of_tables(plain_job, tmp_path):
    message = refusal("table", "export", plain_job, to="parquet", output=tmp_path / "rows", model="dnn")
    assert message == "--model has no effect with --to parquet, which writes the tables alone"

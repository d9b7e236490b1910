"""Eager jobs on a GPU against the CPU's."""

import pyarrow.parquet
import pytest

from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from tests.gpus import a_gpu, train_on_gpus
from tests.making import write_log
from tests.running import assert_same_model, train_here

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu jobs")]


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    """The model's first layer has 29 inputs, so a GPU pads it. With two epochs, rows stay on the device."""
    log = write_log(tmp_path_factory.mktemp("log"), [90])
    model = {"model": "dnn", "hidden": "16", "dense_optimizer": "sgd", "dense_lr": 0.1}
    return log.options | model | {"fleet_desc": fleet_desc, "batch_size": 32, "pass_size": 64, "epochs": 2}


@pytest.fixture(scope="module")
def on_cpu(options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    train_here(**options, cache_dir=directory / "cache", output=directory / "out")
    return directory


def test_the_gpu_trains_the_cpus_model_from_the_cpus_cache(options, on_cpu, tmp_path):
    summary = train_on_gpus(**options, cache_dir=on_cpu / "cache", output=tmp_path)
    assert summary["workers"][0]["bytes"] == 0  # nothing was parsed
    assert_same_model(tmp_path, on_cpu / "out")


def test_tf32_is_close_and_the_cpu_trains_from_the_gpus_cache(options, on_cpu, tmp_path):
    train_on_gpus(**options, precision="tf32", cache_dir=tmp_path / "cache", output=tmp_path / "cuda")
    assert_same_model(tmp_path / "cuda", on_cpu / "out", tolerance=5e-3)
    summary = train_here(**options, cache_dir=tmp_path / "cache", output=tmp_path / "cpu")
    assert summary["workers"][0]["bytes"] == 0
    assert_same_model(tmp_path / "cpu", on_cpu / "out", tolerance=0)


def test_predictions_are_the_cpus(options, on_cpu, tmp_path):
    def predictions(device):
        output = tmp_path / device
        predict(
            PredictConfig(checkpoint=on_cpu / "out", data=options["train"], device=device, workers=0, output=output)
        )
        return pyarrow.parquet.read_table(output / "predictions.parquet")

    with a_gpu():
        ours = predictions("cuda")
    theirs = predictions("cpu")
    assert len(ours) == 90
    assert ours.schema == theirs.schema
    assert ours.drop_columns("prediction") == theirs.drop_columns("prediction")
    assert ours["prediction"].to_pylist() == pytest.approx(theirs["prediction"].to_pylist(), rel=1e-5, abs=1e-6)

"""What a job has detected in a table stays with its model, for prediction and for the next day."""

import numpy as np
import pandas as pd
import pytest
import torch

import psgpu
from psgpu.config.predict_options import PredictConfig
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.job.launch import predict
from tests.running import assert_same_model, run, train_here

pytestmark = pytest.mark.xdist_group("odd tables")

FRAME = pd.DataFrame(
    {
        "label": ["buy", "skip"] * 20,
        "item_id": [7, 8, 9, None] * 10,
        "tags": [[1, 2], [3], [], [2]] * 10,
        "vector": [[0.5, 1.5], [2.5, 0.25]] * 20,
        "price": ["$1,204.50", "3.25", "?", "7"] * 10,
    }
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("odd")
    FRAME.to_parquet(directory / "train.parquet")
    train_here(train=directory / "train.parquet", positive="buy", model="lr", batch_size=8, output=directory / "out")
    return directory / "out"


def predicted(trained, data, output):
    config = PredictConfig(checkpoint=trained, data=data, workers=0, device="cpu", output=output)
    summary = predict(config).metrics
    return pd.read_parquet(output / "predictions.parquet").prediction.to_numpy(), summary


def test_a_model_reads_csv_and_frames_as_it_read_parquet(trained, tmp_path, caplog):
    clean = FRAME.assign(price=[1204.5, 3.25, np.nan, 7] * 10)
    expected = psgpu.load(trained).predict(clean)
    assert len(set(expected)) == 4 and not caplog.text
    np.testing.assert_array_equal(psgpu.load(trained).predict(FRAME), expected)
    assert "holds '?'" in caplog.text

    FRAME.assign(label=["buy", "skip", "?", None] * 10).to_csv(tmp_path / "new.csv", index=False, na_rep="\\N")
    predictions, summary = predicted(trained, tmp_path / "new.csv", tmp_path / "out")
    np.testing.assert_allclose(predictions, expected, atol=1e-6)
    assert summary["keys_found"] == 1 and summary["eval"]["labels"]["label"]["samples"] == 20


def test_the_jobs_own_options_ask_for_the_same_job(trained, tmp_path):
    told = run("train", config=trained / "job.toml", output=tmp_path).stderr
    assert_same_model(trained, tmp_path, tolerance=0)
    assert told.count("holds '?'") == 1


def test_columns_that_the_model_needs_or_lacks_are_named(trained, tmp_path, caplog):
    FRAME.drop(columns="price").to_csv(tmp_path / "less.csv", index=False)
    with pytest.raises(psgpu.InputError, match='less.csv: no column "price", which the model in .* needs'):
        predicted(trained, tmp_path / "less.csv", tmp_path / "out")
    FRAME.assign(device="phone").to_csv(tmp_path / "more.csv", index=False)
    for exclude, warns in (((), True), ("device", False)):
        caplog.clear()
        train_here(train=tmp_path / "more.csv", init_from=trained, exclude=exclude, output=tmp_path / str(warns))
        assert ("lacks them: device" in caplog.text) == warns


def test_a_glob_chooses_among_the_features_of_the_model_that_a_job_takes_over(trained, tmp_path):
    FRAME.assign(item_kind="phone").to_parquet(tmp_path / "more.parquet")
    summary = train_here(train=tmp_path / "more.parquet", init_from=trained, sparse="item*,tags", output=tmp_path / "a")
    assert summary["keys_found"] == 1


def test_an_odd_cell_beyond_the_sampled_rows_is_told_once(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("label,c,x\n" + "1,a,0.5\n0,b,0.25\n" * (SAMPLED_ROWS // 2))
    (tmp_path / "b.csv").write_text("label,c,x\n1,a,0.5\n1,a,0.5\n0,a,#REF!\n")
    summary = train_here(train=tmp_path / "*.csv", model="lr", epochs=2, batch_size=4096, output=tmp_path / "out")
    assert summary["train"]["samples"] == SAMPLED_ROWS + 3
    assert caplog.text.count("b.csv: column \"x\" holds '#REF!'") == 1


def test_python_takes_keys_in_any_container(tmp_path):
    large = 18_000_000_000_000_000_001
    (tmp_path / "in.txt").write_text(f"click:1 a:{large}\nclick:0 a:4\n")
    train_here(train=tmp_path / "in.txt", model="lr", output=tmp_path / "out")
    model = psgpu.load(tmp_path / "out")
    of_large, of_four = model.predict({"a": np.array([large, 4], np.uint64)})
    assert of_large > of_four
    assert (
        model.predict({"a": [large, 4]}).tolist()
        == model.predict({"a": [[large], [4]]}).tolist()
        == [of_large, of_four]
    )
    for keys in (np.array([[4, 0], [0, 4]]), torch.tensor([[4, 0], [0, 4]]), torch.tensor([4, 4])):
        assert model.predict({"a": keys}).tolist() == [of_four] * 2
    with pytest.raises(psgpu.InputError, match='column "a" cannot be read'):
        model.predict({"a": [4, object()]})

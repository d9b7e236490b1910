"""What clients of the Open Inference Protocol get from psgpu-score, against psgpu-predict."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from psgpu.models.loader import BUILT_IN
from tests.gpus import a_gpu
from tests.making import write_log
from tests.running import serving, train_here
from tests.scoring.shop import arrays_of, batch_predictions, clicks, json_of, scoring_here, trained

USERS_MODEL = f"{Path(__file__).parent.parent}/job/feature_models.py:Flat"
INFER = "/v2/models/psgpu/infer"
LATER = clicks(60, seed=1, values=40)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def assert_all_clients_get(server, written):
    """`written` is what psgpu-predict wrote."""
    if "prediction_buy" in written:
        labels = {"click": written["prediction_click"], "buy": written["prediction_buy"]}
        expected = {"prediction": np.column_stack(list(labels.values())), **labels}
    else:
        expected = {"prediction": written["prediction"], "click": written["prediction"]}
    assert expected["prediction"].std(axis=0).min() > 1e-3
    status, reply = server.curl(INFER, json_of(LATER))
    assert status == 200, reply
    from_curl = {output["name"]: np.reshape(output["data"], output["shape"]) for output in reply["outputs"]}
    assert list(from_curl) == list(expected)
    results = [server.infer(transport, arrays_of(LATER)) for transport in ("grpc", "http")]
    for name, values in expected.items():
        for found in (from_curl[name], *(result.as_numpy(name) for result in results)):
            assert found.shape == values.shape
            assert_close(found, values)


@pytest.mark.parametrize("model", [*BUILT_IN, USERS_MODEL])
def test_every_model_gives_the_scores_of_psgpu_predict(model, tmp_path):
    hidden = {} if model in ("lr", USERS_MODEL) else {"hidden": [8]}
    job = trained(tmp_path, model=model, label="click" if model == "lr" else "click,buy", **hidden)
    with scoring_here(load=job) as server:
        assert_all_clients_get(server, batch_predictions(job, LATER, tmp_path / "batch"))


@pytest.fixture(scope="module")
def derived(tmp_path_factory):
    """A job with all that is made of the columns on the way to the model, and its predictions."""
    directory = tmp_path_factory.mktemp("derived")
    made = {"cross": "user*item", "bucketize": "price", "pooling": "tags=mean", "padding": "history=0"}
    model = {"hidden": [8], "use_cvm": True, "data_norm": True, "batch_norm": True, "slot_dim": "user=4"}
    job = trained(directory, label="click,buy", **made, **model)
    return job, batch_predictions(job, LATER, directory / "batch")


@pytest.mark.xdist_group("derived")
def test_made_features_and_rows_on_two_servers(derived):
    job, expected = derived
    with serving(2, load=job, read_only=True) as addresses, scoring_here(load=job, servers=addresses) as server:
        assert_all_clients_get(server, expected)


@pytest.mark.gpu
@pytest.mark.xdist_group("derived")
def test_the_dense_model_on_a_gpu(derived):
    job, expected = derived
    with a_gpu(), scoring_here(load=job, device="cuda") as server:
        assert_all_clients_get(server, expected)


@pytest.mark.xdist_group("derived")
def test_a_column_of_one_row_counts_for_all_and_is_looked_up_once(derived):
    job, _ = derived
    candidates = LATER.slice(0, 20).set_column(3, "item", pa.array(range(10, 30)))  # training saw those below 20
    one_user = {"user": ["u3"], "history": [[5, 7, 9]], "price": [2.5], "vector": [[0.5, -1.0]]}
    first_row = pa.table(candidates.slice(0, 1).to_pydict() | one_user)
    broadcast = {name: array for name, array in arrays_of(first_row).items() if name.split(".")[0] in one_user}
    written_out = candidates.to_pydict() | {name: 20 * cells for name, cells in one_user.items()}
    with scoring_here(load=job) as server:
        result = server.infer("grpc", arrays_of(candidates) | broadcast)
        metrics = server.metrics()
        no_candidates = server.infer("grpc", arrays_of(candidates.slice(0, 0)) | broadcast)
    assert_close(result.as_numpy("prediction"), psgpu.load(job).predict(pa.table(written_out)))
    looked_up = {slot: metrics[f'psgpu_slot_keys_total{{slot="{slot}"}}'] for slot in ("user", "history", "item")}
    assert looked_up == {"user": 1, "history": 3, "item": 20}
    assert metrics['psgpu_slot_found_share{slot="item"}'] == 0.5
    assert metrics['psgpu_slot_found_share{slot="user"}'] == 1
    assert metrics['psgpu_calls_total{method="ModelInfer",status="OK"}'] == 1
    assert result.get_response().model_version == open_checkpoint(job).directory.name.lstrip("0")
    assert no_candidates.as_numpy("prediction").shape == (0, 2)


def test_times_key_weights_and_lists_in_text(tmp_path):
    def log(seed):
        rng = np.random.default_rng(seed)
        counts = rng.integers(1, 4, 100)
        return pa.table(
            {
                "click": rng.integers(0, 2, 100),
                "at": [f"2026-01-{day:02} {day:02}:30:00" for day in rng.integers(1, 24, 100)],
                "genres": ["|".join(rng.choice(list("abcdef"), count)) for count in counts],
                "shares": ["|".join(map(str, rng.integers(1, 9, count))) for count in counts],
            }
        )

    pyarrow.parquet.write_table(log(0), tmp_path / "log.parquet")
    features = {"label": "click", "time": "at", "lists": "genres=|", "key_weights": "genres=shares"}
    train_here(train=tmp_path / "log.parquet", **features, hidden=[4], batch_size=20, output=tmp_path / "out")
    expected = batch_predictions(tmp_path / "out", log(1), tmp_path / "batch")["prediction"]
    arrays = {name: np.array(log(1)[name].to_pylist(), object) for name in ("at", "genres", "shares")}
    with scoring_here(load=tmp_path / "out") as server:
        assert_close(server.infer("grpc", arrays).as_numpy("prediction"), expected)


def test_paddles_slots_are_lists_of_raw_keys(tmp_path):
    log = write_log(tmp_path / "log", [200])
    train_here(**log.options, hidden=[4], batch_size=20, output=tmp_path / "out")
    data = {"data": log.options["train"], "workers": 0, "device": "cpu"}
    predict(PredictConfig(checkpoint=tmp_path / "out", **data, output=tmp_path / "batch"))
    arrays = {"x": log.dense.astype(np.float32)}
    for slot, name in enumerate(["7", "tags", "3"]):
        arrays[name] = np.array([key for sample in log.bags for key in sample[slot]], np.uint64)
        arrays[f"{name}.lengths"] = np.array([len(sample[slot]) for sample in log.bags])
    with scoring_here(load=tmp_path / "out") as server:
        assert [own["name"] for own in server.curl("/v2/models/psgpu")[1]["inputs"]] == list(arrays)
        found = server.infer("grpc", arrays).as_numpy("prediction")
    assert_close(found, pyarrow.parquet.read_table(tmp_path / "batch/predictions.parquet")["prediction"])

"""One scorer, whose rows are in its process or on servers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.scoring.model_rows import RowsOnServers
from psgpu.scoring.predictor import Predictor
from psgpu.scoring.served_model import ServedModel
from tests.running import serving, train_here

pytestmark = pytest.mark.xdist_group("scorer")


def clicks(seed, users):
    rng = np.random.default_rng(seed)
    rows = 300
    return pa.table(
        {
            "label": rng.integers(0, 2, rows),
            "price": rng.random(rows),
            "user": [f"u{user}" for user in rng.integers(0, users, rows)],
            "tags": [[f"t{tag}" for tag in rng.integers(0, 9, count)] for count in rng.integers(0, 4, rows)],
        }
    )


@pytest.fixture(scope="module")
def later():
    """Half of its users are new."""
    return clicks(seed=1, users=80)


@pytest.fixture(scope="module")
def job(later, tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    pyarrow.parquet.write_table(clicks(seed=0, users=40), directory / "train.parquet")
    pyarrow.parquet.write_table(later, directory / "eval.parquet")
    files = {"train": directory / "train.parquet", "eval": directory / "eval.parquet"}
    model = {"hidden": [4], "use_cvm": True, "data_norm": True, "bucketize": "price"}
    dump = {"dump_fields": "prediction", "dump_format": "parquet", "dump_file_num": 1}
    train_here(**files, **model, **dump, batch_size=50, output=directory / "out")
    return directory / "out"


def test_local_and_remote_rows_give_the_predictions_of_the_jobs_evaluation(job, later):
    local = psgpu.load(job).predict(later)
    with serving(2, load=job) as addresses, psgpu.Client(addresses) as client:
        served = ServedModel(RowsOnServers(lambda: client))
        served.load(open_checkpoint(job))
        remote = Predictor(served).predict(later)
    assert remote.tolist() == local.tolist()
    evaluated = np.ravel(psgpu.read_dump(job / "dump/eval")["prediction"].to_pylist())
    np.testing.assert_allclose(local, evaluated, atol=1e-6)


def test_threads_may_share_a_predictor(job, later):
    predictor = psgpu.load(job)
    parts = [later.slice(start, 100) for start in range(0, 200, 5)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(predictor.predict, parts))
    np.testing.assert_array_equal(together, [predictor.predict(part) for part in parts])


def test_a_call_in_inference_mode_leaves_the_predictor_usable_outside_it(job, later):
    predictor = psgpu.load(job)
    with torch.inference_mode():
        inside = predictor.predict(later)
    assert predictor.predict(later).tolist() == inside.tolist()

"""A NaN ends the job, with its step and its tensor."""

import re
from pathlib import Path

import pytest

from psgpu import JobError
from tests.gpus import train_on_gpus
from tests.running import dump_lines, train_here

POISONED = f"{Path(__file__).with_name('failing_models.py')}:Poisoned"


def job(tmp_path, what, at, rows=400, **options):
    """Row number `at`, from 1, is in step `at / 2`, rounded up."""
    data = tmp_path / "data.csv"
    data.write_text("label,x,user\n" + "".join(f"{row % 2},{row + 1},u{row % 7}\n" for row in range(rows)))
    files = {"train": data, "eval": data, "dense": "x", "dense_transform": "none", "output": tmp_path / "out"}
    model = {"model": POISONED, "model_arg": {"what": what, "at": at}}
    return files | model | {"batch_size": 2, "pass_size": 300, "shuffle": False} | options


@pytest.mark.parametrize(
    ("what", "at", "message"),
    [
        ("loss", 9, "the loss became NaN or Inf in epoch 1, pass 1, step 5."),
        ("loss", 305, "the loss became NaN or Inf in epoch 1, pass 2, step 3 (step 153 of the epoch)."),
        ("embeddings", 300, "the gradient of the embeddings became NaN or Inf in epoch 1, pass 1, step 150."),
        ("parameter", 300, 'the parameter "fragile" became NaN or Inf in epoch 1, pass 1, by step 150.'),
        ("prediction", 141, "a prediction is NaN in the evaluation of epoch 1, pass 1, step 71"),
    ],
)
def test_a_nan_names_its_step_and_its_tensor(tmp_path, what, at, message):
    with pytest.raises(JobError, match=re.escape(message)):
        train_here(**job(tmp_path, what, at, dump_fields="prediction"))
    assert not any("nan" in line for phase in ("train", "eval") for line in dump_lines(tmp_path / "out/dump" / phase))


@pytest.mark.gpu
def test_a_replayed_prediction_names_its_step(tmp_path):
    with pytest.raises(JobError, match="evaluation of epoch 1, pass 1, step 2"):
        train_on_gpus(**job(tmp_path, "prediction", at=3, rows=6), cuda_graph=True)


def test_workers_name_the_step_in_which_one_of_them_had_the_first_nan(tmp_path):
    """The other one learns of it only with the next step's gradients."""
    with pytest.raises(JobError, match=r"the gradient of the embeddings became NaN or Inf in .* step 5\."):
        train_here(**job(tmp_path, "embeddings", at=10, workers=2))

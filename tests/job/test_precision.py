"""`--precision tf32`, as far as a CPU can show it."""

import warnings

import pytest
import torch

import psgpu
from psgpu import InputError
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.predict_options import PredictConfig
from psgpu.job.launch import predict
from psgpu.job.resolve import resolution
from psgpu.worker.dense.dense_step import cuda_matmul_precision
from tests.making import write_log
from tests.running import train_here

CUDA = torch.backends.cuda.matmul
CPU = torch.backends.mkldnn.matmul

# The ways in which the caller of `--workers 0` may have chosen a precision.
CALLERS = {
    "untouched": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(CUDA, "allow_tf32", True),
    "for cuda": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "for all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def torchs_defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for level in (torch.backends, CUDA, CPU):
        level.fp32_precision = "none"


def settings():
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "mixed"
    return overall, CUDA.fp32_precision, CPU.fp32_precision


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(("tf32", "expected"), [(True, ("high", "tf32", "ieee")), (False, ("highest", "ieee", "ieee"))])
def test_all_of_torchs_settings_agree_and_the_caller_gets_its_own_back(caller, tf32, expected):
    CALLERS[caller]()
    before = settings()
    with warnings.catch_warnings(action="error"), pytest.raises(KeyboardInterrupt), cuda_matmul_precision(tf32):
        assert settings() == expected and CUDA.allow_tf32 == tf32
        raise KeyboardInterrupt
    assert settings() == before


def test_the_backends_follow_the_common_setting_again():
    with cuda_matmul_precision(tf32=False):
        pass
    torch.backends.fp32_precision = "tf32"
    assert CUDA.fp32_precision == "tf32"


def test_a_function_is_compiled_once_over_the_building_and_the_running_of_a_worker():
    precisions = []

    def backend(graph, inputs):
        precisions.append(settings())
        return graph

    square = torch.compile(lambda matrix: matrix @ matrix, backend=backend, fullgraph=True)
    for _ in range(2):
        with cuda_matmul_precision(tf32=True):
            square(torch.eye(2))
    assert precisions == [("high", "tf32", "ieee")]


def test_training_on_the_cpu_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"--precision tf32 needs a GPU.* Use --precision fp32"):
        train_here(**write_log(tmp_path, [20]).options, precision="tf32", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_from_a_gpu_predicts_loads_and_resumes_on_the_cpu(tmp_path, monkeypatch):
    options = write_log(tmp_path, [60]).options | {"hidden": "8", "output": tmp_path / "out"}
    resolved = resolution._resolved_options
    with monkeypatch.context() as as_on_a_gpu:
        as_on_a_gpu.setattr(resolution, "_resolved_options", lambda *given: resolved(*given) | {"precision": "tf32"})
        trained = train_here(**options)
    assert open_checkpoint(options["output"]).manifest.model.options["precision"] == "tf32"

    where = {"device": "cpu", "workers": 0, "output": tmp_path / "predicted"}
    predicted = predict(PredictConfig(checkpoint=options["output"], data=options["train"], **where))
    assert predicted.metrics["eval"]["samples"] == 60
    assert psgpu.load(options["output"]).predict({"x": [[0.5, 1]], "7": [1], "tags": [2], "3": [3]}).shape == (1,)
    (options["output"] / "summary.json").unlink()
    assert train_here(**options, resume=True)["train"]["auc"] == trained["train"]["auc"]

"""A GPU for a test: the machine's own under tools/gpu_check.py, and else the stand-in."""

import contextlib
import tempfile

import pytest

import psgpu
from tests.running import DEVICE
from tools.stand_in_cuda import Settings, launching_on_stand_in, read_faults, stand_in_cuda


@contextlib.contextmanager
def a_gpu():
    """Give this process a GPU. The stand-in must find no fault."""
    if DEVICE == "cuda":
        yield
        return
    pytest.importorskip("triton")
    with stand_in_cuda() as gpu:
        yield
    assert gpu.faults.found == []


def train_on_gpus(gpus=1, **options):
    """Return the summary. On a real GPU a worker has its own process, as a failed capture may leave CUDA unusable."""
    options = {"device": "cuda", "threads_per_worker": 1} | options
    if DEVICE == "cuda":
        if gpus > 1:
            pytest.skip("the check uses one GPU")
        return psgpu.train(psgpu.JobConfig(**options)).metrics
    if "workers" not in options:
        with a_gpu():
            return psgpu.train(psgpu.JobConfig(**options, workers=0)).metrics
    pytest.importorskip("triton")
    with tempfile.NamedTemporaryFile() as faults, launching_on_stand_in(Settings(gpus=gpus, fault_file=faults.name)):
        summary = psgpu.train(psgpu.JobConfig(**options)).metrics
        assert read_faults(faults.name) == []
    return summary

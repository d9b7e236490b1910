import os
import subprocess
import sys

import pytest
import torch

from psgpu.config.table_config import RULES
from tests.embedding.steps import check_against_paddle, check_against_reference, check_bad_steps, check_counts
from tests.making import TRACES, table_config
from tests.running import DEVICE

TritonKernels = pytest.importorskip("psgpu.embedding.cuda.triton_kernels").TritonKernels
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy computes masked lanes


def make(config, seed):
    return TritonKernels(config, seed, torch.device(DEVICE))


@pytest.mark.parametrize("dim", [1, 8, 63, 128])
@pytest.mark.parametrize("rule", RULES)
def test_steps_follow_the_reference(rule, dim):
    config = table_config(rule, dim, threshold=1, weight_bounds=[-0.1, 0.15])
    check_against_reference(make, config, hot=1100 if dim == 8 else 60)


@pytest.mark.parametrize(
    "settings",
    [
        {"accessor": "CtrDoubleAccessor", "embed_rule": "adam", "score": "show_scale: false zero_init: false"},
        {"accessor": "DownpourSparseValueAccessor", "rule": "adam", "dim": 5},
        {"dim": 0},
    ],
    ids=str,
)
def test_other_rows_follow_the_reference(settings):
    check_against_reference(make, table_config(**settings), hot=60)
    check_counts(make, table_config(**settings))


@pytest.mark.parametrize("name", TRACES)
def test_steps_reproduce_paddles_rows(shared, name):
    check_against_paddle(make, shared, name)


def test_a_bad_step_changes_nothing_and_stays_flagged():
    check_bad_steps(make, table_config())


def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.embedding.compiling"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) == {
        f"{name} {sm}" for name in ("gather", "pool", "sum_chunks", "sum_segments", "update") for sm in (80, 90)
    }

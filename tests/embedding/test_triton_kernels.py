import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

from psgpu.config.table_config import RULES
from psgpu.embedding.cuda.segments import FAN_IN, make_segments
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


@pytest.mark.parametrize("seed", range(5))
def test_segments_are_short_and_sum_every_occurrence_once(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(0, 4, 30_000)], dtype=np.int32)
    inverse, values = np.minimum(rng.zipf(2.5, offsets[-1]), 50).astype(np.int32), rng.integers(0, 1000, 30_000)
    partials = []
    for terms, starts in make_segments(60, inverse, offsets):
        assert starts.diff().max() <= FAN_IN
        added = [values[term] if term >= 0 else partials[~term] for term in terms.tolist()]
        partials += [sum(added[start:stop]) for start, stop in pairwise(starts.tolist())]
    assert partials[-60:] == np.bincount(inverse, np.repeat(values, np.diff(offsets)), 60).tolist()


def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.embedding.compiling"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) == {
        f"{name} {sm}" for name in ("_gather", "_sum", "_update") for sm in (80, 90)
    }

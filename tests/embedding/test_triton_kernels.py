import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from psgpu.config.table_config import RULES
from tests.embedding.steps import (
    SEED,
    Stepper,
    check_against_paddle,
    check_against_reference,
    check_bad_steps,
    check_counts,
    push_bags,
)
from tests.making import TRACES, table_config
from tests.reference import ReferenceTable, assert_same_lines
from tests.running import DEVICE

TritonKernels = pytest.importorskip("psgpu.embedding.cuda.triton_kernels").TritonKernels
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy computes masked lanes


def make(config, seed):
    return TritonKernels(config, seed, torch.device(DEVICE))


# Rows of 8 move word by word, and rows of 63 or 1 as vectors that begin at embed_w.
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
        {"accessor": "CtrDoubleAccessor", "dim": 7, "score": "zero_init: false"},  # vectors of two words
        {"dim": 0},
        {"rule": "ftrl", "dim": 3, "beta": 0.5, "l1": 0.75, "l2": 2, "score": "zero_init: false"},
    ],
    ids=str,
)
def test_other_rows_follow_the_reference(settings):
    check_against_reference(make, table_config(**settings), hot=60)
    check_counts(make, table_config(**settings))


@pytest.mark.parametrize(("rule", "embed_rule", "dim"), [("adagrad", "adam", 8), ("naive", "std_adagrad", 3)])
def test_steps_with_an_l2_penalty_follow_the_reference(rule, embed_rule, dim):
    config = table_config(rule, dim, threshold=1, embed_rule=embed_rule)
    check_against_reference(make, replace(config, l2_penalty=0.5), hot=20)


@pytest.mark.parametrize("name", TRACES)
def test_steps_reproduce_paddles_rows(shared, name):
    check_against_paddle(make, shared, name)


def test_a_bad_step_changes_nothing_and_stays_flagged():
    check_bad_steps(make, table_config())


def test_a_row_wider_than_four_warps_follows_the_reference():
    config = table_config("shared_adam", dim=1024)
    stepper = Stepper(make, config, slots=[1])
    reference = ReferenceTable(config, SEED)
    bags = [[[5, 6]], [[5]]]
    counts = np.ones(2)
    grads = np.random.default_rng(0).integers(-16, 17, (2, 1, config.width)) / 16
    for _ in range(2):
        stepper.step(bags, counts, counts, grads)
        push_bags(reference, bags, counts, counts, grads, slot_numbers=[1])
    assert_same_lines(stepper.lines(), reference.lines())


def run_without_interpreter(module):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", module], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_rule_compiles_without_spills_atomics_or_fused_arithmetic():
    run_without_interpreter("tests.embedding.compiling")


def test_compiled_kernels_take_few_registers_and_move_aligned_rows_as_vectors():
    figures = json.loads(run_without_interpreter("tools.kernel_resources"))
    assert figures["spill_bytes"] == 0
    for table in ("adagrad 8", "adagrad 63"):
        assert max(figures["registers"][table].values()) <= 72  # 7 programs at once on a multiprocessor
    for table in ("adagrad 63", "adam 63", "ftrl 63"):
        for kernel in ("gather", "pool", "pool_one_key_each", "sum_chunks", "sum_segments", "update_embedx"):
            assert figures["load_bits"][table][kernel] == 128
            assert figures["store_bits"][table][kernel] == 128

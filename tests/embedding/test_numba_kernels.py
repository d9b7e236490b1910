import pytest
import torch

from psgpu.config.table_config import RULES
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from tests.embedding.steps import check_against_paddle, check_against_reference, check_bad_steps, check_counts
from tests.making import TRACES, table_config


def make(config, seed):
    return NumbaKernels(config, seed, torch.device("cpu"))


@pytest.mark.parametrize(("rule", "dim"), [*((rule, 8) for rule in RULES), ("adagrad", 63), ("adam", 1)])
def test_steps_follow_the_reference(rule, dim):
    check_against_reference(make, table_config(rule, dim, threshold=1, weight_bounds=[-0.1, 0.15]))


@pytest.mark.parametrize("name", TRACES)
def test_steps_reproduce_paddles_rows(shared, name):
    check_against_paddle(make, shared, name)


def test_a_bad_step_changes_nothing_and_stays_flagged():
    check_bad_steps(make, table_config())


@pytest.mark.parametrize("accessor", ["CtrCommonAccessor", "CtrDoubleAccessor"])
def test_cvm_puts_the_pooled_counts_in_front(accessor):
    check_counts(make, table_config(accessor=accessor))

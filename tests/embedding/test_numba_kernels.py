import contextlib

import numpy as np
import pytest
import torch

from psgpu.config.table_config import RULES
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.cpu.numba_kernels import NumbaKernels
from psgpu.embedding.lookup import Lookup
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import ONE_THREAD, OpenMpTeam, Pool
from psgpu.table.sparse_table import Table
from tests.embedding.steps import (
    check_against_paddle,
    check_against_reference,
    check_bad_steps,
    check_counts,
    plan_batches,
)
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


@pytest.mark.parametrize("most_keys", [1, 3])
def test_any_number_of_threads_gives_the_same_bits(most_keys):
    rng = np.random.default_rng(0)
    config = table_config()
    sizes = rng.integers(1, most_keys + 1, (50_000, 2)).astype(np.uint16)
    keys = (60_000 * rng.random(sizes.sum()) ** 2).astype(np.uint64)
    values = rng.random((len(sizes), 3), np.float32)
    samples = Samples(values, np.arange(len(sizes)), sizes, Ragged(keys, offsets_of(sizes.sum(axis=1))))
    grads = torch.from_numpy(rng.normal(size=(len(sizes), 2, config.width)).astype(np.float32))

    def steps(threads):
        kernels = NumbaKernels(config, 0, torch.device("cpu"), threads)
        row_keys, (plan,) = plan_batches(samples, [range(len(sizes))], [1, 2], threads)
        cache = Cache(torch.from_numpy(row_keys.view(np.int64)), torch.from_numpy(Table(config, 0).read(row_keys)))
        lookup = Lookup(kernels, 2, Group())
        for _ in range(2):
            lookup.backward(cache, plan, grads, torch.ones(()), torch.zeros(()))
        return lookup.forward(cache, plan, len(sizes)).numpy().tobytes(), cache.rows.numpy().tobytes()

    with contextlib.closing(Pool(2, "test")) as pool:
        assert steps(pool) == steps(OpenMpTeam(3)) == steps(ONE_THREAD)

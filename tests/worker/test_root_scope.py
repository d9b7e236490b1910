"""A model's buffers over several workers, which are threads."""

import numpy as np
import pytest
import torch

from psgpu.worker.dense.root_scope import RootScope
from tests.threaded_workers import on_workers

TYPES = ["bool", "int16", "uint16", "uint32", "uint64", "int32", "float32"]


def values_of(rank, name):
    """Random bits, so that sums wrap around and the sign bit is in use."""
    rng = np.random.default_rng(rank)
    if name == "bool":
        return rng.random((4, 8)) < 0.2
    if name == "float32":
        return rng.integers(-99, 99, (4, 8)).astype(name)
    return rng.integers(np.iinfo(name).min, np.iinfo(name).max, (4, 8), dtype=name)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", TYPES)
def test_buffers_come_from_the_first_worker_and_statistics_are_summed(name, workers):
    def one_pass(group):
        model = torch.nn.Module()
        model.register_buffer("kept", torch.from_numpy(values_of(group.rank, name)).T)
        model.register_buffer("counted", torch.from_numpy(values_of(group.rank, name)))
        scope = RootScope(model, ["counted"], group, own=None)
        model.counted.copy_(torch.from_numpy(values_of(10 + group.rank, name)))
        scope.merge()
        return scope.variables()

    total = values_of(0, name)
    for rank in range(workers):
        total += values_of(10 + rank, name)
    for variables in on_workers(workers, one_pass):
        np.testing.assert_array_equal(variables["kept"].numpy(), values_of(0, name).T, strict=True)
        assert variables["counted"].numpy().tobytes() == total.tobytes()

import numpy as np
import pytest
import torch

from psgpu.embedding.segments import FAN_IN
from tests.embedding.steps import device_batch, device_plan
from tests.making import table_config
from tests.running import DEVICE

TritonKernels = pytest.importorskip("psgpu.embedding.cuda.triton_kernels").TritonKernels
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy computes masked lanes


class PoisonedKernels(TritonKernels):
    """A sum that reads a chunk which nothing has written becomes NaN."""

    def buffer(self, name, *shape):
        return super().buffer(name, *shape).fill_(torch.nan)


def merged(numbers, grads, shows):
    """Return the merged gradient and the counts of each number, by rising number. Each sample has one key."""
    kernels = PoisonedKernels(table_config(dim=0), 0, torch.device(DEVICE))
    batch = device_batch(numbers, [], shows, clicks=np.ones(len(numbers)), device=DEVICE)
    plan = device_plan().DevicePlanner(kernels, [7]).plan_alone(batch)
    out = kernels.buffer("out", plan.routing.distinct, 1)
    kernels.merge(torch.tensor(grads[:, None], dtype=torch.float32, device=DEVICE), plan.routing, out)
    used = plan.targets >= 0
    return out[used, 0].cpu().numpy(), plan.counts[used].cpu().numpy()


def around(length):
    return [length - 1, length, length + 1]


@pytest.mark.parametrize(
    "lengths",
    [
        *([length] for length in around(FAN_IN) + around(FAN_IN**2)),
        [*around(FAN_IN), 1, *around(2 * FAN_IN), FAN_IN + 1, FAN_IN + 1, 2, 3 * FAN_IN],
        [FAN_IN, 2 * FAN_IN, 2 * FAN_IN],  # each starts where a window does
        [3, *around(FAN_IN**2), 40, 2 * FAN_IN**2 + 1, FAN_IN**2 + FAN_IN],
        [5, FAN_IN**3 + 1, 70],
    ],
    ids=str,
)
def test_every_occurrence_is_added_once(lengths):
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    grads, shows = rng.integers(1, 100, (2, len(numbers)))  # sums are exact in any order
    sums, counts = merged(numbers, grads, shows)
    assert sums.tolist() == np.bincount(numbers, grads).tolist()
    assert counts.T.tolist() == [np.bincount(numbers, shows).tolist(), lengths, [7] * len(lengths)]


def test_the_bits_of_a_sum_do_not_depend_on_the_numbering():
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.repeat(np.arange(4), [7, 45, FAN_IN**2 + 50, 100]))
    grads = rng.normal(size=len(numbers))
    shows = np.where(numbers == 1, 0, rng.random(len(numbers)))
    sums, counts = merged(numbers, grads, shows)
    reversed_sums, reversed_counts = merged(3 - numbers, grads, shows)
    assert sums.tolist() == reversed_sums[::-1].tolist()
    assert counts.tolist() == reversed_counts[::-1].tolist()
    assert counts[1, 0] == 0

"""The steps of a pass: for each batch, one worker's values and plans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, WEIGHT
from psgpu.data.samples import Samples
from psgpu.embedding.plan import Plan
from psgpu.models.batch import Batch
from psgpu.native.jit import at, kernel, prefetch
from psgpu.worker.feed.deal import Order

Floats = NDArray[np.float32]
_PREFETCH_DISTANCE = 16  # samples


class Step(NamedTuple):
    """One worker's slice of a batch, padded to a fixed size."""

    global_samples: int  # in the whole batch, without padding
    batch: Batch  # without embeddings
    share: Tensor  # each sample's weight in the whole batch's mean loss
    real: Tensor  # false for padding
    plans: tuple[Plan, ...]  # one for each table


def make_steps(
    samples: Samples,
    order: Order,
    plans: Sequence[tuple[Plan, ...]],
    *,
    pass_samples: int,
    batch_size: int,
    dense_dim: int,
) -> list[Step]:
    """Return a step for each row of `order`. `pass_samples` and `batch_size` count all workers' samples."""
    global_samples = np.minimum(batch_size, pass_samples - batch_size * np.arange(len(order)))
    dense = np.empty((*order.shape, dense_dim), np.float32)
    label = np.empty(order.shape, np.float32)
    weight = np.empty(order.shape, np.float32)
    _take_values(samples.values, order.reshape(-1), label, weight, dense)
    share = weight / global_samples[:, None].astype(np.float32)

    real = order >= 0
    return [
        Step(
            global_samples=int(global_samples[i]),
            batch=Batch.of_arrays(dense=dense[i], label=label[i], weight=weight[i]),
            share=torch.from_numpy(share[i]),
            real=torch.from_numpy(real[i]),
            plans=plans[i],
        )
        for i in range(len(order))
    ]


@kernel
def _take_values(values: Floats, order: Order, label: Floats, weight: Floats, dense: Floats) -> None:
    """Copy the samples' values in this flat order, and write zeros for padding.

    The order is random, so each sample would miss the cache. Both ends of a later sample's values are prefetched, since
    they may lie in two cache lines. For padding that address is before the array, which a prefetch allows.
    """
    width = dense.shape[2]
    stride = values.shape[1]
    for i in range(len(order)):
        if i + _PREFETCH_DISTANCE < len(order):
            later = at(values, order[i + _PREFETCH_DISTANCE] * stride)
            prefetch(later)
            prefetch(at(later, DENSE + width - 1))
        sample = at(values, order[i] * stride)
        real = order[i] >= 0
        at(label, i)[0] = sample[LABEL] if real else 0
        at(weight, i)[0] = sample[WEIGHT] if real else 0
        out = at(dense, i * width)
        for column in range(width):
            out[column] = sample[DENSE + column] if real else 0

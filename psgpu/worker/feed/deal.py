"""Dealing a pass: a seeded permutation makes the global batches, and each worker gets its slice of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, WEIGHT
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.plan import Plan
from psgpu.native.jit import at, kernel, prefetch
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.table.sharding import group_by

Positions = NDArray[np.int64]
Floats = NDArray[np.float32]


class Step(NamedTuple):
    """One worker's slice of a batch, padded to a fixed size."""

    samples: int  # in the global batch
    dense: Tensor
    label: Tensor
    weight: Tensor  # 0 for padding
    share: Tensor  # of the global mean loss
    real: Tensor  # false for padding
    plans: tuple[Plan, ...]


def slice_sizes(batch_size: int, workers: int) -> list[int]:
    return [batch_size // workers + (worker < batch_size % workers) for worker in range(workers)]


def shuffled(size: int, seed: Sequence[int] | None) -> Positions:
    """The place in the pass of each sample in file order."""
    return np.arange(size) if seed is None else np.random.default_rng(seed).permutation(size)


def exchange(samples: Samples, places: Positions, batch_size: int, group: Group) -> tuple[Samples, Positions]:
    """Send each sample to the worker whose slice holds its place."""
    worker_at = np.repeat(np.arange(group.size, dtype=np.int32), slice_sizes(batch_size, group.size))
    order, sent = group_by(worker_at[places % batch_size], group.size)
    received = group.transpose(sent)

    def move(column: Any) -> Any:
        if not isinstance(column, Ragged):
            return group.exchange_array(column, received, sent)
        offsets = offsets_of(group.exchange_array(column.lengths, received, sent))
        sizes = np.diff(offsets[offsets_of(received)]), np.diff(column.offsets[offsets_of(sent)])
        return Ragged(group.exchange_array(column.data, *sizes), offsets)

    return Samples(**{name: move(column) for name, column in samples[order].columns().items()}), move(places[order])


def arrange(places: Positions, size: int, batch_size: int, local_size: int, group: Group) -> Positions:
    """[batches, local size]: which of this worker's samples stands where, and -1 for padding."""
    sizes = slice_sizes(batch_size, group.size)
    order = np.full((-(-size // batch_size), local_size), -1, np.int64)
    batch, place = np.divmod(places, batch_size)
    order.reshape(-1)[batch * local_size + place - sum(sizes[: group.rank])] = np.arange(len(places))
    return order


def make_steps(
    samples: Samples, order: Positions, size: int, batch_size: int, dense_dim: int, plans: Sequence[tuple[Plan, ...]]
) -> list[Step]:
    """`size` is that of the whole pass."""
    sizes = np.minimum(batch_size, size - batch_size * np.arange(len(order)))
    dense, (label, weight) = np.empty((*order.shape, dense_dim), np.float32), np.empty((2, *order.shape), np.float32)
    _take_values(samples.values, order.reshape(-1), label, weight, dense)
    tensors = map(torch.from_numpy, (dense, label, weight, weight / sizes[:, None].astype(np.float32), order >= 0))
    return [Step(*fields) for fields in zip(sizes.tolist(), *tensors, plans, strict=True)]


@kernel
def _take_values(values: Floats, order: Positions, label: Floats, weight: Floats, dense: Floats) -> None:
    width = dense.shape[2]
    for i in range(len(order)):
        if i + 16 < len(order):
            prefetch(at(values, order[i + 16] * values.shape[1]))
            prefetch(at(values, order[i + 16] * values.shape[1] + DENSE + width - 1))
        sample, out, real = at(values, order[i] * values.shape[1]), at(dense, i * width), order[i] >= 0
        at(label, i)[0] = sample[LABEL] if real else 0
        at(weight, i)[0] = sample[WEIGHT] if real else 0
        for column in range(width):
            out[column] = sample[DENSE + column] if real else 0

"""Dealing a pass: a seeded permutation makes the global batches, and each worker gets its slice of each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.ragged import Ragged, offsets_of
from psgpu.data.samples import DENSE, LABEL, Samples
from psgpu.embedding.group import Group
from psgpu.jit import at, kernel, prefetch
from psgpu.table.sharding import group_by

Positions = NDArray[np.int64]
Floats = NDArray[np.float32]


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


def arrange(places: Positions, size: int, batch_size: int, group: Group) -> Positions:
    """[batches, local size]: which of this worker's samples stands where, and -1 for padding."""
    sizes = slice_sizes(batch_size, group.size)
    order = np.full((-(-size // batch_size), sizes[0]), -1, np.int64)
    batch, place = np.divmod(places, batch_size)
    order.reshape(-1)[batch * sizes[0] + place - sum(sizes[: group.rank])] = np.arange(len(places))
    return order


@kernel
def take_values(values: Floats, order: Positions, label: Floats, dense: Floats) -> None:
    """Fill `label` [batches, local size] and `dense` in the dealt order, with zeros for padding."""
    width = dense.shape[2]
    for i in range(len(order)):
        if i + 16 < len(order):
            prefetch(at(values, order[i + 16] * values.shape[1]))
            prefetch(at(values, order[i + 16] * values.shape[1] + DENSE + width - 1))
        sample, out = at(values, order[i] * values.shape[1]), at(dense, i * width)
        at(label, i)[0] = sample[LABEL] if order[i] >= 0 else 0
        for column in range(width):
            out[column] = sample[DENSE + column] if order[i] >= 0 else 0

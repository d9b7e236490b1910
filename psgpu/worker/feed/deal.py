"""Dealing a pass: a seeded permutation makes the global batches, and each worker gets its slice of each.

A sample's *place* is its number in the shuffled pass. Place p lies in batch `p // batch_size`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.table.sharding import group_by

Places = NDArray[np.int64]
Order = NDArray[np.int64]  # [batches, local size]: which of a worker's samples stands where; -1 is padding


def slice_sizes(batch_size: int, workers: int) -> list[int]:
    """Return each worker's samples of a full batch. The first ones take one more if it does not come out even."""
    each, extra = divmod(batch_size, workers)
    return [each + 1] * extra + [each] * (workers - extra)


def shuffled(size: int, seed: Sequence[int] | None) -> Places:
    """Return the place of each sample of a pass, in file order. Without a seed, nothing moves."""
    return np.arange(size) if seed is None else np.random.default_rng(seed).permutation(size)


def exchange(samples: Samples, places: Places, batch_size: int, group: Group) -> tuple[Samples, Places]:
    """Send each sample to the worker whose slice holds its place. Returns the received samples and their places."""
    worker_at = np.repeat(np.arange(group.size, dtype=np.int32), slice_sizes(batch_size, group.size))
    by_worker, sent = group_by(worker_at[places % batch_size], group.size)
    received = group.transpose(sent)

    def exchange_column(column: Any) -> Any:
        if not isinstance(column, Ragged):
            return group.exchange_array(column, received, sent)
        offsets = offsets_of(group.exchange_array(column.lengths, received, sent))
        values_received = np.diff(offsets[offsets_of(received)])
        values_sent = np.diff(column.offsets[offsets_of(sent)])
        return Ragged(group.exchange_array(column.data, values_received, values_sent), offsets)

    columns = {name: exchange_column(column) for name, column in samples[by_worker].columns().items()}
    return Samples(**columns), exchange_column(places[by_worker])


def arrange(places: Places, pass_samples: int, batch_size: int, local_size: int, group: Group) -> Order:
    """Lay this worker's samples out in its slices of the batches."""
    slice_start = sum(slice_sizes(batch_size, group.size)[: group.rank])
    order = np.full((math.ceil(pass_samples / batch_size), local_size), -1, np.int64)
    batch, place_in_batch = np.divmod(places, batch_size)
    order.reshape(-1)[batch * local_size + place_in_batch - slice_start] = np.arange(len(places))
    return order

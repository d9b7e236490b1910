"""Which worker holds the row of each key of a pass."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.errors import InputError
from psgpu.native.key_index import MAX_KEYS, KeyIndex
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table.sharding import group_by, shard_of


class Ownership(NamedTuple):
    """A key's *shared number* is its position in its owner's `owned` times the number of workers, plus the owner."""

    owned: Tensor  # the keys of the pass that this worker owns, whoever has read them
    shared_numbers: Tensor | None  # of the keys that it has read; None for a lone worker
    limit: int  # every shared number is below it


def assign_owners(distinct: Tensor, group: Group, device: Device, threads: Threads = ONE_THREAD) -> Ownership:
    """Send each distinct key to its owner, which numbers the keys that it receives and sends the numbers back.

    That happens on the host, beside the steps, which have the GPUs' links to themselves.
    """
    if group.size == 1:
        return Ownership(distinct, shared_numbers=None, limit=len(distinct))
    keys = device.download(distinct, threads).view(np.uint64)
    by_owner, asked = group_by(shard_of(keys, group.size), group.size)
    given = group.transpose(asked)
    owned = KeyIndex(expected=int(given.sum()))
    positions = owned.insert(group.exchange_array(keys.take(by_owner), given, asked))
    limit = group.size * max(count for (count,) in group.gather_integers([len(owned)]))
    if limit > MAX_KEYS:
        raise InputError(f"a pass holds more than {MAX_KEYS:,} different keys, the limit. Lower --pass-size.")
    shared_numbers = np.empty(len(keys), np.int32)
    shared_numbers[by_owner] = group.exchange_array(positions * np.int32(group.size) + group.rank, asked, given)
    return Ownership(device.upload(owned.keys.view(np.int64), threads), device.upload(shared_numbers, threads), limit)

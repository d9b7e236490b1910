"""Evicting a table's lowest keys from all its shards, by one cut on the ranks of `table/eviction.py`."""

import numpy as np

from psgpu.client.shards import Shards
from psgpu.protos import service_pb2 as pb

_RANK_BITS = 64
_BITS_AT_ONCE = 8  # of the cut, that one histogram decides
_SPARE_KEYS = 1024  # with a quarter more, for a shard that has more than its share of the lowest keys
_ALWAYS_RANKED = 1 << 20  # a shard ranks this many keys at once, or a 32nd of its own, which bounds its memory
_RANKED_PARTS = 32


def evict_down_to(shards: Shards, lease: pb.Lease, table: int, most_keys: int) -> int:
    """Return the number of evicted keys. Nothing else may write meanwhile."""
    shard_count = len(shards.connections)
    keys_before = shards.sizes()[table]["keys"]
    keys = keys_before
    while keys > most_keys:
        excess = keys - most_keys
        with_spare = excess // shard_count * 5 // 4 + _SPARE_KEYS
        ranked = min(with_spare, max(_ALWAYS_RANKED, keys // shard_count // _RANKED_PARTS))
        request = pb.MaintainRequest(lease=lease, operation=pb.MaintainRequest.EVICT, table=table, keys=ranked)
        request.cut = _find_cut(shards, pb.CountRanksRequest(lease=lease, table=table, keys=ranked), excess)
        keys -= sum(reply.deleted[0] for reply in shards.call_all("Maintain", request))
    return keys_before - keys


def _find_cut(shards: Shards, request: pb.CountRanksRequest, excess: int) -> int:
    """Return the lowest rank that evicts `excess` keys.

    It stops lower at the last rank that one of the shards has counted, as that shard's further ranks are unknown.
    """
    cut = 0
    for low_bits in range(_RANK_BITS - _BITS_AT_ONCE, -1, -_BITS_AT_ONCE):
        starts = [cut + (digit << low_bits) for digit in range(1 << _BITS_AT_ONCE)]
        request.bounds = np.array([start + (1 << low_bits) - 1 for start in starts], np.uint64).tobytes()
        counts = np.array([np.frombuffer(reply.counts, np.int64) for reply in shards.call_all("CountRanks", request)])
        is_enough = (counts.sum(axis=0) >= excess) | (counts.max(axis=0) >= request.keys)
        cut = starts[int(is_enough.argmax())]
    return cut

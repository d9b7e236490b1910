import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from psgpu.table.sharding import group_by, shard_of
from tests.guard_page import guarded_allocations
from tests.making import EDGE_KEYS
from tests.reference import mix


def test_the_references_hash_is_pinned():
    assert mix(1) == 0x5692161D100B05E5


@given(keys=st.lists(st.integers(0, 2**64 - 1)), shards=st.integers(1, 2**31 - 1))
@example(keys=[0, 1, *EDGE_KEYS, *range(1000, 2000)], shards=7)
def test_a_keys_shard_is_its_hash_modulo_the_shards(keys, shards):
    assert shard_of(np.array(keys, np.uint64), shards).tolist() == [mix(key) % shards for key in keys]


@given(st.lists(st.integers(0, 6), max_size=100))
@example([mix(key) % 7 for key in range(1000)])
def test_grouping_is_a_stable_sort_by_owner(owners):
    array = np.array(owners, np.int32)
    group_by(array, 7)  # compiles the kernel
    with guarded_allocations():
        order, sizes = group_by(array, 7)
    assert order.tolist() == sorted(range(len(owners)), key=owners.__getitem__)
    assert sizes.tolist() == [owners.count(owner) for owner in range(7)]

import numpy as np
import pytest

from psgpu.native.key_index import KeyIndex
from psgpu.native.pages import Pages
from psgpu.table.sharding import group_by, shard_of
from tests.making import EDGE_KEYS
from tests.reference import mix


@pytest.mark.parametrize("seed", range(4))
def test_index_numbers_keys_like_a_dict(seed):
    rng, index, expected = np.random.default_rng(seed), KeyIndex(), {}
    pool = [rng.integers(0, 2**64, 9000, np.uint64), np.arange(3000, dtype=np.uint64) << np.uint64(17 * seed)]
    pool = np.concatenate([*pool, np.array([0, *EDGE_KEYS], np.uint64)])
    for _ in range(20):
        keys = rng.choice(pool, rng.integers(0, 3000))
        assert index.find(keys).tolist() == [expected.get(key, -1) for key in keys.tolist()]
        assert index.insert(keys).tolist() == [expected.setdefault(key, len(expected)) for key in keys.tolist()]
    assert index.keys.tolist() == list(expected)


def test_keys_with_the_same_stored_hash_bits_stay_apart():
    inverse = pow(0x9E3779B97F4A7C15, -1, 2**64)
    folded = [(0xFFFFFFFF << 32 | low) * inverse % 2**64 for low in range(500)]
    keys = np.array([word ^ word >> 32 for word in folded], np.uint64)
    index = KeyIndex()
    assert index.insert(keys[:400]).tolist() == list(range(400))
    assert index.find(keys).tolist() == [*range(400), *[-1] * 100]


def test_pages_keep_their_content_with_or_without_a_live_view():
    pages = Pages(np.float32, 4, 3)
    pages.array[:] = 7
    pages.reserve(10_000)
    view = pages.array[:2]
    pages.reserve(1_000_000)
    assert (pages.array[:4] == 7).all() and not pages.array[4:].any() and (view == 7).all()


def test_the_shard_of_a_key_is_pinned():
    keys = np.array([0, 1, *EDGE_KEYS, *range(1000, 2000)], np.uint64)
    assert mix(1) == 0x5692161D100B05E5
    owners = shard_of(keys, 7)
    assert owners.tolist() == [mix(key) % 7 for key in keys.tolist()]
    assert group_by(owners, 7)[0].tolist() == np.argsort(owners, kind="stable").tolist()

import contextlib
import os
from pathlib import Path

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.native.key_index import KeyIndex
from tests.guard_page import guarded_zeros
from tests.making import EDGE_KEYS


def key_with_hash(top_half, low_half):
    """Undo the index's hash. Keys with the same top half look alike in its entries."""
    folded = (top_half << 32 | low_half) * pow(0x9E3779B97F4A7C15, -1, 2**64) % 2**64
    return folded ^ (folded >> 32)


def random_keys(seed, count):
    """Keys from a pool of 9,000, so that batches overlap."""
    pool = np.random.default_rng(0).integers(0, 2**64, 9000, np.uint64)
    return np.random.default_rng(seed).choice(pool, count).tolist()


def shifted_keys(shift, count):
    return [number << shift for number in range(count)]


# These begin their search at the first entry or at the last, so that searches collide and wrap around.
colliding_key = st.builds(key_with_hash, st.sampled_from([0, 1, 2**32 - 2, 2**32 - 1]), st.integers(0, 7))
any_key = st.sampled_from([0, *EDGE_KEYS]) | st.integers(0, 2**64 - 1)
batches = st.one_of(
    st.lists(colliding_key | any_key, max_size=40),
    st.builds(random_keys, seed=st.integers(0, 99), count=st.integers(0, 3000)),
    st.builds(shifted_keys, shift=st.sampled_from([0, 17, 34, 51]), count=st.integers(0, 3000)),
)


class PlainIndex:
    def __init__(self):
        self.keys = []
        self.rows = {}

    def insert(self, key):
        if key not in self.rows:
            self.rows[key] = len(self.keys)
            self.keys.append(key)
        return self.rows[key]

    def remove(self, key):
        if key not in self.rows:
            return -1
        row = self.rows.pop(key)
        last_key = self.keys.pop()
        if last_key != key:
            self.keys[row] = last_key
            self.rows[last_key] = row
        return row


def guarded_keys(keys):
    array = guarded_zeros(len(keys), np.uint64)
    array[:] = np.array(keys, np.uint64)
    return array


@settings(max_examples=60)
@given(
    expected=st.integers(0, 200),
    operations=st.lists(st.tuples(st.sampled_from(["insert", "remove"]), batches), max_size=12),
)
@example(expected=0, operations=[("insert", random_keys(seed, 3000)) for seed in range(20)])
def test_the_index_numbers_keys_like_a_dict(expected, operations):
    index = KeyIndex(expected)
    plain = PlainIndex()
    for operation, keys in operations:
        array = guarded_keys(keys)
        assert index.find(array).tolist() == [plain.rows.get(key, -1) for key in keys]
        at_home = guarded_zeros(len(keys), np.int32)
        missed = index.find_at_home(array, out=at_home)
        assert np.delete(at_home, missed).tolist() == [plain.rows[key] for key in np.delete(array, missed).tolist()]
        if operation == "insert":
            rows = index.insert(array, out=guarded_zeros(len(keys), np.int32))
            assert rows.tolist() == [plain.insert(key) for key in keys]
        else:
            assert index.remove(array).tolist() == [plain.remove(key) for key in keys]
        assert index.keys.tolist() == plain.keys
        assert index.find(guarded_keys(plain.keys)).tolist() == list(range(len(plain.keys)))


@given(st.lists(colliding_key, min_size=2, unique=True), st.data())
def test_removing_a_key_keeps_those_that_collided_with_it(keys, data):
    index = KeyIndex()
    index.insert(guarded_keys(keys))
    removed = data.draw(st.lists(st.sampled_from(keys), min_size=1))
    index.remove(guarded_keys(removed))
    rows = index.find(guarded_keys(keys))
    assert (rows < 0).tolist() == [key in removed for key in keys]
    assert index.keys[rows[rows >= 0]].tolist() == [key for key in keys if key not in removed]


def test_keys_with_the_same_stored_hash_bits_stay_apart():
    keys = np.array([key_with_hash(2**32 - 1, low_half) for low_half in range(500)], np.uint64)
    index = KeyIndex()
    assert index.insert(keys[:400]).tolist() == list(range(400))
    assert index.find(keys).tolist() == list(range(400)) + [-1] * 100


def test_a_growing_index_fills_its_new_entries_before_it_keeps_finds_out():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    @contextlib.contextmanager
    def without_finds():
        resident.append(resident_bytes())
        yield

    index = KeyIndex()
    keys = np.arange(10**6, dtype=np.uint64)
    rows = index.insert(keys)
    resident = [resident_bytes()]
    index.reserve(2 * len(keys), without_finds)
    before, at_the_pause = resident
    assert at_the_pause - before > 8 * len(keys)
    assert (index.find(keys) == rows).all()

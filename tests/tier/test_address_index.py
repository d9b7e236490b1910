import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.tier.address_index import MAX_KEYS, AddressIndex


def put(index, keys, addresses):
    index.reserve(len(index) + len(keys), contextlib.nullcontext)
    return index.put(keys, addresses, have_embedx=addresses % 2 == 1)


def listed(index):
    batches = [zip(keys.tolist(), places.addresses.tolist(), strict=True) for keys, places in index.batches(999)]
    return sorted(pair for batch in batches for pair in batch)


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 2**32 - 3000, 2**40]))
def test_it_holds_what_a_dict_holds_also_past_32_bits_of_address(seed, next_address):
    rng = np.random.default_rng(seed)
    index = AddressIndex()
    index.forget_addresses_below(next_address)
    expected = {}
    all_keys = np.append(np.arange(4000, dtype=np.uint64) << np.uint64(rng.integers(0, 52)), np.uint64(2**64 - 1))
    for _ in range(10):
        keys = rng.choice(all_keys, 700)
        addresses = next_address + np.arange(700)
        next_address += 700
        for key, address, before in zip(keys.tolist(), addresses, put(index, keys, addresses).addresses, strict=True):
            assert before == expected.get(key, -1)
            expected[key] = address
        removed = rng.choice(all_keys, 300)
        assert index.remove(removed).addresses.tolist() == [expected.pop(key, -1) for key in removed.tolist()]
        assert index.find(all_keys).addresses.tolist() == [expected.get(key, -1) for key in all_keys.tolist()]
        assert listed(index) == sorted(expected.items())
        assert (len(index), index.keys_with_embedx) == (len(expected), sum(value % 2 for value in expected.values()))


def test_every_key_is_found_and_may_get_a_slot_between_the_steps_of_growing():
    index = AddressIndex()
    keys = np.arange(400_000, dtype=np.uint64)
    put(index, keys, np.arange(len(keys)))
    slots = np.full(len(keys), -1, np.int32)
    steps = []

    @contextlib.contextmanager
    def looking_afterwards():
        yield
        found = index.find(np.append(keys, keys + np.uint64(len(keys))))
        assert (found.addresses == np.append(keys.astype(np.int64), np.full(len(keys), -1))).all()
        assert (found.slots[: len(keys)] == slots).all()
        steps.append(None)
        slots[len(steps) :: 100] = len(steps)
        index.set_slots(keys, slots)

    index.reserve(len(keys) + 1000, looking_afterwards)
    assert len(steps) > 7


def test_slots_for_absent_keys_change_nothing():
    index = AddressIndex()
    keys = np.arange(1600, dtype=np.uint64)
    put(index, keys[:800], np.arange(800))
    index.set_slots(keys[800:], np.full(800, 7, np.int32))
    assert listed(index) == [(key, key) for key in range(800)]
    assert (index.find(keys).slots == -1).all()


def test_no_key_is_lost_over_hundreds_of_steps_of_growing():
    index = AddressIndex()
    keys = np.random.default_rng(0).integers(0, 2**64, 8_000_000, np.uint64)
    for start in range(0, len(keys), 100_000):
        put(index, keys[start : start + 100_000], np.arange(start, start + 100_000))
    assert (index.remove(keys[::2]).addresses == np.arange(0, len(keys), 2)).all()
    assert (index.find(keys).addresses == np.where(np.arange(len(keys)) % 2, np.arange(len(keys)), -1)).all()


def test_a_key_takes_20_to_25_bytes_at_any_size():
    index = AddressIndex()
    for count in range(20_000, 2_000_000, 20_000):
        index.reserve(count, contextlib.nullcontext)
        assert 20 * count <= index.bytes_for(count) <= 25 * count + 70_000
    with pytest.raises(MemoryError, match="at most 1,500,000,000 keys"):
        index.reserve(MAX_KEYS + 1, contextlib.nullcontext)

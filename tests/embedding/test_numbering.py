import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.distributed.device import Device
from psgpu.embedding.cuda.device_numbering import DeviceNumbering
from psgpu.embedding.numbering import HostNumbering
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.threads import Pool
from tests.embedding.steps import samples_of
from tests.native.test_key_index import any_key, colliding_key

key = colliding_key | any_key


def pieces_with(bag):
    return st.lists(st.lists(st.tuples(bag, bag, bag), max_size=5), min_size=1, max_size=3)


groups = pieces_with(st.lists(key, max_size=3)) | pieces_with(st.lists(key, min_size=1, max_size=1))


@pytest.mark.parametrize("on_device", [False, True])
@settings(max_examples=50)
@given(passes=st.lists(st.lists(groups, max_size=3), min_size=1, max_size=2), threads=st.integers(1, 3))
def test_keys_get_the_same_numbers_on_any_number_of_threads(on_device, passes, threads):
    features = TableFeatures([2, 0])
    numbering = DeviceNumbering(features, Device(torch.device("cpu"))) if on_device else HostNumbering(features)
    results = []
    with contextlib.closing(Pool(threads, "test")) as pool:
        for own_groups in passes:
            for pieces in own_groups:
                numbering.add([samples_of(bags, [1] * len(bags), [0] * len(bags), 3) for bags in pieces], pool)
            results.append(numbering.finish())

    for own_groups, numbered in zip(passes, results, strict=True):  # a later pass has left the earlier one alone
        samples = [(sample[2], sample[0]) for pieces in own_groups for piece in pieces for sample in piece]
        occurrences = [key for sample in samples for bag in sample for key in bag]
        keys = numbered.keys.numpy().view(np.uint64)
        bags = numbered.bags()
        if on_device:
            assert sorted(keys.tolist()) == sorted(set(occurrences))
        else:
            assert keys.tolist() == list(dict.fromkeys(occurrences))
        assert keys[bags.numbers].tolist() == occurrences
        assert bags.one_key_each == all(len(bag) == 1 for sample in samples for bag in sample)
        bags = bags.with_sizes(len(samples))
        assert bags.sizes.tolist() == [[len(bag) for bag in sample] for sample in samples]
        assert np.diff(bags.offsets).tolist() == [sum(map(len, sample)) for sample in samples]

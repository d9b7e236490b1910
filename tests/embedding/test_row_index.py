import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.embedding.cuda.sorted_index import SortedIndex
from psgpu.embedding.row_index import HashIndex
from tests.making import EDGE_KEYS
from tests.running import DEVICE

keys = st.sampled_from(np.array([*EDGE_KEYS, *range(12)], np.uint64).view(np.int64).tolist())
passes = st.lists(st.tuples(st.lists(keys, unique=True), st.booleans()), min_size=1, max_size=6)


@pytest.mark.parametrize("kind", ["hash", pytest.param("sorted", marks=pytest.mark.gpu)])
@settings(max_examples=100)
@given(passes=passes)
def test_a_cache_that_follows_the_index_holds_each_key_of_a_pass_in_its_row(kind, passes):
    device = torch.device("cpu" if kind == "hash" else DEVICE)
    index = HashIndex() if kind == "hash" else SortedIndex(device)
    cache = []  # the key in each row
    for own, appends in passes:
        absent = [key for key in own if key not in cache]
        found = index.find(torch.tensor(own, dtype=torch.int64, device=device))
        assert found.absent == len(absent)
        if appends:
            placed = index.append(found)
            assert placed.kept is None and placed.keys.tolist() == absent
            cache += absent
        else:
            placed = index.begin_anew(found)
            cache = [cache[row] for row in placed.kept.tolist()] + absent
            assert placed.keys.tolist() == cache and sorted(cache) == sorted(own)
        assert placed.rows.dtype == torch.int32
        assert [cache[row] for row in placed.rows.tolist()] == own
        assert len(index) == len(cache)

import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.config.table_config import RULES
from psgpu.table.layout import StoredRows
from psgpu.table.sparse_table import Table
from psgpu.table.store.row_store import Write
from tests.making import EDGE_KEYS, table_config
from tests.reference import ReferenceTable, assert_same_lines, lines_of

CASES = [
    *({"rule": rule} for rule in RULES),
    {"rule": "adam", "embed_rule": "naive", "dim": 3, "accessor": "CtrDoubleAccessor"},
    {"rule": "adagrad", "dim": 19, "accessor": "DownpourSparseValueAccessor"},
    {"dim": 0},
    {"score": "show_scale: false zero_init: false nonclk_coeff: 0.3"},
]
KEYS = np.array([0, *EDGE_KEYS, *range(1, 60)], np.uint64)

seeds = st.integers(0, 2**32 - 1)


def one_show_each(count):
    """Counts of one show, no click and no slot."""
    return np.tile(np.float32([1, 0, -1]), (count, 1))


@pytest.mark.parametrize("case", CASES, ids=str)
@settings(max_examples=10)
@given(sizes=st.lists(st.integers(0, 50), min_size=1, max_size=8), seed=seeds)
@example(sizes=[0, *range(5, 50, 4)], seed=5)
def test_pushes_follow_the_reference(case, sizes, seed):
    config = table_config(threshold=3, weight_bounds=[-0.1, 0.15], **case)
    table = Table(config, seed)
    reference = ReferenceTable(config, seed)
    rng = np.random.default_rng(seed)
    pulled_keys = np.append(KEYS, KEYS + np.uint64(99))  # with keys that are never pushed
    for size in sizes:
        keys = rng.choice(KEYS, size)
        grads = rng.normal(size=(size, config.width)).astype(np.float32)
        counts = rng.integers([0, 0, -1], [3, 2, 9], (size, 3)).astype(np.float32)
        table.push(keys, counts, grads)
        show, click, slot = counts.T
        reference.push(keys, grads, show, click, slot)
        weights, found = table.pull(pulled_keys)
        np.testing.assert_allclose(weights, reference.pull(pulled_keys), atol=1e-6)
        assert found.tolist() == [key in reference.rows for key in pulled_keys.tolist()]
    keys, rows, history = table.scan(0, 1000).rows
    assert_same_lines(lines_of(table.layout, keys, rows), reference.lines())
    np.testing.assert_allclose(history[:, 0], [reference.rows[key].delta_score for key in keys.tolist()], rtol=1e-5)
    assert table.store.keys_with_embedx == sum(row.embedx is not None for row in reference.rows.values())


def test_double_accessors_count_past_float32():
    table = Table(table_config("adam", dim=3, accessor="CtrDoubleAccessor", embed_rule="naive"), 0)
    key = np.uint64([1])
    for show in (2**24, 1, 1, 1):
        table.push(key, np.float32([[show, 0, 0]]), np.zeros((1, 4), np.float32))
    assert table.layout.counts(table.read(key))[0, 0] == 2**24 + 3


def test_a_key_without_embedx_does_not_pay_for_one():
    def bytes_per_key(threshold):
        keys = np.arange(50_000, dtype=np.uint64)
        table = Table(table_config(threshold=threshold), 0)
        table.push(keys, one_show_each(len(keys)), np.zeros((len(keys), 9), np.float32))
        return table.store.nbytes() / len(keys)

    with_embedx = bytes_per_key(threshold=0)
    without_embedx = bytes_per_key(threshold=10)
    assert with_embedx - without_embedx == pytest.approx(36)  # eight weights and a g2sum
    assert without_embedx < 64


def test_a_push_that_would_overflow_changes_nothing():
    table = Table(table_config(), 0)
    with pytest.raises(InputError, match="overflow"):
        table.push(np.uint64([1, 2]), one_show_each(2), np.float32([[1] * 9, [1e30] * 9]))
    assert len(table) == 0


def test_written_rows_gain_the_score_of_their_change():
    config = table_config()
    keys = np.uint64([4])
    table = Table(config, 0)
    for show, click in ((10, 1), (30, 3)):
        rows = table.read(keys)
        rows[0, :2] = show, click
        table.write(keys, rows, config)
    assert table.scan(0, 1).rows.history.tolist() == [[pytest.approx(0.1 * 27 + 3), 0]]


@pytest.mark.parametrize("with_history", [False, True])
def test_a_large_write_stores_the_same_whether_or_not_it_is_checked_first(with_history):
    """Without a check, a write of mostly new keys takes a shorter way. These have duplicates and reuse freed rows."""
    config = table_config()
    rng = np.random.default_rng(0)
    plain = Table(config, 0)
    checked = Table(config, 0)
    for _ in range(12):
        keys = rng.integers(0, 20_000, 1000, np.uint64)
        rows = rng.random((1000, plain.layout.words), np.float32)
        rows[:, plain.layout.has_embedx] = keys % 2
        stored = StoredRows(keys, rows, history=rng.random((1000, 2), np.float32))
        for table, write in ((plain, Write()), (checked, Write(check=lambda *_: None))):
            if with_history:
                table.restore(stored, write)
            else:
                table.write(keys, rows, config, write)
            table.store.remove(keys[:100])
        assert plain.store.nbytes() == checked.store.nbytes()
        for found, expected in zip(plain.scan(0, 20_000).rows, checked.scan(0, 20_000).rows, strict=True):
            assert np.array_equal(found, expected)


def test_readers_see_whole_rows_while_the_table_grows():
    """All embedx weights of the watched keys get the same updates, so they differ only in the middle of a write."""
    table = Table(table_config("naive", initial_range=0), 0)
    watched = np.arange(500, dtype=np.uint64)
    done = threading.Event()
    distinct_weights = []

    def read():
        while not done.is_set():
            weights, _ = table.pull(watched)
            distinct_weights.append(len(np.unique(weights[:, 1:])))

    reader = threading.Thread(target=read)
    reader.start()
    for step in range(1, 60):
        keys = np.append(watched, np.arange(5000, dtype=np.uint64) + np.uint64(5000 * step))
        table.push(keys, one_show_each(len(keys)), np.ones((len(keys), 9), np.float32))
    done.set()
    reader.join()
    assert set(distinct_weights) == {1}


@settings(max_examples=25)
@given(
    key_range=st.integers(1, 700),
    rounds=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 150)), min_size=2, max_size=20),
    seed=seeds,
)
@example(key_range=700, rounds=[(200, 150)] * 120, seed=0)
def test_removing_keys_leaves_the_others_whole(key_range, rounds, seed):
    table = Table(table_config(threshold=1), 0)
    rng = np.random.default_rng(seed)
    expected = {}
    for pushes, removals in rounds:
        keys = rng.integers(0, key_range, pushes, np.uint64)
        table.push(keys, 5 * one_show_each(pushes), rng.random((pushes, 9), np.float32))  # two pushes earn an embedx
        expected |= dict(zip(keys.tolist(), table.read(keys).tolist(), strict=True))
        removed = rng.integers(0, key_range, removals, np.uint64)
        table.store.remove(removed)
        for key in removed.tolist():
            expected.pop(key, None)

        stored_keys, rows, _ = table.scan(0, 1000).rows
        assert dict(zip(stored_keys.tolist(), rows.tolist(), strict=True)) == expected
        _, found = table.pull(np.arange(key_range, dtype=np.uint64))
        assert np.flatnonzero(found).tolist() == sorted(expected)
        assert table.store.keys_with_embedx == rows[:, table.layout.has_embedx].sum()

import threading

import numpy as np
import pytest

from psgpu import InputError
from psgpu.config.table_config import RULES
from psgpu.table.store.memory_table import Table
from tests.making import EDGE_KEYS, table_config
from tests.reference import ReferenceTable, assert_same_lines, lines_of

CASES = [
    *({"rule": rule} for rule in RULES),
    {"rule": "adam", "embed_rule": "naive", "dim": 3, "accessor": "CtrDoubleAccessor"},
    {"rule": "adagrad", "dim": 19, "accessor": "DownpourSparseValueAccessor"},
    {"dim": 0},
    {"score": "show_scale: false zero_init: false nonclk_coeff: 0.3"},
]


def ones(count):
    return np.tile(np.float32([1, 0, -1]), (count, 1))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_pushes_follow_the_reference(case):
    config, rng = table_config(threshold=3, weight_bounds=[-0.1, 0.15], **case), np.random.default_rng(1)
    table, reference = Table(config, 5), ReferenceTable(config, 5)
    pool = np.array([0, *EDGE_KEYS, *range(1, 60)], np.uint64)
    for size in [0, *rng.integers(1, 50, 12)]:
        keys, grads = rng.choice(pool, size), rng.normal(size=(size, config.width)).astype(np.float32)
        counts = rng.integers(0, [3, 2, 9], (size, 3)).astype(np.float32)
        table.push(keys, counts, grads)
        reference.push(keys, grads, *counts.T)
        np.testing.assert_allclose(
            table.pull(np.append(pool, pool + 99))[0], reference.pull([*pool, *pool + 99]), atol=1e-6
        )
    keys, rows, history = table.scan(0, 1000)
    assert_same_lines(lines_of(table.layout, keys, rows), reference.lines())
    np.testing.assert_allclose(history[:, 0], [reference.rows[key].delta_score for key in keys.tolist()], rtol=1e-5)
    assert table.keys_with_embedx == sum(bool(row.embedx) for row in reference.rows.values())


def test_double_accessors_count_past_float32():
    table, key = Table(table_config("adam", 3, 0, "CtrDoubleAccessor", "naive"), 0), np.uint64([1])
    for show in (2**24, 1, 1, 1):
        table.push(key, np.float32([[show, 0, 0]]), np.zeros((1, 4), np.float32))
    assert table.layout.counts(table.read(key))[0, 0] == 2**24 + 3


def test_a_key_without_embedx_does_not_pay_for_one():
    sizes, keys = [], np.arange(50_000, dtype=np.uint64)
    for threshold in (0, 10):
        table = Table(table_config(threshold=threshold), 0)
        table.push(keys, ones(len(keys)), np.zeros((len(keys), 9), np.float32))
        sizes.append(table.nbytes() / len(keys))
    assert sizes[0] - sizes[1] == pytest.approx(36) and sizes[1] < 64


def test_a_push_that_would_overflow_changes_nothing():
    table = Table(table_config(), 0)
    with pytest.raises(InputError, match="overflow"):
        table.push(np.uint64([1, 2]), ones(2), np.float32([[1] * 9, [1e30] * 9]))
    assert len(table) == 0


def test_written_rows_gain_the_score_of_their_change():
    config, keys = table_config(), np.uint64([4])
    table = Table(config, 0)
    for show, click in ((10, 1), (30, 3)):
        rows = table.read(keys)
        rows[0, :2] = show, click
        table.write(keys, rows, config)
    assert table.scan(0, 1).history.tolist() == [[pytest.approx(0.1 * 27 + 3), 0]]


def test_readers_see_whole_rows_while_the_table_grows():
    table, torn, done = Table(table_config("naive", initial_range=0), 0), [], threading.Event()
    watched = np.arange(500, dtype=np.uint64)

    def read():
        while not done.is_set():
            torn.append(len(np.unique(table.pull(watched)[0][:, 1:])) > 1)

    reader = threading.Thread(target=read)
    reader.start()
    for step in range(1, 60):
        keys = np.append(watched, np.arange(5000, dtype=np.uint64) + np.uint64(5000 * step))
        table.push(keys, ones(len(keys)), np.ones((len(keys), 9), np.float32))
    done.set()
    reader.join()
    assert torn and not any(torn)


@pytest.mark.parametrize("seed", range(3))
def test_removing_keys_leaves_the_others_whole(seed):
    rng, table, expected = np.random.default_rng(seed), Table(table_config(threshold=1), 0), {}
    for _ in range(40):
        keys = rng.integers(0, 700, 200, np.uint64)
        table.push(keys, 5 * ones(200), rng.random((200, 9), np.float32))
        expected |= dict(zip(keys.tolist(), table.read(keys).tolist(), strict=True))
        table.remove(gone := rng.integers(0, 700, 150, np.uint64))
        expected = {key: row for key, row in expected.items() if key not in gone}
        stored, rows, _ = table.scan(0, 1000)
        assert dict(zip(stored.tolist(), rows.tolist(), strict=True)) == expected
        assert np.flatnonzero(table.pull(np.arange(700, dtype=np.uint64))[1]).tolist() == sorted(expected)
        assert table.keys_with_embedx == rows[:, table.layout.has_embedx].sum()

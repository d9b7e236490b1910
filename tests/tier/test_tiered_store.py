import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psgpu import InputError
from psgpu.system.storage import Local
from psgpu.table.layout import StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.sparse_table import Table
from psgpu.tier.disk_tier import DiskTier
from psgpu.tier.segment_files import Segments
from tests.making import table_config
from tests.running import wait_until


@pytest.fixture
def tier(tmp_path):
    tier = DiskTier(Segments(Local(str(tmp_path)), fsync=None), cache_bytes=20_000)
    yield tier
    tier.segments.close()


def new_table(tier, dim=8):
    config = table_config(dim=dim)
    return Table(config, seed=0, store=tier.new_store(config))


def put(table, keys, value):
    """Give the keys that value as their show and as every weight."""
    rows = np.full((len(keys), table.layout.words), value, np.float32)
    table.restore(StoredRows(keys, rows, np.zeros((len(keys), 2), np.float32)))


def test_only_new_keys_make_the_index_grow(tier):
    table = new_table(tier)
    keys = np.arange(101_000, dtype=np.uint64)
    put(table, keys[:100_000], 1)  # the index is now as full as it may be
    size = table.store.nbytes()
    put(table, keys[:1000], 2)
    assert table.store.nbytes() < 1.01 * size
    put(table, keys[100_000:], 2)
    assert table.store.nbytes() > 1.2 * size


def test_readers_never_see_an_older_or_a_torn_row_while_the_cache_turns_over(tier):
    table = new_table(tier)
    keys = np.arange(3000, dtype=np.uint64)
    put(table, keys, 1)
    written = [1]
    done = threading.Event()

    def read(seed):
        rng = np.random.default_rng(seed)
        pulls = 0
        while not done.is_set():
            least = written[0]
            rows, _ = table.pull(keys[(3000 * rng.random(300) ** 4).astype(int)], counts=True)
            assert np.ptp(rows[:, 2:]) == 0 and rows[0, 2] >= least
            assert np.isin(rows[:, 0], [rows[0, 2], rows[0, 2] / 2]).all()  # a write's show, or half of it
            pulls += 1
        return pulls

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, seed) for seed in range(3)]
        try:
            for value in range(2, 120):
                put(table, keys, value)
                written[0] = value
                for rate in (0.5, 2) * 10 + (0.5,):
                    table.store.apply(RowOperation(kind="decay", rate=rate))
                assert (table.pull(keys, counts=True)[0][:, 0] == value / 2).all()
                tier.compact(50_000)
        finally:
            done.set()
    assert sum(reader.result() for reader in readers) > 100
    assert table.store.hits > 0 and tier.segments_removed > 0


def test_a_scan_gives_each_row_once_although_compaction_moves_them(tier):
    table = new_table(tier)
    put(table, np.arange(5000, dtype=np.uint64), 1)
    rows, cursor = table.scan(0, 700)
    seen = rows.keys.tolist()
    while cursor:
        ended = cursor
        for _ in range(3):
            tier.compact(100_000)
        rows, cursor = table.scan(cursor, 700)
        seen += rows.keys.tolist()
    assert sorted(seen) == list(range(5000)) and tier.segments_removed > 1
    assert table.scan(ended, 700).rows.keys.tolist() == rows.keys.tolist()  # its reply may have been lost


def test_a_scan_that_was_given_up_soon_frees_the_segments_that_writes_have_outdated(tier):
    table = new_table(tier)
    keys = np.arange(50_000, dtype=np.uint64)
    put(table, keys, 1)
    cursor = table.scan(0, 10).next
    for _ in range(5):
        put(table, keys, 2)
    assert tier.segments.removed_bytes >= tier.live_bytes
    tier.start_compacting()
    wait_until(lambda: tier.segments.removed_bytes == 0, 30)
    tier.stop_compacting()
    with pytest.raises(InputError, match="idle for too long"):
        table.scan(cursor, 10)


def test_frequent_keys_stay_in_the_cache_through_a_flood_of_rare_ones(tier):
    table = new_table(tier)
    put(table, np.arange(50_000, dtype=np.uint64), 1)
    frequent = np.arange(49_900, 50_000, dtype=np.uint64)  # the cache has room for 273 rows
    for start in range(0, 20_000, 100):
        table.pull(np.append(frequent, np.arange(start, start + 100, dtype=np.uint64)))
    misses = table.store.misses
    table.pull(frequent)
    assert table.store.misses - misses < 5


def test_many_publications_leave_one_operation_to_apply(tier):
    table = new_table(tier)
    for key in range(300):
        put(table, np.uint64([key]), 1)
        table.store.apply(RowOperation.publishing(table.config, is_delta=True))
    assert table.store.blocks.operations_owed == 1


def test_the_widest_rows_are_read_in_several_rounds(tier):
    table = new_table(tier, dim=4096)
    keys = np.arange(900, dtype=np.uint64)
    for key in keys:
        put(table, keys[key : key + 1], key + 1)
    for wanted in (keys[::-1], keys[::3]):  # more bytes than a reader has, and more requests
        assert (table.pull(wanted.copy())[0] == wanted[:, None] + 1).all()

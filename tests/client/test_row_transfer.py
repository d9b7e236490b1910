import contextlib

import numpy as np
import pytest

from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.row_transfer import read_rows, read_scores, scan_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.protos import service_pb2 as pb
from psgpu.table.delta_scores import advance_scores
from psgpu.table.layout import Layout
from psgpu.table.sparse_table import Table
from tests.making import table_text
from tests.running import serving

SCORE = "nonclk_coeff: 0.3 click_coeff: 1.7"
ALIKE = table_text(score=SCORE)  # all its keys have one initial row
SEEDED = table_text("adam", 3, accessor="CtrDoubleAccessor", number=1, score=f"{SCORE} zero_init: false")
TEXT = ALIKE.removesuffix("} }\n") + SEEDED.removeprefix("server_param { downpour_server_param {")
TABLES = parse_descriptor(TEXT, "test").tables


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """The addresses of two services, by their numbers of shards."""
    path = tmp_path_factory.mktemp("descriptor") / "fleet.prototxt"
    path.write_text(TEXT)
    with serving(shards=2, fleet_desc=path) as two, serving(fleet_desc=path) as one:
        yield {1: one, 2: two}


@contextlib.contextmanager
def leased(addresses):
    with Shards(addresses, 60) as shards, HeldLease(shards, "job", "test", TEXT) as held:
        yield shards, held.lease


def stored_history(shards, table, keys):
    history = {}
    for shard in range(len(shards.connections)):
        for batch in scan_rows(shards, shard, table):
            history |= dict(zip(batch.keys.tolist(), batch.history.tolist(), strict=True))
    return [history[key] for key in keys.tolist()]


@pytest.mark.parametrize("table", TABLES, ids=["float", "double"])
def test_one_write_with_advanced_scores_equals_a_write_after_every_pass(services, table):
    layout = Layout.of(table)
    rng = np.random.default_rng(0)
    written_often = np.arange(1000, 1200, dtype=np.uint64)
    written_once = np.arange(2000, 2200, dtype=np.uint64)
    rows = np.empty((200, layout.words), np.float32)
    with leased(services[2]) as (shards, lease):
        read_rows(shards, table.id, written_often, rows)
        layout.counts(rows)[::2] = 100 * rng.random((100, 2))
        for keys in (written_often, written_once):
            write_rows(shards, lease, table.id, keys[::2], rows[::2])

        scores = read_scores(shards, table.id, written_once)
        assert scores[:, :2].tolist() == layout.counts(rows).tolist()
        assert scores[::2, 2].all() and not scores[1::2].any()
        for _ in range(5):
            layout.counts(rows)[:] += rng.integers(0, 50, (200, 2))
            write_rows(shards, lease, table.id, written_often, rows)
            advance_scores(table, scores, np.arange(len(rows), dtype=np.int32), layout.counts(rows))
        write_rows(shards, lease, table.id, written_once, rows, delta_scores=scores[:, 2])

        assert stored_history(shards, table.id, written_once) == stored_history(shards, table.id, written_often)
        assert read_scores(shards, table.id, written_often).tolist() == scores.tolist()


@pytest.mark.parametrize("stored_share", [0, 0.3, 1])
@pytest.mark.parametrize("table", TABLES, ids=["alike", "seeded"])
@pytest.mark.parametrize("shard_count", [1, 2])
def test_many_messages_of_stored_and_absent_keys_read_as_from_a_local_table(services, shard_count, table, stored_share):
    rng = np.random.default_rng([shard_count, int(10 * stored_share)])
    keys = rng.integers(0, 2**64, 140_000, np.uint64)
    stored_keys = keys[rng.random(len(keys)) < stored_share]
    with leased(services[shard_count]) as (shards, lease):
        local = Table(table, shards.table(table.id).seed)
        trained = local.read(stored_keys)
        local.layout.counts(trained)[:] = rng.random((len(trained), 2))
        local.write(stored_keys, trained, table)
        write_rows(shards, lease, table.id, stored_keys, trained)

        expected = local.read(keys)
        rows = np.full_like(expected, 7)
        read_rows(shards, table.id, keys, rows)
        assert np.array_equal(rows.view(np.uint32), expected.view(np.uint32))
        assert np.array_equal(read_scores(shards, table.id, keys)[:, :2], local.layout.counts(expected))


def test_absent_rows_are_omitted_only_on_request(services):
    keys = np.uint64([77, 78]).tobytes()
    with Shards(services[1], 60) as shards:
        whole = shards.connections[0].call("ReadRows", pb.ReadRowsRequest(keys=keys))
        short = shards.connections[0].call("ReadRows", pb.ReadRowsRequest(keys=keys, omit_absent=True))
    assert short.found == bytes(2) and not short.rows
    assert whole == pb.ReadRowsReply(rows=2 * short.initial_row)

"""A shard's stores against a dict, through everything that can happen to them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.leased.held_tables import HeldTables
from psgpu.client.leased.team import Alone
from psgpu.client.row_transfer import read_rows, scan_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server
from psgpu.system.storage import locate
from psgpu.table.layout import Layout
from tests.making import EDGE_KEYS, table_text

SCORE = "show_click_decay_rate: 0.9 delete_threshold: 0.4 delete_after_unseen_days: 3 base_threshold: 1"
PLAIN = table_text(dim=3, score=SCORE)
DOUBLE = table_text("adam", 2, accessor="CtrDoubleAccessor", number=1, score=f"{SCORE} delta_keep_days: 1")
DESCRIPTOR = parse_descriptor(
    PLAIN.removesuffix("} }\n") + DOUBLE.removeprefix("server_param { downpour_server_param {"), "test"
)
LAYOUTS = [Layout.of(table) for table in DESCRIPTOR.tables]
KEYS = np.array([0, *EDGE_KEYS, *range(1, 1500)], np.uint64)  # more than the smallest index holds
F = np.float32

seeds = st.integers(0, 2**32 - 1)
tables = st.integers(0, 1)


def score_of(show, click):
    return F(0.1) * F(show - click) + F(click)


class Row:
    def __init__(self, layout, words, delta_score, unseen_days):
        self.words = words.copy()
        self.counts = layout.counts(self.words[None])[0]  # a view
        self.delta_score = F(delta_score)
        self.unseen_days = F(unseen_days)

    def score(self):
        return score_of(*self.counts)

    def content(self):
        return self.words.tobytes(), float(self.delta_score), float(self.unseen_days)


def content_of(batches):
    """In the form of `Machine.expected`. No key may come twice."""
    found = {}
    for keys, rows, history in batches:
        for key, row, (delta_score, unseen_days) in zip(keys.tolist(), rows, history.tolist(), strict=True):
            assert key not in found
            found[key] = (row.tobytes(), delta_score, unseen_days)
    return found


def random_rows(rng, layout, count):
    rows = rng.random((count, layout.words), np.float32)
    layout.counts(rows)[:] = rng.integers([1, 0], [30, 2], (count, 2))
    rows[:, layout.has_embedx] = rng.random(count) < 0.6
    rows[:, layout.end :] = 0
    without_embedx = rows[:, layout.has_embedx] == 0
    rows[without_embedx, layout.embedx : layout.embed_state] = 0
    rows[without_embedx, layout.embedx_state :] = 0
    return rows


class Machine(RuleBasedStateMachine):
    """It drives a real server in this process."""

    def __init__(self, on_disk, cache_memory):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.options = {"data_dir": self.directory / "data", "cache_memory": cache_memory} if on_disk else {}
        self.rows = [{}, {}]
        self.saving = None  # the function that finishes a checkpoint, and what that must hold
        self.saved = None
        self.start()

    def start(self):
        fsync = {"fsync": "never"} if self.options else {}
        self.server = Server(ServerConfig(**self.options, **fsync), DESCRIPTOR)
        self.shards = Shards(self.server.address, 60)
        self.held = HeldLease(self.shards, "job", "test", DESCRIPTOR.text)
        self.tables = HeldTables(self.shards, self.held.lease, DESCRIPTOR)

    def stop(self):
        self.held.release()
        self.shards.close()
        self.server.stop()

    def teardown(self):
        self.stop()
        shutil.rmtree(self.directory)

    def expected(self):
        return [{key: row.content() for key, row in rows.items()} for rows in self.rows]

    @initialize(seed=seeds)
    def fill(self, seed):
        for table in (0, 1):
            self.put(table, 1200, seed + table, with_history=True)

    @rule(table=tables, count=st.sampled_from([0, 1, 5, 60, 400]), seed=seeds, with_history=st.booleans())
    def put(self, table, count, seed, with_history):
        rng = np.random.default_rng(seed)
        layout = LAYOUTS[table]
        keys = rng.choice(KEYS, count, replace=with_history)
        rows = random_rows(rng, layout, count)
        history = rng.integers(0, 3, (count, 2)).astype(np.float32) if with_history else None
        write_rows(self.shards, self.held.lease, table, keys, rows, history)
        for i, key in enumerate(keys.tolist()):
            if with_history:
                self.rows[table][key] = Row(layout, rows[i], *history[i])
                continue
            old = self.rows[table].get(key) or Row(layout, np.zeros(layout.words, F), 0, 0)
            gain = score_of(*(np.float64(layout.counts(rows)[i]) - old.counts))
            self.rows[table][key] = Row(layout, rows[i], old.delta_score + gain, 0)

    @rule(table=tables, count=st.sampled_from([1, 30, 900]), seed=seeds)
    def read(self, table, count, seed):
        keys = np.random.default_rng(seed).choice(KEYS, count)
        rows = np.empty((count, LAYOUTS[table].words), np.float32)
        for _ in range(2):  # the first read changes the cache
            read_rows(self.shards, table, keys, rows)
            for key, row in zip(keys.tolist(), rows, strict=True):
                stored = self.rows[table].get(key)
                assert row.tobytes() == stored.words.tobytes() if stored else row[LAYOUTS[table].slot] == -1

    @rule(table=tables, count=st.integers(1, 150))
    def remove(self, table, count):
        rows = self.rows[table]
        assert self.tables.evict(table, max(0, len(rows) - count)) == min(count, len(rows))
        left = content_of(scan_rows(self.shards, 0, table))
        removed = [rows.pop(key) for key in rows.keys() - left.keys()]
        assert max(map(Row.score, removed), default=0) <= min(map(Row.score, rows.values()), default=np.inf)

    @rule()
    def shrink(self):
        deleted = self.tables.shrink()
        for table, rows in enumerate(self.rows):
            for row in rows.values():
                row.counts *= F(0.9)
            self.rows[table] = {key: row for key, row in rows.items() if row.score() >= F(0.4) and row.unseen_days <= 3}
            assert deleted[table] == len(rows) - len(self.rows[table])

    @rule()
    def age(self):
        self.tables.age()
        for rows in self.rows:
            for row in rows.values():
                row.unseen_days += 1

    @rule(selection=st.sampled_from(["base", "delta", "delta"]))
    def publish(self, selection):
        self.tables.publish(locate(self.directory / "published"), selection, {})
        least_gain = 0.25 if selection == "delta" else 0
        for rows, keep_days in zip(self.rows, (16, 1), strict=True):
            for row in rows.values():
                if row.score() >= 1 and row.unseen_days <= keep_days and row.delta_score >= least_gain:
                    row.delta_score = F(0)

    @precondition(lambda self: self.options)
    @rule(turns=st.integers(1, 12), most_bytes=st.sampled_from([5000, 1 << 20]))
    def compact(self, turns, most_bytes):
        tier = self.server._shard.state.tier
        for _ in range(turns):
            with tier.writing:
                tier.compact(most_bytes)

    @rule(at_once=st.booleans())
    def save(self, at_once):
        if self.saving:
            self.finish_saving()
        self.saving = (self.tables.begin_save(locate(self.directory / "saved"), {}), self.expected())
        if at_once:
            self.finish_saving()

    def finish_saving(self):
        finish, expected = self.saving
        self.saving = None
        earlier = self.saved
        self.saved = finish(Alone())
        if earlier:
            shutil.rmtree(earlier.directory.path)
        checkpoint = open_checkpoint(self.saved.directory)
        assert [content_of(rows_of(checkpoint, table)) for table in DESCRIPTOR.tables] == expected
        assert [table.keys for table in checkpoint.manifest.tables] == [len(rows) for rows in expected]

    @precondition(lambda self: self.saved and not self.saving)
    @rule()
    def load(self):
        self.tables.load(self.saved)
        for table, layout in zip(DESCRIPTOR.tables, LAYOUTS, strict=True):
            stored = content_of(rows_of(self.saved, table))
            self.rows[table.id] = {
                key: Row(layout, np.frombuffer(words, F), *rest) for key, (words, *rest) in stored.items()
            }

    @precondition(lambda self: self.options)
    @rule()
    def reopen(self):
        if self.saving:
            self.finish_saving()
        self.stop()
        self.start()

    @invariant()
    def holds_the_dict(self):
        assert [content_of(scan_rows(self.shards, 0, table)) for table in (0, 1)] == self.expected()
        for info, rows, layout in zip(self.shards.describe()[0].tables, self.rows, LAYOUTS, strict=True):
            assert info.keys == len(rows)
            assert info.keys_with_embedx == sum(row.words[layout.has_embedx] for row in rows.values())


@pytest.mark.parametrize(
    ("on_disk", "cache_memory"), [(False, None), (True, None), (True, "0"), (True, "20K")], ids=str
)
def test_a_store_holds_what_a_dict_holds(on_disk, cache_memory):
    run_state_machine_as_test(
        lambda: Machine(on_disk, cache_memory), settings=settings(max_examples=10, stateful_step_count=40)
    )

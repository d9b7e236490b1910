"""Connections that break or go silent, and servers that restart."""

import contextlib
import itertools
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from psgpu import Client, LeaseError, ServiceError, Tables
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import complete_numbers, open_checkpoint
from psgpu.client.leased.held_lease import HeldLease
from psgpu.client.leased.held_tables import HeldTables, SaveOvertaken
from psgpu.client.leased.team import Alone
from psgpu.client.row_transfer import read_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.client.transport import connection
from psgpu.client.transport.connection import Connection
from psgpu.config.paddle.descriptor import parse_descriptor, plain_descriptor
from psgpu.protos import service_pb2 as pb
from psgpu.system.storage import locate
from tests.client.restarting import VECTORS, Restartable
from tests.client.slow_link import SlowLink
from tests.making import table_text
from tests.running import published, wait_until
from tools.soak.proxy import Proxy

KEYS = np.arange(100, dtype=np.uint64)
ONES = np.ones((100, 4))
CLICKS = parse_descriptor(table_text(threshold=0), "clicks")


@contextlib.contextmanager
def holding(address, team=None, timeout=30):
    with Shards(address, timeout) as shards:
        descriptor = shards.descriptor()
        with HeldLease(shards, "job", "test", descriptor.text) as held:
            yield shards, held, HeldTables(shards, held.lease, descriptor, team)


def rows_with_show(shards, show):
    rows = np.empty((len(KEYS), shards.table(0).row_words), np.float32)
    read_rows(shards, 0, KEYS, rows)
    rows[:, 0] = show
    return rows


def shows(address):
    with Client(address) as client:
        return set(client.pull(KEYS, counts=True)[:, 0].tolist())


def saved_shows(checkpoint):
    return [show for batch in rows_of(checkpoint, checkpoint.descriptor().tables[0]) for show in batch.rows[:, 0]]


def test_a_call_on_a_silent_connection_is_answered_on_a_new_one():
    with Restartable() as server, Proxy(server.address) as proxy, Client(proxy.address, timeout=6) as client:
        proxy.go_silent()
        client.push(KEYS, ONES)
        assert shows(server.address) == {1}


def test_after_a_missed_deadline_the_next_call_connects_anew(monkeypatch):
    monkeypatch.setattr(connection.wire, "LEAST_PING_SECONDS", 600)  # so that no ping finds it out
    with Restartable() as server, Proxy(server.address) as proxy, Shards(proxy.address, 30) as shards:
        proxy.go_silent()
        with pytest.raises(ServiceError, match="no answer to Describe in 0.2 s"):
            shards.connections[0].describe(timeout=0.2)
        assert shards.describe()[0].shards == 1


def test_a_lost_call_that_no_ping_finds_is_repeated_at_half_time(monkeypatch):
    monkeypatch.setattr(connection.wire, "LEAST_PING_SECONDS", 600)
    monkeypatch.setattr(connection, "_LEAST_ATTEMPT_SECONDS", 0)
    with Restartable() as server, Proxy(server.address) as proxy, Client(proxy.address, timeout=4) as client:
        proxy.lose_replies()
        client.push(KEYS, ONES)
        assert shows(server.address) == {1}


def test_a_reply_comes_although_the_answers_to_pings_wait_behind_it(monkeypatch):
    monkeypatch.setattr(connection, "_LONGEST_PING_SECONDS", 1)
    keys = np.arange(30_000)
    with Restartable() as server, SlowLink(server.address, bytes_per_second=120_000) as link:
        with Client(server.address) as client:
            client.push(keys, np.ones((len(keys), 4)))
        with Client(link.address, timeout=20) as client:
            assert (client.pull(keys) == -1).all()  # the reply takes 4 s


@pytest.mark.parametrize("restarts", [False, True])
def test_a_shrink_whose_reply_is_lost_happens_once_and_tells_its_count(tmp_path, monkeypatch, restarts):
    monkeypatch.setattr("psgpu.server.port.grpc_port.DRAIN_SECONDS", 0)  # the proxy would lose its goodbye
    with Restartable(CLICKS, data_dir=tmp_path) as server, Proxy(server.address) as proxy:
        with Client(server.address) as client:
            client.push(KEYS, np.ones((100, 9)), show=100)
            client.push([1000, 1001], np.ones((2, 9)), show=0)
        with Tables(proxy.address) as tables, ThreadPoolExecutor() as pool:
            proxy.lose_replies()
            shrinking = pool.submit(tables.shrink)
            wait_until(lambda: shows(server.address) != {100})
            once = shows(server.address)
            if restarts:
                server.restart()
            proxy.reset()
            assert shrinking.result() == {0: 2}
        assert shows(server.address) == once


def test_a_write_that_arrives_late_does_not_undo_a_later_one():
    with Restartable() as server, holding(server.address) as (shards, held, _):
        requests = [
            pb.WriteRowsRequest(lease=held.lease, keys=KEYS.tobytes(), rows=rows_with_show(shards, show).tobytes())
            for show in (1, 2)
        ]
        for request in requests:
            shards.connections[0].call("WriteRows", request)
        with grpc.insecure_channel(server.address) as channel:
            channel.unary_unary("/psgpu.v1.ParameterServer/WriteRows")(requests[0].SerializeToString(), timeout=30)
        assert shows(server.address) == {2}


def test_a_lease_outlasts_a_restart_and_its_release_does_too(tmp_path):
    with Restartable(data_dir=tmp_path, lease_seconds=2) as server, Client(server.address) as client:
        with holding(server.address) as (shards, held, _):
            server.stop()
            time.sleep(0.5)  # a renewal finds it away
            server.restart()
            with pytest.raises(LeaseError, match="trained by job"):
                client.push(KEYS, ONES)
            write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 5))
            held.check()
        server.restart(lease_seconds=600)
        client.push(KEYS, ONES)
        assert shows(server.address) == {6}


def test_a_job_stops_at_a_server_that_has_lost_its_last_writes(tmp_path):
    with Restartable(data_dir=tmp_path / "now") as server, holding(server.address) as (shards, held, _):
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 1))
        shutil.copytree(tmp_path / "now", tmp_path / "earlier")
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 2))
        server.restart(data_dir=tmp_path / "earlier")
        for _ in range(2):
            with pytest.raises(ServiceError, match="without its last 1 writes.*--resume"):
                rows_with_show(shards, 3)


def test_the_writes_of_one_worker_do_not_hide_that_those_of_another_were_lost(tmp_path):
    with (
        Restartable(data_dir=tmp_path / "now") as server,
        holding(server.address) as (quick, held, _),
        Shards(server.address, 30) as slow,
    ):
        rows = rows_with_show(quick, 1)
        shutil.copytree(tmp_path / "now", tmp_path / "earlier")
        write_rows(slow, held.lease, 0, KEYS + 1000, rows)
        server.restart(data_dir=tmp_path / "earlier")
        write_rows(quick, held.lease, 0, KEYS, rows)
        with pytest.raises(ServiceError, match="without its last 1 writes"):
            slow.describe()


def test_a_server_that_comes_back_empty_stops_a_job_and_warns_a_client(caplog):
    with Restartable() as server, Client(server.address) as client, holding(server.address) as (shards, _, _):
        server.restart()
        with pytest.raises(ServiceError, match="without the rows that it had.*--resume"):
            rows_with_show(shards, 1)
        for _ in range(2):
            client.push(KEYS, ONES)
    assert caplog.text.count("without the rows that it had") == 1


def test_a_durable_server_comes_back_without_a_word(tmp_path, caplog):
    with Restartable(data_dir=tmp_path) as server, Client(server.address) as client:
        for _ in range(3):
            client.push(KEYS, ONES)
            server.restart()
        assert (client.pull(KEYS) == -3).all()
    assert not caplog.text


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "another seed"),
        ({"shard": "1/2"}, "it is shard 1/2, and was 0/1"),
        ({"descriptor": plain_descriptor(8, "naive", rate=1, vector=True)}, "has width 8, and had 4"),
    ],
)
def test_a_shard_that_comes_back_as_something_else_is_refused_until_it_is_right(change, message, read_only):
    with Restartable(read_only=read_only) as server, Client(server.address) as client:
        server.restart(**change)
        for _ in range(2):
            with pytest.raises(ServiceError, match=f"{server.address} has come back as something else: .*{message}"):
                client.pull(KEYS)
        server.restart(VECTORS)
        assert client.pull(KEYS).shape == (100, 4)


def test_a_replica_that_has_followed_to_another_seed_may_restart(tmp_path):
    def publish(seed):
        with Restartable(CLICKS, seed=seed) as server:
            with Client(server.address) as client:
                client.push(KEYS, np.ones((100, 9)), show=100 * seed)
            with Tables(server.address) as tables:
                tables.publish_base(tmp_path)

    publish(seed=1)
    with Restartable(CLICKS, follow=tmp_path) as replica, Client(replica.address) as client:
        publish(seed=2)
        wait_until(lambda: shows(replica.address) == {200})
        before = client.pull(KEYS)
        replica.restart()
        assert (client.pull(KEYS) == before).all()


class RestartingTeam(Alone):
    """Restarts the server at one of the moments at which a team's members meet."""

    def __init__(self, server, moment):
        self.has_restarted = False
        self._server = server
        self._moments_left = moment

    def gather_objects(self, own):
        if self._moments_left == 0:
            self._server.restart()
            self.has_restarted = True
        self._moments_left -= 1
        return [own]


def at_every_moment(server, action):
    """Call `action` with tables and a number that rises, until it ends before the server's restart is due."""
    for moment in itertools.count():
        team = RestartingTeam(server, moment)
        with holding(server.address, team) as (shards, held, tables):
            write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 100 * (moment + 1)))
            action(tables, team, 100 * (moment + 1))
        if not team.has_restarted:
            assert moment > 5
            return


def test_a_save_is_whole_whenever_the_server_restarts(tmp_path):
    def save(tables, team, show):
        before = complete_numbers(locate(tmp_path / "saved"))
        tables.begin_save(locate(tmp_path / "saved"), {})(team)
        assert len(complete_numbers(locate(tmp_path / "saved"))) == len(before) + 1
        assert saved_shows(open_checkpoint(tmp_path / "saved")) == [show] * 100

    with Restartable(data_dir=tmp_path / "rows") as server:
        at_every_moment(server, save)


def test_a_delta_is_whole_whenever_the_server_restarts(tmp_path):
    def publish(tables, team, show):
        tables.publish(locate(tmp_path / "published"), "delta", {})
        assert [row[0] for row in published(tmp_path / "published").values()] == [show] * 100

    with Restartable(CLICKS, data_dir=tmp_path / "rows") as server:
        at_every_moment(server, publish)


def test_a_save_whose_rows_were_overwritten_before_a_restart_is_given_up(tmp_path):
    root = locate(tmp_path / "saved")
    with Restartable(data_dir=tmp_path / "rows") as server, holding(server.address) as (shards, held, tables):
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 1))
        finish = tables.begin_save(root, {})
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 2))
        server.restart()
        with pytest.raises(SaveOvertaken):
            finish(Alone())
        assert not complete_numbers(root)
        assert saved_shows(tables.begin_save(root, {})(Alone())) == [2] * 100


def test_a_freeze_of_an_attempt_that_was_given_up_does_not_let_later_rows_into_a_save(tmp_path, monkeypatch):
    plain_call = Connection.call
    freezes = Counter()
    has_trained_on = threading.Event()
    has_late_freeze_ended = threading.Event()

    def call(self, method, request, timeout=None):
        """At the first Freeze one shard restarts, and the other is slow to reach."""
        if method == "Freeze":
            freezes[self.address] += 1
        if method != "Freeze" or freezes[self.address] > 1:
            return plain_call(self, method, request, timeout)
        if self.address == first.address:
            first.restart()
            return plain_call(self, method, request, timeout)
        has_trained_on.wait(3)
        reply = plain_call(self, method, request, timeout)
        has_late_freeze_ended.set()
        return reply

    monkeypatch.setattr(Connection, "call", call)
    with (
        Restartable(shard="0/2", data_dir=tmp_path / "rows") as first,
        Restartable(shard="1/2") as second,
        holding([first.address, second.address]) as (shards, held, tables),
    ):
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 1))
        finish = tables.begin_save(locate(tmp_path / "saved"), {})
        write_rows(shards, held.lease, 0, KEYS, rows_with_show(shards, 2))
        has_trained_on.set()
        assert has_late_freeze_ended.wait(30)
        assert saved_shows(finish(Alone())) == [1] * 100

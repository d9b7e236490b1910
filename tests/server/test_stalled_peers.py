"""Peers that begin a call, and then send nothing more or read nothing."""

import contextlib
import select
import socket
import threading
import time
import urllib.request

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from psgpu import Client
from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.protos import service_pb2 as pb
from psgpu.server.port import monitor, peer_limits
from psgpu.server.server import Server
from tests.client.slow_link import SlowLink
from tests.running import address_of, started, wait_until
from tools.bench.servers import status_bytes
from tools.soak.stalled_calls import PULL, stall_reply, stall_request

PUSH = "/psgpu.v1.ParameterServer/Push"
CHECK = "/grpc.health.v1.Health/Check"
WATCH = "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
SOME_KEYS = pb.PullRequest(keys=np.arange(1000).tobytes()).SerializeToString()
RESET_OF_THE_CALL = bytes([0, 0, 4, 3, 0, 0, 0, 0, 1])  # the head of HTTP/2's RST_STREAM frame
END_OF_THE_CALL = b"grpc-status"

STALLS = {
    "pull request": lambda address: stall_request(address, PULL),
    "push request": lambda address: stall_request(address, PUSH),
    "check request": lambda address: stall_request(address, CHECK),
    "watch request": lambda address: stall_request(address, WATCH),
    "reflection request": lambda address: stall_request(address, REFLECT),
    "pull reply": lambda address: stall_reply(address, SOME_KEYS),
    "check reply": lambda address: stall_reply(address, b"", CHECK),
    "watch reply": lambda address: stall_reply(address, b"", WATCH),
}


@contextlib.contextmanager
def serving(**options):
    server = Server(ServerConfig(threads=2, **options), plain_descriptor(4, "naive", rate=1, vector=True, spread=0))
    try:
        with contextlib.ExitStack() as peers:
            yield server, peers
    finally:
        server.stop()


class Peer:
    def __init__(self, connection):
        self.connection = connection
        self.heard = b""

    def was_dismissed(self):
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(0):
            self.heard += self.connection.recv(1 << 16)
        return RESET_OF_THE_CALL in self.heard or END_OF_THE_CALL in self.heard


def stalled(server, peers, kind, count):
    return [Peer(peers.enter_context(STALLS[kind](server.address))) for _ in range(count)]


def count_dismissed(peers):
    return sum(peer.was_dismissed() for peer in peers)


def test_pulls_pushes_and_health_checks_go_on_beside_stalled_calls_of_every_kind(monkeypatch):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 600)  # so none of them is cancelled
    with serving() as (server, peers), grpc.insecure_channel(server.address) as channel:
        waiting = [peer for kind in STALLS for peer in stalled(server, peers, kind, 12)]
        with Client(server.address, timeout=20) as client:
            client.push([7], np.ones((1, 4)))
            assert (client.pull([7]) == -1).all()
        health = health_pb2_grpc.HealthStub(channel)
        assert (
            health.Check(health_pb2.HealthCheckRequest(), timeout=20).status == health_pb2.HealthCheckResponse.SERVING
        )
        assert next(health.Watch(health_pb2.HealthCheckRequest(), timeout=20)).status == 1
        assert count_dismissed(waiting) == 0


def test_a_watcher_hears_of_a_stop_that_comes_just_after_its_first_status(monkeypatch):
    plain_end = peer_limits.PeerWaits.end
    ended_once = set()
    is_stopping = threading.Event()

    def end(waits, call):
        if call in ended_once:  # its first wait was for the request, and this one for the first status
            is_stopping.wait(20)
        ended_once.add(call)
        plain_end(waits, call)

    monkeypatch.setattr(peer_limits.PeerWaits, "end", end)
    with serving() as (server, _), grpc.insecure_channel(server.address) as channel:
        states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=10)
        assert next(states).status == health_pb2.HealthCheckResponse.SERVING
        server._port._standard_services.report(is_serving=False)
        is_stopping.set()
        assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_no_stalled_call_outlasts_the_longest_wait(monkeypatch):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 0)
    monkeypatch.setattr(peer_limits, "LONGEST_SECONDS", 0.5)
    with serving() as (server, peers):
        waiting = {kind: stalled(server, peers, kind, 1)[0] for kind in STALLS}
        for peer in waiting.values():
            wait_until(peer.was_dismissed, seconds=30)


@pytest.mark.parametrize("kind", ["pull request", "pull reply"])
def test_only_a_few_slow_calls_are_kept(monkeypatch, kind):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 0.25)
    with serving() as (server, peers):
        waiting = stalled(server, peers, kind, peer_limits.MOST_SLOW + 20)
        wait_until(lambda: count_dismissed(waiting) >= 20, seconds=30)
        time.sleep(0.5)
        assert count_dismissed(waiting) == 20
        assert not waiting[0].was_dismissed()


def test_stalled_calls_that_need_no_token_leave_room_for_a_slow_client(monkeypatch, tmp_path):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 0.25)
    (tmp_path / "token").write_text("secret")
    keys = np.arange(5000)
    with serving(write_token_file=tmp_path / "token") as (server, peers):
        waiting = stalled(server, peers, "check request", peer_limits.MOST_SLOW + 1)
        wait_until(lambda: count_dismissed(waiting) == 1, seconds=30)
        link = peers.enter_context(SlowLink(server.address, bytes_per_second=120_000))
        with Client(link.address, token="secret", timeout=10) as client:
            client.push(keys, np.ones((len(keys), 4)))  # the request takes 1.5 s
            assert (client.pull(keys[:10]) == -1).all()


def test_past_the_most_waiting_calls_a_new_one_ends_an_old_one(monkeypatch):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 600)
    monkeypatch.setattr(peer_limits, "MOST_WAITING", 10)
    with serving() as (server, peers):
        waiting = stalled(server, peers, "pull request", 30)
        wait_until(lambda: count_dismissed(waiting) == 20, seconds=30)
        with Client(server.address, timeout=20) as client:
            assert client.pull([7]).shape == (1, 4)


def test_crowd_after_crowd_leaves_little_memory_behind(fleet_desc, tmp_path):
    rng = np.random.default_rng(0)
    sizes = []
    with started("serve", fleet_desc=fleet_desc, data_dir=tmp_path / "data", listen="127.0.0.1:0") as server:
        address = address_of(server)
        for _ in range(20):
            with contextlib.ExitStack() as peers, Client(address) as client:
                for _ in range(10):
                    for _ in range(10):
                        peers.enter_context(stall_request(address))
                    keys = rng.integers(40_000, size=rng.integers(1000, 60_000))
                    client.push(keys, np.zeros_like(client.pull(keys)))
            sizes.append(status_bytes(server.pid, "VmRSS"))
    assert sizes[-1] - sizes[0] < 70e6, sizes


def test_calls_whose_clients_gave_up_while_they_waited_for_a_turn_are_not_worked_on():
    request = pb.PushRequest(keys=bytes(8), grads=bytes(16)).SerializeToString()
    with serving() as (server, _), grpc.insecure_channel(server.address) as channel:
        state = server._shard.state
        with state.writing:  # as a long shrink does
            for _ in range(20):
                with pytest.raises(grpc.RpcError):
                    channel.unary_unary(PUSH)(request, timeout=0.03)
        channel.unary_unary(PUSH)(request, timeout=30)
    assert state.writes < 10  # two had their turns, and the server may hear late of the last deadlines


def test_a_call_without_a_token_is_refused_before_its_request_has_come(monkeypatch, tmp_path):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 600)
    (tmp_path / "token").write_text("secret")
    with serving(write_token_file=tmp_path / "token") as (server, peers):
        (peer,) = stalled(server, peers, "pull request", 1)
        wait_until(peer.was_dismissed, seconds=30)
        assert b"a token is required" in peer.heard


def test_a_peer_that_answers_no_ping_loses_its_connection(monkeypatch):
    monkeypatch.setattr(peer_limits, "_KEEPALIVE_SECONDS", 1)
    with serving() as (server, _), stall_request(server.address) as connection:
        connection.settimeout(15)
        with contextlib.suppress(ConnectionError):
            while connection.recv(1 << 16):
                pass


def test_a_silent_peer_of_the_metrics_port_is_dropped(monkeypatch):
    monkeypatch.setattr(monitor, "_SILENT_SECONDS", 0.2)
    with serving(metrics_listen="127.0.0.1:0") as (server, _):
        host, _, port = server.monitor.address.rpartition(":")
        with socket.create_connection((host, port), timeout=15) as connection:
            assert connection.recv(1) == b""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"psgpu_keys" in direct.open(f"http://{server.monitor.address}/metrics").read()
        server.monitor.stop()

"""Bounds on what slow, silent or dead peers can hold of a server: threads, memory and connections.

A call *waits for its peer* while its request arrives, and again while its reply leaves. It then holds at most one
message and one thread. gRPC does not tell how far a message has come, so the bounds go by time and number.
"""

import contextlib
import resource
import threading
from typing import Protocol

import grpc

from psgpu.rpc import wire

MOST_WAITING = 512
MOST_THREADS = 2 * MOST_WAITING  # of a pool
SLOW_SECONDS = 2
MOST_SLOW = 32
LONGEST_SECONDS = 60
HANDSHAKE_SECONDS = 20
IDLE_SECONDS = 300  # without a call. The client connects again when it has one

_TICKS_PER_SECOND = 4
_KEEPALIVE_SECONDS = 20  # of silence before a ping, and then for its answer
_CALLS_PER_CONNECTION = 256
_MOST_FILES = 1 << 16
_SHARE_OF_FILES = 0.75  # for gRPC's connections. The others are for the data directory, or for HTTP
_HTTP_SHARE_OF_FILES = 0.125


class Call(Protocol):
    def cancel(self) -> object: ...


class PeerWaits:
    """The calls that wait for their peers. It cancels some, which their clients may then repeat.

    None waits longer than LONGEST_SECONDS. Of those that have waited SLOW_SECONDS, only the MOST_SLOW oldest go on,
    so on a crowded network some always finish. Past MOST_WAITING, a new wait ends the oldest of the others.
    """

    def __init__(self) -> None:
        # Time is counted in ticks, so that a pause of this process does not make every peer look slow.
        self._tick = 0
        self._young: dict[Call, int] = {}  # each with the tick at which it began, oldest first
        self._slow: dict[Call, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="peer waits", daemon=True).start()

    def begin(self, call: Call) -> None:
        with self._lock:
            self._young[call] = self._tick
            if len(self._young) + len(self._slow) <= MOST_WAITING:
                return
            oldest = next(iter(self._young))
            del self._young[oldest]
        oldest.cancel()

    def end(self, call: Call) -> None:
        with self._lock:
            self._young.pop(call, None)
            self._slow.pop(call, None)

    def begin_last(self, call: grpc.ServicerContext) -> None:
        """Begin a wait that ends with the call."""
        self.begin(call)
        if not call.add_callback(lambda: self.end(call)):  # it has ended already
            self.end(call)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(1 / _TICKS_PER_SECOND):
            with self._lock:
                self._tick += 1
                overdue = self._take_overdue()
            for call in overdue:
                call.cancel()

    def _take_overdue(self) -> list[Call]:
        overdue = list(self._take_older(self._slow, LONGEST_SECONDS))
        for call, began in self._take_older(self._young, SLOW_SECONDS).items():
            if len(self._slow) < MOST_SLOW:
                self._slow[call] = began
            else:
                overdue.append(call)
        return overdue

    def _take_older(self, waits: dict[Call, int], seconds: int) -> dict[Call, int]:
        older = {call: began for call, began in waits.items() if self._tick - began > seconds * _TICKS_PER_SECOND}
        for call in older:
            del waits[call]
        return older


def connection_options() -> list[tuple[str, int]]:
    """gRPC's options that drop dead connections and limit live ones. This raises the process's limit of open files."""
    return [
        ("grpc.keepalive_time_ms", 1000 * _KEEPALIVE_SECONDS),
        ("grpc.keepalive_timeout_ms", 1000 * _KEEPALIVE_SECONDS),
        ("grpc.http2.ping_timeout_ms", 1000 * _KEEPALIVE_SECONDS),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),  # no limit
        ("grpc.http2.min_ping_interval_without_data_ms", 1000 * wire.LEAST_PING_SECONDS // 2),
        ("grpc.server_handshake_timeout_ms", 1000 * HANDSHAKE_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * IDLE_SECONDS),
        ("grpc.max_concurrent_streams", _CALLS_PER_CONNECTION),
        ("grpc.max_allowed_incoming_connections", int(_SHARE_OF_FILES * _raise_file_limit())),
    ]


def most_http_connections() -> int:
    return int(_HTTP_SHARE_OF_FILES * _raise_file_limit())


def _raise_file_limit() -> int:
    """Return the new limit. The usual 1,024 is only kept low for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

"""A connection's channel, which is replaced when it has failed."""

import os
import sys
import threading
from pathlib import Path

import grpc

from psgpu.client.transport.grpc_channel import Failure, GrpcChannel, Headers, Target
from psgpu.client.transport.relay import RelayedChannel
from psgpu.errors import ServiceError

Channel = GrpcChannel | RelayedChannel

# A new channel connects at once, and looks the name up anew. After these, the old one might wait minutes for either.
_STATUSES_OF_BAD_CHANNELS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

_LOADED_BY_GRPC_AT_FIRST_USE = ("grpc._channel", "grpc._server")
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process

_process_with_grpc: int | None = None  # the id of the first to use gRPC: this one, or one it was forked from


class Channels:
    """The channel for new calls, and the earlier ones for as long as calls are using them. Safe from any thread."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.closed = threading.Event()
        self._current: Channel | None = None
        self._users: dict[Channel, int] = {}
        self._lock = threading.Lock()

    def call(self, method: str, request: bytes, headers: Headers, timeout: float) -> bytes | Failure:
        """Make one attempt."""
        channel = self._take()
        is_bad = False
        try:
            answer = channel.call(method, request, headers, timeout)
            is_bad = isinstance(answer, Failure) and answer.status in _STATUSES_OF_BAD_CHANNELS
            return answer
        finally:
            self._give_back(channel, replace=is_bad)

    def call_without_pings(self, method: str, request: bytes, headers: Headers, timeout: float) -> bytes | Failure:
        """Make one attempt, on a channel of its own."""
        with self._lock:
            self._check_open()
            channel = _open_channel(self.target._replace(ping_seconds=0))
            self._users[channel] = 1
        try:
            return channel.call(method, request, headers, timeout)
        finally:
            self._give_back(channel, replace=False)

    def stop_pinging(self) -> None:
        self.target = self.target._replace(ping_seconds=0)
        self._give_back(self._take(), replace=True)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            channels = list(self._users)
        for channel in channels:
            channel.close()

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise ServiceError(f"server {self.target.address}: the connection has been closed")

    def _take(self) -> Channel:
        with self._lock:
            self._check_open()
            if self._current is None:
                self._current = _open_channel(self.target)
                self._users[self._current] = 0
            self._users[self._current] += 1
            return self._current

    def _give_back(self, channel: Channel, replace: bool) -> None:
        with self._lock:
            if replace and channel is self._current:
                self._current = None
            self._users[channel] -= 1
            if channel is self._current or self._users[channel]:
                return
            del self._users[channel]
        channel.close()


def _open_channel(target: Target) -> Channel:
    global _process_with_grpc
    if _process_with_grpc is None:
        _process_with_grpc = os.getppid() if _may_have_inherited_grpc() else os.getpid()
    return GrpcChannel(target) if _process_with_grpc == os.getpid() else RelayedChannel(target)


def _may_have_inherited_grpc() -> bool:
    """The program may have used gRPC for something else, and forked, before it has loaded any of psgpu."""
    if not any(name in sys.modules for name in _LOADED_BY_GRPC_AT_FIRST_USE):
        return False
    _, _, after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")
    flags = int(after_name.split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)

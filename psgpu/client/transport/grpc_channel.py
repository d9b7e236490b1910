"""A way to send bytes to one server, and to get its answer."""

import ctypes
import os
import threading
import weakref
from typing import Any, NamedTuple

import grpc

from psgpu.client.credentials import Credentials
from psgpu.rpc import wire

Headers = tuple[tuple[str, str], ...]

_OPTIONS = [
    *wire.OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # channels to one address do not share a TCP connection
]


class Target(NamedTuple):
    address: str
    credentials: Credentials
    ping_seconds: float  # of silence during a call before a ping, and then for its answer. 0 sends none


class Failure(NamedTuple):
    status: grpc.StatusCode
    reason: str


class GrpcChannel:
    """It connects with its first call, and looks the server's name up then. Safe from any thread."""

    def __init__(self, target: Target) -> None:
        self._channel = target.credentials.channel(target.address, [*_OPTIONS, *_keepalive(target.ping_seconds)])
        self._methods = {name: self._channel.unary_unary(f"/{wire.SERVICE.full_name}/{name}") for name in wire.METHODS}
        self._closed = threading.Event()
        _channels.add(self)

    def call(self, method: str, request: bytes, headers: Headers, timeout: float) -> bytes | Failure:
        """Make one attempt."""
        try:
            reply: bytes = self._methods[method](request, timeout=timeout, metadata=headers)
            return reply
        except grpc.RpcError as error:
            return Failure(error.code(), error.details() or "")
        except ValueError:
            if not self._closed.is_set():
                raise
            return Failure(grpc.StatusCode.CANCELLED, "the connection is closed")

    def close(self) -> None:
        """Calls in progress fail, and so do later ones."""
        self._closed.set()
        self._channel.close()


_channels: weakref.WeakSet[GrpcChannel] = weakref.WeakSet()


def _never_free_inherited() -> None:
    """To free a parent's channel calls into gRPC, which may hang. A list would let go of them when Python exits."""
    for channel in _channels:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


os.register_at_fork(after_in_child=_never_free_inherited)


def _keepalive(seconds: float) -> list[tuple[str, Any]]:
    if not seconds:
        return []
    milliseconds = int(1000 * seconds)
    return [
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),  # newer versions of gRPC go by this one
        ("grpc.http2.max_pings_without_data", 0),  # no limit, as a call may take long
    ]

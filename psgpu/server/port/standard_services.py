"""gRPC's health and reflection services, under the same limits on peers as psgpu's own."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from psgpu.server.port.calls import receive
from psgpu.server.port.peer_limits import PeerWaits

_TELLING_SECONDS = 1  # for the watchers to hear of a change

Health = health_pb2.HealthCheckResponse
Send = Callable[[Any], None]  # returns once the peer has taken the message, or the call has ended


class StandardServices:
    """They need no token, so anybody can call them.

    gRPC's own health servicer sends to watchers under a lock. One who does not read would stop the whole server.
    """

    def __init__(self, service: str, waits: PeerWaits, descriptors: Any, is_ready: bool) -> None:
        """`descriptors` is the pool that knows the server's own service, or None for the default one."""
        self._known_services = ("", service)  # the empty name stands for the whole server
        self._waits = waits
        self._health = Health.SERVING if is_ready else Health.NOT_SERVING
        self._watchers: set[Send] = set()
        self._lock = threading.Lock()  # so that a watcher joins either before the health changes, or after
        names = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._reflection = reflection.ReflectionServicer(names, descriptors)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        health_coding = (health_pb2.HealthCheckRequest.FromString, health_pb2.HealthCheckResponse.SerializeToString)
        health_handlers = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, *health_coding),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, *health_coding),
        }
        reflect = grpc.stream_stream_rpc_method_handler(
            self._reflect,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        return [
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, health_handlers),
            grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, {"ServerReflectionInfo": reflect}),
        ]

    def report(self, is_serving: bool) -> None:
        with self._lock:
            self._health = Health.SERVING if is_serving else Health.NOT_SERVING
            watchers = list(self._watchers)
        telling = threading.Thread(target=self._tell, args=(watchers,), name="health", daemon=True)
        telling.start()
        telling.join(_TELLING_SECONDS)

    def _tell(self, watchers: list[Send]) -> None:
        for send in watchers:
            send(Health(status=self._health))

    def _check(self, requests: Iterator[Any], call: grpc.ServicerContext) -> Any:
        if receive(requests, call, self._waits).service not in self._known_services:
            call.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        self._waits.begin_last(call)
        return Health(status=self._health)

    def _watch(self, requests: Iterator[Any], call: grpc.ServicerContext, send: Send) -> None:
        """Once a watcher has taken the first status, it holds no thread, and may stay."""
        is_known = receive(requests, call, self._waits).service in self._known_services
        first_status = self._health if is_known else Health.SERVICE_UNKNOWN
        self._send_status(first_status, call, send)
        if not is_known:
            return
        with self._lock:
            self._watchers.add(send)
            status = self._health
        if not call.add_callback(lambda: self._watchers.discard(send)):  # it has ended already
            self._watchers.discard(send)
        if status != first_status:
            self._send_status(status, call, send)

    _watch.experimental_non_blocking = True  # type: ignore[attr-defined]  # makes gRPC pass `send`

    def _send_status(self, status: int, call: grpc.ServicerContext, send: Send) -> None:
        self._waits.begin(call)
        send(Health(status=status))
        self._waits.end(call)

    def _reflect(self, requests: Iterator[Any], call: grpc.ServicerContext) -> Iterator[Any]:
        """Its answers take no time, so the whole call is a wait."""
        self._waits.begin_last(call)
        yield from self._reflection.ServerReflectionInfo(requests, call)

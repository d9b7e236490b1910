"""A gRPC port, from taking it to draining it."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import grpc

from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.server.port.call_threads import CallThreads
from psgpu.server.port.calls import Method, handler_of
from psgpu.server.port.gate import Gate
from psgpu.server.port.peer_limits import MOST_THREADS, PeerWaits, connection_options

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.port.monitor import Monitor
    from psgpu.server.port.standard_services import StandardServices

DRAIN_SECONDS = 10


class GrpcPort:
    """It is taken when this is made, and answers from `start` on. `address` has the port that was picked for 0."""

    def __init__(self, listen: str, gate: Gate, endings: contextlib.ExitStack) -> None:
        """Its threads end with the `endings`."""
        # Without this option a second server would share a port that is in use, and half of its calls.
        options = [*wire.OPTIONS, *connection_options(), ("grpc.so_reuseport", 0)]
        self._grpc = grpc.server(CallThreads(MOST_THREADS, "standard"), options=options)
        self.address = self._bind(listen, gate)
        self.waits = PeerWaits()
        endings.callback(self.waits.close)
        self.open_waits = PeerWaits()  # of calls without a token, or those could take every place for a slow call
        endings.callback(self.open_waits.close)
        self._standard_services: StandardServices | None = None

    def add_methods(self, service: str, methods: Iterable[Method], waits: PeerWaits, monitor: "Monitor | None") -> None:
        handlers = {method.name: handler_of(method, waits, monitor) for method in methods}
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    def add_standard_services(self, service: str, descriptors: Any = None, is_ready: bool = True) -> "StandardServices":
        """Add health and reflection. `descriptors` is the pool that knows the service, if the default one does not."""
        from psgpu.server.port.standard_services import StandardServices

        self._standard_services = StandardServices(service, self.open_waits, descriptors, is_ready)
        self._grpc.add_generic_rpc_handlers(self._standard_services.handlers())
        return self._standard_services

    def start(self) -> None:
        self._grpc.start()

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def drain(self) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        if self._standard_services:
            self._standard_services.report(is_serving=False)
        self._grpc.stop(DRAIN_SECONDS).wait(DRAIN_SECONDS + 5)

    def _bind(self, listen: str, gate: Gate) -> str:
        """Take the port, and return the address that clients can use."""
        try:
            port = self._grpc.add_secure_port(listen, gate.tls) if gate.tls else self._grpc.add_insecure_port(listen)
        except RuntimeError:
            raise cannot_listen(listen) from None
        if listen.startswith("unix:"):
            return listen
        host, _, _ = listen.rpartition(":")
        return f"{host}:{port}"


def cannot_listen(listen: str) -> InputError:
    return InputError(f"cannot listen on {listen}: the port is in use, or the address is not this machine's")

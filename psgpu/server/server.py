"""A shard behind a gRPC port."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError
from psgpu.rpc import array_messages, wire
from psgpu.server.gate import Gate
from psgpu.server.shard import Shard
from psgpu.server.shard_state import ShardState
from psgpu.server.startup import Startup
from psgpu.system.machine import cpu_allowance, server_threads
from psgpu.system.storage import locate

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.follower import Follower
    from psgpu.server.monitor import Monitor

DRAIN_SECONDS = 10
# These calls wait for each other, and for compaction or a growing index. They must not take the readers' threads.
_WRITES = ("Push", "WriteRows", "Maintain", "Freeze", "CountRanks")


class Server:
    """Serves from the moment it is made. `address` has the port that was picked, if port 0 was asked for."""

    def __init__(
        self,
        config: ServerConfig,
        descriptor: Descriptor | None = None,
        private: bool = False,
        token: str | None = None,
    ) -> None:
        """`descriptor` stands in for the file that `config` names.

        A job's `private` server has no other clients. It asks for the job's `token`, if there is one, and starts
        sooner, as it leaves out the standard services and the kernels for pulls and pushes.
        """
        self._gate = Gate(config, token, private)
        self._startup = Startup(config, descriptor, private)
        state = self._startup.state

        # Without this option a second server would share a port that is in use, and half of its calls.
        options = [*wire.OPTIONS, ("grpc.so_reuseport", 0)]
        threads = config.threads or server_threads(cpu_allowance())
        self._grpc = grpc.server(ThreadPoolExecutor(threads), options=options)
        self._writers_threads = ThreadPoolExecutor(threads, "write")
        self.address = self._bind(config.listen)  # before the slow steps, so that a wrong address fails at once

        self._startup.fill()

        self._shard = Shard(state, config)
        self._health = None if private else self._add_standard_services()
        follower = _start_follower(config, state, self._startup.stored)
        self.monitor = _start_monitor(config, self._shard, follower)
        handlers = {name: self._handler(name) for name in wire.METHODS}
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)])
        self._grpc.start()

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        if self._health:
            self._health.enter_graceful_shutdown()
        self._grpc.stop(DRAIN_SECONDS).wait(DRAIN_SECONDS + 5)
        self._startup.close()

    def _bind(self, listen: str) -> str:
        """Take the port, and return the address that clients can use."""
        try:
            if self._gate.tls:
                port = self._grpc.add_secure_port(listen, self._gate.tls)
            else:
                port = self._grpc.add_insecure_port(listen)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {listen}: the port is in use, or the address is not this machine's"
            ) from None
        if listen.startswith("unix:"):
            return listen
        host, _, _ = listen.rpartition(":")
        return f"{host}:{port}"

    def _add_standard_services(self) -> Any:
        """Add gRPC's health and reflection services, and return the health servicer."""
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection

        servicer = health.HealthServicer()
        servicer.set(wire.SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, self._grpc)
        reflection.enable_server_reflection(
            [wire.SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        return servicer

    def _handler(self, name: str) -> grpc.RpcMethodHandler:
        """Wrap the shard's method of that name in the access checks, the status codes and the metrics."""
        method = getattr(self._shard, name)
        gate = self._gate
        monitor = self.monitor
        forbidden = self._shard.read_only and name not in wire.READS

        def handle(request: Any, context: grpc.ServicerContext) -> Any:
            began = time.perf_counter()
            status = grpc.StatusCode.UNKNOWN  # what gRPC answers to any other exception
            try:
                if gate.has_tokens:
                    gate.check(name, context.invocation_metadata())
                if forbidden:
                    raise wire.Forbidden("this server is read-only")
                reply = method(request)
                status = grpc.StatusCode.OK
                return reply
            except tuple(wire.STATUS) as error:
                status = wire.status_of(error)
                context.abort(status, str(error))
            finally:
                if monitor:
                    monitor.observe(name, status.name, time.perf_counter() - began)

        if name in _WRITES:  # gRPC looks for this attribute, which its own health service uses
            handle.experimental_thread_pool = self._writers_threads  # type: ignore[attr-defined]
        request_type, _ = wire.METHODS[name]
        parse = partial(array_messages.parse, request_type)
        return grpc.unary_unary_rpc_method_handler(handle, parse, array_messages.serialize)


def _start_follower(config: ServerConfig, state: ShardState, loaded: Checkpoint | None) -> "Follower | None":
    if not config.follow or loaded is None:
        return None
    from psgpu.server.follower import Follower

    follower = Follower(locate(config.follow), state, loaded)
    follower.start()
    return follower


def _start_monitor(config: ServerConfig, shard: Shard, follower: "Follower | None") -> "Monitor | None":
    if not config.metrics_listen:
        return None
    from psgpu.server.monitor import Monitor

    return Monitor(config.metrics_listen, shard, follower)

"""A shard behind a gRPC port."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import grpc

from psgpu.checkpoint.manifest import Checkpoint, open_checkpoint
from psgpu.config.paddle.descriptor import Descriptor, check_layouts, read_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError, warn
from psgpu.rpc import wire
from psgpu.rpc.access import Gate
from psgpu.server.shard import Shard
from psgpu.server.shard_state import ShardState
from psgpu.system.machine import cpu_allowance, server_threads
from psgpu.system.storage import locate
from psgpu.table.store.memory_table import Table

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.data_directory import DataDirectory
    from psgpu.server.monitor import Monitor

DRAIN_SECONDS = 10


class Server:
    """Serves from the moment it is made. `address` has the real port."""

    def __init__(
        self,
        config: ServerConfig,
        descriptor: Descriptor | None = None,
        private: bool = False,
        token: str | None = None,
    ) -> None:
        """`descriptor` stands in for the file that `config` names. A job's `private` server has no other clients."""
        self._gate = Gate(config, token, private)
        directory = _data_directory(config)
        stored = _stored(config, directory)
        state = ShardState(descriptor or _descriptor(config, stored), config.position, config.seed or 0)

        # Without this option a second server would share a port that is in use, and half of its calls.
        options = [*wire.OPTIONS, ("grpc.so_reuseport", 0)]
        threads = config.threads or server_threads(cpu_allowance())
        self._grpc = grpc.server(ThreadPoolExecutor(threads), options=options)
        self.address = self._bind(config.listen)
        for table in state.tables.values():
            Table(table.config, table.seed).warm_up(clients=not private)
        if directory and stored and stored.manifest.kind == "snapshot":
            directory.recover(state)
        elif stored:
            check_layouts(stored.descriptor(), state.descriptor, str(stored.directory), str(config.fleet_desc))
            state.load(stored)
        if directory:
            directory.start(state)
        self._shard, self._health = Shard(state, config, directory), None if private else self._add_standard_services()
        self.monitor = self._watch(config, stored)
        handlers = {name: self._handler(name, *types) for name, types in wire.METHODS.items()}
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)])
        self._grpc.start()

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        if self._health:
            self._health.enter_graceful_shutdown()
        self._grpc.stop(DRAIN_SECONDS).wait(DRAIN_SECONDS + 5)
        self._shard.close()

    def _bind(self, listen: str) -> str:
        try:
            port = (
                self._grpc.add_secure_port(listen, self._gate.tls)
                if self._gate.tls
                else self._grpc.add_insecure_port(listen)
            )
        except RuntimeError:
            raise InputError(
                f"cannot listen on {listen}: the port is in use, or the address is not this machine's"
            ) from None
        return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"

    def _add_standard_services(self) -> Any:
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection

        servicer = health.HealthServicer()
        servicer.set(wire.SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, self._grpc)
        reflection.enable_server_reflection(
            [wire.SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        return servicer

    def _watch(self, config: ServerConfig, stored: Checkpoint | None) -> "Monitor | None":
        follower = None
        if config.follow and stored:
            from psgpu.server.follower import Follower

            follower = Follower(locate(config.follow), self._shard.state, stored)
            follower.start()
        if not config.metrics_listen:
            return None
        from psgpu.server.monitor import Monitor

        return Monitor(config.metrics_listen, self._shard, follower)

    def _handler(self, name: str, request_type: Any, reply_type: Any) -> Any:
        method, gate, monitor = getattr(self._shard, name), self._gate, self.monitor
        forbidden = self._shard.read_only and name not in wire.READS

        def handle(request: Any, context: Any) -> Any:
            began, code = time.perf_counter(), grpc.StatusCode.UNKNOWN
            try:
                if gate.has_tokens:
                    gate.check(name, context.invocation_metadata())
                if forbidden:
                    raise wire.Forbidden("this server is read-only")
                reply, code = method(request), grpc.StatusCode.OK
                return reply
            except tuple(wire.STATUS) as error:
                code = next(code for kind, code in wire.STATUS.items() if isinstance(error, kind))
                context.abort(code, str(error))
            finally:
                if monitor:
                    monitor.observe(name, code.name, time.perf_counter() - began)

        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, reply_type.SerializeToString)


def _data_directory(config: ServerConfig) -> "DataDirectory | None":
    if not config.data_dir:
        return None
    from psgpu.server.data_directory import DataDirectory

    return DataDirectory(config.data_dir, config.fsync)


def _stored(config: ServerConfig, directory: "DataDirectory | None") -> Checkpoint | None:
    """What the tables start from."""
    if directory and (snapshot := directory.snapshot()):
        if config.load or config.seed is not None:
            warn(f"{config.data_dir} holds tables already, so --load and --seed have no effect")
        return snapshot
    if config.load:
        stored = open_checkpoint(config.load).require("checkpoint", "base")
        if stored.manifest.kind == "base" and not (config.read_only or config.follow):
            raise InputError(f"{stored.directory} is a base, which has no optimizer state. Pass --read-only.")
        return stored
    if config.follow:
        from psgpu.server.follower import newest_base

        if not (base := newest_base(locate(config.follow))):
            raise InputError(
                f"--follow {config.follow}: no base has been published there. Wait for one, or give --load."
            )
        return base
    return None


def _descriptor(config: ServerConfig, stored: Checkpoint | None) -> Descriptor:
    if config.fleet_desc:
        descriptor = read_descriptor(config.fleet_desc)
        warn(descriptor.warning)
        return descriptor
    if not stored:
        raise InputError("--fleet-desc or --load is required")
    return stored.descriptor()

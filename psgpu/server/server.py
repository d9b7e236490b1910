"""A shard behind a gRPC port."""

import contextlib
from typing import TYPE_CHECKING

import grpc

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.server.call_threads import CallThreads
from psgpu.server.calls import Calls
from psgpu.server.gate import Gate
from psgpu.server.peer_limits import MOST_THREADS, PeerWaits, connection_options
from psgpu.server.shard import Shard
from psgpu.server.shard_state import ShardState
from psgpu.server.startup import Startup
from psgpu.system.machine import cpu_allowance, server_threads
from psgpu.system.storage import locate

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.follower import Follower
    from psgpu.server.monitor import Monitor
    from psgpu.server.standard_services import StandardServices

DRAIN_SECONDS = 10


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
        with contextlib.ExitStack() as endings:  # a start that fails must not keep the directory's lock
            startup = Startup(config, descriptor, private)
            endings.callback(startup.close)

            # Without this option a second server would share a port that is in use, and half of its calls.
            options = [*wire.OPTIONS, *connection_options(), ("grpc.so_reuseport", 0)]
            self._grpc = grpc.server(CallThreads(MOST_THREADS, "standard"), options=options)
            self.address = self._bind(config.listen)  # before the slow steps, so that a wrong address fails at once

            startup.fill()

            self._shard = Shard(startup.state, config)
            waits = PeerWaits()
            endings.callback(waits.close)
            self._standard_services = None if private else self._add_standard_services(endings)
            follower = _start_follower(config, startup.state, startup.stored)
            if follower:
                endings.callback(follower.stop)
            self.monitor = _start_monitor(config, self._shard, follower)
            threads = config.threads or server_threads(cpu_allowance())
            calls = Calls(self._shard, self._gate, waits, self.monitor, threads)
            self._grpc.add_generic_rpc_handlers([calls.handlers()])
            self._grpc.start()
            self._endings = endings.pop_all()

    def wait(self) -> None:
        self._grpc.wait_for_termination()

    def stop(self) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        if self._standard_services:
            self._standard_services.report_not_serving()
        self._grpc.stop(DRAIN_SECONDS).wait(DRAIN_SECONDS + 5)
        self._endings.close()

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

    def _add_standard_services(self, endings: contextlib.ExitStack) -> "StandardServices":
        from psgpu.server.standard_services import StandardServices

        waits = PeerWaits()  # their own, or peers without a token could take every place for a slow call
        endings.callback(waits.close)
        services = StandardServices(waits)
        self._grpc.add_generic_rpc_handlers(services.handlers())
        return services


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

"""A shard behind a gRPC port."""

import contextlib
from functools import partial
from typing import TYPE_CHECKING

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.rpc import wire
from psgpu.server.port.gate import Gate
from psgpu.server.port.grpc_port import GrpcPort
from psgpu.server.shard.shard import Shard
from psgpu.server.shard.shard_methods import methods_of
from psgpu.server.shard.shard_state import ShardState
from psgpu.server.startup import Startup
from psgpu.system.machine import cpu_allowance, server_threads
from psgpu.system.storage import locate

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from psgpu.server.follower import Follower
    from psgpu.server.port.monitor import Monitor


class Server:
    """Serves from the moment it is made. `address` has the port that was picked, if port 0 was asked for."""

    def __init__(
        self,
        config: ServerConfig,
        descriptor: Descriptor | None = None,
        private: bool = False,
        token: str | None = None,
        waits_for_base: bool = True,
    ) -> None:
        """`descriptor` stands in for the file that `config` names.

        A job's `private` server has no other clients. It asks for the job's `token`, if there is one, and starts
        sooner, as it leaves out the standard services and the kernels for pulls and pushes.
        A replica learns its tables from its first base. Unless it `waits_for_base`, there must be one already.
        """
        gate = Gate(config, token, private)
        gate.check_addresses({"--listen": config.listen}, config.metrics_listen)
        if waits_for_base and config.follow and not config.load:
            from psgpu.server.follower import wait_for_first_publication

            wait_for_first_publication(locate(config.follow))
        with contextlib.ExitStack() as endings:  # a start that fails must not keep the directory's lock
            startup = Startup(config, descriptor, private)
            endings.callback(startup.close)
            self._port = GrpcPort(config.listen, gate, endings)  # before the slow steps: a wrong address fails at once
            self.address = self._port.address

            startup.fill()

            self._shard = Shard(startup.state, config)
            if not private:
                self._port.add_standard_services(wire.SERVICE.full_name)
            follower = _start_follower(config, startup.state, startup.stored)
            if follower:
                endings.callback(follower.stop)
            self.monitor = _start_monitor(config, self._shard, follower)
            methods = methods_of(self._shard, gate, at_once=config.threads or server_threads(cpu_allowance()))
            self._port.add_methods(wire.SERVICE.full_name, methods, self._port.waits, self.monitor)
            self._port.start()
            self._endings = endings.pop_all()

    def wait(self) -> None:
        self._port.wait()

    def stop(self) -> None:
        """Refuse new calls, and give those in progress time to finish."""
        self._port.drain()
        self._endings.close()


def _start_follower(config: ServerConfig, state: ShardState, loaded: Checkpoint | None) -> "Follower | None":
    if not config.follow or loaded is None:
        return None
    from psgpu.server.follower import Follower
    from psgpu.server.shard.shard_replica import ShardReplica

    follower = Follower(locate(config.follow), ShardReplica(state), loaded)
    follower.start()
    return follower


def _start_monitor(config: ServerConfig, shard: Shard, follower: "Follower | None") -> "Monitor | None":
    if not config.metrics_listen:
        return None
    from psgpu.server.port.monitor import Monitor
    from psgpu.server.server_metrics import shard_metrics

    return Monitor(config.metrics_listen, wire.METHODS, partial(shard_metrics, shard, follower))

"""A shard behind a gRPC port."""

import contextlib
from collections.abc import Callable, Iterable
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
from psgpu.server.startup import Startup, check_replica_options
from psgpu.system.machine import cpu_allowance, server_threads
from psgpu.system.storage import locate

if TYPE_CHECKING:  # the optional parts are imported when they are used, as a job waits for its servers to start
    from prometheus_client.core import Metric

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
        awaited = config.follow if waits_for_base and not config.load else None
        with contextlib.ExitStack() as endings:  # a start that fails must not keep the directory's lock
            if awaited:  # the wait may be long, so all that can be refused comes before it
                from psgpu.server.follower import wait_for_first_publication

                given = check_replica_options(config)
                descriptor = descriptor or given
                self._port = GrpcPort(config.listen, gate, endings)
                if trial := _open_monitor(config, own_metrics=lambda: ()):
                    trial.stop()  # whoever waits for that port takes it to mean that the tables are there
                wait_for_first_publication(locate(awaited))
            startup = Startup(config, descriptor, private)
            endings.callback(startup.close)
            if not awaited:
                self._port = GrpcPort(config.listen, gate, endings)  # before the slow steps, so as to fail at once
            self.address = self._port.address

            startup.fill()

            self._shard = Shard(startup.state, config)
            if not private:
                self._port.add_standard_services(wire.SERVICE.full_name)
            self._follower = _start_follower(config, startup.state, startup.stored)
            if self._follower:
                endings.callback(self._follower.stop)
            self.monitor = _open_monitor(config, self._metrics)
            if self.monitor:
                endings.callback(self.monitor.stop)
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

    def _metrics(self) -> "Iterable[Metric]":
        from psgpu.server.server_metrics import shard_metrics

        return shard_metrics(self._shard, self._follower)


def _open_monitor(config: ServerConfig, own_metrics: "Callable[[], Iterable[Metric]]") -> "Monitor | None":
    if not config.metrics_listen:
        return None
    from psgpu.server.port import monitor

    return monitor.Monitor(config.metrics_listen, wire.METHODS, own_metrics)


def _start_follower(config: ServerConfig, state: ShardState, loaded: Checkpoint | None) -> "Follower | None":
    if not config.follow or loaded is None:
        return None
    from psgpu.server.follower import Follower
    from psgpu.server.shard.shard_replica import ShardReplica

    follower = Follower(locate(config.follow), ShardReplica(state), loaded)
    follower.start()
    return follower

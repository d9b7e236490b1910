"""A server's Prometheus metrics."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.server.shard import Shard

if TYPE_CHECKING:
    from psgpu.server.follower import Follower

_BUCKETS = [step * 10.0**power for power in range(-5, 1) for step in (1, 2.5, 5)]


class Monitor(Collector):
    def __init__(self, listen: str, shard: Shard, follower: "Follower | None") -> None:
        self._shard, self._follower, registry = shard, follower, prometheus.CollectorRegistry()
        calls = prometheus.Counter("psgpu_calls", "Calls by gRPC status", ["method", "status"], registry=registry)
        seconds = prometheus.Histogram(
            "psgpu_call_seconds", "Time in a call", ["method"], buckets=_BUCKETS, registry=registry
        )
        self._calls, self._seconds = calls, {name: seconds.labels(name) for name in wire.METHODS}
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        host, _, port = listen.rpartition(":")
        try:
            self._http = prometheus.start_http_server(int(port), host.strip("[]"), registry)[0]
        except (OSError, ValueError) as error:
            raise InputError(f"--metrics-listen {listen}: {error}") from None
        self.address = f"{host}:{self._http.server_port}"

    def observe(self, method: str, status: str, seconds: float) -> None:
        self._calls.labels(method, status).inc()
        self._seconds[method].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        tables = self._shard.state.tables.items()
        for kind, name, text, values in (
            (GaugeMetricFamily, "keys", "Stored keys", {n: len(table) for n, table in tables}),
            (
                GaugeMetricFamily,
                "keys_with_embedx",
                "Those with embedx",
                {n: table.keys_with_embedx for n, table in tables},
            ),
            (GaugeMetricFamily, "table_bytes", "Memory of rows and index", {n: table.nbytes() for n, table in tables}),
            (CounterMetricFamily, "pulled_keys", "Keys asked for", self._shard.pulled),
            (CounterMetricFamily, "found_keys", "Those that were stored", self._shard.found),
        ):
            family = kind(f"psgpu_{name}", text, labels=["table"])
            for number, value in values.items():
                family.add_metric([str(number)], value)
            yield family
        if follower := self._follower:
            yield GaugeMetricFamily("psgpu_publication", "Number of the one served", follower.sequence)
            yield GaugeMetricFamily(
                "psgpu_delta_lag", "Publications not yet applied", follower.newest - follower.sequence
            )
            yield GaugeMetricFamily("psgpu_delta_lag_seconds", "How long any has waited", follower.lag_seconds)
            yield GaugeMetricFamily("psgpu_follow_failing", "1 at a gap or a damaged one", bool(follower.fault))

    def stop(self) -> None:
        self._http.shutdown()

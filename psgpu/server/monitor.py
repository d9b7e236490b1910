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

_BUCKET_SECONDS = [step * 10.0**power for power in range(-5, 1) for step in (1, 2.5, 5)]  # from 10 µs to 5 s


class Monitor(Collector):
    """Serves the metrics over HTTP from the moment it is made. Sizes are read anew for each scrape."""

    def __init__(self, listen: str, shard: Shard, follower: "Follower | None") -> None:
        self._shard = shard
        self._follower = follower
        registry = prometheus.CollectorRegistry()
        self._calls = prometheus.Counter("psgpu_calls", "Calls by gRPC status", ["method", "status"], registry=registry)
        seconds = prometheus.Histogram(
            "psgpu_call_seconds", "Time in a call", ["method"], buckets=_BUCKET_SECONDS, registry=registry
        )
        self._seconds = {method: seconds.labels(method) for method in wire.METHODS}
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        host, _, port = listen.rpartition(":")
        try:
            self._http, _ = prometheus.start_http_server(int(port), addr=host.strip("[]"), registry=registry)
        except (OSError, ValueError) as error:
            raise InputError(f"--metrics-listen {listen}: {error}") from None
        self.address = f"{host}:{self._http.server_port}"

    def observe(self, method: str, status: str, seconds: float) -> None:
        """Count a call that has ended."""
        self._calls.labels(method, status).inc()
        self._seconds[method].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        keys = GaugeMetricFamily("psgpu_keys", "Stored keys", labels=["table"])
        with_embedx = GaugeMetricFamily("psgpu_keys_with_embedx", "Those with embedx", labels=["table"])
        memory = GaugeMetricFamily("psgpu_table_bytes", "Memory of rows and index", labels=["table"])
        pulled = CounterMetricFamily("psgpu_pulled_keys", "Keys asked for", labels=["table"])
        found = CounterMetricFamily("psgpu_found_keys", "Those that were stored", labels=["table"])
        for table_id, table in self._shard.state.tables.items():
            labels = [str(table_id)]
            keys.add_metric(labels, len(table))
            with_embedx.add_metric(labels, table.keys_with_embedx)
            memory.add_metric(labels, table.nbytes())
            pulled.add_metric(labels, self._shard.pulled[table_id])
            found.add_metric(labels, self._shard.found[table_id])
        yield from (keys, with_embedx, memory, pulled, found)

        follower = self._follower
        if follower:
            waiting = follower.newest - follower.served
            yield GaugeMetricFamily("psgpu_publication", "Number of the one served", follower.served)
            yield GaugeMetricFamily("psgpu_delta_lag", "Publications not yet applied", waiting)
            yield GaugeMetricFamily("psgpu_delta_lag_seconds", "How long any has waited", follower.lag_seconds)
            yield GaugeMetricFamily("psgpu_follow_failing", "1 at a gap or a damaged one", 1 if follower.error else 0)

    def stop(self) -> None:
        self._http.shutdown()

"""A server's Prometheus metrics."""

from collections.abc import Callable, Iterable
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from psgpu.errors import InputError

_SILENT_SECONDS = 5
_BUCKET_SECONDS = [step * 10.0**power for power in range(-5, 1) for step in (1, 2.5, 5)]  # from 10 µs to 5 s


class Monitor(Collector):
    """Serves the metrics over HTTP from the moment it is made."""

    def __init__(self, listen: str, methods: Iterable[str], own_metrics: Callable[[], Iterable[Metric]]) -> None:
        """It counts the calls of these `methods`, and asks for the server's `own_metrics` at each scrape."""
        self._own_metrics = own_metrics
        registry = prometheus.CollectorRegistry()
        self._calls = prometheus.Counter("psgpu_calls", "Calls by gRPC status", ["method", "status"], registry=registry)
        seconds = prometheus.Histogram(
            "psgpu_call_seconds", "Time in a call", ["method"], buckets=_BUCKET_SECONDS, registry=registry
        )
        self._seconds = {method: seconds.labels(method) for method in methods}
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        host, _, port = listen.rpartition(":")
        try:
            self._http, _ = prometheus.start_http_server(int(port), addr=host.strip("[]"), registry=registry)
        except (OSError, ValueError) as error:
            raise InputError(f"--metrics-listen {listen}: {error}") from None
        _drop_silent_peers(self._http)
        self.address = f"{host}:{self._http.server_port}"

    def observe(self, method: str, status: str, seconds: float) -> None:
        """Count a call that has ended."""
        self._calls.labels(method, status).inc()
        self._seconds[method].observe(seconds)

    def collect(self) -> Iterable[Metric]:
        return self._own_metrics()

    def stop(self) -> None:
        self._http.shutdown()
        self._http.server_close()


def _drop_silent_peers(http: Any) -> None:
    """Each connection has a thread, which would otherwise wait for ever. Losing one is not worth a traceback."""

    class Handler(http.RequestHandlerClass):
        timeout = _SILENT_SECONDS

    http.RequestHandlerClass = Handler
    http.handle_error = lambda request, address: None

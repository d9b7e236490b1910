"""A model behind its ports."""

import contextlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.publications import check_followable
from psgpu.client.pull_push import Client
from psgpu.config.score_options import ScoreConfig
from psgpu.errors import InputError, warn
from psgpu.scoring.model_rows import ModelRows, OwnRows, RowsOnServers
from psgpu.scoring.served_model import ServedModel
from psgpu.scoring.service import grpc_inference
from psgpu.scoring.service.inference import Inference
from psgpu.scoring.service.warm_up import warm_up
from psgpu.server.follower import Follower
from psgpu.server.port.gate import Gate
from psgpu.server.port.grpc_port import GrpcPort
from psgpu.server.port.lane import Lane
from psgpu.server.port.monitor import Monitor
from psgpu.server.server_metrics import follower_metrics
from psgpu.system.gpus import probe_gpus
from psgpu.system.machine import cpu_allowance
from psgpu.system.storage import locate

if TYPE_CHECKING:  # it needs the extra
    from psgpu.server.port.http_port import HttpPort

_MOST_DEFAULT_THREADS = 8  # more would only wait for Python's lock


class ScoreServer:
    """Serves from the moment it is made. The addresses have the ports that were picked, where 0 was asked for."""

    def __init__(self, config: ScoreConfig) -> None:
        gate = Gate(config)
        gate.check_addresses({"--listen": config.listen, "--http-listen": config.http_listen}, config.metrics_listen)
        device = _device(config)
        torch.set_num_threads(1)  # requests run side by side instead
        with contextlib.ExitStack() as endings:
            # The ports come before the slow steps, so that a wrong address fails at once.
            self._grpc = GrpcPort(config.listen, gate, endings)
            self._http = _take_http_port(config, gate, self._grpc, endings)
            self.address = self._grpc.address
            self.http_address = self._http.address if self._http else None
            self._health = self._grpc.add_standard_services(
                grpc_inference.SERVICE, grpc_inference.standard_descriptors(), is_ready=False
            )

            self._served = ServedModel(
                _rows(config),
                config.model,
                device=device,
                most_rows=config.max_rows,
                warm_up=warm_up,
                on_first_version=self._report_ready,
            )
            self._inference = Inference(config.name, self._served)
            self._follower = self._load(config, endings)

            self.monitor = None
            if config.metrics_listen:
                self.monitor = Monitor(config.metrics_listen, grpc_inference.METHODS, self._metrics)
                endings.callback(self.monitor.stop)
            self._start_ports(config, gate)
            self._endings = endings.pop_all()

    def stop(self) -> None:
        """Refuse new requests, and give those in progress time to finish."""
        self._inference.is_stopping = True
        if self._http:
            self._http.begin_drain()
        self._grpc.drain()
        self._endings.close()

    def _load(self, config: ScoreConfig, endings: contextlib.ExitStack) -> Follower | None:
        if config.load:
            self._served.load(open_checkpoint(config.load))
            return None
        assert config.follow
        root = locate(config.follow)
        check_followable(root, "--follow")
        follower = Follower(root, self._served, loaded=None)
        endings.callback(follower.stop)
        follower.start()
        if self._served.version is None and not follower.error:
            warn(f"{root} has no base yet. The server is not ready until one is published there")
        return follower

    def _report_ready(self) -> None:
        self._health.report(is_serving=self._inference.is_ready)

    def _start_ports(self, config: ScoreConfig, gate: Gate) -> None:
        threads = config.threads or min(cpu_allowance(), _MOST_DEFAULT_THREADS)
        scoring = Lane("score", threads, config.max_queue)
        methods = grpc_inference.GrpcInference(self._inference, gate, scoring)
        self._grpc.add_methods(grpc_inference.SERVICE, methods.health_methods(), self._grpc.open_waits, self.monitor)
        self._grpc.add_methods(grpc_inference.SERVICE, methods.other_methods(), self._grpc.waits, self.monitor)
        self._grpc.start()
        if self._http:
            from psgpu.scoring.service.http_inference import HttpInference

            self._http.start(HttpInference(self._inference, scoring).routes(), self.monitor)

    def _metrics(self) -> Iterator[Metric]:
        asked = CounterMetricFamily("psgpu_slot_keys", "Keys that were looked up", labels=["slot"])
        found = CounterMetricFamily("psgpu_slot_found_keys", "Those that were stored", labels=["slot"])
        share = GaugeMetricFamily("psgpu_slot_found_share", "Their share", labels=["slot"])
        for slot, asked_keys, found_keys in self._inference.slot_counts.by_slot():
            asked.add_metric([slot], asked_keys)
            found.add_metric([slot], found_keys)
            if asked_keys:
                share.add_metric([slot], found_keys / asked_keys)
        yield from (asked, found, share)
        yield GaugeMetricFamily("psgpu_ready", "1 while a model is served", int(self._inference.is_ready))
        if self._follower:
            yield from follower_metrics(self._follower)


def _device(config: ScoreConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device cuda: {probe_gpus().obstacle or 'torch sees no GPU'}")
    return torch.device(config.device)


def _rows(config: ScoreConfig) -> ModelRows:
    if not config.servers:
        return OwnRows()
    connect = partial(
        Client,
        config.servers,
        timeout=config.servers_timeout,
        token_file=config.servers_token_file,
        tls_ca=config.servers_tls_ca,
        tls_cert=config.servers_tls_cert,
        tls_key=config.servers_tls_key,
    )
    return RowsOnServers(connect)


def _take_http_port(
    config: ScoreConfig, gate: Gate, grpc_port: GrpcPort, endings: contextlib.ExitStack
) -> "HttpPort | None":
    if not config.http_listen:
        return None
    if not importlib.util.find_spec("aiohttp"):
        raise InputError("--http-listen needs an extra: pip install 'psgpu[http]'")
    from psgpu.server.port.http_port import HttpPort

    port = HttpPort(config.http_listen, gate, grpc_port.waits, grpc_port.open_waits)
    endings.callback(port.close)
    return port

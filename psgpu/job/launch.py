"""Running a training job."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psgpu.config.descriptor import Descriptor, read_descriptor
from psgpu.config.job import JobConfig
from psgpu.config.server import ServerConfig
from psgpu.data.files import DataFile, find_files
from psgpu.job.output import Output
from psgpu.job.placement import gpu_of, place
from psgpu.job.processes import Child, Children
from psgpu.machine import cpu_allowance, gpu_count

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class JobResult:
    root_scope: "dict[str, NDArray[Any]]"  # the model's variables and the training statistics, by name
    metrics: dict[str, Any]  # what summary.json holds


def train(config: JobConfig) -> JobResult:
    """Run a job to its end. Raises InputError or JobError, and leaves no process behind."""
    descriptor = read_descriptor(config.fleet_desc)
    config = place(config, cpu_allowance(), 0 if config.device == "cpu" else gpu_count())
    with contextlib.closing(Output(config)) as output:
        files = _find_inputs(config, output)
        with Children(config.timeout) as children:
            workers = _start_workers(children, config)
            servers = _start_servers(children, config, descriptor)
            from psgpu.job.run import run  # numba and gRPC load while the children import torch

            return JobResult(*run(config, descriptor, files, output, children, workers, servers))


def _find_inputs(config: JobConfig, output: Output) -> dict[str, list[DataFile]]:
    model = (config.model or "").rpartition(":")[0]
    settings = [path for path in (config.fleet_desc, config.data_feed, model.endswith(".py") and model) if path]
    skip = output.entries | {os.path.realpath(path) for path in settings}
    files = {
        phase: find_files(paths, skip) for phase, paths in (("train", config.train), ("eval", config.eval)) if paths
    }
    output.check([*settings, *(file.path for phase in files.values() for file in phase)])
    return files


def _start_workers(children: Children, config: JobConfig) -> list[Child]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "OMP_NUM_THREADS": str(config.threads_per_worker),
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if config.kernels == "triton" and config.device == "cpu":
        environment["TRITON_INTERPRET"] = "1"
    workers = [
        children.start(f"worker {rank}", "psgpu.worker.main", environment) for rank in range(config.workers or 1)
    ]
    for rank, worker in enumerate(workers):
        worker.send((rank, gpu_of(config, rank)))
    return workers


def _start_servers(children: Children, config: JobConfig, descriptor: Descriptor) -> list[Child]:
    servers = []
    for shard in range(config.shards or 0):
        listen, position = f"unix:{children.directory}/shard-{shard}", f"{shard}/{config.shards}"
        servers.append(children.start(f"server {shard}", "psgpu.job.own_server", {"OPENBLAS_NUM_THREADS": "1"}))
        servers[-1].send(
            (
                ServerConfig(fleet_desc=config.fleet_desc, listen=listen, shard=position, seed=config.seed),
                descriptor,
            )
        )
    return servers

"""Starting a job."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psgpu.checkpoint.manifest import complete_numbers
from psgpu.config.job import JobConfig, PredictConfig
from psgpu.data.paths import DataFile, find_files
from psgpu.errors import InputError
from psgpu.job.cluster import Cluster
from psgpu.job.output import Output
from psgpu.job.placement import gpus_of, place
from psgpu.job.report.history import check_tensorboard
from psgpu.job.resolve.request import Origin, find_origin
from psgpu.job.worker_processes import Crew, OwnProcess
from psgpu.process.children import Children
from psgpu.system.machine import cpu_allowance, gpu_count, memory_bytes
from psgpu.system.storage import locate

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class JobResult:
    root_scope: "dict[str, NDArray[Any]]"  # the model's variables and the training statistics, by name
    metrics: dict[str, Any]  # what summary.json holds


def train(config: JobConfig) -> JobResult:
    """Run a job to its end. Raises InputError or JobError, and leaves no process behind.

    The result is empty after a dry run, and under torchrun on all ranks but the first.
    """
    return _launch(config, predicting=False)


def predict(config: PredictConfig) -> JobResult:
    return _launch(config.as_job(), predicting=True)


def _launch(config: JobConfig, predicting: bool) -> JobResult:
    cluster = Cluster.find()
    origin = find_origin(cluster.adapt(config), predicting)
    check_tensorboard(config)
    cpus, gpus = max(1, cpu_allowance() // cluster.local_size), 0 if config.device == "cpu" else gpu_count()
    if 0 < gpus < cluster.local_size:
        raise InputError(f"torchrun has started {cluster.local_size} launchers on this machine, and it has {gpus} GPUs")
    gpus //= cluster.local_size
    config = place(origin.config, cpus, gpus, memory_bytes())
    devices = gpus_of(config, cluster.local_rank * gpus)
    with contextlib.closing(Output(config)) as output:
        files = _find_inputs(config, origin, output, predicting)
        if config.dry_run:
            from psgpu.job.report.description import dry_run
            from psgpu.job.resolve.resolution import make_task

            task = make_task(config, origin, files, max(1, config.workers or 0) * cluster.size, config.readers or 1)
            print(*dry_run(task, devices, cpus), sep="\n")
            return JobResult({}, {})
        with Children(config.timeout) as children:
            crew = (Crew if config.workers else OwnProcess)(children, config, cluster)
            count = 0 if cluster.local_rank else config.shards or 0
            servers = [
                children.start(f"server {i}", "psgpu.job.own_server", {"OPENBLAS_NUM_THREADS": "1"})
                for i in range(count)
            ]
            from psgpu.job.run import Run  # numba and gRPC load while the children import torch

            return JobResult(*Run(config, origin, cluster, output, children, crew).run(files, servers, devices, cpus))


def _find_inputs(config: JobConfig, origin: Origin, output: Output, predicting: bool) -> dict[str, list[DataFile]]:
    model = (config.model or "").rpartition(":")[0]
    settings = [
        path
        for path in (config.fleet_desc, config.data_feed, config.trainer_desc, model.endswith(".py") and model)
        if path
    ]
    skip = output.entries | {locate(path).real() for path in settings}
    phases = {"eval": config.train} if predicting else {"train": config.train, "eval": config.eval}
    files = {phase: find_files(paths, skip) for phase, paths in phases.items() if paths}
    others = [str(origin.checkpoint.directory)] if origin.checkpoint and "progress" not in origin.parts else []
    output.check(
        [
            *settings,
            *others,
            *filter(None, [config.publish]),
            *(file.path for phase in files.values() for file in phase),
        ]
    )
    if predicting and complete_numbers(output.path / "checkpoint"):
        raise InputError(f"{output.path} holds a trained model. Choose another --output for the predictions.")
    output.check_free()
    return files

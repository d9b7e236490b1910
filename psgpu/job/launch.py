"""Starting a job. The process that does so is its *launcher*, and leaves torch to the workers, if it starts any."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from psgpu.config.job import JobConfig
from psgpu.config.predict_options import PredictConfig
from psgpu.config.python_values import PickledClass
from psgpu.data.paths import DataFile, find_files
from psgpu.errors import InputError, JobError, warn
from psgpu.job.cluster import Cluster
from psgpu.job.directories import check_writable, probe
from psgpu.job.importance.importance_output import OutputWithImportance
from psgpu.job.output import Output
from psgpu.job.own_server import start_server
from psgpu.job.report.board import check_tensorboard
from psgpu.job.resolve.placement import Hardware, place
from psgpu.job.resolve.request import Request, prediction_request, training_request
from psgpu.job.result import JobResult
from psgpu.job.stored_job import StoredJob
from psgpu.job.worker_processes import WorkerInProcess, WorkerProcesses, Workers
from psgpu.process.children import Children
from psgpu.process.failures import JOB_MEMORY_ADVICE, exhaustion
from psgpu.system.gpus import check_triton_can_build, probe_gpus
from psgpu.system.machine import cpu_allowance, memory_allowance
from psgpu.system.shell import ending_commands
from psgpu.system.storage import Local, locate, store_timeout
from psgpu.system.temporary import TemporaryDirectory
from psgpu.worker.job_state import Phase

if TYPE_CHECKING:
    from psgpu.job.resolve.data_source import DataSource


def train(config: JobConfig) -> JobResult:
    """Run a job to its end. Raises InputError or JobError, and leaves no process behind.

    The result is empty after a dry run, and under torchrun on all ranks but the first.
    """
    cluster = Cluster.from_environment()
    if cluster.size > 1 and (config.has_frames or config.output is None):
        raise InputError("under torchrun, all ranks share their files. So give paths and no data frame, and output=.")
    with _naming_exhaustion(), store_timeout(config.timeout), contextlib.ExitStack() as until_the_end:
        model_class = None
        if callable(config.model):
            from psgpu.models.loader import name_of  # a caller who has a model has imported torch

            model_class = config.model
            config = config.with_values({"model": name_of(model_class)})
        if config.has_frames:
            from psgpu.job.frame_files import frames_as_files  # pyarrow is slow to import

            config = until_the_end.enter_context(frames_as_files(config))
        return _train(cluster.allowing_restarts(config), model_class, cluster)


def _train(config: JobConfig, model_class: type | None, cluster: Cluster) -> JobResult:
    """The options are paths and names by now."""
    temporary = None
    if config.output is None:
        temporary = TemporaryDirectory()  # only its owner can enter it, which a copy of the output must not inherit
        config = config.with_values({"output": os.path.join(temporary.path, "output")})
    with _removing_after_failure(temporary):
        request = training_request(config)
        if model_class:
            stays_here = config.workers == 0 or config.dry_run
            request = replace(request, model_class=model_class if stays_here else PickledClass.of(model_class))
        result = _launch(request, cluster)
    if not result.metrics:
        return result
    output = str(locate(request.options.output).absolute())
    return JobResult(result.root_scope, result.metrics, StoredJob(output, result.metrics, model_class, temporary))


@contextlib.contextmanager
def _removing_after_failure(temporary: TemporaryDirectory | None) -> Iterator[None]:
    """A notebook keeps the last traceback, and with it this directory."""
    try:
        yield
    except BaseException as error:
        if temporary is None:
            raise
        temporary.close()
        if isinstance(error, JobError) and temporary.path in str(error):
            advice = "That directory was temporary, and is gone. Give output= to keep one."
            raise type(error)(f"{str(error).rstrip('.')}. {advice}") from None
        raise


def predict(config: PredictConfig) -> JobResult:
    with _naming_exhaustion(), store_timeout(config.timeout):
        return _launch(prediction_request(config), Cluster.from_environment())


def _launch(request: Request, cluster: Cluster) -> JobResult:
    options = request.options
    if cluster.size > 1 and options.workers == 0:
        raise InputError("--workers 0 trains in one process, and torchrun has started several")
    if options.tensorboard:
        check_tensorboard(options.tensorboard)
    destinations = _destinations(request, cluster)
    for flag, directory in destinations:
        check_writable(flag, directory)
    placement = place(options, _own_hardware(cluster, options.device))
    if not placement.in_process:
        model = None if request.model_class else options.model
        _check_workers_can_import({"--model": model, "--comm-hook": options.comm_hook})
    if placement.device == "cuda":
        check_triton_can_build()
    elif options.precision == "tf32" and request.trains:  # a prediction only inherits it, and does well with fp32
        raise InputError("--precision tf32 needs a GPU, and this job runs on the CPU. Use --precision fp32.")
    output = OutputWithImportance(request) if request.importance else Output(request)
    with ending_commands(), contextlib.closing(output):
        files, inspected = _find_data(request, output)
        output.check_before_start(files)
        if request.dry_run:
            from psgpu.job.dry_run import dry_run  # it loads numba, which a real start puts off

            dry_run(request, placement, cluster, files, inspected, output)
            return JobResult({}, {})

        for flag, directory in destinations:
            probe(flag, directory)
        with Children(options.timeout) as children:
            workers: Workers
            if placement.in_process:
                workers = WorkerInProcess(children.directory)
            else:
                workers = WorkerProcesses(children, placement, cluster, options.timeout)

            from psgpu.job.run import Run  # only now, so that numba and gRPC load while the workers import torch

            # The servers are still ready before the workers. Started earlier, they would take a CPU from those.
            shards = placement.shards if cluster.local_rank == 0 else 0  # one launcher of each machine starts them
            servers = [start_server(children, f"server {shard}") for shard in range(shards)]

            run = Run(request, placement, cluster, output=output, children=children, workers=workers, servers=servers)
            return run.run(files, inspected)


@contextlib.contextmanager
def _naming_exhaustion() -> Iterator[None]:
    """Report a lack of memory, files, threads or disk in this process as that of a child is."""
    try:
        yield
    except (InputError, JobError):
        raise
    except Exception as error:
        if failure := exhaustion(error, JOB_MEMORY_ADVICE):
            raise failure from error
        raise


def _destinations(request: Request, cluster: Cluster) -> list[tuple[str, str]]:
    """Return the directories that this machine's processes will write to, each after its flag."""
    options = request.options
    destinations = [("--output", options.output)]
    if request.start.resumes:  # a new job makes this anew
        destinations.append(("--output", str(locate(options.output) / "checkpoint")))
    if options.publish:
        destinations.append(("--publish", options.publish))
    if options.table_dir:
        destinations.append(("--table-dir", options.table_dir))
    # Only the leader writes there. TensorBoard has a way of its own to a remote one.
    if options.tensorboard and cluster.rank == 0 and isinstance(locate(options.tensorboard), Local):
        destinations.append(("--tensorboard", options.tensorboard))
    return destinations


def _check_workers_can_import(names: dict[str, str | None]) -> None:
    for flag, name in names.items():
        if name and name.startswith("__main__:"):
            in_file = name.replace("__main__", "FILE.py", 1)
            other_way = "model= with the class itself" if flag == "--model" else "workers=0"
            raise InputError(
                f"{flag} {name}: a worker's process has another __main__. "
                f"Put it in a file and give {flag} {in_file}, or in Python {other_way}."
            )


def _own_hardware(cluster: Cluster, device: str) -> Hardware:
    """The launchers of a machine divide its CPUs and GPUs."""
    gpus = 0 if device == "cpu" else _usable_gpus(device)
    if 0 < gpus < cluster.local_size:
        raise InputError(f"torchrun has started {cluster.local_size} launchers on this machine, and it has {gpus} GPUs")
    own_gpus = gpus // cluster.local_size
    return Hardware(
        cpus=max(1, cpu_allowance() // cluster.local_size),
        gpus=own_gpus,
        first_gpu=cluster.local_rank * own_gpus,
        memory_bytes=memory_allowance() // cluster.local_size,
    )


def _usable_gpus(device: str) -> int:
    """Raise or warn if there is a GPU that torch cannot use, as `--device auto` would else take the CPU unnoticed."""
    gpus = probe_gpus()
    if gpus.obstacle:
        raise InputError(f"{gpus.obstacle} --device cpu does without the GPU.")
    if gpus.unused and device == "auto":
        warn("the job runs on the CPU, as this build of torch has no CUDA. Install one with it, or pass --device cpu.")
    return gpus.count


def _find_data(request: Request, output: Output) -> tuple[dict[Phase, list[DataFile]], "DataSource | None"]:
    """A job with --watch has to inspect files to choose them, so it returns what it has seen too."""
    if not request.options.watch:
        return {phase: find_files(paths, request.not_data) for phase, paths in request.paths.items()}, None
    from psgpu.job.first_files import wait_for_first_files  # it loads numba

    output.check_before_start({})  # rather than after a long wait
    source = wait_for_first_files(request)
    return source.files, source

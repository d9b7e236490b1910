"""How many processes and threads a launcher starts, and on which devices."""

import importlib.util
import math
import os
from dataclasses import dataclass
from typing import Literal

from psgpu.config.job import JobOptions
from psgpu.errors import InputError
from psgpu.system.gpus import torch_cuda_version

_PROCESS_BYTES = 300 << 20  # the least that a process with torch takes
_MOST_READERS = 16


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One launcher's share of its machine."""

    cpus: int
    gpus: int = 0
    first_gpu: int = 0
    memory_bytes: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Placement:
    device: Literal["cpu", "cuda"]
    kernels: Literal["numba", "triton"]
    workers: int  # at least 1
    in_process: bool  # the one worker runs in the launcher's own process
    stages: int  # processes of each worker
    micro_batches: int
    process_devices: tuple[str, ...]  # of each worker process, as torch names them
    gpu_share: float  # the part of a GPU that one process may use
    cpus: int  # for all processes
    compute_threads: int  # of each process; 0 leaves the choice to the worker, which knows the model's size
    readers: int  # threads of each worker
    shards: int  # servers to start on the machine; 0 if the job uses running ones

    @property
    def cpus_per_process(self) -> int:
        return max(1, self.cpus // len(self.process_devices))

    def process_name(self, process: int) -> str:
        worker, stage = divmod(process, self.stages)
        return f"worker {worker}" if self.stages == 1 else f"worker {worker} stage {stage}"


def place(options: JobOptions, hardware: Hardware) -> Placement:
    """Raises if the options ask for what the hardware lacks."""
    if options.device == "cuda" and not hardware.gpus:
        reason = "no GPU is visible" if torch_cuda_version() else "this build of torch has no CUDA"
        raise InputError(f"--device cuda: {reason}. Use --device cpu.")
    cuda = options.device != "cpu" and hardware.gpus > 0
    _check_device(options, cuda)

    stages = _stages(options)
    gpu_share = min(1.0, options.gpus_per_worker or 1.0)
    processes_per_gpu = int(1 / gpu_share + 1e-6)  # so that 0.3333334 gives 3
    asked = options.workers
    if asked is None:
        asked = max(1, hardware.gpus * processes_per_gpu // stages) if cuda else 1
    workers = max(1, asked)
    processes = workers * stages

    layout = f"--workers {asked}" if stages == 1 else f"--workers {asked} with {stages} stages each"
    if cuda:
        _check_gpus(layout, math.ceil(processes / processes_per_gpu), hardware, may_share=stages == 1)
        devices = tuple(f"cuda:{hardware.first_gpu + process // processes_per_gpu}" for process in range(processes))
    else:
        devices = ("cpu",) * processes
    _check_host(layout, processes, options.threads_per_worker or 1, hardware)

    compute_threads = options.threads_per_worker or 0
    if not compute_threads and (cuda or hardware.cpus // processes <= 1):
        compute_threads = 1
    shards = 0
    if not options.servers:
        shards = options.shards or workers
    return Placement(
        device="cuda" if cuda else "cpu",
        kernels=options.kernels or ("triton" if cuda else "numba"),
        workers=workers,
        in_process=asked == 0,
        stages=stages,
        micro_batches=options.accumulate_steps or (1 if stages == 1 else 2 * stages),
        process_devices=devices,
        gpu_share=gpu_share,
        cpus=hardware.cpus,
        compute_threads=compute_threads,
        readers=options.readers or min(max(1, hardware.cpus // workers), _MOST_READERS),
        shards=shards,
    )


def _stages(options: JobOptions) -> int:
    gpus = options.gpus_per_worker
    stages = options.pipeline_stages or max(1, int(gpus or 1))
    if gpus is not None and (gpus > 1 or stages > 1) and gpus != stages:
        raise InputError(f"--gpus-per-worker {gpus:g} with {stages} pipeline stages: each stage needs exactly one GPU")
    if stages == 1:
        if options.pipeline_schedule:
            raise InputError("--pipeline-schedule has no effect without --pipeline-stages")
    elif obstacle := _obstacle_to_pipelining(options, stages):
        raise InputError(f"{stages} pipeline stages do not go with {obstacle}")
    return stages


def _obstacle_to_pipelining(options: JobOptions, stages: int) -> str | None:
    if options.compile == "complete-update":
        return "--compile complete-update, whose graph holds the whole step"
    if options.cuda_graph:
        return "--cuda-graph, whose graph holds the whole step"
    if options.compiles_cuda_graphs:
        return "CUDA graphs, whose outputs do not outlive the next micro-batch"
    if options.workers == 0:
        return "--workers 0, which is one process"
    if options.accumulate_steps and options.accumulate_steps < stages and options.pipeline_schedule != "fthenb":
        return f"--accumulate-steps {options.accumulate_steps}: 1F1B needs at least {stages} micro-batches"
    return None


def _check_device(options: JobOptions, cuda: bool) -> None:
    if cuda and options.kernels == "numba":
        raise InputError("--kernels numba runs only on the CPU. Use --kernels triton, or --device cpu.")
    if (cuda or options.kernels == "triton") and not importlib.util.find_spec("triton"):
        raise InputError("the Triton kernels need the triton package: pip install triton")
    if cuda:
        return
    if options.gpus_per_worker is not None:
        raise InputError("--gpus-per-worker needs a GPU, and this job runs on the CPU")
    if options.cuda_graph:
        raise InputError("--cuda-graph needs a GPU, and this job runs on the CPU")
    if options.compile_backend == "cudagraphs" or options.compile_mode == "reduce-overhead":
        raise InputError("CUDA graphs (cudagraphs, reduce-overhead) need a GPU, and this job runs on the CPU")
    if options.kernels == "triton" and options.workers == 0 and os.getenv("TRITON_INTERPRET") != "1":
        raise InputError("--kernels triton on the CPU with --workers 0 needs TRITON_INTERPRET=1 in the environment")


def _check_gpus(layout: str, needed: int, hardware: Hardware, may_share: bool) -> None:
    if needed > hardware.gpus:
        hint = " With --gpus-per-worker below 1, workers share a GPU." if may_share else ""
        raise InputError(f"{layout} needs {needed} GPUs, and {hardware.gpus} are visible.{hint}")


def _check_host(layout: str, processes: int, threads: int, hardware: Hardware) -> None:
    if threads > 1 and threads * processes > hardware.cpus:
        raise InputError(
            f"{layout} and --threads-per-worker {threads} need {threads * processes} CPUs, "
            f"and {hardware.cpus} are allowed"
        )
    if processes * _PROCESS_BYTES > hardware.memory_bytes:
        raise InputError(
            f"{layout} needs at least {processes * _PROCESS_BYTES / 2**30:.1f} GiB of memory, and "
            f"there are {hardware.memory_bytes / 2**30:.1f}"
        )

"""How many processes and threads a job gets on this machine."""

import importlib.util
import os
from dataclasses import replace

from psgpu.config.job import JobConfig
from psgpu.errors import InputError, warn
from psgpu.system.machine import torch_has_cuda

_PROCESS_BYTES = 300 << 20  # the least that a process with torch takes


def place(config: JobConfig, cpus: int, gpus: int, memory: float = float("inf")) -> JobConfig:
    """The config with its layout filled in, but for threads that depend on the model."""
    if config.device == "cuda" and not gpus:
        reason = "no GPU is visible" if torch_has_cuda() else "this build of torch has no CUDA"
        raise InputError(f"--device cuda: {reason}. Use --device cpu.")
    cuda = config.device != "cpu" and gpus > 0
    _check_device(config, cuda)
    stages, sharing = _stages(config), _sharing(config)
    workers = max(1, gpus * sharing // stages if cuda else 1) if config.workers is None else config.workers
    processes = max(1, workers) * stages
    layout = f"--workers {workers}" + f" with {stages} stages each" * (stages > 1)
    if cuda and processes > gpus * sharing:
        hint = " With --gpus-per-worker below 1, workers share a GPU." * (stages == 1)
        raise InputError(f"{layout} needs {-(-processes // sharing)} GPUs, and {gpus} are visible.{hint}")
    if (threads := config.threads_per_worker or 1) > 1 and threads * processes > cpus:
        raise InputError(
            f"{layout} and --threads-per-worker {threads} need {threads * processes} CPUs, and {cpus} are allowed"
        )
    if processes * _PROCESS_BYTES > memory:
        raise InputError(
            f"{layout} needs at least {processes * _PROCESS_BYTES / 2**30:.1f} GiB of memory, and "
            f"there are {memory / 2**30:.1f}"
        )
    share = max(1, cpus // processes)
    return replace(
        config,
        device="cuda" if cuda else "cpu",
        kernels=config.kernels or ("triton" if cuda else "numba"),
        workers=workers,
        pipeline_stages=stages,
        accumulate_steps=config.accumulate_steps or (2 * stages if stages > 1 else 1),
        threads_per_worker=config.threads_per_worker or (1 if cuda or share == 1 else None),
        readers=config.readers or min(max(1, cpus // max(1, workers)), 16),
        shards=None if config.servers else config.shards or max(1, workers),
    )


def _sharing(config: JobConfig) -> int:
    return max(1, int(1 / (config.gpus_per_worker or 1) + 1e-6))


def _stages(config: JobConfig) -> int:
    gpus = config.gpus_per_worker
    stages = config.pipeline_stages or max(1, int(gpus or 1))
    if gpus is not None and (gpus > 1 or stages > 1) and gpus != stages:
        raise InputError(f"--gpus-per-worker {gpus:g} with {stages} pipeline stages: each stage needs exactly one GPU")
    if stages == 1 and config.pipeline_schedule:
        raise InputError("--pipeline-schedule has no effect without --pipeline-stages")
    refused = {
        "--compile complete-update, whose graph holds the whole step": config.compile == "complete-update",
        "CUDA graphs, whose outputs do not outlive the next micro-batch": config.compile_backend == "cudagraphs"
        or config.compile_mode in ("reduce-overhead", "max-autotune"),
        "--workers 0, which is one process": config.workers == 0,
        f"--accumulate-steps {config.accumulate_steps}: 1F1B needs at least {stages} micro-batches": (
            (config.accumulate_steps or stages) < stages and config.pipeline_schedule != "fthenb"
        ),
    }
    for reason, holds in refused.items():
        if holds and stages > 1:
            raise InputError(f"{stages} pipeline stages do not go with {reason}")
    return stages


def _check_device(config: JobConfig, cuda: bool) -> None:
    if cuda and config.kernels == "numba":
        raise InputError("--kernels numba runs only on the CPU. Use --kernels triton, or --device cpu.")
    if (cuda or config.kernels == "triton") and not importlib.util.find_spec("triton"):
        raise InputError("the Triton kernels need the triton package: pip install triton")
    if cuda:
        return
    if config.gpus_per_worker is not None:
        raise InputError("--gpus-per-worker needs a GPU, and this job runs on the CPU")
    if config.compile_backend == "cudagraphs" or config.compile_mode == "reduce-overhead":
        raise InputError("CUDA graphs (cudagraphs, reduce-overhead) need a GPU, and this job runs on the CPU")
    if config.kernels == "triton" and config.workers == 0 and os.getenv("TRITON_INTERPRET") != "1":
        raise InputError("--kernels triton on the CPU with --workers 0 needs TRITON_INTERPRET=1 in the environment")


def gpus_of(config: JobConfig, first: int = 0) -> list[int | None]:
    """The GPU of each of a launcher's worker processes."""
    processes = range(max(1, config.workers or 0) * (config.pipeline_stages or 1))
    return [first + process // _sharing(config) if config.device == "cuda" else None for process in processes]


def check_batch(config: JobConfig, batch_size: int, workers: int) -> None:
    if (config.accumulate_steps or 1) > batch_size:
        raise InputError(
            f"--accumulate-steps {config.accumulate_steps} is more than the {batch_size} samples of a batch"
        )
    if workers == 1 and config.comm_hook != "allreduce":
        warn(f"--comm-hook {config.comm_hook} has no effect with one worker")

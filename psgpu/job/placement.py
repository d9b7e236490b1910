"""How many processes and threads a job gets on this machine."""

import importlib.util
from dataclasses import replace

from psgpu.config.job import JobConfig
from psgpu.errors import InputError
from psgpu.machine import torch_has_cuda


def place(config: JobConfig, cpus: int, gpus: int) -> JobConfig:
    """The config with its layout filled in."""
    if config.device == "cuda" and not gpus:
        reason = "no GPU is visible" if torch_has_cuda() else "this build of torch has no CUDA"
        raise InputError(f"--device cuda: {reason}. Use --device cpu.")
    cuda = config.device != "cpu" and gpus > 0
    if not cuda:
        _refuse_gpu_options(config)
    elif config.kernels == "numba":
        raise InputError("--kernels numba runs only on the CPU. Use --kernels triton, or --device cpu.")
    if (cuda or config.kernels == "triton") and not importlib.util.find_spec("triton"):
        raise InputError("the Triton kernels need the triton package: pip install triton")
    sharing = int(1 / (config.gpus_per_worker or 1) + 1e-6)
    workers = config.workers or (gpus * sharing if cuda else 1)
    if cuda and workers > gpus * sharing:
        raise InputError(
            f"--workers {workers} needs {-(-workers // sharing)} GPUs, and {gpus} are visible. "
            "With --gpus-per-worker below 1, workers share a GPU."
        )
    share = max(1, cpus // workers)
    return replace(
        config,
        device="cuda" if cuda else "cpu",
        kernels=config.kernels or ("triton" if cuda else "numba"),
        workers=workers,
        threads_per_worker=config.threads_per_worker or (1 if cuda else share),
        readers=config.readers or min(share, 16),
        shards=None if config.servers else config.shards or workers,
    )


def _refuse_gpu_options(config: JobConfig) -> None:
    if config.gpus_per_worker is not None:
        raise InputError("--gpus-per-worker needs a GPU, and this job runs on the CPU")
    if config.compile_backend == "cudagraphs" or config.compile_mode == "reduce-overhead":
        raise InputError("CUDA graphs (cudagraphs, reduce-overhead) need a GPU, and this job runs on the CPU")


def gpu_of(config: JobConfig, process: int) -> int | None:
    """The GPU of one of this machine's worker processes."""
    return process // int(1 / (config.gpus_per_worker or 1) + 1e-6) if config.device == "cuda" else None

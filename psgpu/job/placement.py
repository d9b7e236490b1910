"""How many processes and threads a job gets on this machine."""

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
    workers = config.workers or (gpus if cuda else 1)
    if cuda and workers > gpus:
        raise InputError(f"--workers {workers} needs {workers} GPUs, and {gpus} are visible")
    share = max(1, cpus // workers)
    return replace(
        config,
        device="cuda" if cuda else "cpu",
        workers=workers,
        threads_per_worker=config.threads_per_worker or (1 if cuda else share),
        readers=config.readers or min(share, 16),
        shards=None if config.servers else config.shards or workers,
    )

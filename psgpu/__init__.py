"""A GPU parameter server for sparse click-through training."""

import importlib
from typing import TYPE_CHECKING, Any

from psgpu.errors import InputError, JobError, LeaseError, ServiceError

if TYPE_CHECKING:
    from psgpu.config.job import JobConfig
    from psgpu.job.launch import JobResult, train
    from psgpu.service.client import Client

__all__ = [
    "Client",
    "InputError",
    "JobConfig",
    "JobError",
    "JobResult",
    "LeaseError",
    "ServiceError",
    "train",
]

# Imported on first use, so that a command loads only what it needs.
_HOMES = {
    "Client": "psgpu.service.client",
    "JobConfig": "psgpu.config.job",
    "JobResult": "psgpu.job.launch",
    "train": "psgpu.job.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'psgpu' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

"""A GPU parameter server for sparse click-through training."""

import importlib

TYPE_CHECKING = False  # not typing's: every import here runs before a command can handle Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from psgpu import nn as nn
    from psgpu.client.maintenance import Tables
    from psgpu.client.pull_push import Client
    from psgpu.config.job import JobConfig
    from psgpu.data.formats.cells.cell_arrays import hash_keys
    from psgpu.dump.dump_reader import read_dump
    from psgpu.errors import InputError, JobError, LeaseError, ServiceError
    from psgpu.job.launch import train
    from psgpu.job.own_server import serve
    from psgpu.job.result import JobResult
    from psgpu.scoring.predictor import load

__version__ = "0.1.0"

__all__ = [
    "Client",
    "InputError",
    "JobConfig",
    "JobError",
    "JobResult",
    "LeaseError",
    "ServiceError",
    "Tables",
    "hash_keys",
    "load",
    "read_dump",
    "serve",
    "train",
]

# Imported on first use, so that a command loads only what it needs.
_MODULE_OF = {
    "Client": "psgpu.client.pull_push",
    "InputError": "psgpu.errors",
    "JobConfig": "psgpu.config.job",
    "JobError": "psgpu.errors",
    "JobResult": "psgpu.job.result",
    "LeaseError": "psgpu.errors",
    "ServiceError": "psgpu.errors",
    "Tables": "psgpu.client.maintenance",
    "hash_keys": "psgpu.data.formats.cells.cell_arrays",
    "load": "psgpu.scoring.predictor",
    "read_dump": "psgpu.dump.dump_reader",
    "serve": "psgpu.job.own_server",
    "train": "psgpu.job.launch",
}


def __getattr__(name: str) -> "Any":
    if name in ("errors", "models", "nn"):
        return importlib.import_module(f"psgpu.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'psgpu' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

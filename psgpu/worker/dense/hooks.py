"""Communication hooks: how a bucket of dense gradients is summed over the workers.

A hook is a generator. It starts a collective and yields its work handle. What follows a yield runs once
that collective has ended, on the device's callback stream. At its end the bucket holds the sum.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from psgpu.distributed.collectives import reaching_peers
from psgpu.errors import InputError, nearest
from psgpu.models.loader import user_module

Hook = Callable[[Tensor, Any], Iterator[Any]]


def allreduce(bucket: Tensor, group: Any) -> Iterator[Any]:
    yield _start_sum(bucket, group)


def narrowed(dtype: torch.dtype, bucket: Tensor, group: Any) -> Iterator[Any]:
    """Sum in a type of 16 bits, which halves the bytes that are sent."""
    narrow = bucket.to(dtype)
    yield _start_sum(narrow, group)
    bucket.copy_(narrow)


def _start_sum(tensor: Tensor, group: Any) -> Any:
    with reaching_peers():
        return dist.all_reduce(tensor, group=group, async_op=True)


BUILT_IN: dict[str, Hook] = {
    "allreduce": allreduce,
    "fp16": partial(narrowed, torch.float16),
    "bf16": partial(narrowed, torch.bfloat16),
}


def load_hook(name: str) -> Hook:
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, function = name.rpartition(":")
    if not source:
        raise InputError(
            f'--comm-hook: no hook "{name}".{nearest(name, BUILT_IN)} Give {", ".join(BUILT_IN)} or module:function.'
        )
    hook = getattr(user_module("--comm-hook", source), function, None)
    if not inspect.isgeneratorfunction(hook):
        raise InputError(f'--comm-hook: {source} has no generator function "{function}(bucket, group)"')
    return hook

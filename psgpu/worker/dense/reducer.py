"""Summing the dense gradients over the workers, in buckets, while backward is still running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.worker.dense import hooks

BUCKET_BYTES = 4 << 20


@dataclass
class _Bucket:
    members: list[int]
    buffer: Tensor
    views: list[Tensor]
    hook: hooks.Hook


class Reducer:
    """The buckets follow from the model alone, so every run adds in the same order, also after a resume.

    The last one carries the bad-step flag, and a flag for each parameter that got a gradient.
    """

    def __init__(self, parameters: Sequence[Tensor], hook: hooks.Hook, group: Group, device: Device) -> None:
        self._parameters, self._group, self._device = parameters, group, device
        self._buckets: list[_Bucket] = []
        self._flying: list[tuple[Iterator[Any], Any]] = []
        self._awaited: set[int] = set()
        if group.size == 1:
            return
        layout = _fill_buckets(parameters)
        exact = hook in hooks.BUILT_IN.values()  # a user's hook might not keep the flags
        layout += [] if exact else [[]]
        for members in layout:
            sizes, last = [parameters[i].numel() for i in members], members is layout[-1]
            buffer = torch.zeros(sum(sizes) + last * (1 + len(parameters)), device=device.torch)
            *pieces, self._flags = buffer.split([*sizes, len(buffer) - sum(sizes)])
            views = [piece.view_as(parameters[i]) for i, piece in zip(members, pieces, strict=True)]
            self._buckets.append(_Bucket(members, buffer, views, hook if members else hooks.allreduce))
        for i, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, i))

    def overlap(self) -> None:
        """The next backward is the step's last: start each bucket as soon as it is whole."""
        self._awaited = set(range(len(self._parameters)))

    def finish(self, bad: Tensor) -> list[Tensor | None]:
        """Takes each parameter's `grad`. Returns the sums, with None where no worker had one, and sums `bad`."""
        grads = [self._grad(i) for i in range(len(self._parameters))]
        if self._buckets:
            grads = self._reduce([i for i, grad in enumerate(grads) if grad is None], bad)
        for parameter in self._parameters:
            parameter.grad = None
        return grads

    def _reduce(self, unused: list[int], bad: Tensor) -> list[Tensor | None]:
        self._flags.fill_(1)[0].copy_(bad)
        for i in unused:
            self._flags[1 + i].zero_()
        for bucket in self._buckets[len(self._flying) :]:
            self._start(bucket)
        with self._device.on("callbacks"), torch.no_grad():
            for steps, work in self._flying:
                while work is not None:
                    work.wait()  # under NCCL it is this stream that waits, not the host
                    work = next(steps, None)
        self._device.wait_for("callbacks")
        self._flying, self._awaited = [], set()
        bad.copy_(self._flags[0])
        sums = {i: view for bucket in self._buckets for i, view in zip(bucket.members, bucket.views, strict=True)}
        used = self._flags[1:].tolist() if unused else [1.0] * len(sums)  # a host sync, which only such a step pays
        return [sums[i] if flag else None for i, flag in enumerate(used)]

    def _arrived(self, number: int, _: Tensor) -> None:
        if number in self._awaited:
            self._awaited.remove(number)
            for bucket in self._buckets[len(self._flying) : -1]:
                if self._awaited.intersection(bucket.members):
                    break
                self._start(bucket)

    @torch.no_grad()
    def _start(self, bucket: _Bucket) -> None:
        grads = [self._grad(i) for i in bucket.members]
        if grads:
            filled = [torch.zeros_like(v) if g is None else g for v, g in zip(bucket.views, grads, strict=True)]
            torch._foreach_copy_(bucket.views, filled)
        steps = bucket.hook(bucket.buffer, self._group.process_group)
        self._flying.append((steps, next(steps, None)))

    def _grad(self, number: int) -> Tensor | None:
        grad = self._parameters[number].grad
        return grad.to_dense() if grad is not None and grad.is_sparse else grad


def _fill_buckets(parameters: Sequence[Tensor]) -> list[list[int]]:
    """From the last parameter to the first, which is roughly the order of backward."""
    buckets: list[list[int]] = [[]]
    size = 0
    for i in reversed(range(len(parameters))):
        if size >= BUCKET_BYTES:
            buckets.append([])
            size = 0
        buckets[-1].append(i)
        size += parameters[i].nbytes
    return buckets

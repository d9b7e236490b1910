"""Summing the dense gradients over the workers, in buckets, while backward is still running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from psgpu.distributed.collectives import Group, reaching_peers
from psgpu.distributed.device import Device
from psgpu.distributed.graphs import between_graphs, is_capturing
from psgpu.system.private_apis import for_each_tensor
from psgpu.worker.dense import hooks

BUCKET_BYTES = 4 << 20


@dataclass
class _Bucket:
    members: list[int]  # the parameters' numbers
    buffer: Tensor  # their gradients, one after another; in the last bucket, the flags follow
    views: list[Tensor]  # each member's part of it
    hook: hooks.Hook


@dataclass
class _Started:
    """A bucket whose hook has been run up to its first collective."""

    rest_of_hook: Iterator[Any]
    work: Any  # None if the hook has ended


class Reducer:
    """The buckets follow from the model alone, so every run adds in the same order, also after a resume.

    Flags travel with the last bucket, to save a collective. The first is the `bad` scalar of the step. The others are
    1 for each parameter that got a gradient, and 0 for the rest.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        hook: hooks.Hook,
        group: Group,
        device: Device,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self._parameters = parameters
        self._group = group
        self._device = device
        self._copy_each = for_each_tensor("copy_")
        self._buckets: list[_Bucket] = []
        self._started: list[_Started] = []  # the first buckets, in order
        self._awaited: set[int] = set()  # the parameters that the last backward has not reached yet
        self._workers_with_gradient: list[float] = []  # for each parameter, when the flags were last read
        if group.size == 1:
            return

        memberships = _fill_buckets(parameters, bucket_bytes)
        if hook not in hooks.BUILT_IN.values():  # a user's hook might change the flags, so they travel alone
            memberships.append([])
        flag_count = 1 + len(parameters)
        self._buckets = [self._new_bucket(members, hook, extra=0) for members in memberships[:-1]]
        self._buckets.append(self._new_bucket(memberships[-1], hook, extra=flag_count))
        self._flags = self._buckets[-1].buffer[-flag_count:]
        for number, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._gradient_arrived, number))

    def overlap_next_backward(self) -> None:
        """The next backward is the step's last, so start each bucket as soon as it has all of its gradients.

        A CUDA graph cannot end in the middle of backward, so there all start afterwards.
        """
        if not is_capturing():
            self._awaited = set(range(len(self._parameters)))

    def finish(self, bad: Tensor) -> list[Tensor | None]:
        """Return each parameter's summed gradient, or None if no worker has one, and clear its `grad`.

        `bad` is summed in place. The sums are valid until the next backward.
        """
        grads = [self._grad(number) for number in range(len(self._parameters))]
        if self._buckets:
            unused = [number for number, grad in enumerate(grads) if grad is None]
            grads = self._sum_all(unused, bad)
        for parameter in self._parameters:
            parameter.grad = None
        return grads

    def _new_bucket(self, members: list[int], hook: hooks.Hook, extra: int) -> _Bucket:
        sizes = [self._parameters[number].numel() for number in members]
        buffer = torch.zeros(sum(sizes) + extra, device=self._device.torch)
        *pieces, _ = buffer.split([*sizes, extra])
        views = [piece.view_as(self._parameters[number]) for number, piece in zip(members, pieces, strict=True)]
        return _Bucket(members, buffer, views, hook if members else hooks.allreduce)

    def _sum_all(self, unused: list[int], bad: Tensor) -> list[Tensor | None]:
        self._flags.fill_(1)
        self._flags[0].copy_(bad)
        for number in unused:
            self._flags[1 + number].zero_()
        for bucket in self._buckets[len(self._started) :]:
            self._fill(bucket)
        between_graphs(self._complete_hooks)
        bad.copy_(self._flags[0])

        sums: list[Tensor | None] = [None] * len(self._parameters)
        for bucket in self._buckets:
            for number, view in zip(bucket.members, bucket.views, strict=True):
                sums[number] = view
        # Reading the flags is a host sync, which only such a step pays. A graph repeats the eager step before it.
        if unused and not is_capturing():
            self._workers_with_gradient = self._flags[1:].tolist()
        for number in unused:
            if not self._workers_with_gradient[number]:
                sums[number] = None
        return sums

    def _complete_hooks(self) -> None:
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        with self._device.on("callbacks"), torch.no_grad():
            for started in self._started:
                work = started.work
                while work is not None:
                    with reaching_peers():
                        work.wait()  # under NCCL it is this stream that waits, not the host
                    work = next(started.rest_of_hook, None)
        self._device.wait_for("callbacks")
        self._started = []
        self._awaited = set()

    def _gradient_arrived(self, number: int, _: Tensor) -> None:
        """Start the buckets that are complete now. They start in order on every worker, and the last in `finish`."""
        if number not in self._awaited:
            return
        self._awaited.remove(number)
        for bucket in self._buckets[len(self._started) : -1]:
            if self._awaited.intersection(bucket.members):
                break
            self._fill(bucket)
            self._start(bucket)

    @torch.no_grad()
    def _fill(self, bucket: _Bucket) -> None:
        grads = []
        for number, view in zip(bucket.members, bucket.views, strict=True):
            grad = self._grad(number)
            grads.append(torch.zeros_like(view) if grad is None else grad)
        if grads:
            self._copy_each(bucket.views, grads)

    @torch.no_grad()
    def _start(self, bucket: _Bucket) -> None:
        hook = bucket.hook(bucket.buffer, self._group.process_group)
        self._started.append(_Started(hook, work=next(hook, None)))

    def _grad(self, number: int) -> Tensor | None:
        grad = self._parameters[number].grad
        return grad.to_dense() if grad is not None and grad.is_sparse else grad


def _fill_buckets(parameters: Sequence[Tensor], bucket_bytes: int) -> list[list[int]]:
    """Group the parameters' numbers, from the last to the first, which is roughly the order of backward."""
    buckets: list[list[int]] = [[]]
    size = 0
    for number in reversed(range(len(parameters))):
        if size >= bucket_bytes:
            buckets.append([])
            size = 0
        buckets[-1].append(number)
        size += parameters[number].nbytes
    return buckets

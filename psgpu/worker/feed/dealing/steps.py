"""The steps of a window: for each batch, one worker's values and plans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, length_columns
from psgpu.distributed.collectives import Group
from psgpu.embedding.bags import SampleNumbers
from psgpu.embedding.plan import BatchSamples, Plan, Planner
from psgpu.models.batch import Batch
from psgpu.native.jit import at, kernel, prefetch
from psgpu.native.threads import Threads
from psgpu.schema import Schema
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.dealing.deal import Dealt

Floats = NDArray[np.float32]
_PREFETCH_DISTANCE = 16  # samples


class Step(NamedTuple):
    """One worker's slice of a batch, padded to a fixed size."""

    global_samples: Tensor  # a float32 scalar: in the whole batch, without padding
    batch: Batch  # without embeddings
    share: Tensor  # each sample's weight in the whole batch's mean loss
    show: Tensor
    real: Tensor  # false for padding
    plans: tuple[Plan, ...]  # one for each table


def make_steps(
    dealt: Dealt,
    global_samples: Sequence[int],
    planners: Sequence[Planner],
    *,
    schema: Schema,
    group: Group,
    threads: Threads,
    timers: StageTimers,
) -> list[Step]:
    """Return a step for each batch, of which `global_samples` has the sizes. Every worker of the group must call it."""
    other_columns = length_columns(schema).stop - DENSE

    def begin_step(batch: int) -> tuple[Step, BatchSamples]:
        order = dealt.order[batch]
        click, show, weight = (np.empty(len(order), np.float32) for _ in range(3))
        others = np.empty((len(order), other_columns), np.float32)
        _take_values(dealt.samples.values, order, click, show, weight, others)
        shows = torch.from_numpy(show)
        real = torch.from_numpy(order >= 0)
        step = Step(
            global_samples=torch.from_numpy(np.array(global_samples[batch], np.float32)),
            batch=Batch.of_values(
                schema,
                click=torch.from_numpy(click),
                show=shows,
                weight=torch.from_numpy(weight),
                others=torch.from_numpy(others),
                real=real,
            ),
            share=torch.from_numpy(weight / np.float32(global_samples[batch])),
            show=shows,
            real=real,
            plans=(),
        )
        return step, BatchSamples(order, shows=show, clicks=click)

    with timers.time("deal"):
        steps, batches = zip(*threads.map(begin_step, range(len(global_samples))), strict=True)
    with timers.time("build"):
        by_table = [
            planner.plan(bags, batches, group, threads) for planner, bags in zip(planners, dealt.bags, strict=True)
        ]
    return [step._replace(plans=tuple(plans)) for step, *plans in zip(steps, *by_table, strict=True)]


@kernel
def _take_values(
    values: Floats, order: SampleNumbers, click: Floats, show: Floats, weight: Floats, others: Floats
) -> None:
    """Copy the samples' values in this order, and write zeros for padding.

    The order is random, so each sample would miss the cache. Both ends of a later sample's values are prefetched, since
    they may lie in two cache lines. For padding that address is before the array, which a prefetch allows.
    """
    width = others.shape[1]
    stride = values.shape[1]
    for i in range(len(order)):
        if i + _PREFETCH_DISTANCE < len(order):
            later = at(values, order[i + _PREFETCH_DISTANCE] * stride)
            prefetch(later)
            prefetch(at(later, DENSE + width - 1))
        sample = at(values, order[i] * stride)
        real = order[i] >= 0
        at(click, i)[0] = sample[LABEL] if real else 0
        at(show, i)[0] = sample[SHOW] if real else 0
        at(weight, i)[0] = sample[WEIGHT] if real else 0
        out = at(others, i * width)
        for column in range(width):
            out[column] = sample[DENSE + column] if real else 0

"""psgpu's steps alone, made of the worker's own parts."""

import time
from typing import Any

import numpy as np
import torch

from psgpu.config.job import JobConfig
from psgpu.config.paddle.descriptor import read_descriptor
from psgpu.data.samples import Samples, value_columns
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import CopyingDevice, Device
from psgpu.embedding.backend import Cache
from psgpu.embedding.lookup import Lookup
from psgpu.embedding.plan import Planner
from psgpu.models import Dnn, Schema
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.schema import TableSchema
from psgpu.system.machine import cpu_allowance
from psgpu.system.timers import StageTimers
from psgpu.table.layout import empty_rows
from psgpu.table.store.memory_table import Table
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from psgpu.worker.feed.deal import make_steps
from psgpu.worker.loop import kernels_class, run_step
from tools.bench.probe import Figures, run_probe
from tools.bench.workloads import DENSE, WORKLOADS, descriptor


def steps(
    workload: str = "w",
    dim: int = 8,
    batch: int = 4096,
    hidden: list[int] | None = None,
    samples: int = 10**9,
    device: str = "cpu",
    strict: bool = False,
    **options: Any,
) -> Figures:
    """Without `hidden`, the embedding step alone. `strict` makes any host sync in a step an error.

    `rate` includes making the plans and, on a GPU, uploading them. `device_rate` has them there already.
    """
    drawn, stages, threads = WORKLOADS[workload].numbered(), StageTimers(), min(16, cpu_allowance())
    size = min(samples, len(drawn.label)) // batch * batch
    slots, table = drawn.sizes.shape[1], read_descriptor(str(descriptor(dim))).tables[0]
    gpu = device == "cuda"
    place = CopyingDevice(torch.device("cuda:0")) if gpu else Device(torch.device("cpu"))
    kernels = kernels_class("triton" if gpu else "numba")(table, 0, place.torch)
    keys = Ragged(drawn.keys.astype(np.uint64), offsets_of(drawn.sizes.sum(1)))
    parsed = Samples(value_columns(drawn.label, drawn.dense), np.arange(len(keys)), drawn.sizes, keys)
    distinct = np.arange(drawn.keys.max() + 1, dtype=np.uint64)
    rows = empty_rows(len(distinct), kernels.layout.words)
    rows[:] = Table(table, 0).read(distinct)
    cache = Cache(*(torch.from_numpy(array).to(place.torch) for array in (distinct.view(np.int64), rows)))
    lookup, grads = Lookup(kernels, slots, Group()), torch.randn(batch, slots, table.width, device=place.torch) * 1e-6
    schema = Schema("label", None, ("dense",), (DENSE,), (), (TableSchema(0, ("",) * slots, table.width, 0),))
    model, config = (
        Dnn(schema, hidden or []).to(place.torch),
        JobConfig(fleet_desc="-", train="-", output="-", **options),
    )
    dense = DenseStep(model, dict(model.named_parameters()), config, Capture(model, config, [], 0), Group(), place)

    def run(on_device: Any) -> None:
        if strict:
            torch.cuda.set_sync_debug_mode("error")
        for step in on_device:
            if hidden:
                run_step(step, True, [lookup], [cache], dense, stages)
            else:
                lookup.forward(cache, step.plans[0], batch)
                lookup.backward(cache, step.plans[0], grads, batch, dense.bad)
        if strict:
            torch.cuda.set_sync_debug_mode("default")
        torch.get_device_module(device).synchronize()

    for count, checked in ((3 * batch, False), (size, strict)):
        planner, order, strict = (
            Planner(kernels, range(slots), range(slots), threads, stages),
            np.arange(count),
            checked,
        )
        planner.add(parsed[:size])
        began = time.perf_counter()
        plans = planner.finish(parsed[:size], order.reshape(-1, batch), Group())[1]
        made = make_steps(parsed, order.reshape(-1, batch), count, batch, DENSE, [(plan,) for plan in plans])
        staged = [place.stage(step) for step in made]
        planned = time.perf_counter()
        run(place.upload(staged))
    figures = {"rate": size / (time.perf_counter() - began), "plan_seconds": planned - began}
    if gpu:
        resident = list(place.upload(staged))
        torch.cuda.synchronize()
        began = time.perf_counter()
        run(resident)
        figures["device_rate"] = size / (time.perf_counter() - began)
        # The least traffic: each bag written and read once, each distinct row read twice and written once.
        moved = 2 * grads.nbytes + 3 * 4 * kernels.layout.words * np.mean([len(plan.targets) for plan in plans])
        figures["bytes_per_second"] = figures["device_rate"] / batch * moved
    assert dense.bad.item() == 0 and cache.rows[:, 0].sum() > size
    return figures


if __name__ == "__main__":
    run_probe(steps)

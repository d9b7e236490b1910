"""psgpu's steps alone, made of the worker's own parts."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.paddle.descriptor import read_descriptor
from psgpu.config.table_config import TableConfig
from psgpu.data.columns import Columns, choose_columns
from psgpu.data.samples import Samples, value_columns
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import CopyingDevice, Device
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.row_source import LocalRows
from psgpu.job.resolve.resolution import step_plan
from psgpu.models import Dnn
from psgpu.models.model_schema import ModelSchema
from psgpu.native.key_index import KeyIndex
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target
from psgpu.system.machine import cpu_allowance
from psgpu.system.timers import StageTimers
from psgpu.table.store.memory_table import Table
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from psgpu.worker.feed.steps import Step, make_steps
from psgpu.worker.trainer import Trainer
from tools.bench.probe import Figures, run_probe
from tools.bench.workloads import DENSE, WORKLOADS, descriptor

_WARM_UP_BATCHES = 3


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
    """Without `hidden`, time the embedding step alone. `strict` makes any host sync in a step an error.

    `rate` includes making the plans and, on a GPU, uploading them. `device_rate` has them there already.
    """
    drawn = WORKLOADS[workload].numbered()
    size = min(samples, len(drawn.label)) // batch * batch
    keys = Ragged(drawn.keys.astype(np.uint64), offsets_of(drawn.sizes.sum(1)))
    parsed = Samples(value_columns(drawn.label, drawn.dense), np.arange(len(keys)), drawn.sizes, keys)[:size]
    slots = drawn.sizes.shape[1]
    table = read_descriptor(str(descriptor(dim))).tables[0]
    columns = _columns(table, slots)

    on_gpu = device == "cuda"
    place = CopyingDevice(torch.device("cuda:0")) if on_gpu else Device(torch.device("cpu"))
    timers = StageTimers()
    embeddings = Embeddings(
        columns,
        [table],
        LocalRows({table.id: Table(table, 0)}),
        use_cvm=False,
        backend="triton" if on_gpu else "numba",
        device=place.torch,
        group=Group(),
    )
    every_key = KeyIndex()
    every_key.insert(np.arange(drawn.keys.max() + 1, dtype=np.uint64))
    (pulled,) = place.upload(map(place.stage, embeddings.pull([every_key])))
    caches = [pulled.to_cache(carried_from=None)]
    grads = torch.randn(batch, slots, table.width, device=place.torch) * 1e-6
    dense = _dense_step(columns.schema, hidden or [], JobOptions(output="-", **options), place)
    trainer = Trainer(embeddings, None, dense, timers)

    def run(on_device: Iterable[Step], forbid_syncs: bool) -> None:
        if forbid_syncs:
            torch.cuda.set_sync_debug_mode("error")
        for step in on_device:
            if hidden:
                trainer.step(step, caches)
            else:
                embeddings.pool(caches, step.plans, batch)
                embeddings.update(caches, step.plans, [grads], batch, dense.bad)
        if forbid_syncs:
            torch.cuda.set_sync_debug_mode("default")
        torch.get_device_module(device).synchronize()

    for count, forbid_syncs in ((_WARM_UP_BATCHES * batch, False), (size, strict)):  # only the second run counts
        (planner,) = embeddings.planners(min(16, cpu_allowance()), timers)
        planner.add(parsed)
        order = np.arange(count).reshape(-1, batch)
        began = time.perf_counter()
        _, plans = planner.finish(parsed, order, Group())
        by_batch = [(plan,) for plan in plans]
        made = make_steps(parsed, order, by_batch, pass_samples=count, batch_size=batch, dense_dim=DENSE)
        staged = [place.stage(step) for step in made]
        planned = time.perf_counter()
        run(place.upload(staged), forbid_syncs)
    figures = {"rate": size / (time.perf_counter() - began), "plan_seconds": planned - began}

    if on_gpu:
        resident = list(place.upload(staged))
        torch.cuda.synchronize()
        began = time.perf_counter()
        run(resident, strict)
        figures["device_rate"] = size / (time.perf_counter() - began)
        # The least traffic: each bag written and read once, each distinct row read twice and written once.
        row_bytes = 4 * embeddings.layouts[0].words
        moved = 2 * grads.nbytes + 3 * row_bytes * np.mean([len(plan.targets) for plan in plans])
        figures["bytes_per_second"] = figures["device_rate"] / batch * moved
    assert dense.bad.item() == 0
    assert caches[0].rows[:, 0].sum() > size, "the rows' shows were not counted"
    return figures


def _columns(table: TableConfig, slots: int) -> Columns:
    names = tuple(str(slot) for slot in range(slots))
    schema = Schema(
        features=tuple(Feature(name=name, table=table.id, key_mode="raw") for name in names),
        dense_features=(DenseFeature(name="dense", width=DENSE),),
        targets=(Target(name="label"),),
        tables=(TableSchema(table.id, names, table.width, embed_w=0),),
    )
    return choose_columns(schema, [Slot(name, holds_keys=True) for name in names], ins_id=None)


def _dense_step(schema: Schema, hidden: list[int], options: JobOptions, place: Device) -> DenseStep:
    model = Dnn(ModelSchema.of(schema), hidden).to(place.torch)
    return DenseStep(
        model,
        dict(model.named_parameters()),
        step_plan(options, micro_batches=options.accumulate_steps or 1),
        bf16=options.precision == "bf16",
        capture=Capture(model),
        group=Group(),
        device=place,
    )


if __name__ == "__main__":
    run_probe(steps)

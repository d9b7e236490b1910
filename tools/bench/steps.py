"""psgpu's steps alone, made of the worker's own parts."""

import time
from collections.abc import Iterable, Iterator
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
from psgpu.embedding.ownership import assign_owners
from psgpu.embedding.row_source import LocalRows
from psgpu.job.resolve.resolution import step_plan
from psgpu.models import Dnn
from psgpu.models.model_schema import ModelSchema
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import OpenMpTeam, Pool
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target
from psgpu.system.machine import cpu_allowance
from psgpu.system.timers import StageTimers
from psgpu.table.store.memory_table import Table
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from psgpu.worker.feed.dealing.deal import Batching, LoneDealer
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.feed.dealing.windows import WindowMaker, window_batches
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Piece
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
    bags = Ragged(drawn.keys.astype(np.uint64), offsets_of(drawn.sizes.sum(1)))
    parsed = Samples(value_columns(drawn.label, drawn.dense), np.arange(len(bags)), drawn.sizes, bags)[:size]
    slots = drawn.sizes.shape[1]
    table = read_descriptor(str(descriptor(dim))).tables[0]
    columns = _columns(table, slots)

    on_gpu = device == "cuda"
    place = CopyingDevice(torch.device("cuda:0")) if on_gpu else Device(torch.device("cpu"))
    timers = StageTimers()
    alone = Group()
    threads = Pool(min(16, cpu_allowance()), "plan") if on_gpu else OpenMpTeam(torch.get_num_threads())
    embeddings = Embeddings(
        columns,
        [table],
        LocalRows({table.id: Table(table, 0)}),
        use_cvm=False,
        backend="triton" if on_gpu else "numba",
        device=place.torch,
        group=alone,
        threads=threads,
    )
    share = Collector(parsed[:0], embeddings.numberings(), [], threads, timers).collect([Piece(0, parsed)])
    keys = share.tables[0].keys
    (caches,) = place.upload([place.stage(embeddings.pull([keys]))])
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

    def staged_steps(count: int) -> Iterator[Any]:
        """Plan the first samples in their order, a window at a time, as a worker does."""
        values_per_sample = len(parsed.keys.data) / size + parsed.values.shape[1]
        batching = Batching(count, batch, batch, window_batches(values_per_sample * batch, threads.count))
        maker = WindowMaker(
            batching=batching,
            dealer=LoneDealer(share, np.arange(count), batching),
            planners=embeddings.planners([assign_owners(keys, alone)], [np.arange(len(keys), dtype=np.int32)]),
            dense_dim=DENSE,
            device=place,
            timers=timers,
        )
        for window in range(batching.windows):
            yield from maker.make(window, alone, threads).steps

    run(place.upload(staged_steps(_WARM_UP_BATCHES * batch)), forbid_syncs=False)
    timers.seconds |= {"deal": 0, "build": 0}
    began = time.perf_counter()
    run(place.upload(staged_steps(size)), strict)
    figures = {
        "rate": size / (time.perf_counter() - began),
        "plan_seconds": timers.seconds["deal"] + timers.seconds["build"],
    }

    if on_gpu:
        resident = list(place.upload(staged_steps(size)))
        torch.cuda.synchronize()
        began = time.perf_counter()
        run(resident, strict)
        figures["device_rate"] = size / (time.perf_counter() - began)
        # The least traffic: each bag written and read once, each distinct row read twice and written once.
        row_bytes = 4 * embeddings.layouts[0].words
        moved = 2 * grads.nbytes + 3 * row_bytes * np.mean([len(step.plans[0].targets) for step in resident])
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

"""A workload as one pass, with its rows on the device and the worker's own parts around it. There is no server."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from psgpu.config.job import JobOptions
from psgpu.config.paddle.descriptor import read_descriptor
from psgpu.config.slot import Slot
from psgpu.config.table_config import TableConfig
from psgpu.data import columns as sample_layout
from psgpu.data.columns import Columns, choose_columns
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.ownership import assign_owners
from psgpu.embedding.row_source import LocalRows
from psgpu.job.resolve.resolution import step_plan
from psgpu.models import Dnn
from psgpu.models.model_schema import ModelSchema
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import Threads
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target
from psgpu.system.timers import StageTimers
from psgpu.table.sparse_table import Table
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.dense_step import DenseStep
from psgpu.worker.feed.dealing.deal import BatchShape, shuffled
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.feed.dealing.windows import Dealing, Window
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Piece
from psgpu.worker.feed.rows.admission import Admission
from psgpu.worker.stepping.trainer import Trainer
from tools.bench.workloads import DENSE, WORKLOADS, descriptor


class StepRig:
    def __init__(
        self,
        *,
        workload: str,
        samples: int,
        dim: int,
        batch: int,
        hidden: list[int] | None,
        device: Device,
        threads: Threads,
        options: dict[str, Any],
    ) -> None:
        """Without `hidden`, a step is the embedding step alone. It takes as many whole batches as `samples` allows."""
        drawn = WORKLOADS[workload].numbered()
        self.samples = min(samples, len(drawn.label)) // batch * batch
        bags = Ragged(drawn.keys.astype(np.uint64), offsets_of(drawn.sizes.sum(1)))
        parsed = Samples(value_columns(drawn.label, drawn.dense), np.arange(len(bags)), drawn.sizes, bags)
        slots = drawn.sizes.shape[1]
        table = read_descriptor(str(descriptor(dim))).tables[0]
        columns = _columns(table, slots)

        self.timers = StageTimers()
        self._embeddings = Embeddings(
            columns,
            [table],
            LocalRows({table.id: Table(table, 0)}),
            use_cvm=False,
            backend="triton" if device.torch.type == "cuda" else "numba",
            device=device,
            group=Group(),
            threads=threads,
        )
        collector = Collector(parsed[:0], self._embeddings.numberings(), [], threads, self.timers)
        self._share = collector.collect([Piece(0, parsed[: self.samples])])
        self._ownership = assign_owners(self._share.tables[0].keys, Group(), device)
        (self._arrival,) = Admission(self._embeddings, device, 0, threads).admit([self._ownership.owned])
        self.cache = self._arrival.pulled
        self.grads = torch.randn(batch, slots, table.width, device=device.torch) * 1e-6
        self._dense = _dense_step(columns.schema, hidden or [], JobOptions(output="-", **options), device)
        self._trainer = Trainer(self._embeddings, None, self._dense, self.timers) if hidden else None
        # What the host's dealing and the device's both take.
        self.dealing_arguments = {
            "shape": BatchShape(batch, batch, columns.schema),
            "embeddings": self._embeddings,
            "groups": Groups(),
            "preparing_threads": threads,
            "timers": self.timers,
        }

    def windows(self, dealing: Dealing) -> Iterator[Window]:
        """Deal the samples in their order."""
        return dealing.prepare(
            self._share, shuffled(self.samples, None), [self._ownership], [self._arrival.rows], with_samples=False
        )

    def take(self, step: Step) -> None:
        if self._trainer:
            self._trainer.step(step, [self.cache])
        else:
            self._embeddings.pool([self.cache], step.plans, len(step.share))
            self._embeddings.update([self.cache], step.plans, [self.grads], step.global_samples, self._dense.bad)

    def check_trained(self) -> None:
        assert self._dense.bad.item() == 0
        assert self.cache.rows[:, 0].sum() > self.samples, "the rows' shows were not counted"


def _columns(table: TableConfig, slots: int) -> Columns:
    names = tuple(str(slot) for slot in range(slots))
    schema = Schema(
        features=tuple(Feature(name=name, table=table.id, key_mode="raw") for name in names),
        dense_features=(DenseFeature(name="dense", width=DENSE),),
        targets=(Target(name="label"),),
        tables=(TableSchema(table.id, names, table.width, embed_w=0),),
    )
    return choose_columns(schema, [Slot(name, holds_keys=True) for name in names], ins_id=None)


def _dense_step(schema: Schema, hidden: list[int], options: JobOptions, device: Device) -> DenseStep:
    model = Dnn(ModelSchema.of(schema), hidden).to(device.torch)
    return DenseStep(
        model,
        dict(model.named_parameters()),
        step_plan(options, micro_batches=options.accumulate_steps or 1),
        targets=schema.targets,
        bf16=options.precision == "bf16",
        capture=Capture(model),
        group=Group(),
        device=device,
    )


def value_columns(label: NDArray[Any], dense: NDArray[Any]) -> NDArray[np.float32]:
    """Return `Samples.values` for labels [n] and dense features [n, width], with shows and weights of 1."""
    values = np.ones((len(label), sample_layout.DENSE + dense.shape[1]), np.float32)
    values[:, sample_layout.LABEL] = label
    values[:, sample_layout.DENSE :] = dense
    return values

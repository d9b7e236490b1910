"""The one way from samples to predictions. It plans, pools and normalises with the code that training uses."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, length_columns
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.found_keys import Findings, SlotSearch, are_stored
from psgpu.embedding.numbering import Numbering
from psgpu.embedding.ownership import Ownership
from psgpu.embedding.plan import BatchSamples, Plan
from psgpu.models.batch import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.native.threads import ONE_THREAD
from psgpu.schema import Schema, Target
from psgpu.system.timers import StageTimers
from psgpu.table.layout import empty_rows


class Scorer:
    """Predicts with rows from the embeddings' source, in this process or on servers. For one thread at a time."""

    def __init__(
        self,
        schema: Schema,
        embeddings: Embeddings,
        norm: DataNorm | None,
        model: Callable[[Batch], Tensor],
        timers: StageTimers,
    ) -> None:
        """`model` returns float32 logits: [batch] for one target, and [batch, targets] for several."""
        self._schema = schema
        self._embeddings = embeddings
        self._norm = norm
        self._model = model
        self._timers = timers

    @functools.cached_property
    def _numberings(self) -> list[Numbering]:
        return self._embeddings.numberings()

    def score(self, samples: Samples, search: SlotSearch, findings: Findings) -> NDArray[np.float32]:
        """Return the samples' predictions, shaped as logits. They are planned and pulled as one batch, on the CPU.

        What the `search` finds of their keys is added to the `findings`.
        """
        alone = Group()
        tables = []
        for numbering in self._numberings:
            numbering.add([samples], ONE_THREAD)
            tables.append(numbering.finish())
        caches = [self._pull(number, table.keys) for number, table in enumerate(tables)]
        for number, (table, cache) in enumerate(zip(tables, caches, strict=True)):
            is_stored = are_stored(cache.rows.numpy(), self._embeddings.layouts[number])
            search.search(number, table.bags(), is_stored, findings)
        planners = self._embeddings.host_planners(
            ownerships=[Ownership(table.keys, shared_numbers=None, limit=len(table.keys)) for table in tables],
            cache_rows=[torch.arange(len(table.keys), dtype=torch.int32) for table in tables],
        )
        no_counts = np.zeros(len(samples), np.float32)  # only an update would read them
        whole = BatchSamples(order=np.arange(len(samples)), shows=no_counts, clicks=no_counts)
        plans = []
        for planner, table in zip(planners, tables, strict=True):
            plans += planner.plan(table.bags(), [whole], alone, ONE_THREAD)
        values = torch.from_numpy(samples.values)
        batch = Batch.of_values(
            self._schema,
            click=values[:, LABEL],
            show=values[:, SHOW],
            weight=values[:, WEIGHT],
            others=values[:, DENSE : length_columns(self._schema).stop].contiguous(),
            real=torch.ones(len(samples), dtype=torch.bool),
        )
        return predictions_of(self.logits(batch, plans, caches), self._schema.targets).numpy()

    @torch.no_grad()
    def logits(self, batch: Batch, plans: Sequence[Plan], caches: Sequence[Cache]) -> Tensor:
        """Return the logits of a batch without embeddings. A worker has its plans and rows ready."""
        with self._timers.time("gather"):
            batch = batch.with_lookups(self._embeddings.pool(caches, plans, len(batch.label)))
        with self._timers.time("dense"):
            if self._norm:
                batch = self._norm.forward(batch)
            return self._model(batch).clone()  # a model may return a view of the embeddings, whose buffer is reused

    def _pull(self, table: int, keys: Tensor) -> Cache:
        rows = empty_rows(len(keys), self._embeddings.layouts[table].words)
        self._embeddings.read(table, keys.numpy().view(np.uint64), rows)
        return Cache(keys, torch.from_numpy(rows))


def predictions_of(logits: Tensor, targets: Sequence[Target]) -> Tensor:
    """Return a probability for a binary target, and the output itself for any other.

    If there are several targets, they are the last dimension.
    """
    is_binary = [target.loss == "binary" for target in targets]
    if not any(is_binary):
        return logits
    predictions = logits.sigmoid()
    for column, binary in enumerate(is_binary):
        if not binary:
            predictions[..., column] = logits[..., column]
    return predictions

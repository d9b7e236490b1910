"""The one way from samples to predictions. It plans, pools and normalises with the code that training uses."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.columns import DENSE, LABEL, WEIGHT
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.plan import Plan, Planner
from psgpu.models.batch import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.schema import Schema
from psgpu.system.timers import StageTimers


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
        """`model` returns float32 logits [batch]."""
        self._schema = schema
        self._embeddings = embeddings
        self._norm = norm
        self._model = model
        self._timers = timers

    @functools.cached_property
    def _planners(self) -> list[Planner]:
        return self._embeddings.planners(threads=1, timers=self._timers)

    def score(self, samples: Samples) -> NDArray[np.float32]:
        """Return the samples' probabilities. They are planned and pulled as one batch, on the CPU."""
        one_batch = np.arange(len(samples)).reshape(1, -1)
        indexes = []
        plans = []
        for planner in self._planners:
            planner.start()
            planner.add(samples)
            index, (plan,) = planner.finish(samples, one_batch, Group())
            indexes.append(index)
            plans.append(plan)
        pulled = self._embeddings.pull(indexes)
        caches = [rows.to_cache(carried_from=None) for rows in pulled]
        dense = np.ascontiguousarray(samples.values[:, DENSE : DENSE + self._schema.dense_dim])
        batch = Batch.of_arrays(dense=dense, label=samples.values[:, LABEL], weight=samples.values[:, WEIGHT])
        return self.logits(batch, plans, caches).sigmoid().numpy()

    @torch.no_grad()
    def logits(self, batch: Batch, plans: Sequence[Plan], caches: Sequence[Cache]) -> Tensor:
        """Return the logits of a batch without embeddings. A worker has planned and pulled its whole pass ahead."""
        with self._timers.time("gather"):
            batch = batch.with_embeddings(self._embeddings.pool(caches, plans, len(batch.label)))
        with self._timers.time("dense"):
            if self._norm:
                batch = self._norm.forward(batch)
            return self._model(batch).clone()  # a model may return a view of the embeddings, whose buffer is reused

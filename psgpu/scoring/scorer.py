"""A worker's steps that change nothing: from a planned batch to logits, and from logits to predictions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.plan import Plan
from psgpu.models.batch import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.schema import Target
from psgpu.system.timers import StageTimers


class Scorer:
    """Predicts with the rows that a worker holds for its pass. For one thread at a time."""

    def __init__(
        self,
        embeddings: Embeddings,
        norm: DataNorm | None,
        model: Callable[[Batch], Tensor],
        timers: StageTimers,
    ) -> None:
        """`model` returns float32 logits: [batch] for one target, and [batch, targets] for several."""
        self._embeddings = embeddings
        self._norm = norm
        self._model = model
        self._timers = timers

    @torch.no_grad()
    def logits(self, batch: Batch, plans: Sequence[Plan], caches: Sequence[Cache]) -> Tensor:
        """Return the logits of a batch without embeddings. A worker has its plans and rows ready."""
        with self._timers.time("gather"):
            batch = batch.with_lookups(self._embeddings.pool(caches, plans, len(batch.label)))
        with self._timers.time("dense"):
            if self._norm:
                batch = self._norm.forward(batch)
            return self._model(batch).clone()  # a model may return a view of the embeddings, whose buffer is reused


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

"""One training step: pool the rows, step the dense model, update the rows."""

from collections.abc import Sequence

from torch import Tensor

from psgpu.embedding.backend import Cache
from psgpu.embedding.embeddings import Embeddings
from psgpu.models.data_norm import DataNorm
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.dense_step import ChangedTensors, DenseStep
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.record.finite_watch import FiniteWatch


class Trainer:
    """The counterpart of `Scorer`, which takes the steps that change nothing."""

    def __init__(self, embeddings: Embeddings, norm: DataNorm | None, dense: DenseStep, timers: StageTimers) -> None:
        self._embeddings = embeddings
        self._norm = norm
        self._dense = dense
        self._timers = timers
        self.watch = FiniteWatch(dense.bad)

    def changed_tensors(self) -> ChangedTensors:
        """Return what `step` changes, apart from the rows."""
        norm_totals = [self._norm.totals] if self._norm else []
        step_counters = self._embeddings.step_counters.values()
        return self._dense.changed_tensors().with_others([*norm_totals, *step_counters, *self.watch.changed_tensors()])

    def step(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        """Return the logits from before the update."""
        with self._timers.time("gather"):
            batch = step.batch.with_lookups(self._embeddings.pool(caches, step.plans, len(step.share)))
        with self._timers.time("dense"):
            if self._norm:
                batch = self._norm.forward(batch, step.real, step.global_samples)
            logits, grads = self._dense.train(batch, step.share)
            logits = logits.clone()  # a model may return a view of the embeddings, whose buffer is reused
            self.watch.check_training()
        with self._timers.time("update"):
            if self._norm:
                grads = self._norm.backward(grads)
            self._embeddings.update(caches, step.plans, grads, step.global_samples, self._dense.bad)
            self.watch.check_training()
        return logits

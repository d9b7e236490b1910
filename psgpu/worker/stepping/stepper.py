"""Taking a worker's steps, each by running its Python code."""

from collections.abc import Iterable, Iterator, Sequence

from psgpu.embedding.backend import Cache
from psgpu.scoring.scorer import Scorer
from psgpu.worker.dense.capture import Capture
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.job_state import Phase
from psgpu.worker.record.outcome import Outcome
from psgpu.worker.stepping.trainer import Trainer


class Stepper:
    def __init__(self, trainer: Trainer, scorer: Scorer, capture: Capture, *, masks_label: bool) -> None:
        """Set `masks_label` if a plain label may be NaN, as in a prediction. Each step then masks such samples."""
        self._masks_label = masks_label
        self.trainer = trainer
        self._scorer = scorer
        self.capture = capture

    def run(self, steps: Iterable[Step], caches: Sequence[Cache], phase: Phase) -> Iterator[Outcome]:
        return (self.take(step, caches, trains=phase is Phase.TRAIN) for step in steps)

    def take(self, step: Step, caches: Sequence[Cache], trains: bool) -> Outcome:
        if self._masks_label:
            step = step._replace(batch=step.batch.with_label_masked())
        logits = self.trainer.step(step, caches) if trains else self._scorer.logits(step.batch, step.plans, caches)
        return Outcome(
            logits=logits,
            labels=step.batch.labels,
            labelled=step.batch.labelled,
            show=step.show,
            real=step.real,
            captured=self.capture.take(),
        )

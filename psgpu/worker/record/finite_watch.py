"""Finding the first step of a pass that was not finite, without the host reading anything during the steps."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgpu.distributed.collectives import Group
from psgpu.errors import JobError
from psgpu.worker.job_state import Phase, Place
from psgpu.worker.record.outcome import Outcome

_CHECKS_IN_TRAINING_STEP = 2


class Value(enum.IntEnum):
    """What was not finite, in a step's order."""

    LOSS = 0
    EMBEDDINGS_GRADIENT = 1
    PARAMETER = 2
    PREDICTION = 3


class NotFinite(NamedTuple):
    """The least of these is the cause of the others."""

    step: int  # within the pass, from 0. A parameter or a training step's prediction may have gone wrong earlier
    value: Value
    parameter: str = ""

    def error(self, place: Place, steps_in_full_pass: int | None) -> JobError:
        """`steps_in_full_pass` is None if the passes differ in size."""
        trains = place.phase is Phase.TRAIN
        step = f"step {self.step + 1}"
        if self.value >= Value.PARAMETER and trains:
            step = f"by {step}"
        if place.number > 0 and steps_in_full_pass:
            whole = "epoch" if trains else "data"
            step += f" (step {place.number * steps_in_full_pass + self.step + 1:,} of the {whole})"
        if not trains:
            where = f"the evaluation of epoch {place.epoch}" if place.phase is Phase.EVAL else "the data"
            return JobError(f"a prediction is NaN in {where}, pass {place.number + 1}, {step}")
        tensor = {
            Value.LOSS: "the loss",
            Value.EMBEDDINGS_GRADIENT: "the gradient of the embeddings",
            Value.PARAMETER: f'the parameter "{self.parameter}"',
            Value.PREDICTION: "a prediction",
        }[self.value]
        return JobError(
            f"{tensor} became NaN or Inf in epoch {place.epoch}, pass {place.number + 1}, {step}. "
            "No row of that pass was stored. Lower --dense-lr, or scale the dense features."
        )


class FiniteWatch:
    """Counts on the device how many checks of a pass have come before the first that failed.

    Its tensors stay the same, as a CUDA graph may hold them.
    """

    def __init__(self, bad: Tensor) -> None:
        """`bad` is the dense step's: 0, or NaN from the first failure on."""
        self._bad = bad
        self._passed = torch.zeros((), dtype=torch.int64, device=bad.device)
        self._predictions_are_finite = torch.ones_like(self._passed)

    def changed_tensors(self) -> list[Tensor]:
        return [self._passed, self._predictions_are_finite]

    def begin_pass(self) -> None:
        self._passed.zero_()
        self._predictions_are_finite.fill_(1)

    def check_training(self) -> None:
        """Call it twice in a training step: after the dense model's update, and after that of the rows."""
        self._passed.add_(self._bad.logical_not())

    def check_predictions(self, outcomes: Sequence[Outcome]) -> None:
        """Call it for all steps that do not train, any number at a time."""
        real = torch.stack([outcome.real for outcome in outcomes])
        logits = torch.stack([outcome.logits for outcome in outcomes]).view(*real.shape, -1)
        is_finite = (logits.isfinite().all(2) | ~real).all(1)
        finite_so_far = is_finite.long().cumprod(0) * self._predictions_are_finite
        self._passed.add_(finite_so_far.sum())
        self._predictions_are_finite.copy_(finite_so_far[-1])

    def first_failure(
        self, workers: Group, *, trains: bool, steps: int, sums: Tensor, parameter: str | None
    ) -> NotFinite | None:
        """Look after that many `steps`. All workers must, as a NaN spreads among them. The host waits for the device.

        `sums` are those of the statistics, and `parameter` names one that is not finite now.
        """
        own = self._own_failure(trains, steps, sums, parameter)
        if not np.any(workers.gather_integers([own is not None])):
            return None
        return min(failure for failure in workers.gather_objects(own) if failure)

    def _own_failure(self, trains: bool, steps: int, sums: Tensor, parameter: str | None) -> NotFinite | None:
        if self._bad.isnan():
            step, check = divmod(int(self._passed), _CHECKS_IN_TRAINING_STEP)
            return NotFinite(step, Value(check))
        if parameter:
            return NotFinite(steps - 1, Value.PARAMETER, parameter)
        if sums.isnan().any():
            return NotFinite(steps - 1 if trains else min(int(self._passed), steps - 1), Value.PREDICTION)
        return None

"""The order of a job's passes, and what is due between two of them. Nothing here has a side effect."""

import enum
from dataclasses import dataclass

from psgpu.config.sections import StopMetric
from psgpu.config.table_config import RowPrecision
from psgpu.worker.job_state import JobState, Phase, Place, best_epoch

CHECKPOINT_SECONDS = 1800  # between checkpoints, unless they go by passes


class Action(enum.Enum):
    """In the order in which they are carried out."""

    STOP_EARLY = enum.auto()  # the evaluations have stopped improving, so the job is over
    END_DAY = enum.auto()  # shrink, publish a base if there is a directory for it, and age
    PUBLISH_DELTA = enum.auto()
    SAVE = enum.auto()
    SAVE_BEST = enum.auto()  # a checkpoint that is kept until a better one comes
    PAUSE = enum.auto()  # leave the job unfinished, to be resumed


@dataclass(frozen=True, kw_only=True)
class Schedule:
    phases: tuple[Phase, ...]  # of each epoch
    epochs: int = 1
    checkpoints: bool = False
    checkpoint_every: int = 0  # training passes between checkpoints; 0 goes by the clock
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    keep_checkpoints: int = 1
    patience: int = 0  # epochs without a better evaluation after which the job stops; 0 never stops early
    stop_metric: StopMetric = "auc"  # what makes an evaluation better
    admit_after: int = 0  # the shows in a pass that make sure that a new key is stored; 0 stores all
    max_keys: int = 0  # of each table after a training pass; 0 sets no limit
    end_of_day: bool = False
    publish_to: str = ""  # the directory for publications, if there is one
    publish_every: int = 0  # training passes between deltas; 0 publishes none
    publish_precision: RowPrecision = "fp32"

    @property
    def first(self) -> Place:
        return Place(self.phases[0], epoch=1, number=0)

    def after(self, place: Place, ends_phase: bool) -> Place | None:
        """Return the pass that follows this one, or None at the end of the job."""
        if not ends_phase:
            return Place(place.phase, place.epoch, place.number + 1)
        later_phases = self.phases[self.phases.index(place.phase) + 1 :]
        if later_phases:
            return Place(later_phases[0], place.epoch, 0)
        if place.epoch < self.epochs:
            return Place(self.phases[0], place.epoch + 1, 0)
        return None

    def ends_day(self, place: Place, ends_phase: bool) -> bool:
        """Whether the day ends after this pass. That changes rows on the servers, so nothing may be pulled ahead."""
        return self.end_of_day and self.ends_training(place, ends_phase)

    def due(self, state: JobState, place: Place, *, pause_asked: bool = False, overdue: bool = False) -> list[Action]:
        """Return what to do after the pass at `place`, which the state already counts.

        `overdue` says that the last checkpoint is older than `checkpoint_seconds`. Workers must agree on both flags.
        """
        trained = place.phase is Phase.TRAIN
        ends_phase = state.place is None or state.place.number == 0
        ends_training = self.ends_training(place, ends_phase)
        is_best = False
        stops_early = False
        if self.patience and place.phase is Phase.EVAL and ends_phase:
            epochs_since_best = place.epoch - best_epoch(state.ended, self.stop_metric)
            is_best = epochs_since_best == 0
            stops_early = epochs_since_best >= self.patience
        pauses = pause_asked and state.place is not None and not stops_early

        actions = []
        if stops_early:
            actions.append(Action.STOP_EARLY)

        if self.ends_day(place, ends_phase):
            actions.append(Action.END_DAY)
        elif trained and self.publish_every and (ends_training or state.passes % self.publish_every == 0):
            actions.append(Action.PUBLISH_DELTA)

        is_regular_save = state.passes % self.checkpoint_every == 0 if self.checkpoint_every else overdue
        is_final_save = ends_training and not self.patience  # with patience, the best epoch's checkpoint is the result
        if is_best:
            actions.append(Action.SAVE_BEST)
        elif self.checkpoints and ((trained and is_regular_save) or is_final_save or pauses):
            actions.append(Action.SAVE)

        if pauses:
            actions.append(Action.PAUSE)
        return actions

    def ends_training(self, place: Place, ends_phase: bool) -> bool:
        return place.phase is Phase.TRAIN and ends_phase and place.epoch == self.epochs

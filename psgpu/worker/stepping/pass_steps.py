"""The steps of a pass, from its first to its last or to a pause, and the check that they stay finite."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from psgpu.distributed.collectives import Group
from psgpu.embedding.embeddings import Embeddings
from psgpu.errors import JobError
from psgpu.process.channel import LauncherChannel
from psgpu.scoring.scorer import Scorer
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.feed.rows.resident import ResidentRows
from psgpu.worker.feed.watching.watch_source import FileReading
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase
from psgpu.worker.record.recorder import Recorder
from psgpu.worker.record.statistics import Statistics
from psgpu.worker.stepping.stepper import Stepper
from psgpu.worker.stepping.stretches import Stretches, Verdict
from psgpu.worker.stepping.trainer import Trainer

if TYPE_CHECKING:
    from psgpu.worker.stepping.graph_stepper import GraphStepper


class PassSteps:
    """All workers make the same calls."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        embeddings: Embeddings,
        model: DenseModel,
        statistics: Statistics,
        group: Group,
        launcher: LauncherChannel,
        timers: StageTimers,
    ) -> None:
        self._plan = plan
        self._model = model
        self._statistics = statistics
        self._group = group
        self._launcher = launcher
        self._timers = timers
        self._stretches = Stretches(group, launcher.pause_asked)
        trainer = Trainer(embeddings, model.norm, model.local.step, timers)
        self.watch = trainer.watch
        self._stepper = self._new_stepper(embeddings, trainer)

    def take(self, current: Pass, windows: Iterator[Window], resident: ResidentRows, recorder: Recorder) -> int:
        """Return how many of the pass's steps are done: all, unless the job pauses."""
        phase = current.place.phase
        caches = resident.caches
        stretches = self._stretches
        stretches.begin_pass(current.first_step, current.steps)
        self._model.announce_steps(phase, stretches.stop - stretches.start)
        doing = current.in_words
        self._launcher.doing = f"{doing}, step {current.first_step + 1}"
        for window in windows:
            outcomes = self._stepper.run(window.steps, caches, phase)
            for index, outcome in enumerate(outcomes, window.first_step):
                recorder.add(current, window, index, outcome, self._model.local.step.bad)
                self._launcher.doing = f"{doing}, step {min(index + 2, current.steps)}"
                steps_done = index + 1
                if steps_done < stretches.stop or steps_done == current.steps:
                    continue
                verdict = stretches.next(recorder.saw_not_finite)
                if verdict is Verdict.NOT_FINITE:
                    self.raise_if_not_finite(current, steps_done, parameter=None)
                if verdict is Verdict.PAUSE:
                    return steps_done
                self._model.announce_steps(phase, stretches.stop - stretches.start)
        return current.steps

    def raise_if_not_finite(self, current: Pass, steps: int, parameter: str | None) -> None:
        """`steps` of the pass are done. `parameter` names a dense one that is not finite on this worker, if any."""
        trains = current.place.phase is Phase.TRAIN
        sums = self._statistics.all_sums()
        watched = steps - current.first_step
        first = self.watch.first_failure(self._group, trains=trains, steps=watched, sums=sums, parameter=parameter)
        if not first:
            return
        failure = first._replace(step=current.first_step + first.step)
        if isinstance(current.reading, FileReading):  # a watching job's passes differ in size
            error = failure.error(current.place, steps_in_full_pass=None)
            raise JobError(f"{current.reading.after.path}: {error}")
        raise failure.error(current.place, self._plan.data.pass_size // self._plan.data.batch_size)

    def _new_stepper(self, embeddings: Embeddings, trainer: Trainer) -> "Stepper | GraphStepper":
        model = self._model
        eager = Stepper(
            trainer,
            Scorer(embeddings, model.norm, model.local.step.predict, self._timers),
            model.local.capture,
            masks_label=self._plan.data.columns.may_lack_plain_label,
        )
        if not self._plan.step.cuda_graph:
            return eager
        from psgpu.worker.stepping.graph_stepper import GraphStepper  # Triton may not be installed

        return GraphStepper(
            eager=eager,
            layouts=embeddings.layouts,
            statistics=self._statistics,
            group=self._group,
            needs_samples=self._plan.needs_samples,
            timers=self._timers,
        )

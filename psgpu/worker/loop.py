"""One worker's loop over the passes of a job."""

import numpy as np
from torch import Tensor

from psgpu.worker.feed.preparation import Pass
from psgpu.worker.job_state import Phase
from psgpu.worker.messages import Caution
from psgpu.worker.pass_runner import PassRunner
from psgpu.worker.record.data_warnings import DataWarnings
from psgpu.worker.schedule import Action


class WorkerLoop:
    """Every worker runs one, and all take the same steps and actions at the same time."""

    def __init__(self, runner: PassRunner) -> None:
        self._runner = runner
        self._state = runner.state
        self._schedule = runner.plan.schedule
        self._warnings = DataWarnings(runner.plan, runner.group)

    def run(self) -> dict[str, Tensor]:
        """Return the root scope. If the state still has a place afterwards, the job has paused."""
        with self._runner.running():
            self._run_passes()
        if self._schedule.patience and self._state.place is None:
            return self._runner.saver.return_to_checkpoint(self._state.best)
        return self._runner.model.variables()

    def _run_passes(self) -> None:
        runner = self._runner
        has_unsaved_passes = False
        for current, windows in runner.passes:  # the next one is read and built meanwhile
            continues_phase = current.place.number > 0 or self._state.steps > 0
            if not runner.run_pass(current, windows, continues_phase=continues_phase):
                return
            self._advance(current)
            actions = self._due_after(current)
            for action in actions:
                runner.carry_out(action)
            if Action.PAUSE in actions or self._state.place is None:
                return
            has_unsaved_passes = Action.SAVE not in actions and Action.SAVE_BEST not in actions
            runner.release_pass(current)
        if has_unsaved_passes:  # a pause was asked for while the next one was awaited
            runner.carry_out(Action.SAVE)

    def _advance(self, current: Pass) -> None:
        """Count the pass in the state."""
        self._runner.note_found_keys(current)
        if current.place.phase is Phase.TRAIN:
            self._state.passes += 1
        self._state.place = self._schedule.after(current.place, current.reading.ends_phase)
        self._state.position = current.reading.next_position
        self._state.steps = 0
        end = self._runner.end_phase(current) if current.reading.ends_phase else None
        if end is None:
            self._state.seconds = self._runner.phase_seconds
        for warning in self._warnings.after_pass(current, end):
            self._runner.report(Caution(warning))

    def _due_after(self, current: Pass) -> list[Action]:
        """A signal and the clock reach the workers at different moments, so all go by the first that has noticed."""
        runner = self._runner
        runner.saver.check()
        noticed = runner.group.gather_integers([runner.launcher.pause_asked(), runner.saver.overdue])
        pause_asked, overdue = np.any(noticed, axis=0)
        return self._schedule.due(self._state, current.place, pause_asked=bool(pause_asked), overdue=bool(overdue))

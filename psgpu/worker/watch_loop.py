"""One worker's loop in a job with `--watch`. Its one phase has no end, and gaps come between its passes."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from psgpu.checkpoint.old_publications import OldPublications
from psgpu.system.storage import locate
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.feed.watching.turns import Gap
from psgpu.worker.feed.watching.watch_source import FileReading
from psgpu.worker.job_state import Phase
from psgpu.worker.ledger import Amendment
from psgpu.worker.messages import Caution, PassEnd
from psgpu.worker.pass_runner import PassRunner
from psgpu.worker.record.data_warnings import DataWarnings
from psgpu.worker.record.phase_metrics import phase_metrics
from psgpu.worker.record.rolling_metrics import RollingMetrics
from psgpu.worker.schedule import Action

_RETRY_SECONDS = 10  # at least, after a publication has failed


class WatchLoop:
    """A checkpoint holds the ledger and the rows of one moment, which is why each sample counts once."""

    def __init__(self, runner: PassRunner) -> None:
        self._runner = runner
        self._state = runner.state
        self._schedule = runner.plan.schedule
        self._plan = runner.plan
        self._saver = runner.saver
        self._group = runner.group
        assert self._plan.watch and self._state.ledger
        self._watching = self._plan.watch
        self._ledger = self._state.ledger
        self._warnings = DataWarnings(self._plan, self._group)
        self._rolling = RollingMetrics(self._plan.data.columns, self._watching.metrics_window)
        self._is_unsaved = False
        self._saved_passes = self._state.passes  # in the checkpoint that was begun last
        self._publishes_deltas = self._watching.publish_seconds is not None or self._schedule.publish_every > 0
        needs_publishing = self._publishes_deltas and self._saver.needs_publishing(self._state)
        self._is_unpublished = needs_publishing and self._state.passes > 0
        self._published_at: float | None = None  # the last attempt of this run, on the monotonic clock
        self._owes_publication = needs_publishing  # one that waits for no interval or count of passes

    def run(self) -> dict[str, Tensor]:
        """Return the root scope, once the job has been asked to pause."""
        with self._runner.running():
            self._take_turns()
        return self._runner.model.variables()

    def _take_turns(self) -> None:
        with self._removing_old_publications():
            for turn in self._runner.passes.with_gaps():
                goes_on = self._pass_gap(turn) if isinstance(turn, Gap) else self._train(*turn)
                if not goes_on:
                    return
        if self._is_unsaved:  # a pause was asked for while a file was being read
            self._checkpoint()

    @contextlib.contextmanager
    def _removing_old_publications(self) -> Iterator[None]:
        if not (self._watching.kept_bases and self._group.rank == 0):
            yield
            return
        old = OldPublications(locate(self._schedule.publish_to), self._watching.kept_bases, self._plan.timeout)
        with contextlib.closing(old):
            old.start()
            yield

    def _train(self, current: Pass, windows: Iterator[Window]) -> bool:
        """Return whether the job goes on, like `_pass_gap`."""
        reading = _reading_of(current)
        if not current.first_step:
            self._give_up_unfinished_pass()
        self._ledger.note(reading.before)
        self._runner.restart_clock()
        continues_phase = self._state.steps > 0  # the statistics begin anew with each pass
        if not self._runner.run_pass(current, windows, continues_phase=continues_phase):
            return False
        self._count_pass(current)

        passes = self._state.passes
        if self._schedule.publish_every and passes % self._schedule.publish_every == 0:
            self._owes_publication = True
        is_first = passes == 1  # a checkpoint fixes the features that were guessed, and the present day
        is_regular = self._schedule.checkpoint_every > 0 and passes % self._schedule.checkpoint_every == 0
        goes_on = self._do_what_is_due(saves=is_first or is_regular, catches_up=reading.catches_up)
        self._runner.release_pass(current)
        return goes_on

    def _pass_gap(self, gap: Gap) -> bool:
        self._runner.launcher.doing = "waiting for a file"
        self._runner.model.announce_steps(Phase.TRAIN, 0)  # later stages do not wait for a command for ever
        if gap.event:
            self._runner.report(gap.event)
        self._give_up_unfinished_pass()
        ends_day = self._ledger.ends_day(gap.amendment)
        self._ledger.amend(gap.amendment)
        if gap.amendment != Amendment() and self._state.passes:
            self._is_unsaved = True
        if ends_day:
            self._runner.carry_out(Action.END_DAY)
            self._note_publication()
        return self._do_what_is_due(saves=ends_day, catches_up=gap.catches_up)

    def _give_up_unfinished_pass(self) -> None:
        """Its rows never reached the tables, so its samples can count once if they come again."""
        if self._state.steps:
            loss = f"the rows lose {self._state.steps:,} steps"
            self._runner.report(Caution(f"the file that the job stopped in is changed or gone, so {loss}"))
            self._state.steps = 0

    def _count_pass(self, current: Pass) -> None:
        reading = _reading_of(current)
        summed = self._runner.end_statistics()
        self._runner.note_found_keys(current)
        self._ledger.note(reading.after)
        self._state.passes += 1
        self._state.place = self._schedule.after(current.place, ends_phase=False)
        self._state.steps = 0
        self._is_unsaved = True
        self._is_unpublished = True

        if self._group.rank == 0:
            metrics = phase_metrics(self._plan.data.columns, summed, gaucs={})
            end = PassEnd(
                number=current.place.number,
                file=reading.after.path,
                ends_file=reading.after.finished,
                trained=self._ledger.samples,
                metrics=metrics | {"bad_lines": reading.bad_lines, "seconds": self._runner.phase_seconds},
                rolling=self._rolling.add(summed, reading.size),
            )
            self._runner.report(end)
        for warning in self._warnings.after_watched_pass(current):
            self._runner.report(Caution(warning))

    def _do_what_is_due(self, saves: bool, catches_up: bool) -> bool:
        """A signal and the clock reach the workers at different moments, so all go by the first that has noticed.

        While the job `catches_up` after a crash, replicas have a newer model than it, and it publishes none.
        """
        self._saver.check()
        own = [
            self._runner.launcher.pause_asked(),
            self._saver.overdue,
            self._saver.was_overtaken,
            self._is_time_to_publish(),
        ]
        pauses, is_overdue, was_overtaken, is_time = map(bool, np.any(self._group.gather_integers(own), axis=0))
        if self._is_unpublished and is_time and not (catches_up or pauses):
            self._runner.settle_tables()
            self._saver.publish_next(self._watching.base_every)
            self._note_publication()
        if was_overtaken or (self._is_unsaved and (saves or pauses or is_overdue)):
            self._checkpoint()
        return not pauses

    def _is_time_to_publish(self) -> bool:
        waited = float("inf") if self._published_at is None else time.monotonic() - self._published_at
        interval = self._watching.publish_seconds
        if self._saver.has_failed_to_publish:
            return waited >= max(interval or 0, _RETRY_SECONDS)
        return self._owes_publication or (interval is not None and waited >= interval)

    def _note_publication(self) -> None:
        self._is_unpublished = self._saver.has_failed_to_publish
        if self._saver.holds_back:  # it is tried again after the next pass
            self._owes_publication = self._publishes_deltas
            return
        self._owes_publication = False
        self._published_at = time.monotonic()

    def _checkpoint(self) -> None:
        self._runner.carry_out(Action.SAVE)  # it waits for the last one
        self._runner.passes.note_checkpoint(self._saved_passes)
        self._saved_passes = self._state.passes
        self._is_unsaved = False


def _reading_of(current: Pass) -> FileReading:
    assert isinstance(current.reading, FileReading)
    return current.reading

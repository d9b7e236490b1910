"""One worker's loop over the passes of a job."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, assert_never

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from psgpu.checkpoint.manifest import STATISTICS
from psgpu.client.leased.held_tables import HeldTables
from psgpu.client.shards import Shards
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.row_source import RemoteRows
from psgpu.errors import InputError
from psgpu.native.threads import OpenMpTeam
from psgpu.process.channel import LauncherChannel
from psgpu.protos.service_pb2 import Lease
from psgpu.scoring.scorer import Scorer
from psgpu.system.machine import return_freed_memory
from psgpu.system.timers import StageTimers
from psgpu.worker import unfinished_pass
from psgpu.worker.dense.dense_model import DenseModel
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.passes import Passes
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.feed.rows.key_gate import KeyGate
from psgpu.worker.feed.rows.write_back import WriteBack
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import Phase, PhaseEnd
from psgpu.worker.messages import Caution, Event, Note, Start
from psgpu.worker.record.data_warnings import DataWarnings
from psgpu.worker.record.finite_watch import NotFinite
from psgpu.worker.record.phase_metrics import phase_metrics
from psgpu.worker.record.recorder import Recorder
from psgpu.worker.record.statistics import Statistics
from psgpu.worker.saver import Saver
from psgpu.worker.schedule import Action
from psgpu.worker.stepping.stepper import Stepper
from psgpu.worker.stepping.stretches import Stretches, Verdict
from psgpu.worker.stepping.trainer import Trainer

if TYPE_CHECKING:
    from psgpu.worker.stepping.graph_stepper import GraphStepper


class WorkerLoop:
    """Every worker runs one, and all take the same steps and actions at the same time."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        rank: Rank,
        start: Start,
        model: DenseModel,
        shards: Shards,
        device: Device,
        groups: Groups,
        launcher: LauncherChannel,
        timers: StageTimers,
        prefetch: bool,
    ) -> None:
        """Bring the servers' tables to where the job starts."""
        self.state = copy.deepcopy(plan.state)
        self.state.job = start.job
        self._plan = plan
        self._rank = rank
        self._start = start
        self._model = model
        self._device = device
        self._group = groups.workers
        self._launcher = launcher
        # Not a method: the saver's reference to it would keep this loop and its GPU memory alive after the job.
        self._report: Callable[[Event], None] = launcher.send if self._group.rank == 0 else _ignore
        self._timers = timers
        self._recorder: Recorder | None = None  # of the phase that is under way
        self._warnings = DataWarnings(plan, self._group)
        self._stretches = Stretches(self._group, launcher.pause_asked)

        launcher.doing = "loading the tables"
        lease = Lease(job=start.job, generation=start.generation)
        tables = HeldTables(shards, lease, plan.descriptor, self._group)
        self._saver = Saver(plan, tables, model, groups, self._report)
        self._saver.prepare_tables(self.state, keep=start.keep_tables)
        self._gate = KeyGate(plan, self.state, tables, self._group, device)

        compute_threads = OpenMpTeam(torch.get_num_threads())
        has_every_cpu = device.torch.type == "cpu" and compute_threads.count >= max(2, rank.cpus)
        self._idle_threads = compute_threads if has_every_cpu else None
        embeddings = Embeddings(  # only now, as a checkpoint brings its tables' seeds
            plan.data.columns,
            [dataclasses.replace(table, l2_penalty=plan.step.sparse_l2) for table in plan.descriptor.tables],
            RemoteRows(shards),
            use_cvm=plan.model.use_cvm,
            backend=plan.topology.kernels,
            device=device,
            group=self._group,
            threads=compute_threads,
        )
        labels_are_optional = plan.data.columns.labels_are_optional
        self._statistics = Statistics(plan.schema, plan.step.negative_rate, device.torch, labels_are_optional)
        trainer = Trainer(embeddings, model.norm, model.local.step, timers)
        self._watch = trainer.watch
        self._stepper = self._new_stepper(embeddings, trainer)
        self._write_back = WriteBack(plan.descriptor.tables, shards, lease, rank.readers, timers)
        self._passes = Passes(
            plan=plan,
            rank=rank,
            prefetch=prefetch,
            temporary_directory=launcher.directory,
            embeddings=embeddings,
            write_back=self._write_back,
            gate=self._gate,
            groups=groups,
            compute_threads=compute_threads,
            device=device,
            timers=timers,
            pause_asked=launcher.pause_asked,
        )
        self._resident = self._passes.resident
        self._phase_began = time.perf_counter() - self.state.seconds

    def run(self) -> dict[str, Tensor]:
        """Return the root scope. If the state still has a place afterwards, the job has paused."""
        try:
            with contextlib.closing(self._write_back), contextlib.closing(self._passes):
                self._run_passes()
        except Exception:
            self._saver.wait_after_failure()
            raise
        self._launcher.doing = "saving or publishing"
        self._saver.finish()
        if self._plan.schedule.patience and self.state.place is None:
            return self._saver.return_to_checkpoint(self.state.best)
        return self._model.variables()

    def _run_passes(self) -> None:
        has_unsaved_passes = False
        for current, windows in self._passes:  # the next one is read and built meanwhile
            self._begin_pass(current)
            steps_done = self._take_steps(current, windows)
            if steps_done < current.steps:
                self._save_within_pass(current, steps_done)
                return
            self._end_pass(current)
            self._advance(current)
            actions = self._due_after(current)
            for action in actions:
                self._carry_out(action)
            if Action.PAUSE in actions or self.state.place is None:
                return
            has_unsaved_passes = Action.SAVE not in actions and Action.SAVE_BEST not in actions
            self._release_pass(current)
        if has_unsaved_passes:  # a pause was asked for while the next one was awaited
            self._carry_out(Action.SAVE)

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

    def _begin_pass(self, current: Pass) -> None:
        self._model.begin_pass(current.place)
        self._watch.begin_pass()
        if self._recorder is None:
            self._recorder = self._new_recorder()
            if self._continues_phase(current):
                self._continue_phase(current, self._recorder)

    def _continues_phase(self, current: Pass) -> bool:
        return current.place.number > 0 or self.state.steps > 0

    def _continue_phase(self, current: Pass, recorder: Recorder) -> None:
        """Restore what a job needs that has resumed in the middle of a phase."""
        resumed = self._plan.start.resumed
        assert resumed
        saved = safetensors.torch.load(resumed.read(STATISTICS))
        self._statistics.restore(saved, self._group)
        if recorder.group_samples:
            recorder.group_samples.restore(saved, self._group)
        if self.state.steps > 0:
            model_states, recorder.open_chunk = unfinished_pass.restore_workers(saved, self._group, self._device.torch)
            self._model.continue_pass(model_states)
            if current.place.phase is Phase.TRAIN:
                self._restore_rows(saved)

    def _restore_rows(self, saved: dict[str, Tensor]) -> None:
        has_same_keys = unfinished_pass.restore_rows(saved, self._resident, self._group)
        if has_same_keys:
            return
        change = "--resume: the pass that the job stopped in has other keys now"
        if not any(file.command for file in self._plan.data.files[Phase.TRAIN]):
            raise InputError(f"{change}. Has the data changed?")
        self._report(Caution(f"{change}, from the pipe_command. Those that it no longer has lose that pass's steps."))

    def _take_steps(self, current: Pass, windows: Iterator[Window]) -> int:
        """Return how many of the pass's steps are done: all, unless the job pauses."""
        assert self._recorder
        phase = current.place.phase
        caches = self._resident.caches
        stretches = self._stretches
        stretches.begin_pass(current.first_step, current.steps)
        self._model.announce_steps(phase, stretches.stop - stretches.start)
        doing = _doing(current)
        self._launcher.doing = f"{doing}, step {current.first_step + 1}"
        for window in windows:
            outcomes = self._stepper.run(window.steps, caches, phase)
            for index, outcome in enumerate(outcomes, window.first_step):
                self._recorder.add(current, window, index, outcome, self._model.local.step.bad)
                self._launcher.doing = f"{doing}, step {min(index + 2, current.steps)}"
                steps_done = index + 1
                if steps_done < stretches.stop or steps_done == current.steps:
                    continue
                verdict = stretches.next(self._recorder.saw_not_finite)
                if verdict is Verdict.NOT_FINITE:
                    self._raise_if_not_finite(current, steps_done, parameter=None)
                if verdict is Verdict.PAUSE:
                    return steps_done
                self._model.announce_steps(phase, stretches.stop - stretches.start)
        return current.steps

    def _end_pass(self, current: Pass) -> None:
        parameter = self._model.end_pass(trained=current.place.phase is Phase.TRAIN)
        self._raise_if_not_finite(current, current.steps, parameter)
        has_other_readers = self._plan.uses_running_servers
        ends_training = self._plan.schedule.ends_training(current.place, current.reading.ends_phase)
        self._launcher.doing = f"{_doing(current)}, after its steps"
        self._gate.admit(self._resident)
        self._gate.evict(self._resident, self._write_back, ends_training)
        if has_other_readers or ends_training:
            self._resident.write_back()

    def _raise_if_not_finite(self, current: Pass, steps: int, parameter: str | None) -> None:
        if failure := self._first_failure(current, steps, parameter):
            raise failure.error(current.place, self._plan.data.pass_size // self._plan.data.batch_size)

    def _first_failure(self, current: Pass, steps: int, parameter: str | None) -> NotFinite | None:
        trains = current.place.phase is Phase.TRAIN
        sums = self._statistics.all_sums()
        watched = steps - current.first_step
        first = self._watch.first_failure(self._group, trains=trains, steps=watched, sums=sums, parameter=parameter)
        return first._replace(step=current.first_step + first.step) if first else None

    def _new_recorder(self) -> Recorder:
        self._statistics.clear()
        return Recorder(
            plan=self._plan,
            rank=self._rank,
            start=self._start,
            state=self.state,
            statistics=self._statistics,
            watch=self._watch,
            capture=self._model.local.capture,
            device=self._device,
            idle_threads=self._idle_threads,
            timers=self._timers,
            report=self._launcher.send,
        )

    def _advance(self, current: Pass) -> None:
        """Count the pass in the state."""
        self._note_found_keys(current)
        if current.place.phase is Phase.TRAIN:
            self.state.passes += 1
        self.state.place = self._plan.schedule.after(current.place, current.reading.ends_phase)
        self.state.position = current.reading.next_position
        self.state.steps = 0
        end = self._end_phase(current) if current.reading.ends_phase else None
        if end is None:
            self.state.seconds = time.perf_counter() - self._phase_began
        for warning in self._warnings.after_pass(current, end):
            self._report(Caution(warning))

    def _note_found_keys(self, current: Pass) -> None:
        if current.found_keys and current.place.phase is not Phase.EVAL:
            self.state.keys_found = current.found_keys.share
            if current.place.phase is Phase.TRAIN:
                self._report(Note(f"{self.state.keys_found:.1%} of the first pass's keys were found in the tables"))

    def _end_phase(self, current: Pass) -> PhaseEnd:
        assert self._recorder
        self._write_back.wait()
        self._recorder.close()
        summed = self._statistics.summed(self._group)
        if current.place.phase is Phase.TRAIN:
            self._model.training_statistics = summed
        gaucs = self._recorder.group_samples.gaucs(self._group) if self._recorder.group_samples else {}
        result = phase_metrics(self._plan.data.columns, summed, gaucs)
        result["bad_lines"] = current.reading.bad_lines
        if current.place.phase is Phase.TRAIN:
            result |= self._gate.epoch_counts()
        result["seconds"] = time.perf_counter() - self._phase_began

        end = PhaseEnd(current.place.phase, current.place.epoch, result)
        self.state.ended.append(end)
        self.state.seconds = 0
        self._recorder.finish_dump_files(self.state.dumps, self._group)
        self._recorder = None
        self._report(end)
        return end

    def _due_after(self, current: Pass) -> list[Action]:
        """A signal and the clock reach the workers at different moments, so all go by the first that has noticed."""
        self._saver.check()
        noticed = self._group.gather_integers([self._launcher.pause_asked(), self._saver.overdue])
        pause_asked, overdue = np.any(noticed, axis=0)
        return self._plan.schedule.due(self.state, current.place, pause_asked=bool(pause_asked), overdue=bool(overdue))

    def _carry_out(self, action: Action) -> None:
        if action not in (Action.STOP_EARLY, Action.PAUSE):
            self._settle_tables()
        match action:
            case Action.STOP_EARLY:
                self.state.place = None
            case Action.END_DAY:
                self._saver.end_day()
            case Action.PUBLISH_DELTA:
                self._saver.publish("delta")
            case Action.SAVE:
                self._save()
            case Action.SAVE_BEST:
                self.state.best = self._saver.next_number()
                self._save()
            case Action.PAUSE:
                pass  # `run` leaves its loop
            case _:
                assert_never(action)

    def _settle_tables(self) -> None:
        self._launcher.doing = "saving or publishing"
        self._resident.write_back()
        self._write_back.wait()
        self._saver.wait()

    def _save(self) -> None:
        statistics = {}
        if self._recorder:  # in the middle of a phase
            statistics = self._statistics.for_checkpoint(self._group) | self._settle_records(self._recorder)
        self._saver.save(self.state, statistics)

    def _save_within_pass(self, current: Pass, steps_done: int) -> None:
        assert self._recorder
        statistics = self._statistics.for_checkpoint(self._group)  # first, as the open chunk must stay out of them
        chunk = self._recorder.interrupt(current, steps_done, self._model.local.step.bad)
        model_state, parameter = self._model.interrupt_pass()
        self._raise_if_not_finite(current, steps_done, parameter)
        statistics |= unfinished_pass.save_workers(model_state, chunk, self._group)
        if current.place.phase is Phase.TRAIN:
            statistics |= unfinished_pass.save_rows(self._resident, self._group)
        self._settle_tables()
        statistics |= self._settle_records(self._recorder)
        self._note_found_keys(current)
        self.state.steps = steps_done
        self.state.seconds = time.perf_counter() - self._phase_began
        self._saver.save(self.state, statistics)

    def _settle_records(self, recorder: Recorder) -> dict[str, Tensor]:
        """Make the dump durable, and return the samples that gauc still needs."""
        recorder.wait()
        recorder.finish_dump_files(self.state.dumps, self._group)
        return recorder.group_samples.for_checkpoint(self._group) if recorder.group_samples else {}

    def _release_pass(self, current: Pass) -> None:
        self._launcher.doing = "waiting for the next pass"
        if current.reading.ends_phase:
            self._phase_began = time.perf_counter()
        if self._recorder:
            self._recorder.wait()  # it may still refer to the samples, whose memory the next pass can have
        # This takes time, which a short phase cannot win back.
        if current.place.number > 0 and not current.reading.ends_phase:
            return_freed_memory()


def _doing(current: Pass) -> str:
    phase, epoch, number = current.place
    return f"in {phase.label} epoch {epoch}, pass {number + 1}"


def _ignore(event: Event) -> None:
    pass

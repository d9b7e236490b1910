"""What a worker can do with a pass and after it. A loop decides when: that of `loop.py`, or of `watch_loop.py`."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import assert_never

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
from psgpu.worker.record.phase_metrics import phase_metrics
from psgpu.worker.record.recorder import Recorder
from psgpu.worker.record.statistics import Statistics
from psgpu.worker.saver import Saver
from psgpu.worker.schedule import Action
from psgpu.worker.stepping.pass_steps import PassSteps


class PassRunner:
    """Every worker has one, and all make the same calls at the same time."""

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
        self.plan = plan
        self._rank = rank
        self._start = start
        self.model = model
        self._device = device
        self.group = groups.workers
        self.launcher = launcher
        # Not a method: the saver's reference to it would keep this runner and its GPU memory alive after the job.
        self.report: Callable[[Event], None] = launcher.send if self.group.rank == 0 else _ignore
        self._timers = timers
        self._recorder: Recorder | None = None  # of the phase that is under way

        launcher.doing = "loading the tables"
        lease = Lease(job=start.job, generation=start.generation)
        tables = HeldTables(shards, lease, plan.descriptor, self.group)
        self.saver = Saver(plan, tables, model, groups, self.report)
        self.saver.prepare_tables(self.state, keep=start.keep_tables)
        self._gate = KeyGate(plan, self.state, tables, self.group, device)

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
            group=self.group,
            threads=compute_threads,
        )
        embeddings.set_steps(self.state.table_steps)
        self._embeddings = embeddings
        labels_are_optional = plan.data.columns.labels_are_optional
        self._statistics = Statistics(plan.schema, plan.step.negative_rate, device.torch, labels_are_optional)
        self._steps = PassSteps(
            plan=plan,
            embeddings=embeddings,
            model=model,
            statistics=self._statistics,
            group=self.group,
            launcher=launcher,
            timers=timers,
        )
        self._write_back = WriteBack(plan.descriptor.tables, shards, lease, rank.readers, timers)
        self.passes = Passes(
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
        self._resident = self.passes.resident
        self._phase_began = time.perf_counter() - self.state.seconds

    @property
    def phase_seconds(self) -> float:
        """Since `restart_clock`. Before that, it includes what a resumed job had spent in its phase."""
        return time.perf_counter() - self._phase_began

    def restart_clock(self) -> None:
        self._phase_began = time.perf_counter()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the passes in this block. At its end the threads stop, and the last checkpoint is complete."""
        try:
            with contextlib.closing(self._write_back), contextlib.closing(self.passes):
                yield
        except Exception:
            self.saver.wait_after_failure()
            raise
        self.launcher.doing = "saving or publishing"
        self.saver.finish()

    def run_pass(self, current: Pass, windows: Iterator[Window], *, continues_phase: bool) -> bool:
        """Return whether all its steps are done. If not, the job has paused within it, and a checkpoint is begun.

        If the first pass of a resumed job `continues_phase`, the statistics go on from the checkpoint's.
        """
        self.model.begin_pass(current.place)
        self._steps.watch.begin_pass()
        if self._recorder is None:
            self._recorder = self._new_recorder()
            if continues_phase:
                self._continue_phase(current, self._recorder)
        steps_done = self._steps.take(current, windows, self._resident, self._recorder)
        if steps_done < current.steps:
            self._save_within_pass(current, steps_done)
            return False
        self._end_pass(current)
        return True

    def note_found_keys(self, current: Pass) -> None:
        if current.found_keys and current.place.phase is not Phase.EVAL:
            self.state.keys_found = current.found_keys.share
            if current.place.phase is Phase.TRAIN:
                self.report(Note(f"{self.state.keys_found:.1%} of the first pass's keys were found in the tables"))

    def end_phase(self, current: Pass) -> PhaseEnd:
        """After its last pass: put its metrics into the state, and report them."""
        assert self._recorder
        self._write_back.wait()
        self._recorder.close()
        summed = self._statistics.summed(self.group)
        if current.place.phase is Phase.TRAIN:
            self.model.training_statistics = summed
        gaucs = self._recorder.group_samples.gaucs(self.group) if self._recorder.group_samples else {}
        result = phase_metrics(self.plan.data.columns, summed, gaucs)
        result["bad_lines"] = current.reading.bad_lines
        if current.place.phase is Phase.TRAIN:
            result |= self._gate.epoch_counts()
        result["seconds"] = self.phase_seconds

        end = PhaseEnd(current.place.phase, current.place.epoch, result)
        self.state.ended.append(end)
        self.state.seconds = 0
        self._recorder.finish_dump_files(self.state.dumps, self.group)
        self._recorder = None
        self.report(end)
        return end

    def end_statistics(self) -> dict[str, Tensor]:
        """In a phase without an end, in place of `end_phase`: return all workers' sums. The next pass begins anew."""
        assert self._recorder
        self._recorder.close()
        self._recorder = None
        return self._statistics.summed(self.group)

    def carry_out(self, action: Action) -> None:
        if action not in (Action.STOP_EARLY, Action.PAUSE):
            self.settle_tables()
        match action:
            case Action.STOP_EARLY:
                self.state.place = None
            case Action.END_DAY:
                self.saver.end_day()
            case Action.PUBLISH_DELTA:
                self.saver.publish("delta")
            case Action.SAVE:
                self._save()
            case Action.SAVE_BEST:
                self.state.best = self.saver.next_number()
                self._save()
            case Action.PAUSE:
                pass  # the loop ends
            case _:
                assert_never(action)

    def settle_tables(self) -> None:
        """Wait until the servers have all rows, and the last checkpoint is complete."""
        self.launcher.doing = "saving or publishing"
        self._resident.write_back()
        self._write_back.wait()
        self.saver.wait()
        self.state.table_steps = self._embeddings.steps()

    def release_pass(self, current: Pass) -> None:
        self.launcher.doing = "waiting for the next pass"
        if current.reading.ends_phase:
            self.restart_clock()
        if self._recorder:
            self._recorder.wait()  # it may still refer to the samples, whose memory the next pass can have
        # This takes time, which a short phase cannot win back.
        if current.place.number > 0 and not current.reading.ends_phase:
            return_freed_memory()

    def _new_recorder(self) -> Recorder:
        self._statistics.clear()
        return Recorder(
            plan=self.plan,
            rank=self._rank,
            start=self._start,
            state=self.state,
            statistics=self._statistics,
            watch=self._steps.watch,
            capture=self.model.local.capture,
            device=self._device,
            idle_threads=self._idle_threads,
            timers=self._timers,
            report=self.launcher.send,
        )

    def _continue_phase(self, current: Pass, recorder: Recorder) -> None:
        """Restore what a job needs that has resumed in the middle of a phase."""
        resumed = self.plan.start.resumed
        assert resumed
        saved = safetensors.torch.load(resumed.read(STATISTICS))
        self._statistics.restore(saved, self.group)
        if recorder.group_samples:
            recorder.group_samples.restore(saved, self.group)
        if self.state.steps > 0:
            model_states, recorder.open_chunk = unfinished_pass.restore_workers(saved, self.group, self._device.torch)
            self.model.continue_pass(model_states)
            if current.place.phase is Phase.TRAIN:
                self._restore_rows(saved)

    def _restore_rows(self, saved: dict[str, Tensor]) -> None:
        has_same_keys = unfinished_pass.restore_rows(saved, self._resident, self.group)
        if has_same_keys:
            return
        change = "--resume: the pass that the job stopped in has other keys now"
        if not any(file.command for file in self.plan.data.files[Phase.TRAIN]):
            raise InputError(f"{change}. Has the data changed?")
        self.report(Caution(f"{change}, from the pipe_command. Those that it no longer has lose that pass's steps."))

    def _end_pass(self, current: Pass) -> None:
        parameter = self.model.end_pass(trained=current.place.phase is Phase.TRAIN)
        self._steps.raise_if_not_finite(current, current.steps, parameter)
        has_other_readers = self.plan.uses_running_servers
        ends_training = self.plan.schedule.ends_training(current.place, current.reading.ends_phase)
        self.launcher.doing = f"{current.in_words}, after its steps"
        self._gate.admit(self._resident)
        self._gate.evict(self._resident, self._write_back, ends_training)
        if has_other_readers or ends_training:
            self._resident.write_back()

    def _save(self) -> None:
        statistics = {}
        if self._recorder:  # in the middle of a phase
            statistics = self._statistics.for_checkpoint(self.group) | self._settle_records(self._recorder)
        self.saver.save(self.state, statistics)

    def _save_within_pass(self, current: Pass, steps_done: int) -> None:
        assert self._recorder
        statistics = self._statistics.for_checkpoint(self.group)  # first, as the open chunk must stay out of them
        chunk = self._recorder.interrupt(current, steps_done, self.model.local.step.bad)
        model_state, parameter = self.model.interrupt_pass()
        self._steps.raise_if_not_finite(current, steps_done, parameter)
        statistics |= unfinished_pass.save_workers(model_state, chunk, self.group)
        if current.place.phase is Phase.TRAIN:
            statistics |= unfinished_pass.save_rows(self._resident, self.group)
        self.settle_tables()
        statistics |= self._settle_records(self._recorder)
        self.note_found_keys(current)
        self.state.steps = steps_done
        self.state.seconds = self.phase_seconds
        self.saver.save(self.state, statistics)

    def _settle_records(self, recorder: Recorder) -> dict[str, Tensor]:
        """Make the dump durable, and return the samples that gauc still needs."""
        recorder.wait()
        recorder.finish_dump_files(self.state.dumps, self.group)
        return recorder.group_samples.for_checkpoint(self.group) if recorder.group_samples else {}


def _ignore(event: Event) -> None:
    pass

"""What follows from a step's logits: statistics, dumps, predictions, the samples for gauc, and progress.

A step only keeps its tensors. They are handled a chunk of steps at a time, on the device as far as
possible and then on another thread, so the steps pay neither many small operations nor a host sync.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.analysis import metrics
from psgpu.data.samples import Samples
from psgpu.data.seen_values import Values
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device, Fetch
from psgpu.embedding.bags import SampleNumbers
from psgpu.native.threads import ONE_THREAD, Pool, Threads
from psgpu.scoring.scorer import predictions_of
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.capture import Capture
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import JobState, Phase
from psgpu.worker.messages import Progress, Start
from psgpu.worker.record.chunk import Chunk
from psgpu.worker.record.dumper import Dumper
from psgpu.worker.record.finite_watch import FiniteWatch
from psgpu.worker.record.group_samples import GroupSamples
from psgpu.worker.record.outcome import OpenChunk, Outcome
from psgpu.worker.record.statistics import Statistics

# A chunk ends at the first of these limits. The values are those that a dump captures from the model.
_CHUNK_STEPS = 64
_CHUNK_SAMPLES = {"cpu": 1 << 15, "cuda": 1 << 18}
_CHUNK_VALUES = 1 << 24
# The host queues a GPU's steps far ahead, and to wait for a chunk would be to wait for the GPU. So it waits only if
# the chunks that are not yet written hold more values than this, which means that the dump is slower than the steps.
_UNWRITTEN_VALUES = {"cpu": 0, "cuda": 2 * _CHUNK_VALUES}
_PROGRESS_SECONDS = 0.5
_PROGRESS_AUC_BUCKETS = 4096  # enough for a running figure, and quick to fetch


class _HeldStep(NamedTuple):
    outcome: Outcome
    samples: Samples  # of its window
    order: SampleNumbers  # into those


class _Task(NamedTuple):
    """A chunk's work on the recorder's thread."""

    future: Future[None]
    values: int  # that it holds until it is done


class Recorder:
    """Records one worker's steps of one phase of one epoch."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        rank: Rank,
        start: Start,
        state: JobState,
        statistics: Statistics,
        watch: FiniteWatch,
        capture: Capture,
        device: Device,
        idle_threads: Threads | None,
        timers: StageTimers,
        report: Callable[[Progress], None],
    ) -> None:
        """It begins at the state's place, and adds to the `statistics` unless a CUDA graph does.

        If torch computes on every CPU, its `idle_threads` format the dump between the steps. A further thread would
        push one of them aside, and that stalls them all.
        """
        place = state.place
        assert place
        self.saw_not_finite = False  # it then writes nothing more, and the loop ends the job
        self._statistics = statistics
        self._watch = watch
        self._steps_are_counted = plan.step.cuda_graph
        self._needs_samples = plan.needs_samples(place.phase)
        self._targets = plan.schema.targets
        self._batch_size = plan.data.batch_size
        self._dumper = (
            Dumper(plan, rank, start, capture, place, state.steps, state.dumps) if plan.dump.enabled else None
        )
        self.group_samples = GroupSamples(plan) if plan.measures_groups(place.phase) else None
        self._predictions = None
        if place.phase is Phase.PREDICT:
            from psgpu.worker.record.prediction_writer import PredictionWriter  # pyarrow is slow to import

            self._predictions = PredictionWriter(plan, rank)
        self._device = device
        self._idle_threads = idle_threads
        self._timers = timers
        self._thread = ThreadPoolExecutor(1, "dump")
        self._pool = Pool(rank.readers if device.torch.type == "cuda" else 1, "dump pool")  # a GPU outruns one thread
        self._tasks: deque[_Task] = deque()  # that have not been seen to end, oldest first
        self._held: list[_HeldStep] = []
        self.open_chunk = OpenChunk(0, [])  # the steps before those, if the job has resumed within a chunk

        self._report = report
        self._reports_progress = rank.process == 0 and not plan.watch  # that reports each pass
        self._labelled = plan.data.columns.labelled
        self._reported_at = time.perf_counter()
        self._phase_began = self._reported_at - state.seconds
        self._samples = place.number * plan.data.pass_size + state.steps * self._batch_size  # in the phase so far
        self._fraction_before_pass = 0.0

    def add(self, current: Pass, window: Window, index: int, outcome: Outcome, bad: Tensor) -> None:
        """Take in the pass's step of that index. `bad` is NaN if any step so far was not finite."""
        self._held.append(_HeldStep(outcome, window.samples, window.order[index - window.first_step]))
        self._samples += min(self._batch_size, current.reading.size - index * self._batch_size)
        ends_pass = index + 1 == current.steps
        if ends_pass or self._chunk_is_full():
            self._handle_chunk(current, index + 1, bad)
        if ends_pass:
            self._fraction_before_pass = current.reading.fraction

    def interrupt(self, current: Pass, steps_done: int, bad: Tensor) -> OpenChunk:
        """End the chunk early. Returns what this adds to the statistics."""
        outcomes = [] if self._steps_are_counted else [step.outcome for step in self._held]
        chunk = OpenChunk(self.open_chunk.steps + len(self._held), self.open_chunk.outcomes + outcomes)
        if self._held:
            self._handle_chunk(current, steps_done, bad)
        return chunk

    def wait(self) -> None:
        """Wait until all chunks have been written, or raise why one was not."""
        with self._timers.time("wait"):
            while self._tasks:
                self._tasks.popleft().future.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        self._pool.close()
        if self._predictions:
            self._predictions.close()

    def finish_dump_files(self, sizes: dict[str, int], workers: Group) -> None:
        """Make the dump durable as far as it goes, and note all workers' files in `sizes`."""
        if self._dumper is None:
            return
        for own_sizes in workers.gather_objects(self._dumper.finish()):
            for name, size in own_sizes.items():  # workers may share a file, and see it at different sizes
                sizes[name] = max(size, sizes.get(name, 0))
        self._dumper.continue_after(sizes)

    def _chunk_is_full(self) -> bool:
        steps = self.open_chunk.steps + len(self._held)
        first = self._held[0].outcome
        samples = steps * len(first.logits)
        values = steps * sum(tensor.numel() for tensor in first.captured)
        return steps >= _CHUNK_STEPS or samples >= _CHUNK_SAMPLES[self._device.torch.type] or values >= _CHUNK_VALUES

    def _handle_chunk(self, current: Pass, steps_done: int, bad: Tensor) -> None:
        held = self._held
        self._held = []
        outcomes = [step.outcome for step in held]
        earlier = self.open_chunk.outcomes
        self.open_chunk = OpenChunk(0, [])
        trains = current.place.phase is Phase.TRAIN
        if not self._steps_are_counted:
            self._statistics.add(earlier + outcomes, trains)
            if not trains:
                self._watch.check_predictions(outcomes)
        elif earlier:
            self._statistics.add(earlier, trains)
        check = self._checker(current, steps_done, bad)
        self._make_room()
        if not self._needs_samples:
            self._submit(check, values=0)
            return

        logits = torch.stack([outcome.logits for outcome in outcomes]).view(len(outcomes), -1, len(self._targets))
        captured = zip(*(outcome.captured for outcome in outcomes), strict=True)
        outputs = [predictions_of(logits, self._targets), *(torch.stack(tensors) for tensors in captured)]
        host_chunk = _chunk_maker(held, self._device.fetch(outputs), check)
        values = sum(tensor.numel() for tensor in outputs)
        key_values = current.reading.values
        if self._idle_threads:
            if chunk := host_chunk():
                pieces = self._format(chunk, self._idle_threads)
                self._submit(lambda: self._write(chunk, pieces, key_values), values)
        else:
            self._submit(lambda: self._format_and_write(host_chunk(), key_values), values)

    def _checker(self, current: Pass, steps_done: int, bad: Tensor) -> Callable[[], bool]:
        """Return a function that tells whether all steps so far were finite, and if so reports any due progress."""
        fetch = self._device.fetch([self._statistics.all_sums() + bad])  # `bad` is 0 or NaN
        send_progress = self._progress_sender(current, steps_done)

        def check() -> bool:
            (sums,) = fetch(ONE_THREAD)
            if np.isnan(sums).any():
                self.saw_not_finite = True
                return False
            if send_progress:
                send_progress(sums)
            return True

        return check

    def _make_room(self) -> None:
        """Raise what has gone wrong with earlier chunks, and wait for them if they hold too much."""
        most_values = _UNWRITTEN_VALUES[self._device.torch.type]
        with self._timers.time("wait"):
            while self._tasks:
                holds_too_much = sum(task.values for task in self._tasks) > most_values
                if not (holds_too_much or self._tasks[0].future.done()):
                    break
                self._tasks.popleft().future.result()

    def _submit(self, work: Callable[[], object], values: int) -> None:
        before = self._tasks[-1].future if self._tasks else None

        def run() -> None:
            if before:
                before.result()  # nothing is written after a failure
            work()

        self._tasks.append(_Task(self._thread.submit(run), values))

    def _format_and_write(self, chunk: Chunk | None, key_values: Values) -> None:
        if chunk:
            self._write(chunk, self._format(chunk, self._pool), key_values)

    def _format(self, chunk: Chunk, threads: Threads) -> list[Any]:
        with self._timers.time("dump"):
            return self._dumper.format(chunk, threads) if self._dumper else []

    def _write(self, chunk: Chunk, pieces: list[Any], key_values: Values) -> None:
        with self._timers.time("dump"):
            if self._dumper:
                self._dumper.write(pieces, key_values)
            if self._predictions:
                self._predictions.write(chunk)
            if self.group_samples:
                self.group_samples.add(chunk)

    def _progress_sender(self, current: Pass, steps_done: int) -> Callable[[NDArray[np.float64]], None] | None:
        """If a report is due, return a function that sends it, given the statistics' sums on the host."""
        now = time.perf_counter()
        if not self._reports_progress or now - self._reported_at < _PROGRESS_SECONDS:
            return None
        self._reported_at = now
        samples = self._samples
        pass_fraction = current.reading.fraction - self._fraction_before_pass
        fraction = self._fraction_before_pass + pass_fraction * steps_done / current.steps
        fetch_buckets = None
        if self._targets[0].loss == "binary":
            fine_buckets = self._statistics.variables()["auc_buckets"]
            fetch_buckets = self._device.fetch([fine_buckets.view(_PROGRESS_AUC_BUCKETS, -1, 2).sum(1)])

        def send(sums: NDArray[np.float64]) -> None:
            first = dict(zip(metrics.SUMS, sums.tolist(), strict=False))
            has_labels = self._labelled and first["samples"] > 0
            logloss = auc = rmse = None
            if has_labels and fetch_buckets:
                logloss = first["logloss"] / first["samples"]
                auc = metrics.auc(*fetch_buckets(ONE_THREAD))
            elif has_labels:
                rmse = math.sqrt(first["squared_error"] / first["samples"])
            progress = Progress(
                phase=current.place.phase,
                epoch=current.place.epoch,
                samples=samples,
                seconds=now - self._phase_began,
                fraction=fraction,
                logloss=logloss,
                auc=auc,
                rmse=rmse,
            )
            self._report(progress)

        return send


def _chunk_maker(held: list[_HeldStep], fetch_outputs: Fetch, check: Callable[[], bool]) -> Callable[[], Chunk | None]:
    """The result gives None if the check fails. It does not keep the steps' own tensors alive."""
    samples = [step.samples for step in held]
    orders = [step.order for step in held]

    def host_chunk() -> Chunk | None:
        if not check():
            return None
        predictions, *captured = fetch_outputs(ONE_THREAD)
        return Chunk(samples, orders, predictions, captured)

    return host_chunk

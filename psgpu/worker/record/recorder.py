"""What follows from a step's logits: statistics, dumps, predictions and progress.

A step only keeps its tensors. They are handled a chunk of steps at a time, on the device as far as
possible and then on another thread, so the steps pay neither many small operations nor a host sync.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psgpu.analysis import metrics
from psgpu.data.samples import Samples
from psgpu.distributed.device import Device
from psgpu.embedding.bags import SampleNumbers
from psgpu.errors import JobError
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.capture import Capture
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.feed.dealing.windows import Window
from psgpu.worker.feed.preparation import Pass
from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import JobState, Phase, Place
from psgpu.worker.messages import Progress, Start
from psgpu.worker.record.chunk import Chunk
from psgpu.worker.record.dumper import Dumper
from psgpu.worker.record.statistics import Statistics

# A chunk ends at the first of these limits. The values are those that a dump captures from the model.
_CHUNK_STEPS = 64
_CHUNK_SAMPLES = 1 << 15
_CHUNK_VALUES = 1 << 24
_PROGRESS_SECONDS = 0.5
_PROGRESS_AUC_BUCKETS = 4096  # enough for a running figure, and quick to fetch


def not_finite(place: Place) -> JobError:
    if place.phase is not Phase.TRAIN:
        return JobError(f"a prediction is NaN in the evaluation of epoch {place.epoch}")
    return JobError(
        f"the loss or a gradient became NaN or Inf in epoch {place.epoch}, pass {place.number + 1}. "
        "No row of that pass was stored. Lower --dense-lr, or scale the dense features."
    )


class _HeldStep(NamedTuple):
    logits: Tensor
    label: Tensor
    real: Tensor
    captured: list[Tensor]
    samples: Samples  # of its window
    order: SampleNumbers  # into those


class Recorder:
    """Records one worker's steps of one phase of one epoch."""

    def __init__(
        self,
        *,
        plan: JobPlan,
        rank: Rank,
        start: Start,
        state: JobState,
        capture: Capture,
        device: Device,
        idle_threads: Threads | None,
        timers: StageTimers,
        report: Callable[[Progress], None],
    ) -> None:
        """It begins at the state's place.

        If torch computes on every CPU, its `idle_threads` format the dump between the steps. A further thread would
        push one of them aside, and that stalls them all.
        """
        place = state.place
        assert place
        self.statistics = Statistics(device.torch)
        self.dumper = Dumper(plan, rank, start, capture, place, state.dumps) if plan.dump.enabled else None
        self._predictions = None
        if place.phase is Phase.PREDICT:
            from psgpu.worker.record.prediction_writer import PredictionWriter  # pyarrow is slow to import

            self._predictions = PredictionWriter(plan, rank)
        self._capture = capture
        self._device = device
        self._idle_threads = idle_threads
        self._timers = timers
        self._thread = ThreadPoolExecutor(1, "dump")
        self._last_chunk: Future[None] | None = None
        self._held: list[_HeldStep] = []

        self._report = report
        self._reports_progress = rank.process == 0
        self._labelled = plan.data.columns.labelled
        self._reported_at = time.perf_counter()
        self._phase_began = self._reported_at - state.seconds
        self._samples = place.number * plan.data.pass_size  # in the phase so far
        self._fraction_before_pass = 0.0

    def add(self, current: Pass, window: Window, index: int, step: Step, logits: Tensor, bad: Tensor) -> None:
        """Take in the pass's step of that index. `bad` is NaN if any step so far was not finite."""
        order = window.order[index - window.first_step]
        self._held.append(_HeldStep(logits, step.batch.label, step.real, self._capture.take(), window.samples, order))
        self._samples += step.global_samples
        ends_pass = index + 1 == current.steps
        if ends_pass or self._chunk_is_full():
            self._handle_chunk(current, index + 1, bad)
        if ends_pass:
            self._fraction_before_pass = current.reading.fraction

    def wait(self) -> None:
        """Wait until all chunks have been written, or raise why one was not."""
        if self._last_chunk:
            with self._timers.time("wait"):
                self._last_chunk.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        if self._predictions:
            self._predictions.close()

    def _chunk_is_full(self) -> bool:
        steps = len(self._held)
        first = self._held[0]
        samples = steps * len(first.logits)
        values = steps * sum(tensor.numel() for tensor in first.captured)
        return steps >= _CHUNK_STEPS or samples >= _CHUNK_SAMPLES or values >= _CHUNK_VALUES

    def _handle_chunk(self, current: Pass, steps_done: int, bad: Tensor) -> None:
        held = self._held
        self._held = []
        logits = torch.cat([step.logits for step in held]).float()
        labels = torch.cat([step.label for step in held])
        real = torch.cat([step.real for step in held])
        captured = [torch.stack(tensors) for tensors in zip(*(step.captured for step in held), strict=True)]
        predictions = logits.sigmoid()
        self.statistics.add(logits, predictions, labels, real)

        fetch_checks = self._device.fetch([bad.clone(), self.statistics.sums.clone()])
        fetch_outputs = self._device.fetch([predictions, *captured]) if self.dumper or self._predictions else None
        send_progress = self._progress_sender(current, steps_done)

        def host_chunk() -> Chunk | None:
            host_bad, sums = fetch_checks()
            if host_bad.isnan() or sums.isnan().any():
                raise not_finite(current.place)
            if send_progress:
                send_progress(sums)
            if fetch_outputs is None:
                return None
            host_predictions, *host_captured = (tensor.numpy() for tensor in fetch_outputs())
            samples = [step.samples for step in held]
            return Chunk(samples, [step.order for step in held], host_predictions.reshape(len(held), -1), host_captured)

        self.wait()
        if self._idle_threads:
            chunk = host_chunk()
            self._last_chunk = self._thread.submit(self._write, chunk, self._format(chunk, self._idle_threads))
        else:
            self._last_chunk = self._thread.submit(lambda: self._format_and_write(host_chunk()))

    def _format_and_write(self, chunk: Chunk | None) -> None:
        self._write(chunk, self._format(chunk, ONE_THREAD))

    def _format(self, chunk: Chunk | None, threads: Threads) -> list[Any]:
        if chunk is None or self.dumper is None:
            return []
        with self._timers.time("dump"):
            return self.dumper.format(chunk, threads)

    def _write(self, chunk: Chunk | None, pieces: Sequence[Any]) -> None:
        if chunk is None:
            return
        with self._timers.time("dump"):
            if self.dumper:
                self.dumper.write(pieces)
            if self._predictions:
                self._predictions.write(chunk)

    def _progress_sender(self, current: Pass, steps_done: int) -> Callable[[Tensor], None] | None:
        """If a report is due, return a function that sends it, given the statistics' sums on the host."""
        now = time.perf_counter()
        if not self._reports_progress or now - self._reported_at < _PROGRESS_SECONDS:
            return None
        self._reported_at = now
        samples = self._samples
        pass_fraction = current.reading.fraction - self._fraction_before_pass
        fraction = self._fraction_before_pass + pass_fraction * steps_done / current.steps
        fetch_buckets = self._device.fetch([self.statistics.auc_buckets.view(_PROGRESS_AUC_BUCKETS, -1, 2).sum(1)])

        def send(sums: Tensor) -> None:
            named = dict(zip(metrics.SUMS, sums, strict=True))
            (buckets,) = fetch_buckets()
            progress = Progress(
                phase=current.place.phase,
                epoch=current.place.epoch,
                samples=samples,
                seconds=now - self._phase_began,
                fraction=fraction,
                logloss=float(named["logloss"] / named["samples"]) if self._labelled else None,
                auc=metrics.auc(buckets.numpy()),
            )
            self._report(progress)

        return send

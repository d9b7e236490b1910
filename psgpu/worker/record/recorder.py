"""What follows from a step's logits: statistics, dumps and progress.

A step only keeps its tensors. They are handled a chunk of steps at a time, on the device as far as
possible and then on another thread, so the steps pay neither many small operations nor a host sync.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from psgpu.analysis import metrics
from psgpu.data.samples import Samples
from psgpu.distributed.device import Device
from psgpu.dump import lines
from psgpu.errors import JobError
from psgpu.system.timers import StageTimers
from psgpu.worker.dense.capture import Capture
from psgpu.worker.feed.deal import Positions, Step
from psgpu.worker.feed.passes import Pass
from psgpu.worker.job_plan import JobState, Place, Progress, Seat, Start, Task
from psgpu.worker.record.dumper import Dump
from psgpu.worker.record.statistics import Statistics

_CHUNK_SAMPLES, _CHUNK_STEPS, _CHUNK_VALUES = 1 << 15, 64, 1 << 24
_PROGRESS_SECONDS = 0.5


def not_finite(place: Place) -> JobError:
    if place.phase != "train":
        return JobError(f"a prediction is NaN in the evaluation of epoch {place.epoch}")
    return JobError(
        f"the loss or a gradient became NaN or Inf in epoch {place.epoch}, pass {place.number + 1}. "
        "No row of that pass was stored. Lower --dense-lr, or scale the dense features."
    )


class Recorder:
    """For one phase of one epoch."""

    def __init__(
        self,
        task: Task,
        seat: Seat,
        start: Start,
        state: JobState,
        capture: Capture,
        device: Device,
        stages: StageTimers,
        report: Callable[[Progress], None],
    ) -> None:
        """It begins at the state's place."""
        assert state.place
        self.statistics, self._labelled = Statistics(device.torch), task.columns.labelled
        self._reported = time.perf_counter()
        self._started = self._reported - state.seconds
        dumps = task.config.dump_fields or task.config.dump_param
        self.dump = Dump(task, seat, start, capture, state.place, state.dumps) if dumps else None
        self._part = None
        if task.predicting:
            from psgpu.dump.predictions import PredictionPart  # pyarrow is slow to import

            self._part = PredictionPart(task.output, seat.process // (task.config.pipeline_stages or 1))
            self._names = lines.file_names(task.files["eval"])
        self._capture, self._device, self._stages = capture, device, stages
        self._report = report if seat.process == 0 else None
        self._thread = ThreadPoolExecutor(1, "dump")
        self._pending = self._thread.submit(lambda: None)
        self._held: list[list[Tensor]] = []
        self._samples, self._fraction = state.place.number * task.pass_size, 0.0

    def add(self, current: Pass, number: int, step: Step, logits: Tensor, bad: Tensor) -> None:
        """After step `number` of a pass."""
        self._held.append([logits, step.label, step.real, *self._capture.take()])
        self._samples += step.samples
        steps, last = len(self._held), number + 1 == len(current.steps)
        values = sum(tensor.numel() for tensor in self._held[0][3:])
        if last or steps == _CHUNK_STEPS or steps * len(logits) >= _CHUNK_SAMPLES or steps * values >= _CHUNK_VALUES:
            self._flush(current, number + 1, bad)
        if last:
            self._fraction = current.fraction

    def wait(self) -> None:
        with self._stages.time("wait"):
            self._pending.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        if self._part:
            self._part.close()

    def _flush(self, current: Pass, stop: int, bad: Tensor) -> None:
        order = current.order[stop - len(self._held) : stop]
        logits, labels, real, *captured = (torch.stack(column) for column in zip(*self._held, strict=True))
        self._held.clear()
        logits = logits.float().view(-1)
        predictions = logits.sigmoid()
        self.statistics.add(logits, predictions, labels.view(-1), real.view(-1))

        state = self._device.fetch([bad.clone(), self.statistics.sums.clone()])
        dumped = self._device.fetch([predictions, *captured]) if self.dump or self._part else None
        progress = self._progress(current, stop)

        def finish() -> None:
            if any(tensor.isnan().any() for tensor in state()):
                raise not_finite(current.place)
            if dumped:
                with self._stages.time("dump"):
                    self._write(current.samples, order, *dumped())
            if progress:
                progress(state())

        self.wait()
        self._pending = self._thread.submit(finish)

    def _write(self, samples: Samples, order: Positions, predictions: Tensor, *captured: Tensor) -> None:
        if self.dump:
            self.dump.write(samples, order, predictions, captured)
        if self._part:
            own, real = samples[order[order >= 0]], order.reshape(-1) >= 0
            self._part.write(lines.instance_ids(own, self._names), predictions.numpy()[real], own.origin)

    def _progress(self, current: Pass, steps: int) -> Callable[[Sequence[Tensor]], None] | None:
        now, report = time.perf_counter(), self._report
        if not report or now - self._reported < _PROGRESS_SECONDS:
            return None
        self._reported, samples = now, self._samples
        coarse = self._device.fetch([self.statistics.auc_buckets.view(4096, -1, 2).sum(1)])
        fraction = self._fraction + (current.fraction - self._fraction) * steps / len(current.steps)

        def send(state: Sequence[Tensor]) -> None:
            logloss, auc = float(state[1][1] / state[1][0]), metrics.auc(coarse()[0].numpy())
            report(
                Progress(
                    current.place.phase,
                    current.place.epoch,
                    samples,
                    now - self._started,
                    fraction,
                    logloss if self._labelled else None,
                    auc,
                )
            )

        return send

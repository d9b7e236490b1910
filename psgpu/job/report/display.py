"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from typing import Any

from psgpu.analysis.metrics import Metrics
from psgpu.errors import warn
from psgpu.job.report.description import headline, roles
from psgpu.worker.job_plan import Note, PhaseEnd, Progress, Task

_LOG_SECONDS = 10


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def metrics_line(name: str, metrics: Metrics) -> str:
    shown = ("auc", "logloss", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc", "bucket_error")
    speed = f"{metrics['samples']:,} samples in {metrics['seconds']:.1f} s"
    return f"{name}: {speed}, " + ", ".join(f"{key} {_number(metrics[key])}" for key in shown if key in metrics)


class Display:
    def __init__(self, task: Task, inferred: bool) -> None:
        self._epochs, self._logged = task.config.epochs, time.monotonic()
        self._bar: Any = None
        _say(headline(task))
        if inferred:
            _say("\n".join(roles(task)))
        if task.checkpoint and "progress" in task.parts:
            _say(f"resuming from {task.checkpoint.directory}")

    def show(self, event: Progress | PhaseEnd | Note) -> None:
        if isinstance(event, Note):
            self.close()
            _say(event.text)
            return
        name = event.phase + (f" {event.epoch}/{self._epochs}" if self._epochs > 1 else "")
        if isinstance(event, PhaseEnd):
            self.close()
            if self._epochs > 1:
                _say(metrics_line(name, event.metrics))
            if event.metrics["bad_lines"] and event.epoch == 1:
                warn(f"{event.metrics['bad_lines']:,} bad lines of the {event.phase} data were skipped")
            return
        text = (
            f"{event.samples:,} samples, {event.samples / event.seconds:,.0f} samples/s, "
            f"loss {_number(event.logloss)}, AUC {_number(event.auc)}"
        )
        if sys.stderr.isatty():
            self._draw(name, event.fraction, text)
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            _say(f"{name}: {event.fraction:.0%}, {text}")

    def _draw(self, name: str, fraction: float, text: str) -> None:
        if self._bar is None:
            from rich import console, progress

            columns = name, progress.BarColumn(None), progress.TaskProgressColumn(), "{task.description}"
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, auto_refresh=False
            )
            self._bar.add_task(text, total=1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=fraction, description=text, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

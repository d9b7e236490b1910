"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import contextlib
import sys
import time
from typing import Any

from psgpu.analysis.metrics import Metrics
from psgpu.config.job import JobOptions
from psgpu.errors import warn
from psgpu.job.report.description import dialect_lines, headline, role_lines
from psgpu.job.resolve.placement import Placement
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import PhaseEnd
from psgpu.worker.messages import Caution, Event, Note, PassEnd, Progress, SkippedFile

_LOG_SECONDS = 10
_GUESSED_LINE_FORMATS = ("libsvm", "libsvm-positions", "libffm")
_CLICK_METRICS = ("auc", "gauc", "logloss", "mae", "rmse", "actual_ctr", "predicted_ctr", "copc", "bucket_error")
_BRIEF_CLICK_METRICS = ("auc", "logloss", "copc")
_VALUE_METRICS = ("mae", "rmse", "actual_mean", "predicted_mean")


def metrics_text(name: str, metrics: Metrics) -> str:
    """Return a line about a phase. If there are several labels, a line for each follows."""
    head = f"{name}: {metrics['samples']:,} samples in {metrics['seconds']:.1f} s"
    labels = metrics.get("labels", {})  # the summary of a job that an older release has finished lacks them
    if len(labels) <= 1:
        return f"{head}, {_figures(metrics)}"
    lines = [f"  {label}: {own['samples']:,} labelled, {_figures(own)}" for label, own in labels.items()]
    return "\n".join([head, *lines])


class Display:
    def __init__(self, plan: JobPlan, placement: Placement, options: JobOptions) -> None:
        """Say what the job is about to do."""
        self._epochs = plan.schedule.epochs
        self._logged_at = time.monotonic()
        self._bar: Any = None
        _say(headline(plan, placement, options))
        for line in dialect_lines(plan):
            _say(line)
        format_leaves_roles_open = plan.data.format.tabular or plan.data.format.name in _GUESSED_LINE_FORMATS
        if format_leaves_roles_open and (options.dense is None or options.sparse is None):
            _say("\n".join(role_lines(plan)))  # some of them are guesses
        if resumed := plan.start.resumed:
            _say(f"resuming from {resumed.directory}")

    def show(self, event: Event) -> None:
        match event:
            case Note(text):
                self.close()
                _say(text)
            case Caution(text):
                self.close()
                warn(text)
            case PhaseEnd():
                self._show_end(event)
            case PassEnd():
                _show_pass(event)
            case SkippedFile(_, reason):
                warn(f"not trained: {reason}")
            case Progress():
                self._show_progress(event)

    def close(self) -> None:
        """Remove the bar. Further progress draws a new one."""
        if self._bar:
            with _optional():
                self._bar.stop()
            self._bar = None

    def _name_of(self, event: Progress | PhaseEnd) -> str:
        return event.phase.label if self._epochs == 1 else f"{event.phase.label} {event.epoch}/{self._epochs}"

    def _show_end(self, end: PhaseEnd) -> None:
        self.close()
        if self._epochs > 1:  # the command itself prints the last metrics
            _say(metrics_text(self._name_of(end), end.metrics))
        if end.metrics["bad_lines"] and end.epoch == 1:
            warn(f"{end.metrics['bad_lines']:,} bad lines of the {end.phase.label} data were skipped")

    def _show_progress(self, progress: Progress) -> None:
        name = self._name_of(progress)
        quality = f"loss {_number(progress.logloss)}, AUC {_number(progress.auc)}"
        if progress.rmse is not None:
            quality = f"RMSE {_number(progress.rmse)}"
        text = f"{progress.samples:,} samples, {progress.samples / progress.seconds:,.0f} samples/s, {quality}"
        if _is_terminal():
            with _optional():
                self._draw(name, progress.fraction, text)
        elif time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            _say(f"{name}: {progress.fraction:.0%}, {text}")

    def _draw(self, name: str, fraction: float, text: str) -> None:
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                name,
                progress.BarColumn(bar_width=None),
                progress.TaskProgressColumn(),
                "{task.description}",
                console=console.Console(stderr=True),
                transient=True,
                auto_refresh=False,
            )
            self._bar.add_task(text, total=1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=fraction, description=text, refresh=True)


def _show_pass(end: PassEnd) -> None:
    own, rolling = (
        f"{metrics['samples']:,} samples, {_figures(metrics, _BRIEF_CLICK_METRICS)}"
        for metrics in (end.metrics, end.rolling)
    )
    _say(f"trained {end.file if end.ends_file else f'a pass of {end.file}'}: {own}; rolling: {rolling}")
    if end.ends_file and end.metrics["bad_lines"]:
        warn(f"{end.metrics['bad_lines']:,} bad lines of {end.file} were skipped")


def _figures(metrics: Metrics, click_metrics: tuple[str, ...] = _CLICK_METRICS) -> str:
    names = _VALUE_METRICS if "predicted_mean" in metrics else click_metrics
    shown = [name for name in names if name in metrics]
    if not metrics["samples"]:  # no label, so all but the mean prediction is undefined
        shown = [name for name in shown if metrics[name] is not None]
    return ", ".join(f"{name} {_number(metrics[name])}" for name in shown)


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def _optional() -> contextlib.suppress:
    """The standard error of a program that calls psgpu may be full, without a reader, or closed."""
    return contextlib.suppress(OSError, ValueError)


def _is_terminal() -> bool:
    with _optional():
        return sys.stderr is not None and sys.stderr.isatty()
    return False


def _say(line: str) -> None:
    with _optional():
        print(line, file=sys.stderr, flush=True)

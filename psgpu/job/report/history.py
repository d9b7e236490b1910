"""A job's metrics as they come: JSON lines in its output, and TensorBoard's curves.

A job can do without both. So a failure is a warning, and a thread of their own writes them: the launcher must go on
listening to its workers while a store is slow.
"""

import json
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from psgpu.dump.output_directory import HISTORY
from psgpu.errors import InputError, JobError, warn
from psgpu.job.report.board import Board
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, PhaseEnd
from psgpu.worker.messages import Event, PassEnd, Progress, SkippedFile

_VERSION = 1
_FIRST_PROGRESS_SECONDS = 0.5  # the wait doubles from there, so a short job has a learning curve too
_PROGRESS_SECONDS = 30
_CLOSING_SECONDS = 30
_MOST_WATCHED_LINES = 2000  # the newest of a job that has no end


class _Entry(NamedTuple):
    record: dict[str, Any]
    points: dict[str, float]  # by the curve's tag


class History:
    def __init__(self, plan: JobPlan, tensorboard_directory: str | None) -> None:
        """A resumed job keeps the lines from before its checkpoint."""
        self._path = plan.output / HISTORY
        self._timeout = plan.timeout
        self._recorded_at = time.monotonic()
        self._training_wait = _FIRST_PROGRESS_SECONDS
        self._trained_in_earlier_epochs = sum(
            end.metrics["samples"] for end in plan.state.ended if end.phase is Phase.TRAIN
        )
        self._warned: set[str] = set()
        self._weighting = {"show_column": plan.schema.show} if plan.schema.click_counts else {}  # for psgpu-dump
        self._passes = plan.state.passes  # this and the next are followed under --watch only
        self._trained = plan.state.ledger.samples if plan.state.ledger else 0
        most_lines = _MOST_WATCHED_LINES if plan.watch else None
        self._lines = deque(map(json.dumps, self._earlier_records(plan)), most_lines)
        self._board_directory = tensorboard_directory
        self._board: Board | None = None
        if tensorboard_directory:
            try:
                self._board = Board(tensorboard_directory)
            except Exception as error:
                self._give_up_board(error)
        self._unwritten: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()  # None ends the thread
        self._writer = threading.Thread(target=self._write_entries, name="history", daemon=True)
        self._writer.start()

    def add(self, event: Event) -> None:
        """Record the end of each phase, and progress now and then. Under --watch, each pass and each skipped file."""
        if isinstance(event, PassEnd):
            self._passes = event.number + 1
            self._trained = event.trained
            values = {"file": event.file, "ends_file": event.ends_file, **event.metrics, "rolling": event.rolling}
            self._record_watched("pass", values, _curves("train", event.metrics) | _curves("rolling", event.rolling))
        elif isinstance(event, SkippedFile):
            self._record_watched("skipped", {"file": event.path, "reason": event.reason}, points={})
        elif isinstance(event, PhaseEnd):
            self._record("end", event, event.metrics, tag=event.phase.label)
            if event.phase is Phase.TRAIN:
                self._trained_in_earlier_epochs += event.metrics["samples"]
        elif isinstance(event, Progress) and self._is_due(event):
            self._training_wait = min(2 * self._training_wait, _PROGRESS_SECONDS)
            values = {"samples": event.samples, "seconds": event.seconds, "logloss": event.logloss, "auc": event.auc}
            if event.rmse is not None:
                values["rmse"] = event.rmse
            self._record("progress", event, values, tag=f"{event.phase.label}_running")

    def close(self) -> None:
        self._unwritten.put(None)
        seconds = min(self._timeout, _CLOSING_SECONDS)
        self._writer.join(seconds)
        if self._writer.is_alive():
            places = " or ".join(filter(None, [str(self._path), self._board_directory]))
            warn(f"{places} may lack the last metrics: writing them took more than {seconds:g} s")

    def _is_due(self, progress: Progress) -> bool:
        wait = self._training_wait if progress.phase is Phase.TRAIN else _PROGRESS_SECONDS
        return time.monotonic() - self._recorded_at >= wait

    def _earlier_records(self, plan: JobPlan) -> Iterator[dict[str, Any]]:
        try:
            lines = self._path.read().splitlines() if self._path.kind == "file" else []
        except (OSError, InputError, JobError) as error:
            warn(f"{self._path}: cannot read: {_reason(error)}. It begins again.")
            return
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                if _precedes_checkpoint(record, plan):
                    yield record
            except (ValueError, LookupError, TypeError, RecursionError):
                self._warn_once("damage", f"{self._path}:{number}: damaged. Such lines are left out.")

    def _record(self, kind: str, event: Progress | PhaseEnd, values: dict[str, Any], tag: str) -> None:
        trained = self._trained_in_earlier_epochs
        if event.phase is Phase.TRAIN:
            trained += values["samples"]
        record = {
            "version": _VERSION,
            "event": kind,
            "phase": event.phase.label,
            "epoch": event.epoch,
            "trained": trained,
            "time": time.time(),
        }
        self._recorded_at = time.monotonic()
        self._unwritten.put(_Entry(record | self._weighting | values, _curves(tag, values)))

    def _record_watched(self, kind: str, values: dict[str, Any], points: dict[str, float]) -> None:
        record = {
            "version": _VERSION,
            "event": kind,
            "phase": Phase.TRAIN.label,
            "epoch": 1,
            "trained": self._trained,
            "time": time.time(),
            "passes": self._passes,
        }
        self._unwritten.put(_Entry(record | values, points))

    def _write_entries(self) -> None:
        is_written = True
        while entry := self._unwritten.get():
            self._lines.append(json.dumps(entry.record))
            is_written = self._unwritten.empty()  # or else with the next, so that this keeps up with many small files
            if is_written:
                self._write_lines()
            self._draw(entry)
        if not is_written:
            self._write_lines()
        self._draw(None)

    def _write_lines(self) -> None:
        """The whole file is written again, since an object store cannot append. That also makes up for a failure."""
        try:
            self._path.replace("".join(f"{line}\n" for line in self._lines).encode())
        except Exception as error:
            self._warn_once("write", f"{self._path}: cannot write: {_reason(error)}. The job goes on.")

    def _draw(self, entry: _Entry | None) -> None:
        """None closes the board."""
        try:
            if self._board and entry:
                self._board.add(entry.points, step=entry.record["trained"])
            elif self._board:
                self._board.close()
        except Exception as error:
            self._give_up_board(error)

    def _give_up_board(self, error: Exception) -> None:
        self._board = None
        warn(f"--tensorboard {self._board_directory}: cannot write: {_reason(error)}. The job goes on without it.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


def _reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or error


def _curves(tag: str, values: dict[str, Any]) -> dict[str, float]:
    points = _points(tag, values)
    labels = values.get("labels", {})
    if len(labels) > 1:  # a single label's curves are those of the phase
        for label, own in labels.items():
            points |= _points(f"{tag}/labels/{label}", own)
    return points


def _points(tag: str, values: dict[str, Any]) -> dict[str, float]:
    return {f"{tag}/{name}": value for name, value in values.items() if isinstance(value, int | float)}


def _precedes_checkpoint(record: dict[str, Any], plan: JobPlan) -> bool:
    if plan.watch:
        return bool(record["passes"] <= plan.state.passes)
    phase_and_epoch = (record["phase"], record["epoch"])
    if any(phase_and_epoch == (end.phase.label, end.epoch) for end in plan.state.ended):
        return True
    place = plan.state.place
    if place is None or phase_and_epoch != (place.phase.label, place.epoch):
        return False
    saved_samples = place.number * plan.data.pass_size + plan.state.steps * plan.data.batch_size
    return bool(record["event"] == "progress" and record["samples"] <= saved_samples)

"""A job's metrics as they come: JSON lines in its output, and TensorBoard's events."""

import importlib.util
import json
import time
from typing import Any

from psgpu.checkpoint.checked_files import replace_file
from psgpu.config.job import JobOptions
from psgpu.errors import InputError
from psgpu.system.storage import reading, writing
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, PhaseEnd
from psgpu.worker.messages import Event, Progress

_VERSION = 1
_PROGRESS_SECONDS = 30


def check_tensorboard(options: JobOptions) -> None:
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs an extra: pip install 'psgpu[tensorboard]'")


class History:
    def __init__(self, plan: JobPlan, tensorboard_directory: str | None) -> None:
        """A resumed job keeps the lines from before its checkpoint."""
        self._path = plan.output / "metrics.jsonl"
        self._written_at = time.monotonic()
        self._trained_in_earlier_epochs = sum(
            end.metrics["samples"] for end in plan.state.ended if end.phase is Phase.TRAIN
        )
        with reading(self._path):
            lines = self._path.read().splitlines() if self._path.kind else []
        self._records = [record for record in map(json.loads, lines) if _precedes_checkpoint(record, plan)]
        self._tensorboard: Any = None
        if tensorboard_directory:
            from tensorboard.summary import DirectoryOutput

            with writing(tensorboard_directory):
                self._tensorboard = DirectoryOutput(tensorboard_directory)

    def add(self, event: Event) -> None:
        """Record the end of each phase, and progress now and then."""
        if isinstance(event, PhaseEnd):
            self._record("end", event, event.metrics, tag=event.phase.label)
            if event.phase is Phase.TRAIN:
                self._trained_in_earlier_epochs += event.metrics["samples"]
        elif isinstance(event, Progress) and time.monotonic() - self._written_at >= _PROGRESS_SECONDS:
            values = {"samples": event.samples, "seconds": event.seconds, "logloss": event.logloss, "auc": event.auc}
            if event.rmse is not None:
                values["rmse"] = event.rmse
            self._record("progress", event, values, tag=f"{event.phase.label}_running")

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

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
        self._records.append(record | values)
        self._written_at = time.monotonic()
        # The whole file is written again, since an object store cannot append.
        replace_file(self._path, "".join(json.dumps(record) + "\n" for record in self._records).encode())
        if self._tensorboard:
            self._emit(tag, values, step=trained)
            labels = values.get("labels", {})
            if len(labels) > 1:  # a single label's curves are those of the phase
                for label, own in labels.items():
                    self._emit(f"{tag}/labels/{label}", own, step=trained)

    def _emit(self, tag: str, values: dict[str, Any], step: int) -> None:
        import numpy as np  # a launcher starts its children before it imports NumPy

        for name, value in values.items():
            if isinstance(value, int | float):
                self._tensorboard.emit_scalar(
                    plugin_name="scalars", tag=f"{tag}/{name}", data=np.float32(value), step=step, wall_time=time.time()
                )
        self._tensorboard.flush()


def _precedes_checkpoint(record: dict[str, Any], plan: JobPlan) -> bool:
    phase_and_epoch = (record["phase"], record["epoch"])
    if any(phase_and_epoch == (end.phase.label, end.epoch) for end in plan.state.ended):
        return True
    place = plan.state.place
    if place is None or phase_and_epoch != (place.phase.label, place.epoch):
        return False
    return bool(record["event"] == "progress" and record["samples"] <= place.number * plan.data.pass_size)

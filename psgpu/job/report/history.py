"""A job's metrics as they come: JSON lines in its output, and TensorBoard's events."""

import importlib.util
import json
import time
from typing import Any

from psgpu.checkpoint.checked_files import replace_file
from psgpu.config.job import JobConfig
from psgpu.errors import InputError
from psgpu.system.storage import reading, writing
from psgpu.worker.job_plan import PhaseEnd, Progress, Task

_PROGRESS_SECONDS = 30


def check_tensorboard(config: JobConfig) -> None:
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs an extra: pip install 'psgpu[tensorboard]'")


class History:
    def __init__(self, task: Task) -> None:
        self._path, self._written, self._board = task.output / "metrics.jsonl", time.monotonic(), None
        self._trained = sum(end.metrics["samples"] for end in task.state.ended if end.phase == "train")
        self._records: list[dict[str, Any]] = []
        with reading(self._path):
            lines = self._path.read().splitlines() if self._path.kind else []
        place = task.state.place
        for record in map(json.loads, lines):  # those from before the checkpoint that is resumed
            here = place and (record["phase"], record["epoch"]) == place[:2] and record["event"] == "progress"
            if any(end[:2] == (record["phase"], record["epoch"]) for end in task.state.ended) or (
                place and here and record["samples"] <= place.number * task.pass_size
            ):
                self._records.append(record)
        if task.config.tensorboard:
            from tensorboard.summary import DirectoryOutput

            with writing(task.config.tensorboard):
                self._board = DirectoryOutput(task.config.tensorboard)

    def add(self, event: Progress | PhaseEnd) -> None:
        if isinstance(event, PhaseEnd):
            kind, values = "end", event.metrics
        elif time.monotonic() - self._written >= _PROGRESS_SECONDS:
            kind, values = "progress", {name: getattr(event, name) for name in ("samples", "seconds", "logloss", "auc")}
        else:
            return
        step = self._trained + (values["samples"] if event.phase == "train" else 0)
        self._trained, self._written = step if kind == "end" else self._trained, time.monotonic()
        self._records.append(
            {
                "version": 1,
                "event": kind,
                "phase": event.phase,
                "epoch": event.epoch,
                "trained": step,
                "time": time.time(),
                **values,
            }
        )
        replace_file(self._path, "".join(json.dumps(record) + "\n" for record in self._records).encode())
        if self._board:
            import numpy as np

            group = event.phase if kind == "end" else f"{event.phase}_running"
            for name, value in values.items():
                if value is not None:
                    tag = f"{group}/{name}"
                    self._board.emit_scalar(
                        plugin_name="scalars", tag=tag, data=np.float32(value), step=step, wall_time=time.time()
                    )
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()

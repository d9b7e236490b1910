"""A job's metrics.jsonl, read as each label's learning curves."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from psgpu.dump.output_directory import HISTORY
from psgpu.errors import warn
from psgpu.schema import Loss
from psgpu.system.storage import Location, reading

UNNAMED = "label"  # stands for the first label where nothing says its name
CURVE_METRICS: dict[Loss, tuple[str, ...]] = {"binary": ("logloss", "auc", "gauc"), "squared": ("rmse", "mae")}

_VERSION = 1  # the newest that is read
_LARGEST = 1e30  # of a value that is drawn; NaN and infinities are not


class Curve(NamedTuple):
    trained: list[int]  # the samples trained so far, at each point
    values: list[float]


@dataclass
class LabelHistory:
    loss: Loss
    curves: dict[tuple[str, str], Curve] = field(default_factory=dict)  # by metric and phase
    show_column: str | None = None  # if the job weights each sample by its impressions

    @property
    def has_training(self) -> bool:
        return any(phase == "train" for _, phase in self.curves)


class _Record(msgspec.Struct):
    """The fields that are used of a line. The first label's metrics stand beside them."""

    event: Literal["progress", "end", "pass", "skipped"]
    phase: Literal["train", "eval"]
    trained: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    labels: dict[str, dict[str, Any]] = {}  # progress has none, and nor has any line of the first release
    show_column: str | None = None


class _Measurement(NamedTuple):
    record: _Record
    first: dict[str, Any]  # the first label's metrics


def read_history(output: Location, warns: bool = True) -> dict[str, LabelHistory]:
    """Each label's history, in the job's order. Lines that cannot be read are left out."""
    measurements, problem = _read_measurements(output / HISTORY)
    if problem and warns:
        warn(problem)
    first_name = next((name for record, _ in measurements for name in record.labels), UNNAMED)
    histories: dict[str, LabelHistory] = {}
    for record, first in measurements:
        for name, metrics in (record.labels or {first_name: first}).items():
            is_squared = "predicted_mean" in metrics or (record.event == "progress" and "rmse" in metrics)
            history = histories.setdefault(name, LabelHistory("squared" if is_squared else "binary"))
            if is_squared:  # progress without a labelled sample has not said so
                history.loss = "squared"
            if "shows" in metrics:
                history.show_column = record.show_column
            _add_points(history, record, metrics)
    return histories


def _add_points(history: LabelHistory, record: _Record, metrics: dict[str, Any]) -> None:
    if record.event == "progress" and record.phase != "train":  # a part of an evaluation, of a model that stands still
        return
    for name in CURVE_METRICS[history.loss]:
        value = metrics.get(name)
        if isinstance(value, int | float) and abs(value) <= _LARGEST:
            curve = history.curves.setdefault((name, record.phase), Curve([], []))
            curve.trained.append(record.trained)
            curve.values.append(value)


def _read_measurements(file: Location) -> tuple[list[_Measurement], str | None]:
    """Also returns why some are missing."""
    with reading(file):
        lines = file.read().splitlines() if file.kind == "file" else []
    measurements = []
    damaged_lines = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            content = json.loads(line)
            if content["version"] > _VERSION:
                return [], f"{file}: written by a later release of psgpu, so the report has no learning curves"
            if content["event"] == "pass":  # under --watch. One pass alone is too noisy
                content |= content["rolling"]
            record = msgspec.convert(content, _Record)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
            damaged_lines.append(number)
            continue
        if record.event != "skipped":
            measurements.append(_Measurement(record, content))
    if damaged_lines:
        loss = f"The learning curves lack {len(damaged_lines):,} of its lines."
        return measurements, f"{file}:{damaged_lines[0]}: damaged. {loss}"
    return measurements, None

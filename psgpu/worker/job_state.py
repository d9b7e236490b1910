"""How far a job has come."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from psgpu.checkpoint.records import (
    AdmissionRecord,
    DataFileRecord,
    PhaseEndRecord,
    PlaceRecord,
    PositionRecord,
    ProgressRecord,
)
from psgpu.config.sections import StopMetric
from psgpu.worker.ledger import Ledger


class Phase(enum.Enum):
    """One walk through some files. An epoch is TRAIN and perhaps EVAL; `psgpu-predict` is one PREDICT."""

    TRAIN = enum.auto()
    EVAL = enum.auto()
    PREDICT = enum.auto()

    @property
    def label(self) -> Literal["train", "eval"]:
        """Its name in metrics, dumps and checkpoints. A prediction's metrics are those of an evaluation."""
        return "train" if self is Phase.TRAIN else "eval"

    @property
    def flag(self) -> str:
        """The flag that gives its files."""
        return "--data" if self is Phase.PREDICT else f"--{self.label}"


_STORED_PHASES = {"train": Phase.TRAIN, "eval": Phase.EVAL}  # a prediction writes no checkpoint


class Place(NamedTuple):
    """Names one pass of a job."""

    phase: Phase
    epoch: int  # from 1
    number: int  # of the pass within the phase and epoch, from 0


class Position(NamedTuple):
    """A point between two samples of a phase's files. It means the same for any number of workers and readers."""

    file: int = 0
    start: int = 0  # the byte or row group of that file where reading can begin
    lines: int = 0  # the file's lines before that
    bad_lines: int = 0  # the phase's bad lines before that
    samples: int = 0  # the samples to skip from there


@dataclass(frozen=True)
class PhaseEnd:
    """The result of one phase of one epoch. A worker also sends it to its launcher."""

    phase: Phase
    epoch: int
    metrics: dict[str, Any]


@dataclass(kw_only=True)
class JobState:
    """Every worker has one, and they are alike but for the seconds. Only the worker's loop changes it."""

    place: Place | None  # the next pass, or None when the job is over
    job: str = ""  # its id, once it has begun
    position: Position = field(default_factory=Position)  # where the next pass begins
    steps: int = 0  # of that pass that have been taken, if the job has stopped within it
    seconds: float = 0  # spent in the phase so far
    passes: int = 0  # of training, in all epochs
    ended: list[PhaseEnd] = field(default_factory=list)
    best: int = 0  # under --early-stop, the number of the best checkpoint
    keys_found: float | None = None  # the share of the keys that the loaded tables had
    dumps: dict[str, int] = field(default_factory=dict)  # finished bytes, by path under dump/
    data: dict[str, tuple[DataFileRecord, ...]] = field(default_factory=dict)  # the files, by their phase's label
    earlier_passes: int = 0  # of the jobs that it comes from, so that admission draws anew each day
    not_admitted: Counter[int] = field(default_factory=Counter)  # keys by table id, once for each pass
    evicted: Counter[int] = field(default_factory=Counter)
    # By table id, where a rule counts steps. The tables cannot tell: they may lack the rows of the last ones.
    table_steps: dict[int, int] = field(default_factory=dict)
    ledger: Ledger | None = None  # under --watch, in place of `position` and `data`

    @classmethod
    def from_record(cls, record: ProgressRecord) -> Self:
        place = None
        if record.place:
            place = Place(_STORED_PHASES[record.place.phase], record.place.epoch, record.place.number)
        return cls(
            place=place,
            job=record.job,
            position=Position(**record.position._asdict()),
            steps=record.steps,
            seconds=record.seconds,
            passes=record.passes,
            ended=[PhaseEnd(_STORED_PHASES[end.phase], end.epoch, end.metrics) for end in record.ended],
            best=record.best,
            keys_found=record.keys_found,
            dumps=dict(record.dumps),
            data=dict(record.data),
            earlier_passes=record.admission.earlier_passes,
            not_admitted=Counter(dict(record.admission.not_admitted)),
            evicted=Counter(dict(record.admission.evicted)),
            table_steps=dict(record.table_steps),
            ledger=Ledger.from_record(record.ledger) if record.ledger else None,
        )

    def to_record(self) -> ProgressRecord:
        place = None
        if self.place:
            place = PlaceRecord(self.place.phase.label, self.place.epoch, self.place.number)
        return ProgressRecord(
            place=place,
            job=self.job,
            position=PositionRecord(**self.position._asdict()),
            steps=self.steps,
            seconds=self.seconds,
            passes=self.passes,
            ended=tuple(PhaseEndRecord(end.phase.label, end.epoch, end.metrics) for end in self.ended),
            best=self.best,
            keys_found=self.keys_found,
            dumps=dict(self.dumps),
            data=dict(self.data),
            admission=AdmissionRecord(
                earlier_passes=self.earlier_passes,
                not_admitted=tuple(self.not_admitted.items()),
                evicted=tuple(self.evicted.items()),
            ),
            table_steps=tuple(self.table_steps.items()),
            ledger=self.ledger.to_record() if self.ledger else None,
        )


def deciding_metric(ended: Sequence[PhaseEnd], wanted: StopMetric) -> str | None:
    """Return what the evaluations are compared by: the wanted metric, or else the first that they all have."""
    evaluations = [end.metrics for end in ended if end.phase is Phase.EVAL]
    for name in (wanted, "auc", "logloss", "rmse"):
        if all(metrics.get(name) is not None for metrics in evaluations):
            return name
    return None  # no evaluated sample has the first label


def best_epoch(ended: Sequence[PhaseEnd], wanted: StopMetric) -> int:
    """Return the first of the epochs whose evaluation is best by the `deciding_metric`."""
    evaluations = [end for end in ended if end.phase is Phase.EVAL]
    name = deciding_metric(ended, wanted)
    if name is None:
        return evaluations[0].epoch
    best = max if name in ("auc", "gauc") else min
    return best(evaluations, key=lambda end: end.metrics[name]).epoch

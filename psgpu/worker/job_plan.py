"""What the launcher and a worker tell each other. Importing this does not import torch."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.model_record import model_record
from psgpu.checkpoint.records import (
    DataFileRecord,
    ModelRecord,
    PhaseEndRecord,
    PlaceRecord,
    PositionRecord,
    ProgressRecord,
)
from psgpu.config.job import JobConfig
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.system.storage import Location, locate

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from psgpu.data.columns import Columns
    from psgpu.data.formats.parser import Format
    from psgpu.data.paths import DataFile
    from psgpu.rpc.access import Credentials
    from psgpu.schema import Schema


class Place(NamedTuple):
    phase: Any
    epoch: int  # counted from 1
    number: int  # of the pass within the phase and epoch, from 0


class Position(NamedTuple):
    """A place between two samples of a phase's files, for any number of workers and readers."""

    file: int = 0
    start: int = 0  # the byte or row group where reading can begin
    lines: int = 0  # of the file, before that
    bad_lines: int = 0  # of the phase, before that
    samples: int = 0  # to pass over from there


class PhaseEnd(NamedTuple):
    phase: Any
    epoch: int
    metrics: dict[str, Any]


@dataclass
class JobState:
    """How far a job has come. A checkpoint's manifest holds it."""

    place: Place | None  # of the next pass
    job: str = ""
    position: Position = field(default_factory=Position)
    seconds: float = 0  # spent in the phase so far
    passes: int = 0  # of training, in all epochs
    ended: list[PhaseEnd] = field(default_factory=list)
    best: int = 0  # under --early-stop, the number of the best checkpoint
    keys_found: float | None = None
    dumps: dict[str, int] = field(default_factory=dict)  # finished bytes, by path under dump/
    data: dict[str, tuple[DataFileRecord, ...]] = field(default_factory=dict)  # name, size and fingerprint of each file

    @classmethod
    def from_record(cls, record: ProgressRecord) -> "JobState":
        return cls(
            place=Place(*record.place) if record.place else None,
            job=record.job,
            position=Position(*record.position),
            seconds=record.seconds,
            passes=record.passes,
            ended=[PhaseEnd(*end) for end in record.ended],
            best=record.best,
            keys_found=record.keys_found,
            dumps=dict(record.dumps),
            data=dict(record.data),
        )

    def to_record(self) -> ProgressRecord:
        return ProgressRecord(
            place=PlaceRecord(*self.place) if self.place else None,
            job=self.job,
            position=PositionRecord(*self.position),
            seconds=self.seconds,
            passes=self.passes,
            ended=tuple(PhaseEndRecord(*end) for end in self.ended),
            best=self.best,
            keys_found=self.keys_found,
            dumps=dict(self.dumps),
            data=dict(self.data),
        )


def best_epoch(ended: list[PhaseEnd]) -> int:
    """The first with the highest eval AUC, or where that is undefined, the lowest logloss."""
    evaluations = (end for end in ended if end.phase == "eval")
    return max(
        evaluations, key=lambda end: -end.metrics["logloss"] if end.metrics["auc"] is None else end.metrics["auc"]
    ).epoch


@dataclass(frozen=True)
class Task:
    """A job with everything decided. The config's defaults that depend on data or machine are filled in."""

    config: JobConfig
    descriptor: Descriptor
    format: "Format"
    columns: "Columns"
    files: "dict[str, list[DataFile]]"  # by phase: "train" and "eval", or one of them
    batch_size: int
    pass_size: int
    workers: int  # on all machines
    readers: int  # the most that any worker has
    state: JobState
    checkpoint: Checkpoint | None = None  # what it resumes or starts from
    parts: tuple[str, ...] = ()  # to take from that
    feed: str | None = None  # the text of the feed description
    optional_dumps: tuple[str, ...] = ()  # names to skip if the model lacks them

    @property
    def schema(self) -> "Schema":
        return self.columns.schema

    @property
    def predicting(self) -> bool:
        return "train" not in self.files

    @property
    def output(self) -> Location:
        return locate(self.config.output)

    @property
    def model(self) -> ModelRecord:
        """As a manifest has it."""
        return model_record(asdict(self.config), self.schema)

    @property
    def local_size(self) -> int:
        """Rows in every worker's slice of a batch, with the padding that makes its micro-batches equal."""
        parts = self.config.accumulate_steps or 1
        return -(-self.batch_size // (self.workers * parts)) * parts

    @property
    def dumped_slots(self) -> list[str]:
        """The slots of keys among the dump's fields."""
        return [name for name in self.columns.keys if name in self.config.dump_fields]


class Seat(NamedTuple):
    """A worker process's place in the job."""

    process: int  # over all machines: worker `process // stages`, stage `process % stages`
    gpu: int | None
    cpus: int  # its share
    machine: tuple[int, int] = (0, 1)  # its number, and how many there are
    on_machine: tuple[int, int] = (0, 1)  # the worker's number there, and how many there are
    meeting: str | None = None  # under torchrun, the prefix of this attempt's keys in its store


class Gather(NamedTuple):
    """A launcher's value, which its first worker exchanges for the list of all launchers' values."""

    value: Any


class Ready(NamedTuple):
    """The model is built and checked. Nothing has been written yet."""


class Start(NamedTuple):
    servers: tuple[str, ...]
    credentials: "Credentials"
    job: str
    generation: int
    keep_tables: bool  # as they are, in place of the checkpoint's or of none

    @property
    def stamp(self) -> bytes:
        """The content of job.id while this run is the job's newest."""
        return f"{self.job}\n{self.generation}\n".encode()


class Stop(NamedTuple):
    """Save a checkpoint at the end of this pass, and end."""


class Progress(NamedTuple):
    phase: str
    epoch: int
    samples: int  # over all workers
    seconds: float
    fraction: float
    logloss: float | None  # this and the AUC are of worker 0's samples
    auc: float | None


class Note(NamedTuple):
    text: str


class Done(NamedTuple):
    profile: dict[str, Any]
    state: JobState | None = None  # from each worker's first stage
    root_scope: "dict[str, NDArray[Any]] | None" = None  # from the first process

"""What a launcher and its worker processes tell each other, in the order of a job."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psgpu.worker.job_plan import JobPlan, Rank
from psgpu.worker.job_state import JobState, Phase, PhaseEnd

if TYPE_CHECKING:  # a launcher starts its children before it imports gRPC
    from numpy.typing import NDArray

    from psgpu.client.credentials import Credentials


@dataclass(frozen=True)
class Gather:
    """Under torchrun, to a launcher's first worker: exchange this value with the other launchers."""

    value: Any
    timeout: float


@dataclass(frozen=True)
class Gathered:
    values: list[Any]  # every launcher's
    rendezvous_prefix: str


@dataclass(frozen=True)
class Prepare:
    """To a worker: find the others, and build and check the model."""

    plan: JobPlan
    rank: Rank


@dataclass(frozen=True)
class Ready:
    """The answer to Prepare. Nothing has been written yet."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """To a worker: the launcher holds the lease and has prepared the output."""

    servers: tuple[str, ...]
    credentials: "Credentials"
    job: str
    generation: int  # of the lease
    keep_tables: bool  # train on the servers' rows as they are, and load none

    @property
    def job_file(self) -> bytes:
        """The content of job.id for as long as this run is the job's newest."""
        return f"{self.job}\n{self.generation}\n".encode()


@dataclass(frozen=True)
class Pause:
    """To a worker: save a checkpoint within seconds, and be done."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    phase: Phase
    epoch: int
    samples: int  # in the phase so far, over all workers
    seconds: float
    fraction: float
    logloss: float | None  # this and the next two are of the first target, and of worker 0's samples
    auc: float | None
    rmse: float | None  # only for a squared loss, which has neither of the others


@dataclass(frozen=True, kw_only=True)
class PassEnd:
    """Under --watch, where no phase ends."""

    number: int  # from 0
    file: str
    ends_file: bool
    trained: int  # samples, in the whole job
    metrics: dict[str, Any]
    rolling: dict[str, Any]  # those of the newest passes, with this one


@dataclass(frozen=True)
class SkippedFile:
    """Under --watch: the file, or the rest of it, is not trained as it is now."""

    path: str
    reason: str  # it names the file


@dataclass(frozen=True)
class Note:
    """A line for the user."""

    text: str


@dataclass(frozen=True)
class Caution:
    """A warning. The launcher gives it, so that it reaches a Python caller's logging."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Done:
    """The answer to Start."""

    profile: dict[str, Any]
    state: JobState | None  # from a worker's first stage
    root_scope: "dict[str, NDArray[Any]]"  # from the job's first process; empty from the others


Event = Progress | PhaseEnd | PassEnd | SkippedFile | Note | Caution  # from worker 0, between Start and Done

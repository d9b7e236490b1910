"""What the launcher and a worker tell each other. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from psgpu.config.descriptor import Descriptor
from psgpu.config.job import JobConfig
from psgpu.data.files import DataFile
from psgpu.data.parser import LineFormat
from psgpu.data.schema import Columns, Schema
from psgpu.metrics import Metrics


@dataclass(frozen=True)
class Task:
    """A job with everything decided. The config's defaults that depend on data or machine are filled in."""

    config: JobConfig
    descriptor: Descriptor
    format: LineFormat
    schema: Schema
    columns: Columns
    files: dict[str, list[DataFile]]  # by phase: "train", and "eval" if there is one
    batch_size: int
    pass_size: int
    workers: int
    readers: int

    @property
    def model_arguments(self) -> dict[str, Any]:
        return self.config.model_arg | ({} if self.config.hidden is None else {"hidden": list(self.config.hidden)})

    @property
    def local_size(self) -> int:
        """Rows in every worker's slice of a batch, with the padding that makes its micro-batches equal."""
        parts = self.workers * self.config.accumulate_steps
        return -(-self.batch_size // parts) * self.config.accumulate_steps

    @property
    def dumped_slots(self) -> list[str]:
        """The slots of keys among the dump's fields."""
        return [name for name in self.columns.keys if name in self.config.dump_fields]


class Ready(NamedTuple):
    """The model is built and checked. Nothing has been written yet."""


class Start(NamedTuple):
    servers: tuple[str, ...]
    job: str
    generation: int


class Progress(NamedTuple):
    phase: str
    epoch: int
    samples: int  # over all workers
    seconds: float
    fraction: float
    logloss: float  # this and the AUC are of worker 0's samples
    auc: float | None


class PhaseEnd(NamedTuple):
    phase: str
    epoch: int
    metrics: Metrics


class Done(NamedTuple):
    root_scope: dict[str, NDArray[Any]]  # from worker 0 only
    profile: dict[str, Any]

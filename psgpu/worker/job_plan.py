"""A job in which everything has been decided. The launcher makes it, and each worker gets a copy.

Workers store `options` in checkpoints, and never read them. Importing this imports neither torch nor numba.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.config.model_settings import ModelSettings
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.data.columns import Columns
from psgpu.data.detect.later_files import LaterFiles
from psgpu.data.paths import DataFile
from psgpu.schema import Schema
from psgpu.system.storage import Location
from psgpu.worker.job_state import JobState, Phase, Place
from psgpu.worker.schedule import Schedule

if TYPE_CHECKING:
    from psgpu.data.formats.parser import Format

Part = Literal["tables", "dense", "optimizer"]

JOURNAL = "journal.json"  # in the output of a job with --watch


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    """What a job takes from a checkpoint. The defaults start from nothing."""

    checkpoint: Checkpoint | None = None
    parts: tuple[Part, ...] = ()
    resumes: bool = False  # the checkpoint is the job's own, and says how far it had come

    def source_of(self, part: Part) -> Checkpoint | None:
        """Return the checkpoint if the job takes that part from it."""
        return self.checkpoint if part in self.parts else None

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.resumes else None


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of the samples in its files a phase takes."""

    eval_fraction: float = 0  # the share that is held out
    takes_held_out: bool = False  # and not the others
    negative_rate: float = 1  # the share that it takes of those without a click
    seed: int = 0  # for choosing those


@dataclass(frozen=True, kw_only=True)
class DataPlan:
    format: "Format"
    columns: Columns
    eval_columns: Columns  # the same layout, perhaps without reading the weight
    files: dict[Phase, list[DataFile]]
    selections: dict[Phase, Selection]  # of the phases that do not take every sample
    batch_size: int  # over all workers
    pass_size: int  # a multiple of that
    shuffle: bool
    max_bad_lines: int
    feed_text: str  # the feed description, for checkpoints to keep; empty if the format has none

    def columns_of(self, phase: Phase) -> Columns:
        return self.eval_columns if phase is Phase.EVAL else self.columns


@dataclass(frozen=True, kw_only=True)
class WatchPlan:
    """Of a job with `--watch`. The files of its `DataPlan` are only those from which the format was detected."""

    paths: tuple[str, ...]  # absolute
    not_data: frozenset[str]  # real paths that may lie under those
    later_files: LaterFiles
    settle_seconds: float
    day_offset: float | None  # the seconds after midnight in UTC at which a day ends, if days end
    publish_seconds: float | None
    base_every: int
    kept_bases: int  # 0 removes no publication
    metrics_window: int


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """What a worker keeps from pass to pass. A size of None is chosen by the worker, which knows its machine."""

    keeps_parsed: bool
    directory: str  # keeps parsed passes for later jobs; empty if there is none
    parsed_bytes: int | None
    resident_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """How the dense model takes a step."""

    optimizer: Literal["adam", "adagrad", "sgd"]
    rate: float
    rate_decay: float
    weight_decay: float
    grad_clip: float  # the dense gradient's largest norm; 0 clips nothing
    sparse_l2: float
    negative_rate: float  # the share of the samples without a click that are trained on
    micro_batches: int
    pipeline_schedule: Literal["1f1b", "fthenb"]
    compile: Literal["off", "forward-train", "complete-update"]
    compile_backend: str
    compile_mode: str
    cuda_graph: bool
    comm_hook: str


@dataclass(frozen=True, kw_only=True)
class DumpPlan:
    fields: tuple[str, ...]
    parameters: tuple[str, ...]
    optional: tuple[str, ...]  # names from a trainer description, which are skipped if the model lacks them
    optional_source: str  # that description's path
    file_count: int
    interval: int
    sampling: Literal["id", "random"]
    name: str  # in the files' names; if it is empty, the machine's number stands there
    format: Literal["text", "values", "parquet"]
    decimals: int
    converter: str  # a shell command, or empty
    stores_values: bool  # of the hashed fields' keys

    @property
    def enabled(self) -> bool:
        return bool(self.fields or self.parameters)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The job's worker processes, over all machines."""

    workers: int
    stages: int  # processes of each worker
    readers: int  # the most reader threads that any worker has
    device: Literal["cpu", "cuda"]
    kernels: Literal["numba", "triton"]
    gpu_share: float  # the part of a GPU that one process may use, at most 1


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    descriptor: Descriptor
    data: DataPlan
    watch: WatchPlan | None = None
    cache: CachePlan
    model: ModelSettings
    step: StepPlan
    schedule: Schedule
    dump: DumpPlan
    topology: Topology
    start: StartingPoint
    state: JobState  # before the first pass of this run
    output: Location
    seed: int
    timeout: float
    prefetch: Literal["on", "off", "if a CPU is free"]
    profile: bool
    uses_running_servers: bool  # and not servers of its own
    options: dict[str, Any]  # all of the above as options, for job.toml and manifests

    @property
    def schema(self) -> Schema:
        return self.data.columns.schema

    @property
    def local_size(self) -> int:
        """Rows in every worker's slice of a batch, with the padding that makes all micro-batches equal."""
        micro_batch = math.ceil(self.data.batch_size / (self.topology.workers * self.step.micro_batches))
        return micro_batch * self.step.micro_batches

    @property
    def dumped_slots(self) -> list[str]:
        """The slots whose keys the records need on the host: those among the dump's fields, and the group."""
        columns = self.data.columns
        return [name for name in columns.keys if name in self.dump.fields or name == columns.group]

    @property
    def slots_with_values(self) -> list[str]:
        """The dump's fields whose keys are not the data's own. What they stand for is stored in dump-values/."""
        if not self.dump.stores_values:
            return []
        columns = self.data.columns
        own_keys = self.schema.with_mode("raw") if self.data.format.hashes_keys else columns.parsed
        dumped_as_numbers = ("label", "prediction", *columns.values)
        others = {*own_keys, *dumped_as_numbers}
        return [name for name in columns.keys if name in self.dump.fields and name not in others]

    def needs_samples(self, phase: Phase) -> bool:
        """Whether the host gets each sample or step of that phase: for a dump, for predictions or for gauc."""
        return self.dump.enabled or phase is Phase.PREDICT or self.measures_groups(phase)

    def measures_groups(self, phase: Phase) -> bool:
        """Whether that phase's metrics have gauc."""
        columns = self.data.columns
        has_binary_target = any(target.loss == "binary" for target in self.schema.targets)
        return phase is not Phase.TRAIN and columns.group is not None and columns.labelled and has_binary_target

    def counts_found_keys(self, place: Place) -> bool:
        """Whether the job tells which of that pass's keys the tables have.

        Later epochs would find the same. A resumed job cannot judge a phase of which it has missed the start.
        """
        if place.phase is Phase.TRAIN:
            return self.start.checkpoint is not None and place == self.schedule.first and not self.state.steps
        first = self.state.place
        missed_start = first is not None and first.phase is place.phase and first.number > 0
        return place.epoch == 1 and not missed_start


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One worker process's place in the job, and its share of its machine."""

    process: int  # over all machines
    worker: int  # likewise; a worker has a process for each stage
    device: str  # as torch names it
    cpus: int
    compute_threads: int  # 0 leaves the choice to the worker, which knows the model's size
    readers: int
    machine: int
    machines: int
    worker_on_machine: int
    workers_on_machine: int
    rendezvous_prefix: str  # of this attempt's keys in torchrun's store; empty without other launchers

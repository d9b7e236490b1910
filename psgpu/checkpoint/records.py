"""What manifests and data directories hold, field by field. These classes and `RowOperation` are the stored format.

The rest of the code converts to and from them, so it can change without changing a file. To store something new, add a
field with a default that means what older files meant. A reader ignores fields that it does not know, so any change
that an older psgpu must not overlook is a new version, with a step in `versions.py`.
The named tuples are stored as arrays, whose length is checked, so lengthening one is a new version too.
"""

import sys
import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from psgpu.config.sections import MAX_SEQUENCE_LENGTH
from psgpu.config.table_config import MAX_EMBEDX_DIM, RowPrecision
from psgpu.errors import InputError
from psgpu.schema import CVM_COLUMNS
from psgpu.table.row_operation import RowOperation

Json = dict[str, Any]
Kind = Literal["checkpoint", "base", "delta", "snapshot"]
Record = TypeVar("Record")

# A reader refuses a number outside these bounds. `manifest_checks.py` has the rules that take more than one field.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Epoch = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Text = Annotated[str, msgspec.Meta(min_length=1)]
Unsigned = Annotated[int, msgspec.Meta(ge=0)]  # of 64 bits, a bound that msgspec cannot express


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    name: str
    size: Count
    xxh3: str


@dataclass(frozen=True, kw_only=True)
class ChangeRecord:
    """What happened to one shard's rows between two checkpoints. It needs version 2."""

    operations: tuple[RowOperation, ...]  # on the rows of the earlier files
    removed: str  # the name of a file of keys, whose rows in the earlier files are void
    rows: str  # the name of a file of rows, which replace any earlier ones
    keys: Count  # in these two files


@dataclass(frozen=True, kw_only=True)
class TableRecord:
    id: Unsigned
    seed: Unsigned
    keys: Count
    shards: tuple[str, ...]  # file names; file i holds the keys of shard i
    deleted: tuple[str, ...] = ()  # likewise, the keys that a publication deletes
    changes: tuple[tuple[ChangeRecord, ...], ...] = ()  # likewise, what came after each file, the oldest first

    def __post_init__(self) -> None:
        _check_64_bits("seed", self.seed)


@dataclass(frozen=True, kw_only=True)
class TableSchemaRecord:
    id: int
    slots: tuple[str, ...]
    width: Annotated[int, msgspec.Meta(ge=1, le=CVM_COLUMNS + 1 + MAX_EMBEDX_DIM)]
    embed_w: Count | None
    embedx: Count


@dataclass(frozen=True, kw_only=True)
class SchemaRecord:
    label: str
    show: str | None = None
    weight: str | None = None
    dense: tuple[str, ...]
    dense_widths: tuple[Width, ...]  # one for each of `dense`
    sparse: tuple[str, ...]
    key_modes: tuple[
        Literal["raw", "hashed", "bucket", "quantile", "hour", "weekday", "cross"], ...
    ]  # one for each of `sparse`
    tables: tuple[TableSchemaRecord, ...]
    bucketized: tuple[str, ...] = ()
    dense_transform: Literal["log1p", "none"] = "none"
    list_separator: Text | None = None


@dataclass(frozen=True, kw_only=True)
class FeatureRecord:
    """`Feature` explains the fields."""

    name: str
    table: int
    shares: str | None = None
    pooling: Literal["sum", "mean"] = "sum"
    length: Annotated[int, msgspec.Meta(ge=0, le=MAX_SEQUENCE_LENGTH)] = 0
    padding_key: Unsigned | None = None
    weights: str | None = None
    separator: Text | None = None
    sources: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()
    spelling: Literal["original", "text", "number", "bytes"] = "original"
    printed_lists: bool = False
    coerced: bool = False

    def __post_init__(self) -> None:
        _check_64_bits("padding_key", self.padding_key)


@dataclass(frozen=True, kw_only=True)
class DenseFeatureRecord:
    """`DenseFeature` explains the fields."""

    name: str
    width: Width
    separator: Text | None = None
    coerced: bool = False


@dataclass(frozen=True, kw_only=True)
class TargetRecord:
    name: str
    loss: Literal["binary", "squared"] = "binary"
    weight: Amount = 1.0


@dataclass(frozen=True, kw_only=True)
class DetailsRecord:
    """What a schema has beyond sums of keys and one plain label. It needs version 2."""

    features: tuple[FeatureRecord, ...]  # those that are more than a sum of their own keys
    targets: tuple[TargetRecord, ...]
    click_counts: bool = False
    dense: tuple[DenseFeatureRecord, ...] = ()  # those that are more than plain numbers
    positive: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """What it takes to build the dense model again and to read data for it."""

    options: Json  # the job's, as resolved. One that is absent did not exist yet, and stands at its default
    schema: SchemaRecord
    details: DetailsRecord | None = None


class PlaceRecord(NamedTuple):
    phase: Literal["train", "eval"]
    epoch: Epoch
    number: Count


class PositionRecord(NamedTuple):
    file: Count = 0
    start: Count = 0
    lines: Count = 0
    bad_lines: Count = 0
    samples: Count = 0


class PhaseEndRecord(NamedTuple):
    phase: Literal["train", "eval"]
    epoch: Epoch
    metrics: Json


class DataFileRecord(NamedTuple):
    name: str
    size: Count
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class AdmissionRecord:
    """`JobState` explains the fields. The counts are pairs of a table's id and a number of keys."""

    earlier_passes: Count = 0
    not_admitted: tuple[tuple[int, Count], ...] = ()
    evicted: tuple[tuple[int, Count], ...] = ()


class TrainedFileRecord(NamedTuple):
    """A file that a job with --watch has begun, as it was when it was last read."""

    path: str  # the real one
    size: Count
    modified: int  # in nanoseconds since the epoch
    fingerprint: str
    inode: Unsigned  # 0 in a remote store
    compression: str  # "gzip", "zstd" or ""
    head_size: Count  # of the start of its content after decompression, at most 64 KiB
    head_hash: str  # the XXH3 of that
    number: Count  # among the job's files, from 0
    samples: Count  # the first ones, which have been trained
    finished: bool  # it had no others


@dataclass(frozen=True, kw_only=True)
class LedgerRecord:
    """`Ledger` explains the fields. It needs version 4."""

    files: tuple[TrainedFileRecord, ...]
    gone: tuple[TrainedFileRecord, ...] = ()
    current: str = ""
    forgotten_until: int = 0
    files_begun: Count = 0
    samples: Count = 0
    day_began: Amount
    day_samples: Count = 0
    days: Count = 0


class TakenFileRecord(NamedTuple):
    path: str  # the real one
    size: Count
    arrived: Amount  # in seconds since the epoch. It decides the file's day
    first_pass: Count
    is_new: bool  # none of it had been trained, whatever file had the path before


@dataclass(frozen=True, kw_only=True)
class JournalRecord:
    """The files that a job with --watch has taken lately, in their order."""

    files: tuple[TakenFileRecord, ...]
    passes: Count = 0  # that the job has read, so no publication is of a later one


@dataclass(frozen=True, kw_only=True)
class ProgressRecord:
    """How far the job that wrote a checkpoint had come. `JobState` explains the fields."""

    place: PlaceRecord | None
    job: str
    position: PositionRecord = field(default_factory=PositionRecord)
    steps: Count = 0  # more than 0 needs version 3
    seconds: Amount = 0.0
    passes: Count = 0
    ended: tuple[PhaseEndRecord, ...] = ()
    best: Count = 0
    keys_found: Amount | None = None
    dumps: dict[str, Count] = field(default_factory=dict)
    data: dict[str, tuple[DataFileRecord, ...]] = field(default_factory=dict)
    admission: AdmissionRecord = field(default_factory=AdmissionRecord)
    table_steps: tuple[tuple[int, Count], ...] = ()  # only with a rule that older releases refuse
    ledger: LedgerRecord | None = None  # of a job with --watch


@dataclass(frozen=True, kw_only=True)
class ShardRecord:
    """What a server knew, beside its rows, when it began a snapshot of version 1."""

    shard: tuple[int, int]  # its number, and the number of shards
    checkpoint: str = ""  # the id of the checkpoint that its tables equal
    writer: str = ""  # the job that wrote last, or "client"
    senders: tuple[tuple[str, Unsigned], ...] = ()  # the last push that was applied from each, most recent last

    def __post_init__(self) -> None:
        _check_shard(*self.shard)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The record of a checkpoint, a publication or a server's snapshot."""

    tables: tuple[TableRecord, ...]
    files: tuple[FileRecord, ...]
    kind: Kind = "checkpoint"
    sequence: Count = 0  # the number in its directory's name
    parent: str = ""  # the id of the publication that it follows
    precision: RowPrecision = "fp32"  # of a publication's embedx. Any other needs version 4
    model: ModelRecord | None = None  # absent if there are tables only
    progress: ProgressRecord | None = None  # of a job's own checkpoint
    shard: ShardRecord | None = None  # of a snapshot
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class WriteOrigin:
    """Who wrote some rows. A client's push also has a name and a number, so that it is applied once only."""

    writer: str  # a job's id, or "client"
    sender: str = ""
    sequence: int = 0


@dataclass(frozen=True, kw_only=True)
class RowsEntry:
    """In a log of version 1. Its data are the keys, the resulting rows and their history."""

    table: int
    keys: Count
    origin: WriteOrigin


@dataclass(frozen=True, kw_only=True)
class OperationEntry:
    """In a log of version 1. Its data is a MaintainRequest."""

    fleet_desc: str  # the lease holder's, whose thresholds the operation used


@dataclass(frozen=True, kw_only=True)
class PackedRowsEntry:
    """In a segment. Its data are that many rows, in the form of `tier/disk_rows.py`."""

    table: int
    without_embedx: Count
    with_embedx: Count
    origin: WriteOrigin | None = None  # None if the rows have only moved


@dataclass(frozen=True, kw_only=True)
class TableMaintenance:
    """What one table undergoes, in this order."""

    id: int
    new_seed: Unsigned | None = None  # all rows are deleted, and the table takes this seed
    removed: Count = 0  # this many keys are deleted
    operation: RowOperation | None = None

    def __post_init__(self) -> None:
        _check_64_bits("seed", self.new_seed)


@dataclass(frozen=True, kw_only=True)
class LeaseRecord:
    """An AcquireLeaseRequest that was granted."""

    job: str
    generation: int
    holder: str
    fleet_desc: str


MaintenanceKind = Literal["CLEAR", "SHRINK", "AGE", "PUBLISHED", "SAVED", "EVICT", "LEASE"]


@dataclass(frozen=True, kw_only=True)
class MaintenanceEntry:
    """In a segment: the outcome of a MaintainRequest, or a change of the lease.

    Its data are the removed keys, table after table.
    """

    kind: MaintenanceKind
    job: str
    tables: tuple[TableMaintenance, ...] = ()
    publication: str = ""
    checkpoint: str = ""
    sender: str = ""  # of the request, with its sequence
    sequence: int = 0
    lease: LeaseRecord | None = None  # for LEASE: the one that is held from now on


@dataclass(frozen=True, kw_only=True)
class StateEntry:
    """In a segment: what the server knew beside its rows. Its data is a JSON object of each sender's last sequence."""

    seeds: tuple[tuple[int, Unsigned], ...]  # each table's id and seed
    checkpoint: str = ""  # as in a ShardRecord
    writer: str = ""
    publication: str = ""  # the id of the one that a delta may follow
    tables_id: str = ""  # these two as in a DescribeReply
    writes: int = 0
    lease: LeaseRecord | None = None
    last_deleted: tuple[int, ...] = ()  # what the last SHRINK or EVICT answered

    def __post_init__(self) -> None:
        for _, seed in self.seeds:
            _check_64_bits("seed", seed)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """What a data directory consists of."""

    shard: tuple[int, int]  # its number, and the number of shards
    fleet_desc: str
    first: Count  # the number of the oldest segment
    sizes: tuple[Count, ...]  # of the segments from there on. The newest may have grown since
    room: tuple[tuple[int, Count], ...] = ()  # tables' ids, and the keys that a restart makes room for in their indexes

    def __post_init__(self) -> None:
        _check_shard(*self.shard)


LogEntry = RowsEntry | OperationEntry
SegmentEntry = PackedRowsEntry | MaintenanceEntry | StateEntry


def manifest_to_json(manifest: Manifest) -> Json:
    """The file has one key, "state", for a job's progress and for a server's shard."""
    content = asdict(manifest)
    progress = content.pop("progress")
    shard = content.pop("shard")
    content["state"] = shard if manifest.kind == "snapshot" else progress
    if manifest.precision == "fp32":
        del content["precision"]
    if manifest.model and not manifest.model.details:
        del content["model"]["details"]
    if manifest.progress and manifest.progress.admission == AdmissionRecord():
        del progress["admission"]
    if manifest.progress and not manifest.progress.steps:
        del progress["steps"]
    if manifest.progress and not manifest.progress.table_steps:
        del progress["table_steps"]
    if manifest.progress and not manifest.progress.ledger:
        del progress["ledger"]
    for table in content["tables"]:
        if not table["changes"]:
            del table["changes"]
    return content


def manifest_version(manifest: Manifest) -> int:
    """Return the oldest version that can hold it, so that older servers follow a job that uses nothing new."""
    if manifest.precision != "fp32" or (manifest.progress and manifest.progress.ledger):
        return 4
    if manifest.progress and manifest.progress.steps:
        return 3
    has_details = manifest.model is not None and manifest.model.details is not None
    has_changes = any(table.changes for table in manifest.tables)
    return 2 if has_details or has_changes else 1


def manifest_from_json(content: Json, source: object) -> Manifest:
    state_field = "shard" if content.get("kind") == "snapshot" else "progress"
    return _from_json(Manifest, content | {state_field: content.get("state")}, source)


def journal_from_json(content: Json, source: object) -> JournalRecord:
    return _from_json(JournalRecord, content, source)


def log_entry_from_json(content: Json, source: object) -> LogEntry:
    if "fleet_desc" in content:
        return _from_json(OperationEntry, content, source)
    return _from_json(RowsEntry, content, source)


def segment_entry_from_json(content: Json, source: object) -> SegmentEntry:
    if "seeds" in content:
        return _from_json(StateEntry, content, source)
    if "kind" in content:
        return _from_json(MaintenanceEntry, content, source)
    return _from_json(PackedRowsEntry, content, source)


def catalog_from_json(content: Json, source: object) -> Catalog:
    catalog = _from_json(Catalog, content, source)
    if not catalog.sizes:
        raise InputError(f"{source}: damaged: it lists no segment")
    # The room only saves time, so a number that the segments cannot fill is no reason to refuse the rows.
    return replace(catalog, room=tuple((table, min(keys, sum(catalog.sizes))) for table, keys in catalog.room))


def _from_json(kind: type[Record], content: Json, source: object) -> Record:
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{source}: damaged: {error}") from None


def _check_shard(number: int, count: int) -> None:
    """msgspec reports a record's ValueError with its place in the file."""
    if not 0 <= number < count < 2**31:
        raise ValueError(f"there is no shard {number} of {count}")


def _check_64_bits(name: str, number: int | None) -> None:
    if number is not None and number >= 2**64:
        raise ValueError(f"a {name} has more than 64 bits")

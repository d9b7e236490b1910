from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Selection(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ALL: _ClassVar[Selection]
    ELIGIBLE: _ClassVar[Selection]
    BASE: _ClassVar[Selection]
    DELTA: _ClassVar[Selection]
ALL: Selection
ELIGIBLE: Selection
BASE: Selection
DELTA: Selection

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("shard", "shards", "fleet_desc", "tables", "generation", "lease_seconds", "checkpoint", "writer", "publication", "read_only", "revision", "changes_since", "instance", "tables_id", "writes", "writes_at_start")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FLEET_DESC_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    PUBLICATION_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    CHANGES_SINCE_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TABLES_ID_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    WRITES_AT_START_FIELD_NUMBER: _ClassVar[int]
    shard: int
    shards: int
    fleet_desc: str
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    generation: int
    lease_seconds: float
    checkpoint: str
    writer: str
    publication: str
    read_only: bool
    revision: int
    changes_since: str
    instance: str
    tables_id: str
    writes: int
    writes_at_start: int
    def __init__(self, shard: _Optional[int] = ..., shards: _Optional[int] = ..., fleet_desc: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., generation: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., checkpoint: _Optional[str] = ..., writer: _Optional[str] = ..., publication: _Optional[str] = ..., read_only: bool = ..., revision: _Optional[int] = ..., changes_since: _Optional[str] = ..., instance: _Optional[str] = ..., tables_id: _Optional[str] = ..., writes: _Optional[int] = ..., writes_at_start: _Optional[int] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("id", "width", "row_words", "seed", "keys", "keys_with_embedx", "bytes", "deleted", "changed", "reads_disk", "steps", "serving_precision")
    ID_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ROW_WORDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEYS_WITH_EMBEDX_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    READS_DISK_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SERVING_PRECISION_FIELD_NUMBER: _ClassVar[int]
    id: int
    width: int
    row_words: int
    seed: int
    keys: int
    keys_with_embedx: int
    bytes: int
    deleted: int
    changed: int
    reads_disk: bool
    steps: int
    serving_precision: str
    def __init__(self, id: _Optional[int] = ..., width: _Optional[int] = ..., row_words: _Optional[int] = ..., seed: _Optional[int] = ..., keys: _Optional[int] = ..., keys_with_embedx: _Optional[int] = ..., bytes: _Optional[int] = ..., deleted: _Optional[int] = ..., changed: _Optional[int] = ..., reads_disk: bool = ..., steps: _Optional[int] = ..., serving_precision: _Optional[str] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("table", "keys", "counts", "found")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    counts: bool
    found: bool
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., counts: bool = ..., found: bool = ...) -> None: ...

class PullReply(_message.Message):
    __slots__ = ("values", "found")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    found: bytes
    def __init__(self, values: _Optional[bytes] = ..., found: _Optional[bytes] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("table", "keys", "grads", "show", "click", "slot", "sender", "sequence", "step")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    SHOW_FIELD_NUMBER: _ClassVar[int]
    CLICK_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    grads: bytes
    show: bytes
    click: bytes
    slot: bytes
    sender: str
    sequence: int
    step: int
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., grads: _Optional[bytes] = ..., show: _Optional[bytes] = ..., click: _Optional[bytes] = ..., slot: _Optional[bytes] = ..., sender: _Optional[str] = ..., sequence: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class PushReply(_message.Message):
    __slots__ = ("writes",)
    WRITES_FIELD_NUMBER: _ClassVar[int]
    writes: int
    def __init__(self, writes: _Optional[int] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("job", "generation")
    JOB_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    job: str
    generation: int
    def __init__(self, job: _Optional[str] = ..., generation: _Optional[int] = ...) -> None: ...

class AcquireLeaseRequest(_message.Message):
    __slots__ = ("lease", "holder", "fleet_desc")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    FLEET_DESC_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    holder: str
    fleet_desc: str
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., holder: _Optional[str] = ..., fleet_desc: _Optional[str] = ...) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "omit_absent")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    OMIT_ABSENT_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    omit_absent: bool
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., omit_absent: bool = ...) -> None: ...

class ReadRowsReply(_message.Message):
    __slots__ = ("rows", "found", "initial_row")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ROW_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    found: bytes
    initial_row: bytes
    def __init__(self, rows: _Optional[bytes] = ..., found: _Optional[bytes] = ..., initial_row: _Optional[bytes] = ...) -> None: ...

class ReadScoresRequest(_message.Message):
    __slots__ = ("table", "keys")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ...) -> None: ...

class ReadScoresReply(_message.Message):
    __slots__ = ("found", "scores")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    found: bytes
    scores: bytes
    def __init__(self, found: _Optional[bytes] = ..., scores: _Optional[bytes] = ...) -> None: ...

class WriteRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "rows", "lease", "history", "sender", "sequence")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    rows: bytes
    lease: Lease
    history: bytes
    sender: str
    sequence: int
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., history: _Optional[bytes] = ..., sender: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class WriteRowsReply(_message.Message):
    __slots__ = ("writes",)
    WRITES_FIELD_NUMBER: _ClassVar[int]
    writes: int
    def __init__(self, writes: _Optional[int] = ...) -> None: ...

class ScanRowsRequest(_message.Message):
    __slots__ = ("table", "start", "selection")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    table: int
    start: int
    selection: Selection
    def __init__(self, table: _Optional[int] = ..., start: _Optional[int] = ..., selection: _Optional[_Union[Selection, str]] = ...) -> None: ...

class ScanRowsReply(_message.Message):
    __slots__ = ("keys", "rows", "history", "next")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    rows: bytes
    history: bytes
    next: int
    def __init__(self, keys: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., history: _Optional[bytes] = ..., next: _Optional[int] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("table", "keys")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ...) -> None: ...

class LocateReply(_message.Message):
    __slots__ = ("regions",)
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    regions: bytes
    def __init__(self, regions: _Optional[bytes] = ...) -> None: ...

class FreezeRequest(_message.Message):
    __slots__ = ("lease", "changes_since", "sender", "sequence")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_SINCE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    changes_since: str
    sender: str
    sequence: int
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., changes_since: _Optional[str] = ..., sender: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class FreezeReply(_message.Message):
    __slots__ = ("tables", "writes")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[FrozenTable]
    writes: int
    def __init__(self, tables: _Optional[_Iterable[_Union[FrozenTable, _Mapping]]] = ..., writes: _Optional[int] = ...) -> None: ...

class FrozenTable(_message.Message):
    __slots__ = ("keys", "operations")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    keys: int
    operations: _containers.RepeatedCompositeFieldContainer[RowOperation]
    def __init__(self, keys: _Optional[int] = ..., operations: _Optional[_Iterable[_Union[RowOperation, _Mapping]]] = ...) -> None: ...

class RowOperation(_message.Message):
    __slots__ = ("kind", "rate", "nonclk_coeff", "click_coeff", "least_score", "most_unseen_days", "least_delta_score")
    KIND_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    NONCLK_COEFF_FIELD_NUMBER: _ClassVar[int]
    CLICK_COEFF_FIELD_NUMBER: _ClassVar[int]
    LEAST_SCORE_FIELD_NUMBER: _ClassVar[int]
    MOST_UNSEEN_DAYS_FIELD_NUMBER: _ClassVar[int]
    LEAST_DELTA_SCORE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    rate: float
    nonclk_coeff: float
    click_coeff: float
    least_score: float
    most_unseen_days: float
    least_delta_score: float
    def __init__(self, kind: _Optional[str] = ..., rate: _Optional[float] = ..., nonclk_coeff: _Optional[float] = ..., click_coeff: _Optional[float] = ..., least_score: _Optional[float] = ..., most_unseen_days: _Optional[float] = ..., least_delta_score: _Optional[float] = ...) -> None: ...

class ScanFrozenRequest(_message.Message):
    __slots__ = ("lease", "table", "start", "removed")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    table: int
    start: int
    removed: bool
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., table: _Optional[int] = ..., start: _Optional[int] = ..., removed: bool = ...) -> None: ...

class CountRanksRequest(_message.Message):
    __slots__ = ("lease", "table", "keys", "bounds")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    table: int
    keys: int
    bounds: bytes
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., table: _Optional[int] = ..., keys: _Optional[int] = ..., bounds: _Optional[bytes] = ...) -> None: ...

class CountRanksReply(_message.Message):
    __slots__ = ("counts",)
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    counts: bytes
    def __init__(self, counts: _Optional[bytes] = ...) -> None: ...

class MaintainRequest(_message.Message):
    __slots__ = ("lease", "operation", "seeds", "selection", "publication", "checkpoint", "expected_keys", "frozen", "table", "keys", "cut", "sender", "sequence")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[MaintainRequest.Operation]
        CLEAR: _ClassVar[MaintainRequest.Operation]
        SHRINK: _ClassVar[MaintainRequest.Operation]
        COUNT_STALE: _ClassVar[MaintainRequest.Operation]
        AGE: _ClassVar[MaintainRequest.Operation]
        PUBLISHED: _ClassVar[MaintainRequest.Operation]
        SAVED: _ClassVar[MaintainRequest.Operation]
        EVICT: _ClassVar[MaintainRequest.Operation]
        NOT_ADMITTED: _ClassVar[MaintainRequest.Operation]
    NONE: MaintainRequest.Operation
    CLEAR: MaintainRequest.Operation
    SHRINK: MaintainRequest.Operation
    COUNT_STALE: MaintainRequest.Operation
    AGE: MaintainRequest.Operation
    PUBLISHED: MaintainRequest.Operation
    SAVED: MaintainRequest.Operation
    EVICT: MaintainRequest.Operation
    NOT_ADMITTED: MaintainRequest.Operation
    LEASE_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    PUBLICATION_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_KEYS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    operation: MaintainRequest.Operation
    seeds: _containers.RepeatedScalarFieldContainer[int]
    selection: Selection
    publication: str
    checkpoint: str
    expected_keys: _containers.RepeatedScalarFieldContainer[int]
    frozen: bool
    table: int
    keys: int
    cut: int
    sender: str
    sequence: int
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., operation: _Optional[_Union[MaintainRequest.Operation, str]] = ..., seeds: _Optional[_Iterable[int]] = ..., selection: _Optional[_Union[Selection, str]] = ..., publication: _Optional[str] = ..., checkpoint: _Optional[str] = ..., expected_keys: _Optional[_Iterable[int]] = ..., frozen: bool = ..., table: _Optional[int] = ..., keys: _Optional[int] = ..., cut: _Optional[int] = ..., sender: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class MaintainReply(_message.Message):
    __slots__ = ("deleted", "writes")
    DELETED_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    deleted: _containers.RepeatedScalarFieldContainer[int]
    writes: int
    def __init__(self, deleted: _Optional[_Iterable[int]] = ..., writes: _Optional[int] = ...) -> None: ...

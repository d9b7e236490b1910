from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("shard", "shards", "fleet_desc", "tables", "generation", "lease_seconds")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FLEET_DESC_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    shard: int
    shards: int
    fleet_desc: str
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    generation: int
    lease_seconds: float
    def __init__(self, shard: _Optional[int] = ..., shards: _Optional[int] = ..., fleet_desc: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., generation: _Optional[int] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("id", "width", "row_words", "seed", "keys", "keys_with_embedx", "bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ROW_WORDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEYS_WITH_EMBEDX_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    width: int
    row_words: int
    seed: int
    keys: int
    keys_with_embedx: int
    bytes: int
    def __init__(self, id: _Optional[int] = ..., width: _Optional[int] = ..., row_words: _Optional[int] = ..., seed: _Optional[int] = ..., keys: _Optional[int] = ..., keys_with_embedx: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("table", "keys", "counts")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    counts: bool
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., counts: bool = ...) -> None: ...

class PullReply(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    def __init__(self, values: _Optional[bytes] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("table", "keys", "grads", "show", "click", "slot")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    SHOW_FIELD_NUMBER: _ClassVar[int]
    CLICK_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    grads: bytes
    show: bytes
    click: bytes
    slot: bytes
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., grads: _Optional[bytes] = ..., show: _Optional[bytes] = ..., click: _Optional[bytes] = ..., slot: _Optional[bytes] = ...) -> None: ...

class PushReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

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
    __slots__ = ("table", "keys")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ...) -> None: ...

class ReadRowsReply(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    def __init__(self, rows: _Optional[bytes] = ...) -> None: ...

class WriteRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "rows", "lease")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    table: int
    keys: bytes
    rows: bytes
    lease: Lease
    def __init__(self, table: _Optional[int] = ..., keys: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class WriteRowsReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScanRowsRequest(_message.Message):
    __slots__ = ("table", "start")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    table: int
    start: int
    def __init__(self, table: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class ScanRowsReply(_message.Message):
    __slots__ = ("keys", "rows", "history")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    rows: bytes
    history: bytes
    def __init__(self, keys: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., history: _Optional[bytes] = ...) -> None: ...

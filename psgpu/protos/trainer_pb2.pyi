from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TrainerDesc(_message.Message):
    __slots__ = ("class_name", "device_worker_name", "debug", "fetch_config", "mpi_rank", "dump_fields_path", "dump_fields", "dump_converter", "dump_param", "mpi_size", "dump_file_num", "check_nan_var_names", "enable_random_dump", "random_with_lineid", "dump_interval", "worker_places", "user_define_dump_filename", "fleet_desc", "is_dump_in_simple_mode", "dump_fields_mode", "dump_num_decimals", "hogwild_param", "downpour_param")
    CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    DEBUG_FIELD_NUMBER: _ClassVar[int]
    FETCH_CONFIG_FIELD_NUMBER: _ClassVar[int]
    MPI_RANK_FIELD_NUMBER: _ClassVar[int]
    DUMP_FIELDS_PATH_FIELD_NUMBER: _ClassVar[int]
    DUMP_FIELDS_FIELD_NUMBER: _ClassVar[int]
    DUMP_CONVERTER_FIELD_NUMBER: _ClassVar[int]
    DUMP_PARAM_FIELD_NUMBER: _ClassVar[int]
    MPI_SIZE_FIELD_NUMBER: _ClassVar[int]
    DUMP_FILE_NUM_FIELD_NUMBER: _ClassVar[int]
    CHECK_NAN_VAR_NAMES_FIELD_NUMBER: _ClassVar[int]
    ENABLE_RANDOM_DUMP_FIELD_NUMBER: _ClassVar[int]
    RANDOM_WITH_LINEID_FIELD_NUMBER: _ClassVar[int]
    DUMP_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    WORKER_PLACES_FIELD_NUMBER: _ClassVar[int]
    USER_DEFINE_DUMP_FILENAME_FIELD_NUMBER: _ClassVar[int]
    FLEET_DESC_FIELD_NUMBER: _ClassVar[int]
    IS_DUMP_IN_SIMPLE_MODE_FIELD_NUMBER: _ClassVar[int]
    DUMP_FIELDS_MODE_FIELD_NUMBER: _ClassVar[int]
    DUMP_NUM_DECIMALS_FIELD_NUMBER: _ClassVar[int]
    HOGWILD_PARAM_FIELD_NUMBER: _ClassVar[int]
    DOWNPOUR_PARAM_FIELD_NUMBER: _ClassVar[int]
    class_name: str
    device_worker_name: str
    debug: bool
    fetch_config: FetchConfig
    mpi_rank: int
    dump_fields_path: str
    dump_fields: _containers.RepeatedScalarFieldContainer[str]
    dump_converter: str
    dump_param: _containers.RepeatedScalarFieldContainer[str]
    mpi_size: int
    dump_file_num: int
    check_nan_var_names: _containers.RepeatedScalarFieldContainer[str]
    enable_random_dump: bool
    random_with_lineid: bool
    dump_interval: int
    worker_places: _containers.RepeatedScalarFieldContainer[int]
    user_define_dump_filename: str
    fleet_desc: str
    is_dump_in_simple_mode: bool
    dump_fields_mode: str
    dump_num_decimals: int
    hogwild_param: HogwildWorkerParameter
    downpour_param: DownpourWorkerParameter
    def __init__(self, class_name: _Optional[str] = ..., device_worker_name: _Optional[str] = ..., debug: bool = ..., fetch_config: _Optional[_Union[FetchConfig, _Mapping]] = ..., mpi_rank: _Optional[int] = ..., dump_fields_path: _Optional[str] = ..., dump_fields: _Optional[_Iterable[str]] = ..., dump_converter: _Optional[str] = ..., dump_param: _Optional[_Iterable[str]] = ..., mpi_size: _Optional[int] = ..., dump_file_num: _Optional[int] = ..., check_nan_var_names: _Optional[_Iterable[str]] = ..., enable_random_dump: bool = ..., random_with_lineid: bool = ..., dump_interval: _Optional[int] = ..., worker_places: _Optional[_Iterable[int]] = ..., user_define_dump_filename: _Optional[str] = ..., fleet_desc: _Optional[str] = ..., is_dump_in_simple_mode: bool = ..., dump_fields_mode: _Optional[str] = ..., dump_num_decimals: _Optional[int] = ..., hogwild_param: _Optional[_Union[HogwildWorkerParameter, _Mapping]] = ..., downpour_param: _Optional[_Union[DownpourWorkerParameter, _Mapping]] = ...) -> None: ...

class HogwildWorkerParameter(_message.Message):
    __slots__ = ("skip_ops", "stat_var_names")
    SKIP_OPS_FIELD_NUMBER: _ClassVar[int]
    STAT_VAR_NAMES_FIELD_NUMBER: _ClassVar[int]
    skip_ops: _containers.RepeatedScalarFieldContainer[str]
    stat_var_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, skip_ops: _Optional[_Iterable[str]] = ..., stat_var_names: _Optional[_Iterable[str]] = ...) -> None: ...

class DownpourWorkerParameter(_message.Message):
    __slots__ = ("skip_ops", "stat_var_names")
    SKIP_OPS_FIELD_NUMBER: _ClassVar[int]
    STAT_VAR_NAMES_FIELD_NUMBER: _ClassVar[int]
    skip_ops: _containers.RepeatedScalarFieldContainer[str]
    stat_var_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, skip_ops: _Optional[_Iterable[str]] = ..., stat_var_names: _Optional[_Iterable[str]] = ...) -> None: ...

class FetchConfig(_message.Message):
    __slots__ = ("fetch_var_names",)
    FETCH_VAR_NAMES_FIELD_NUMBER: _ClassVar[int]
    fetch_var_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, fetch_var_names: _Optional[_Iterable[str]] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TableType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PS_SPARSE_TABLE: _ClassVar[TableType]
    PS_DENSE_TABLE: _ClassVar[TableType]
    PS_OTHER_TABLE: _ClassVar[TableType]

class FsApiType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    HDFS: _ClassVar[FsApiType]
    AFS: _ClassVar[FsApiType]
PS_SPARSE_TABLE: TableType
PS_DENSE_TABLE: TableType
PS_OTHER_TABLE: TableType
HDFS: FsApiType
AFS: FsApiType

class PSParameter(_message.Message):
    __slots__ = ("worker_class", "server_class", "instance_class", "init_gflags", "worker_param", "server_param", "trainer_param", "fs_client_param", "mpi_psinst_param")
    WORKER_CLASS_FIELD_NUMBER: _ClassVar[int]
    SERVER_CLASS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_CLASS_FIELD_NUMBER: _ClassVar[int]
    INIT_GFLAGS_FIELD_NUMBER: _ClassVar[int]
    WORKER_PARAM_FIELD_NUMBER: _ClassVar[int]
    SERVER_PARAM_FIELD_NUMBER: _ClassVar[int]
    TRAINER_PARAM_FIELD_NUMBER: _ClassVar[int]
    FS_CLIENT_PARAM_FIELD_NUMBER: _ClassVar[int]
    MPI_PSINST_PARAM_FIELD_NUMBER: _ClassVar[int]
    worker_class: str
    server_class: str
    instance_class: str
    init_gflags: str
    worker_param: WorkerParameter
    server_param: ServerParameter
    trainer_param: _containers.RepeatedCompositeFieldContainer[DownpourTrainerParameter]
    fs_client_param: FsClientParameter
    mpi_psinst_param: MpiInstanceParameter
    def __init__(self, worker_class: _Optional[str] = ..., server_class: _Optional[str] = ..., instance_class: _Optional[str] = ..., init_gflags: _Optional[str] = ..., worker_param: _Optional[_Union[WorkerParameter, _Mapping]] = ..., server_param: _Optional[_Union[ServerParameter, _Mapping]] = ..., trainer_param: _Optional[_Iterable[_Union[DownpourTrainerParameter, _Mapping]]] = ..., fs_client_param: _Optional[_Union[FsClientParameter, _Mapping]] = ..., mpi_psinst_param: _Optional[_Union[MpiInstanceParameter, _Mapping]] = ...) -> None: ...

class WorkerParameter(_message.Message):
    __slots__ = ("downpour_worker_param",)
    DOWNPOUR_WORKER_PARAM_FIELD_NUMBER: _ClassVar[int]
    downpour_worker_param: DownpourWorkerParameter
    def __init__(self, downpour_worker_param: _Optional[_Union[DownpourWorkerParameter, _Mapping]] = ...) -> None: ...

class DownpourWorkerParameter(_message.Message):
    __slots__ = ("downpour_table_param",)
    DOWNPOUR_TABLE_PARAM_FIELD_NUMBER: _ClassVar[int]
    downpour_table_param: _containers.RepeatedCompositeFieldContainer[TableParameter]
    def __init__(self, downpour_table_param: _Optional[_Iterable[_Union[TableParameter, _Mapping]]] = ...) -> None: ...

class TableAccessorSaveParameter(_message.Message):
    __slots__ = ("param", "converter", "deconverter")
    PARAM_FIELD_NUMBER: _ClassVar[int]
    CONVERTER_FIELD_NUMBER: _ClassVar[int]
    DECONVERTER_FIELD_NUMBER: _ClassVar[int]
    param: int
    converter: str
    deconverter: str
    def __init__(self, param: _Optional[int] = ..., converter: _Optional[str] = ..., deconverter: _Optional[str] = ...) -> None: ...

class SparseCommonSGDRuleParameter(_message.Message):
    __slots__ = ("name", "naive", "adagrad", "adam", "ftrl", "torch_adagrad")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NAIVE_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    FTRL_FIELD_NUMBER: _ClassVar[int]
    TORCH_ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    name: str
    naive: SparseNaiveSGDRuleParameter
    adagrad: SparseAdagradSGDRuleParameter
    adam: SparseAdamSGDParameter
    ftrl: SparseFtrlRuleParameter
    torch_adagrad: TorchAdagradRuleParameter
    def __init__(self, name: _Optional[str] = ..., naive: _Optional[_Union[SparseNaiveSGDRuleParameter, _Mapping]] = ..., adagrad: _Optional[_Union[SparseAdagradSGDRuleParameter, _Mapping]] = ..., adam: _Optional[_Union[SparseAdamSGDParameter, _Mapping]] = ..., ftrl: _Optional[_Union[SparseFtrlRuleParameter, _Mapping]] = ..., torch_adagrad: _Optional[_Union[TorchAdagradRuleParameter, _Mapping]] = ...) -> None: ...

class SparseNaiveSGDRuleParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_range", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_range: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_range: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class SparseAdagradSGDRuleParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_g2sum", "initial_range", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_G2SUM_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_g2sum: float
    initial_range: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_g2sum: _Optional[float] = ..., initial_range: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class SparseAdamSGDParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_range", "beta1_decay_rate", "beta2_decay_rate", "ada_epsilon", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    BETA1_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    BETA2_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    ADA_EPSILON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_range: float
    beta1_decay_rate: float
    beta2_decay_rate: float
    ada_epsilon: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_range: _Optional[float] = ..., beta1_decay_rate: _Optional[float] = ..., beta2_decay_rate: _Optional[float] = ..., ada_epsilon: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class SparseFtrlRuleParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_range", "beta", "l1", "l2", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_range: float
    beta: float
    l1: float
    l2: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_range: _Optional[float] = ..., beta: _Optional[float] = ..., l1: _Optional[float] = ..., l2: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class TorchAdagradRuleParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_range", "initial_g2sum", "ada_epsilon", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_G2SUM_FIELD_NUMBER: _ClassVar[int]
    ADA_EPSILON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_range: float
    initial_g2sum: float
    ada_epsilon: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_range: _Optional[float] = ..., initial_g2sum: _Optional[float] = ..., ada_epsilon: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class ServerParameter(_message.Message):
    __slots__ = ("downpour_server_param",)
    DOWNPOUR_SERVER_PARAM_FIELD_NUMBER: _ClassVar[int]
    downpour_server_param: DownpourServerParameter
    def __init__(self, downpour_server_param: _Optional[_Union[DownpourServerParameter, _Mapping]] = ...) -> None: ...

class DownpourServerParameter(_message.Message):
    __slots__ = ("downpour_table_param", "service_param")
    DOWNPOUR_TABLE_PARAM_FIELD_NUMBER: _ClassVar[int]
    SERVICE_PARAM_FIELD_NUMBER: _ClassVar[int]
    downpour_table_param: _containers.RepeatedCompositeFieldContainer[TableParameter]
    service_param: ServerServiceParameter
    def __init__(self, downpour_table_param: _Optional[_Iterable[_Union[TableParameter, _Mapping]]] = ..., service_param: _Optional[_Union[ServerServiceParameter, _Mapping]] = ...) -> None: ...

class DownpourTrainerParameter(_message.Message):
    __slots__ = ("dense_table", "sparse_table", "push_sparse_per_batch", "push_dense_per_batch", "skip_op", "program_config")
    DENSE_TABLE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLE_FIELD_NUMBER: _ClassVar[int]
    PUSH_SPARSE_PER_BATCH_FIELD_NUMBER: _ClassVar[int]
    PUSH_DENSE_PER_BATCH_FIELD_NUMBER: _ClassVar[int]
    SKIP_OP_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_CONFIG_FIELD_NUMBER: _ClassVar[int]
    dense_table: _containers.RepeatedCompositeFieldContainer[DenseTableParameter]
    sparse_table: _containers.RepeatedCompositeFieldContainer[SparseTableParameter]
    push_sparse_per_batch: int
    push_dense_per_batch: int
    skip_op: _containers.RepeatedScalarFieldContainer[str]
    program_config: _containers.RepeatedCompositeFieldContainer[ProgramConfig]
    def __init__(self, dense_table: _Optional[_Iterable[_Union[DenseTableParameter, _Mapping]]] = ..., sparse_table: _Optional[_Iterable[_Union[SparseTableParameter, _Mapping]]] = ..., push_sparse_per_batch: _Optional[int] = ..., push_dense_per_batch: _Optional[int] = ..., skip_op: _Optional[_Iterable[str]] = ..., program_config: _Optional[_Iterable[_Union[ProgramConfig, _Mapping]]] = ...) -> None: ...

class DenseTableParameter(_message.Message):
    __slots__ = ("table_id", "dense_variable_name", "dense_gradient_variable_name", "fea_dim")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    DENSE_VARIABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    DENSE_GRADIENT_VARIABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    FEA_DIM_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    dense_variable_name: _containers.RepeatedScalarFieldContainer[str]
    dense_gradient_variable_name: _containers.RepeatedScalarFieldContainer[str]
    fea_dim: int
    def __init__(self, table_id: _Optional[int] = ..., dense_variable_name: _Optional[_Iterable[str]] = ..., dense_gradient_variable_name: _Optional[_Iterable[str]] = ..., fea_dim: _Optional[int] = ...) -> None: ...

class SparseTableParameter(_message.Message):
    __slots__ = ("table_id", "feature_dim", "slot_key", "slot_value", "slot_gradient")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    FEATURE_DIM_FIELD_NUMBER: _ClassVar[int]
    SLOT_KEY_FIELD_NUMBER: _ClassVar[int]
    SLOT_VALUE_FIELD_NUMBER: _ClassVar[int]
    SLOT_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    feature_dim: int
    slot_key: _containers.RepeatedScalarFieldContainer[str]
    slot_value: _containers.RepeatedScalarFieldContainer[str]
    slot_gradient: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table_id: _Optional[int] = ..., feature_dim: _Optional[int] = ..., slot_key: _Optional[_Iterable[str]] = ..., slot_value: _Optional[_Iterable[str]] = ..., slot_gradient: _Optional[_Iterable[str]] = ...) -> None: ...

class ProgramConfig(_message.Message):
    __slots__ = ("program_id", "push_sparse_table_id", "push_dense_table_id", "pull_sparse_table_id", "pull_dense_table_id")
    PROGRAM_ID_FIELD_NUMBER: _ClassVar[int]
    PUSH_SPARSE_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    PUSH_DENSE_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    PULL_SPARSE_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    PULL_DENSE_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    program_id: str
    push_sparse_table_id: _containers.RepeatedScalarFieldContainer[int]
    push_dense_table_id: _containers.RepeatedScalarFieldContainer[int]
    pull_sparse_table_id: _containers.RepeatedScalarFieldContainer[int]
    pull_dense_table_id: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, program_id: _Optional[str] = ..., push_sparse_table_id: _Optional[_Iterable[int]] = ..., push_dense_table_id: _Optional[_Iterable[int]] = ..., pull_sparse_table_id: _Optional[_Iterable[int]] = ..., pull_dense_table_id: _Optional[_Iterable[int]] = ...) -> None: ...

class FsClientParameter(_message.Message):
    __slots__ = ("fs_type", "uri", "user", "passwd", "buffer_size", "hadoop_bin", "afs_conf")
    FS_TYPE_FIELD_NUMBER: _ClassVar[int]
    URI_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    PASSWD_FIELD_NUMBER: _ClassVar[int]
    BUFFER_SIZE_FIELD_NUMBER: _ClassVar[int]
    HADOOP_BIN_FIELD_NUMBER: _ClassVar[int]
    AFS_CONF_FIELD_NUMBER: _ClassVar[int]
    fs_type: FsApiType
    uri: str
    user: str
    passwd: str
    buffer_size: int
    hadoop_bin: str
    afs_conf: str
    def __init__(self, fs_type: _Optional[_Union[FsApiType, str]] = ..., uri: _Optional[str] = ..., user: _Optional[str] = ..., passwd: _Optional[str] = ..., buffer_size: _Optional[int] = ..., hadoop_bin: _Optional[str] = ..., afs_conf: _Optional[str] = ...) -> None: ...

class TableParameter(_message.Message):
    __slots__ = ("table_id", "table_class", "shard_num", "accessor", "type", "compress_in_save", "enable_sparse_table_cache", "sparse_table_cache_rate", "sparse_table_cache_file_num", "sparse_table_mem_cache_rate", "tensor", "common", "graph_parameter", "enable_revert", "shard_merge_rate", "use_gpu_graph", "shared_num")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_CLASS_FIELD_NUMBER: _ClassVar[int]
    SHARD_NUM_FIELD_NUMBER: _ClassVar[int]
    ACCESSOR_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    COMPRESS_IN_SAVE_FIELD_NUMBER: _ClassVar[int]
    ENABLE_SPARSE_TABLE_CACHE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLE_CACHE_RATE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLE_CACHE_FILE_NUM_FIELD_NUMBER: _ClassVar[int]
    SPARSE_TABLE_MEM_CACHE_RATE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    COMMON_FIELD_NUMBER: _ClassVar[int]
    GRAPH_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    ENABLE_REVERT_FIELD_NUMBER: _ClassVar[int]
    SHARD_MERGE_RATE_FIELD_NUMBER: _ClassVar[int]
    USE_GPU_GRAPH_FIELD_NUMBER: _ClassVar[int]
    SHARED_NUM_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    table_class: str
    shard_num: int
    accessor: TableAccessorParameter
    type: TableType
    compress_in_save: bool
    enable_sparse_table_cache: bool
    sparse_table_cache_rate: float
    sparse_table_cache_file_num: int
    sparse_table_mem_cache_rate: float
    tensor: TensorAccessorParameter
    common: CommonAccessorParameter
    graph_parameter: GraphParameter
    enable_revert: bool
    shard_merge_rate: float
    use_gpu_graph: bool
    shared_num: int
    def __init__(self, table_id: _Optional[int] = ..., table_class: _Optional[str] = ..., shard_num: _Optional[int] = ..., accessor: _Optional[_Union[TableAccessorParameter, _Mapping]] = ..., type: _Optional[_Union[TableType, str]] = ..., compress_in_save: bool = ..., enable_sparse_table_cache: bool = ..., sparse_table_cache_rate: _Optional[float] = ..., sparse_table_cache_file_num: _Optional[int] = ..., sparse_table_mem_cache_rate: _Optional[float] = ..., tensor: _Optional[_Union[TensorAccessorParameter, _Mapping]] = ..., common: _Optional[_Union[CommonAccessorParameter, _Mapping]] = ..., graph_parameter: _Optional[_Union[GraphParameter, _Mapping]] = ..., enable_revert: bool = ..., shard_merge_rate: _Optional[float] = ..., use_gpu_graph: bool = ..., shared_num: _Optional[int] = ...) -> None: ...

class TableAccessorParameter(_message.Message):
    __slots__ = ("accessor_class", "sparse_sgd_param", "dense_sgd_param", "fea_dim", "embedx_dim", "embedx_threshold", "downpour_accessor_param", "table_accessor_save_param", "sparse_commonsgd_param", "embed_sgd_param", "embedx_sgd_param", "ctr_accessor_param", "graph_sgd_param")
    ACCESSOR_CLASS_FIELD_NUMBER: _ClassVar[int]
    SPARSE_SGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    DENSE_SGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    FEA_DIM_FIELD_NUMBER: _ClassVar[int]
    EMBEDX_DIM_FIELD_NUMBER: _ClassVar[int]
    EMBEDX_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DOWNPOUR_ACCESSOR_PARAM_FIELD_NUMBER: _ClassVar[int]
    TABLE_ACCESSOR_SAVE_PARAM_FIELD_NUMBER: _ClassVar[int]
    SPARSE_COMMONSGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    EMBED_SGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    EMBEDX_SGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    CTR_ACCESSOR_PARAM_FIELD_NUMBER: _ClassVar[int]
    GRAPH_SGD_PARAM_FIELD_NUMBER: _ClassVar[int]
    accessor_class: str
    sparse_sgd_param: SparseSGDRuleParameter
    dense_sgd_param: DenseSGDRuleParameter
    fea_dim: int
    embedx_dim: int
    embedx_threshold: int
    downpour_accessor_param: DownpourTableAccessorParameter
    table_accessor_save_param: _containers.RepeatedCompositeFieldContainer[TableAccessorSaveParameter]
    sparse_commonsgd_param: SparseCommonSGDRuleParameter
    embed_sgd_param: SparseCommonSGDRuleParameter
    embedx_sgd_param: SparseCommonSGDRuleParameter
    ctr_accessor_param: CtrAccessorParameter
    graph_sgd_param: GraphSGDParameter
    def __init__(self, accessor_class: _Optional[str] = ..., sparse_sgd_param: _Optional[_Union[SparseSGDRuleParameter, _Mapping]] = ..., dense_sgd_param: _Optional[_Union[DenseSGDRuleParameter, _Mapping]] = ..., fea_dim: _Optional[int] = ..., embedx_dim: _Optional[int] = ..., embedx_threshold: _Optional[int] = ..., downpour_accessor_param: _Optional[_Union[DownpourTableAccessorParameter, _Mapping]] = ..., table_accessor_save_param: _Optional[_Iterable[_Union[TableAccessorSaveParameter, _Mapping]]] = ..., sparse_commonsgd_param: _Optional[_Union[SparseCommonSGDRuleParameter, _Mapping]] = ..., embed_sgd_param: _Optional[_Union[SparseCommonSGDRuleParameter, _Mapping]] = ..., embedx_sgd_param: _Optional[_Union[SparseCommonSGDRuleParameter, _Mapping]] = ..., ctr_accessor_param: _Optional[_Union[CtrAccessorParameter, _Mapping]] = ..., graph_sgd_param: _Optional[_Union[GraphSGDParameter, _Mapping]] = ...) -> None: ...

class SparseSGDRuleParameter(_message.Message):
    __slots__ = ("learning_rate", "initial_g2sum", "initial_range", "weight_bounds")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INITIAL_G2SUM_FIELD_NUMBER: _ClassVar[int]
    INITIAL_RANGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    initial_g2sum: float
    initial_range: float
    weight_bounds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, learning_rate: _Optional[float] = ..., initial_g2sum: _Optional[float] = ..., initial_range: _Optional[float] = ..., weight_bounds: _Optional[_Iterable[float]] = ...) -> None: ...

class DenseSGDRuleParameter(_message.Message):
    __slots__ = ("name", "adam", "naive", "summary", "moving_average")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    NAIVE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    MOVING_AVERAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    adam: AdamSGDParameter
    naive: NaiveSGDParameter
    summary: SummarySGDParameter
    moving_average: MovingAverageRuleParameter
    def __init__(self, name: _Optional[str] = ..., adam: _Optional[_Union[AdamSGDParameter, _Mapping]] = ..., naive: _Optional[_Union[NaiveSGDParameter, _Mapping]] = ..., summary: _Optional[_Union[SummarySGDParameter, _Mapping]] = ..., moving_average: _Optional[_Union[MovingAverageRuleParameter, _Mapping]] = ...) -> None: ...

class AdamSGDParameter(_message.Message):
    __slots__ = ("learning_rate", "avg_decay_rate", "ada_decay_rate", "ada_epsilon", "mom_decay_rate")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    AVG_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    ADA_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    ADA_EPSILON_FIELD_NUMBER: _ClassVar[int]
    MOM_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    avg_decay_rate: float
    ada_decay_rate: float
    ada_epsilon: float
    mom_decay_rate: float
    def __init__(self, learning_rate: _Optional[float] = ..., avg_decay_rate: _Optional[float] = ..., ada_decay_rate: _Optional[float] = ..., ada_epsilon: _Optional[float] = ..., mom_decay_rate: _Optional[float] = ...) -> None: ...

class NaiveSGDParameter(_message.Message):
    __slots__ = ("learning_rate", "avg_decay_rate")
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    AVG_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    learning_rate: float
    avg_decay_rate: float
    def __init__(self, learning_rate: _Optional[float] = ..., avg_decay_rate: _Optional[float] = ...) -> None: ...

class SummarySGDParameter(_message.Message):
    __slots__ = ("summary_decay_rate",)
    SUMMARY_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    summary_decay_rate: float
    def __init__(self, summary_decay_rate: _Optional[float] = ...) -> None: ...

class MovingAverageRuleParameter(_message.Message):
    __slots__ = ("momentum",)
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    momentum: float
    def __init__(self, momentum: _Optional[float] = ...) -> None: ...

class DownpourTableAccessorParameter(_message.Message):
    __slots__ = ("nonclk_coeff", "click_coeff", "base_threshold", "delta_threshold", "delta_keep_days", "show_click_decay_rate", "delete_threshold", "delete_after_unseen_days", "ssd_unseenday_threshold")
    NONCLK_COEFF_FIELD_NUMBER: _ClassVar[int]
    CLICK_COEFF_FIELD_NUMBER: _ClassVar[int]
    BASE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELTA_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELTA_KEEP_DAYS_FIELD_NUMBER: _ClassVar[int]
    SHOW_CLICK_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    DELETE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELETE_AFTER_UNSEEN_DAYS_FIELD_NUMBER: _ClassVar[int]
    SSD_UNSEENDAY_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    nonclk_coeff: float
    click_coeff: float
    base_threshold: float
    delta_threshold: float
    delta_keep_days: float
    show_click_decay_rate: float
    delete_threshold: float
    delete_after_unseen_days: float
    ssd_unseenday_threshold: int
    def __init__(self, nonclk_coeff: _Optional[float] = ..., click_coeff: _Optional[float] = ..., base_threshold: _Optional[float] = ..., delta_threshold: _Optional[float] = ..., delta_keep_days: _Optional[float] = ..., show_click_decay_rate: _Optional[float] = ..., delete_threshold: _Optional[float] = ..., delete_after_unseen_days: _Optional[float] = ..., ssd_unseenday_threshold: _Optional[int] = ...) -> None: ...

class ServerServiceParameter(_message.Message):
    __slots__ = ("server_class", "client_class", "service_class", "start_server_port", "server_thread_num")
    SERVER_CLASS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_CLASS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    START_SERVER_PORT_FIELD_NUMBER: _ClassVar[int]
    SERVER_THREAD_NUM_FIELD_NUMBER: _ClassVar[int]
    server_class: str
    client_class: str
    service_class: str
    start_server_port: int
    server_thread_num: int
    def __init__(self, server_class: _Optional[str] = ..., client_class: _Optional[str] = ..., service_class: _Optional[str] = ..., start_server_port: _Optional[int] = ..., server_thread_num: _Optional[int] = ...) -> None: ...

class CtrAccessorParameter(_message.Message):
    __slots__ = ("nonclk_coeff", "click_coeff", "base_threshold", "delta_threshold", "delta_keep_days", "show_click_decay_rate", "delete_threshold", "delete_after_unseen_days", "ssd_unseenday_threshold", "show_scale", "zero_init", "load_filter_slots", "save_filter_slots")
    NONCLK_COEFF_FIELD_NUMBER: _ClassVar[int]
    CLICK_COEFF_FIELD_NUMBER: _ClassVar[int]
    BASE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELTA_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELTA_KEEP_DAYS_FIELD_NUMBER: _ClassVar[int]
    SHOW_CLICK_DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    DELETE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DELETE_AFTER_UNSEEN_DAYS_FIELD_NUMBER: _ClassVar[int]
    SSD_UNSEENDAY_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    SHOW_SCALE_FIELD_NUMBER: _ClassVar[int]
    ZERO_INIT_FIELD_NUMBER: _ClassVar[int]
    LOAD_FILTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    SAVE_FILTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    nonclk_coeff: float
    click_coeff: float
    base_threshold: float
    delta_threshold: float
    delta_keep_days: float
    show_click_decay_rate: float
    delete_threshold: float
    delete_after_unseen_days: float
    ssd_unseenday_threshold: int
    show_scale: bool
    zero_init: bool
    load_filter_slots: _containers.RepeatedScalarFieldContainer[float]
    save_filter_slots: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, nonclk_coeff: _Optional[float] = ..., click_coeff: _Optional[float] = ..., base_threshold: _Optional[float] = ..., delta_threshold: _Optional[float] = ..., delta_keep_days: _Optional[float] = ..., show_click_decay_rate: _Optional[float] = ..., delete_threshold: _Optional[float] = ..., delete_after_unseen_days: _Optional[float] = ..., ssd_unseenday_threshold: _Optional[int] = ..., show_scale: bool = ..., zero_init: bool = ..., load_filter_slots: _Optional[_Iterable[float]] = ..., save_filter_slots: _Optional[_Iterable[float]] = ...) -> None: ...

class GraphSGDParameter(_message.Message):
    __slots__ = ("nodeid_slot", "feature_learning_rate")
    NODEID_SLOT_FIELD_NUMBER: _ClassVar[int]
    FEATURE_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    nodeid_slot: int
    feature_learning_rate: float
    def __init__(self, nodeid_slot: _Optional[int] = ..., feature_learning_rate: _Optional[float] = ...) -> None: ...

class TensorAccessorParameter(_message.Message):
    __slots__ = ("feed_var_name", "fetch_var_name", "startup_program_id", "main_program_id", "tensor_table_class")
    FEED_VAR_NAME_FIELD_NUMBER: _ClassVar[int]
    FETCH_VAR_NAME_FIELD_NUMBER: _ClassVar[int]
    STARTUP_PROGRAM_ID_FIELD_NUMBER: _ClassVar[int]
    MAIN_PROGRAM_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_TABLE_CLASS_FIELD_NUMBER: _ClassVar[int]
    feed_var_name: str
    fetch_var_name: str
    startup_program_id: int
    main_program_id: int
    tensor_table_class: str
    def __init__(self, feed_var_name: _Optional[str] = ..., fetch_var_name: _Optional[str] = ..., startup_program_id: _Optional[int] = ..., main_program_id: _Optional[int] = ..., tensor_table_class: _Optional[str] = ...) -> None: ...

class CommonAccessorParameter(_message.Message):
    __slots__ = ("name", "table_name", "attributes", "params", "dims", "initializers", "entry", "trainer_num", "sync", "table_num", "table_dim", "attr")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    INITIALIZERS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    TRAINER_NUM_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    TABLE_NUM_FIELD_NUMBER: _ClassVar[int]
    TABLE_DIM_FIELD_NUMBER: _ClassVar[int]
    ATTR_FIELD_NUMBER: _ClassVar[int]
    name: str
    table_name: str
    attributes: _containers.RepeatedScalarFieldContainer[str]
    params: _containers.RepeatedScalarFieldContainer[str]
    dims: _containers.RepeatedScalarFieldContainer[int]
    initializers: _containers.RepeatedScalarFieldContainer[str]
    entry: str
    trainer_num: int
    sync: bool
    table_num: int
    table_dim: int
    attr: str
    def __init__(self, name: _Optional[str] = ..., table_name: _Optional[str] = ..., attributes: _Optional[_Iterable[str]] = ..., params: _Optional[_Iterable[str]] = ..., dims: _Optional[_Iterable[int]] = ..., initializers: _Optional[_Iterable[str]] = ..., entry: _Optional[str] = ..., trainer_num: _Optional[int] = ..., sync: bool = ..., table_num: _Optional[int] = ..., table_dim: _Optional[int] = ..., attr: _Optional[str] = ...) -> None: ...

class GraphParameter(_message.Message):
    __slots__ = ("task_pool_size", "edge_types", "node_types", "use_cache", "cache_size_limit", "cache_ttl", "graph_feature", "table_name", "table_type", "shard_num", "search_level", "build_sampler_on_cpu")
    TASK_POOL_SIZE_FIELD_NUMBER: _ClassVar[int]
    EDGE_TYPES_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPES_FIELD_NUMBER: _ClassVar[int]
    USE_CACHE_FIELD_NUMBER: _ClassVar[int]
    CACHE_SIZE_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CACHE_TTL_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FEATURE_FIELD_NUMBER: _ClassVar[int]
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_NUM_FIELD_NUMBER: _ClassVar[int]
    SEARCH_LEVEL_FIELD_NUMBER: _ClassVar[int]
    BUILD_SAMPLER_ON_CPU_FIELD_NUMBER: _ClassVar[int]
    task_pool_size: int
    edge_types: _containers.RepeatedScalarFieldContainer[str]
    node_types: _containers.RepeatedScalarFieldContainer[str]
    use_cache: bool
    cache_size_limit: int
    cache_ttl: int
    graph_feature: _containers.RepeatedCompositeFieldContainer[GraphFeature]
    table_name: str
    table_type: str
    shard_num: int
    search_level: int
    build_sampler_on_cpu: bool
    def __init__(self, task_pool_size: _Optional[int] = ..., edge_types: _Optional[_Iterable[str]] = ..., node_types: _Optional[_Iterable[str]] = ..., use_cache: bool = ..., cache_size_limit: _Optional[int] = ..., cache_ttl: _Optional[int] = ..., graph_feature: _Optional[_Iterable[_Union[GraphFeature, _Mapping]]] = ..., table_name: _Optional[str] = ..., table_type: _Optional[str] = ..., shard_num: _Optional[int] = ..., search_level: _Optional[int] = ..., build_sampler_on_cpu: bool = ...) -> None: ...

class GraphFeature(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: _containers.RepeatedScalarFieldContainer[str]
    dtype: _containers.RepeatedScalarFieldContainer[str]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[_Iterable[str]] = ..., dtype: _Optional[_Iterable[str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class MpiInstanceParameter(_message.Message):
    __slots__ = ("nodes", "proc_per_node", "worker_num", "server_num", "server_worker_mode")
    NODES_FIELD_NUMBER: _ClassVar[int]
    PROC_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    WORKER_NUM_FIELD_NUMBER: _ClassVar[int]
    SERVER_NUM_FIELD_NUMBER: _ClassVar[int]
    SERVER_WORKER_MODE_FIELD_NUMBER: _ClassVar[int]
    nodes: int
    proc_per_node: int
    worker_num: int
    server_num: int
    server_worker_mode: int
    def __init__(self, nodes: _Optional[int] = ..., proc_per_node: _Optional[int] = ..., worker_num: _Optional[int] = ..., server_num: _Optional[int] = ..., server_worker_mode: _Optional[int] = ...) -> None: ...

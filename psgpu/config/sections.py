"""The options of jobs, in the sections of a TOML file.

A default of None leaves the choice to the data, the machine or a checkpoint. `psgpu/job/resolve/` makes it.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from psgpu.config.options import Inherit, Options, option
from psgpu.config.table_config import MAX_EMBEDX_DIM, RULES, RowPrecision, RuleName
from psgpu.schema import Loss, Pooling

MAX_SEED = 2**63 - 1
MAX_SEQUENCE_LENGTH = 4096
# For an option that decides what the model is given or predicts, and so belongs to its weights.
_PART_OF_MODEL: dict[str, Any] = {"inherit": Inherit.WITH_DENSE, "fixed": True}
FormatName = Literal[
    "multislot",
    "criteo",
    "slot-value",
    "feasign-slot",
    "libsvm",
    "libsvm-positions",
    "libffm",
    "csv",
    "tsv",
    "parquet",
    "arrow",
]
DecimalMark = Literal["point", "comma"]
StopMetric = Literal["auc", "gauc", "logloss"]


@dataclass(frozen=True, kw_only=True)
class Job(Options):
    section = "job"
    fleet_desc: str | None = option(
        None,
        metavar="FILE",
        help="fleet descriptor: Paddle's file of table settings (default: the checkpoint's, or made from the options)",
    )
    train: tuple[str, ...] = option(metavar="PATH", help="training data: files, directories, globs or URIs")
    eval: tuple[str, ...] = option((), metavar="PATH", help="data to evaluate on after each epoch")
    trainer_desc: str | None = option(None, metavar="FILE", help="Paddle TrainerDesc to take options from")
    dry_run: bool = option(
        False, help="print how the columns are read, the tables and the processes, try the model, and stop"
    )


@dataclass(frozen=True, kw_only=True)
class Output(Options):
    section = "result"
    output: str = option(metavar="DIR", help="directory for the results and summary.json")
    overwrite: bool = option(False, help="replace a result that the output directory already holds")
    timeout: float = option(
        300.0, metavar="SECONDS", minimum=1, maximum=10**6, help="longest wait for a worker, a server or a remote file"
    )


@dataclass(frozen=True, kw_only=True)
class Files(Options):
    section = "files"
    format: FormatName | None = option(
        None, metavar="NAME", help=f"{', '.join(get_args(FormatName))} (default: detected)", fixed=True
    )
    data_feed: str | None = option(
        None, metavar="FILE", help="Paddle DataFeedDesc, which lists the columns of MultiSlot text"
    )
    parse_ins_id: bool = option(
        False, help="text lines begin with the sample's id", inherit=Inherit.WITH_SAME_FORMAT, fixed=True
    )
    parse_content: bool = option(
        False,
        help="MultiSlot lines carry a free text before the columns",
        inherit=Inherit.WITH_SAME_FORMAT,
        fixed=True,
    )
    parse_logkey: bool = option(
        False,
        help="MultiSlot lines carry a log key, which becomes the sample's id",
        inherit=Inherit.WITH_SAME_FORMAT,
        fixed=True,
    )
    ins_id: str | None = option(
        None,
        metavar="NAME",
        help="column that names each sample in predictions and dumps (default: FILE:LINE)",
        fixed=True,
    )
    encoding: str | None = option(
        None, metavar="NAME", help="encoding of text files (default: UTF-8, or UTF-16 with a mark)"
    )
    delimiter: str | None = option(
        None,
        metavar="TEXT",
        help=r"what stands between the cells of CSV, such as ::, \t or \x01 (default: detected)",
        fixed=True,
    )
    quote: str | None = option(
        None, metavar="CHARACTER", help="what encloses a cell of CSV, or none (default: detected)", fixed=True
    )
    escape: str | None = option(
        None,
        metavar="CHARACTER",
        help="what makes a quote or a delimiter plain text, or none (default: detected)",
        fixed=True,
    )
    decimal: DecimalMark | None = option(None, help="the decimal mark in CSV (default: detected)", fixed=True)
    columns: tuple[str, ...] = option(
        (), metavar="A,B", help="names for the columns of CSV without a header", fixed=True
    )
    max_bad_lines: int = option(0, minimum=0, maximum=2**62, help="unreadable lines to skip in one reading of the data")
    allow_pipe_command: bool = option(
        False, help="run the shell code of a DataFeedDesc's pipe_command, and of --dump-converter"
    )
    pass_size: int | None = option(
        None,
        metavar="SAMPLES",
        minimum=1,
        maximum=2**31 - 1,
        help="samples in a pass; fewer take less memory (default: about 16 million keys)",
        inherit=Inherit.ON_RESUME,
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class Data(Options):
    section = "data"
    label: str | None = option(
        None,
        metavar="NAME,...",
        help='column to predict, or several (default: "label" or "click")',
        inherit=Inherit.WITH_DENSE,
        fixed=True,
    )
    show: str | None = option(
        None,
        metavar="NAME",
        help='column with the number of impressions that a sample stands for (default: "show"; without one, 1)',
        inherit=Inherit.FOR_TRAINING,
        fixed=True,
    )
    weight: str | None = option(
        None, metavar="NAME", help="column that multiplies each sample's loss", inherit=Inherit.FOR_TRAINING, fixed=True
    )
    dense: tuple[str, ...] | None = option(
        None,
        metavar="A,B",
        help="columns that the model gets as numbers: names, globs or ranges such as 2..301 (default: inferred)",
        inherit=Inherit.WITH_DENSE,
    )
    sparse: tuple[str, ...] | None = option(
        None,
        metavar="C,D",
        help="columns of categories or ids, which get embeddings (default: inferred)",
        inherit=Inherit.WITH_DENSE,
    )
    exclude: tuple[str, ...] = option(
        (), metavar="E,F", help="columns that are no features", inherit=Inherit.WITH_DENSE
    )
    coerce: tuple[str, ...] | None = option(
        None,
        metavar="A,B",
        bare="*",
        help="features in which an unreadable cell counts as missing, and not as a bad line (default: the inferred "
        "ones)",
        inherit=Inherit.WITH_DENSE,
    )
    raw_keys: tuple[str, ...] | None = option(
        None, metavar="C,D", bare="*", help="columns that hold keys already, and are not hashed"
    )
    bucketize: tuple[str, ...] | None = option(
        None,
        metavar="A,B",
        bare="*",
        help="dense features that also get an embedding, for the bucket of their logarithm",
        inherit=Inherit.WITH_DENSE,
    )
    dense_transform: Literal["log1p", "none"] | None = option(
        None,
        help="what is applied to dense features; log1p keeps the sign (default: log1p, but none for Paddle's formats "
        "and libsvm)",
        inherit=Inherit.WITH_DENSE,
    )
    list_separator: str | None = option(
        None,
        metavar="TEXT",
        help="split the text of every column into several values",
        inherit=Inherit.WITH_DENSE,
        fixed=True,
    )
    shuffle: bool = option(True, help="shuffle the samples of each pass", fixed=True)
    negative_rate: float = option(
        1.0,
        metavar="R",
        minimum=1e-6,
        maximum=1,
        help="train on this share of the samples without a click; predictions stay calibrated",
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class Features(Options):
    section = "features"
    share: dict[str, str] = option(
        {},
        metavar="A=B",
        help="feature A uses the embeddings of B, as a history does those of the item; repeatable",
        **_PART_OF_MODEL,
    )
    sequence: dict[str, int] = option(
        {},
        metavar="NAME:LENGTH",
        separator=":",
        minimum=1,
        maximum=MAX_SEQUENCE_LENGTH,
        help="give the model a feature's last embeddings in order, and not their sum; repeatable",
        **_PART_OF_MODEL,
    )
    pooling: dict[str, Pooling] = option(
        {},
        metavar="NAME=HOW",
        help="how a feature's several embeddings are combined: sum (default) or mean; repeatable",
        **_PART_OF_MODEL,
    )
    padding: dict[str, str] = option(
        {}, metavar="NAME=VALUE", help="a value that gets no embedding, like padding_idx; repeatable", **_PART_OF_MODEL
    )
    key_weights: dict[str, str] = option(
        {},
        metavar="NAME=COLUMN",
        help="a column with a factor for each of a feature's values, like per_sample_weights; repeatable",
        **_PART_OF_MODEL,
    )
    lists: dict[str, str] = option(
        {}, metavar="NAME=SEPARATOR", help="split one column's text into several values; repeatable", **_PART_OF_MODEL
    )
    cross: tuple[str, ...] = option(
        (),
        metavar="A*B",
        repeatable=True,
        help="a new feature with an embedding for each combination of values; repeatable",
        **_PART_OF_MODEL,
    )
    time: tuple[str, ...] = option(
        (),
        metavar="A,B",
        repeatable=True,
        help="columns of times, which become the features NAME_hour and NAME_weekday",
        **_PART_OF_MODEL,
    )
    quantiles: int | None = option(
        None,
        minimum=2,
        maximum=4096,
        help="--bucketize makes up to this many buckets with equal shares of the samples",
        **_PART_OF_MODEL,
    )


@dataclass(frozen=True, kw_only=True)
class Targets(Options):
    section = "targets"
    loss: dict[str, Loss] = option(
        {}, metavar="LABEL=LOSS", help="binary (cross-entropy; the default) or squared; repeatable", **_PART_OF_MODEL
    )
    loss_weight: dict[str, float] = option(
        {},
        metavar="LABEL=X",
        minimum=0,
        help="factor on a label's loss (default: 1); repeatable",
        inherit=Inherit.FOR_TRAINING,
        fixed=True,
    )
    positive: tuple[str, ...] = option(
        (),
        metavar="A,B",
        help="the values of the label that mean a click, such as yes or 4,5; others mean none",
        **_PART_OF_MODEL,
    )
    click_counts: bool | None = option(
        None,
        help="labels count clicks among the impressions of --show (default: if the first lines have counts above 1)",
        **_PART_OF_MODEL,
    )


@dataclass(frozen=True, kw_only=True)
class Evaluation(Options):
    section = "evaluation"
    eval_fraction: float | None = option(
        None, minimum=1e-6, maximum=0.999, help="hold this share of --train out, and evaluate on it", fixed=True
    )
    group: str | None = option(
        None,
        metavar="NAME",
        help="also give gauc, the mean AUC within each value of this column, such as the user",
        fixed=True,
    )
    early_stop_metric: StopMetric = option("auc", help="the first label's metric that --early-stop goes by", fixed=True)


@dataclass(frozen=True, kw_only=True)
class Table(Options):
    section = "table"
    embedding_dim: int | None = option(
        None,
        minimum=0,
        maximum=MAX_EMBEDX_DIM,
        help="length of an embedding vector; the model gets one linear weight beside it (default: 8)",
        inherit=Inherit.WITHOUT_DESCRIPTOR,
    )
    sparse_optimizer: RuleName | None = option(
        None,
        metavar="NAME",
        help=f"optimizer of the embeddings: {', '.join(RULES)}. naive is SGD, and those named torch_* step as in "
        "torch.optim (default: adagrad)",
        inherit=Inherit.WITHOUT_DESCRIPTOR,
    )
    sparse_lr: float | None = option(
        None,
        minimum=0,
        help="learning rate of the embeddings (default: 0.05; 0.01 for torch_adagrad, 0.001 for the Adams)",
        inherit=Inherit.WITHOUT_DESCRIPTOR,
    )
    sparse_l1: float | None = option(
        None, minimum=0, help="L1 penalty of --sparse-optimizer ftrl (default: 0)", inherit=Inherit.WITHOUT_DESCRIPTOR
    )
    slot_dim: dict[str, int] = option(
        {},
        metavar="NAME=DIM",
        minimum=0,
        maximum=MAX_EMBEDX_DIM,
        help="another --embedding-dim for one feature; repeatable",
        inherit=Inherit.WITHOUT_DESCRIPTOR | Inherit.FOR_PREDICTION,
    )
    admit_after: int | None = option(
        None,
        minimum=1,
        maximum=2**24,
        help="store a new key if it occurs N times in a pass, and else with the probability occurrences/N",
        fixed=True,
    )
    max_keys: int | None = option(
        None,
        minimum=1,
        maximum=2**62,
        help="most keys in a table; after a pass, those with the lowest score are deleted",
        fixed=True,
    )
    table_slots: dict[str, Any] = option(
        {},
        metavar="ID=A,B",
        help="keep these features in the table with that id in the descriptor; repeatable",
        inherit=Inherit.WITH_DENSE,
    )


@dataclass(frozen=True, kw_only=True)
class Network(Options):
    section = "network"
    model: str | None = option(
        None,
        metavar="NAME",
        help="wide_deep (default), dnn, deepfm, dcn_v2, dlrm, lr, din, bst, mmoe, ple, esmm, FILE.py:Class or "
        "module:Class",
        inherit=Inherit.WITH_DENSE,
        fixed=True,
    )
    hidden: tuple[int, ...] | None = option(
        None,
        metavar="N,N",
        minimum=1,
        help="hidden layer sizes (default: 400,400,400)",
        inherit=Inherit.WITH_SAME_MODEL,
        fixed=True,
    )
    dropout: float | None = option(
        None,
        minimum=0,
        maximum=0.99,
        help="dropout rate after each hidden layer",
        inherit=Inherit.WITH_SAME_MODEL,
        fixed=True,
    )
    batch_norm: bool | None = option(
        None, help="batch norm in each hidden layer", inherit=Inherit.WITH_SAME_MODEL, fixed=True
    )
    use_cvm: bool | None = option(
        None,
        help="also give the model the logarithms of each key's number of occurrences and of its click rate",
        inherit=Inherit.WITH_DENSE,
        fixed=True,
    )
    data_norm: bool | None = option(
        None, help="normalise the model's inputs by running statistics", inherit=Inherit.WITH_DENSE, fixed=True
    )
    model_arg: dict[str, Any] = option(
        {},
        metavar="K=V",
        help="an argument of the model's class; repeatable",
        inherit=Inherit.WITH_SAME_MODEL,
        fixed=True,
    )
    stat_vars: tuple[str, ...] = option(
        (),
        metavar="A,B",
        help="buffers of the model to sum over the workers after each pass",
        inherit=Inherit.WITH_SAME_MODEL,
        fixed=True,
    )


@dataclass(frozen=True, kw_only=True)
class Run(Options):
    section = "run"
    batch_size: int | None = option(
        None,
        minimum=1,
        maximum=2**24,
        help="samples in a step, over all workers (default: 512, or that of --data-feed for each worker)",
        inherit=Inherit.FOR_PREDICTION | Inherit.ON_RESUME,
        fixed=True,
    )
    epochs: int = option(1, minimum=1, help="times to train on the data", fixed=True)
    seed: int = option(0, minimum=0, maximum=MAX_SEED, help="seed of initial values and shuffling", fixed=True)
    dense_optimizer: Literal["adam", "adagrad", "sgd"] = option("adam", help="optimizer of the dense model", fixed=True)
    dense_lr: float = option(0.001, minimum=0, help="learning rate of the dense model", fixed=True)
    dense_lr_decay: float = option(1.0, minimum=0, maximum=1, help="factor on --dense-lr after every step", fixed=True)
    weight_decay: float = option(
        0.0, minimum=0, help="each step shrinks dense weights by this times the rate, as AdamW does", fixed=True
    )
    grad_clip: float | None = option(
        None, metavar="NORM", minimum=1e-12, help="scale the dense gradient down to this norm", fixed=True
    )
    sparse_l2: float = option(0.0, minimum=0, help="L2 penalty on the embeddings that a step touches", fixed=True)
    prefetch: bool | None = option(None, help="prepare the next pass while this one trains (default: if a CPU is free)")
    early_stop: int | None = option(
        None,
        minimum=1,
        help="stop after this many epochs without a better evaluation, and keep the best checkpoint",
        fixed=True,
    )
    tensorboard: str | None = option(None, metavar="DIR", help="local directory for TensorBoard's event files")
    profile: bool = option(False, help="report each worker's time by stage, and write a profiler trace")


@dataclass(frozen=True, kw_only=True)
class Step(Options):
    section = "step"
    kernels: Literal["numba", "triton"] | None = option(
        None, help="embedding kernels (default: triton on CUDA; on the CPU triton is interpreted, and slow)"
    )
    precision: Literal["fp32", "tf32", "bf16"] = option(
        "fp32",
        help="arithmetic of the dense model; tf32 multiplies float32 matrices on a GPU's tensor cores",
        inherit=Inherit.FOR_PREDICTION,
    )
    compile: Literal["off", "forward-train", "complete-update"] = option(
        "off", help="torch.compile the model's forward, or all from forward to the optimizer's step"
    )
    compile_backend: Literal["inductor", "cudagraphs", "aot_eager"] | None = option(
        None, help="backend of torch.compile (default: inductor)"
    )
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = option(
        "default", metavar="MODE", help="inductor's mode: reduce-overhead, max-autotune, max-autotune-no-cudagraphs"
    )
    cuda_graph: bool = option(False, help="record the whole step as a CUDA graph once, and replay it for each batch")
    accumulate_steps: int | None = option(
        None, metavar="K", minimum=1, maximum=4096, help="micro-batches in a batch (default: 1, or 2 for each stage)"
    )
    pipeline_stages: int | None = option(
        None,
        metavar="P",
        minimum=1,
        maximum=64,
        help="processes that a worker's dense model is split over (default: its GPUs)",
    )
    pipeline_schedule: Literal["1f1b", "fthenb"] | None = option(None, help="order of the stages' work (default: 1f1b)")
    comm_hook: str = option(
        "allreduce", metavar="NAME", help="how workers sum dense gradients: allreduce, fp16, bf16 or module:function"
    )


@dataclass(frozen=True, kw_only=True)
class Workers(Options):
    section = "workers"
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", help="where to compute; auto takes the GPUs, if there are any"
    )
    workers: int | None = option(
        None,
        minimum=0,
        maximum=256,
        help="worker processes on this machine; 0 works in this process (default: one for each GPU, or 1)",
    )
    gpus_per_worker: float | None = option(
        None, minimum=0.01, maximum=64, help="below 1, workers share a GPU; above, it has pipeline stages (default: 1)"
    )
    threads_per_worker: int | None = option(
        None, minimum=1, maximum=1024, help="compute threads of a worker (default: from its CPUs and the model's size)"
    )


@dataclass(frozen=True, kw_only=True)
class Readers(Options):
    section = "readers"
    readers: int | None = option(
        None, minimum=1, maximum=256, help="reader threads of a worker (default: its share of the CPUs, up to 16)"
    )


@dataclass(frozen=True, kw_only=True)
class Caches(Options):
    section = "caches"
    cache: bool = option(True, help="keep parsed data for later epochs, in memory or else in temporary files")
    cache_dir: str | None = option(
        None, metavar="DIR", help="local directory that keeps parsed data for later jobs too"
    )
    parsed_memory: str | None = option(
        None, metavar="SIZE", help="a worker's memory for parsed data, such as 4G (default: an eighth of its share)"
    )
    resident_memory: str | None = option(
        None,
        metavar="SIZE",
        help="a worker's device memory for rows that stay between passes (default: with one epoch 0, else an eighth "
        "of its share, or a third of a GPU)",
    )


@dataclass(frozen=True, kw_only=True)
class Servers(Options):
    section = "servers"
    shards: int | None = option(
        None,
        minimum=1,
        maximum=256,
        help="servers to start, which divide the keys among them (default: one per worker)",
    )
    server_threads: int | None = option(None, minimum=2, maximum=1024, help="threads of each server (default: 8 to 32)")
    table_dir: str | None = option(
        None, metavar="DIR", help="local directory that holds all rows while the job runs; needs --cache-memory"
    )
    cache_memory: str | None = option(
        None,
        metavar="SIZE",
        help="how much of --table-dir this machine's servers also hold in memory, such as 8G",
    )


@dataclass(frozen=True, kw_only=True)
class Service(Options):
    section = "service"
    servers: tuple[str, ...] = option(
        (), metavar="HOST:PORT,...", help="running servers of psgpu-serve to use, in the order of their --shard"
    )
    token_file: str | None = option(None, metavar="FILE", help="file with their token (default: $PSGPU_TOKEN)")
    tls_ca: str | None = option(None, metavar="FILE", help="use TLS, and trust this authority")
    tls_cert: str | None = option(None, metavar="FILE", help="own certificate, for mutual TLS")
    tls_key: str | None = option(None, metavar="FILE", help="its private key")


@dataclass(frozen=True, kw_only=True)
class Checkpoints(Options):
    section = "checkpoints"
    checkpoint: bool = option(True, help="write checkpoints")
    checkpoint_every: int | None = option(
        None, minimum=1, help="passes between checkpoints (default: every 30 minutes)"
    )
    keep_checkpoints: int = option(2, minimum=1, help="how many of the newest to keep")
    resume: bool = option(False, help="continue the job in the output directory, or start it")
    init_from: str | None = option(None, metavar="DIR", help="start a new job from this checkpoint")
    init_parts: tuple[Literal["tables", "dense", "optimizer"], ...] | None = option(
        None, metavar="A,B", help="what to take from it: tables, dense, optimizer (default: all that it has)"
    )
    tables: Literal["keep", "replace"] | None = option(None, help="what to do with rows that --servers already hold")
    end_of_day: bool = option(
        False, help="end a day after training, and publish a base if --publish is given", fixed=True
    )
    publish: str | None = option(
        None,
        metavar="DIR",
        help="directory to publish the model in; needs --publish-every, --publish-interval, --end-of-day or "
        "--end-of-day-at",
    )
    publish_every: int | None = option(None, minimum=1, help="passes between deltas")
    publish_precision: RowPrecision = option(
        "fp32", help="precision of the published embedding vectors, in the files and in the servers that load them"
    )


@dataclass(frozen=True, kw_only=True)
class Dump(Options):
    section = "dump"
    dump_fields: tuple[str, ...] = option(
        (),
        metavar="A,B",
        help="record for each sample: label, prediction, columns, or the outputs of submodules",
        fixed=True,
    )
    dump_param: tuple[str, ...] = option(
        (), metavar="A,B", help="record these parameters and buffers after every batch", fixed=True
    )
    dump_file_num: int = option(16, minimum=1, maximum=100_000, help="files in a dump")
    dump_interval: int = option(1, minimum=1, maximum=2**63 - 1, help="keep about one sample in this many", fixed=True)
    dump_sampling: Literal["id", "random"] = option(
        "id", help="choose those by a hash of their id, or at random", fixed=True
    )
    dump_name: str | None = option(None, metavar="NAME", help="replaces the machine's rank in file names", fixed=True)
    dump_format: Literal["text", "values", "parquet"] = option(
        "text", help="text is Paddle's, and values is the same without names", fixed=True
    )
    dump_decimals: int = option(9, minimum=0, maximum=12, help="decimals in the values format", fixed=True)
    dump_converter: str | None = option(
        None, metavar="COMMAND", help="shell command that each dump file is piped through", fixed=True
    )
    dump_values: bool | None = option(
        None,
        help="store the raw values of the dumped categories in dump-values/, so that psgpu-dump prints Paris and not "
        "its key (default: unless there is a --dump-converter)",
        inherit=Inherit.ON_RESUME,
    )

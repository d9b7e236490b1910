"""The options of a training job."""

from dataclasses import dataclass
from typing import Any, Literal

from psgpu.config.options import Options, option
from psgpu.errors import InputError

MAX_SEED = 2**63 - 1
FormatName = Literal["multislot", "criteo"]


@dataclass(frozen=True, kw_only=True)
class _Job(Options):
    section = "job"
    fleet_desc: str = option(metavar="FILE", help="Paddle fleet descriptor, in protobuf text format")
    train: tuple[str, ...] = option(metavar="PATH", help="training data: files, directories or globs")
    eval: tuple[str, ...] = option((), metavar="PATH", help="data to evaluate on after each epoch")
    output: str = option(metavar="DIR", help="directory for the checkpoint, the dumps and summary.json")
    overwrite: bool = option(False, help="replace a result that the output directory already holds")


@dataclass(frozen=True, kw_only=True)
class _Data(Options):
    section = "data"
    format: FormatName | None = option(None, help="file format (default: detected)")
    data_feed: str | None = option(None, metavar="FILE", help="Paddle DataFeedDesc that lists the slots")
    parse_ins_id: bool = option(False, help="MultiSlot lines begin with an instance id")
    parse_content: bool = option(False, help="MultiSlot lines carry a content text before the slots")
    label: str | None = option(None, metavar="NAME", help='label slot (default: "label" or "click")')
    show: str | None = option(None, metavar="NAME", help='show slot (default: "show"; without one, 1)')
    dense: tuple[str, ...] | None = option(
        None,
        metavar="A,B",
        help="dense features: names, globs or ranges such as 2..301 (default: all floats)",
    )
    sparse: tuple[str, ...] | None = option(
        None, metavar="C,D", help="sparse features, named likewise (default: all slots of keys)"
    )
    ins_id: str | None = option(None, metavar="NAME", help="slot whose value is the instance id in dumps")
    pass_size: int | None = option(
        None,
        metavar="SAMPLES",
        minimum=1,
        maximum=2**31 - 1,
        help="samples in a pass (default: about 16 million keys)",
    )
    shuffle: bool = option(True, help="shuffle the samples of each pass")


@dataclass(frozen=True, kw_only=True)
class _Model(Options):
    section = "network"
    model: str | None = option(
        None, metavar="NAME", help="dnn, wide_deep, FILE.py:Class or module:Class (default: wide_deep)"
    )
    hidden: tuple[int, ...] | None = option(
        None, metavar="N,N", minimum=1, help="hidden layer sizes (default: 400,400,400)"
    )
    model_arg: dict[str, Any] = option({}, metavar="K=V", help="an argument of the model's class; repeatable")
    stat_vars: tuple[str, ...] = option((), metavar="A,B", help="model buffers to sum over the workers")


@dataclass(frozen=True, kw_only=True)
class _Run(Options):
    section = "run"
    batch_size: int | None = option(
        None,
        minimum=1,
        maximum=2**24,
        help="samples in a step, over all workers (default: the feed's per worker, or 512)",
    )
    epochs: int = option(1, minimum=1, help="times to train on the data")
    seed: int = option(0, minimum=0, maximum=MAX_SEED, help="seed of initial values and shuffling")
    dense_optimizer: Literal["adam", "adagrad", "sgd"] = option("adam", help="optimizer of the dense model")
    dense_lr: float = option(0.001, minimum=0, help="its learning rate")
    dense_lr_decay: float = option(1.0, minimum=0, maximum=1, help="factor on that rate after every step")
    prefetch: bool = option(True, help="prepare the next pass while this one trains")
    timeout: float = option(
        300.0, metavar="SECONDS", minimum=1, maximum=10**6, help="longest wait for a worker or a server"
    )
    profile: bool = option(False, help="report each worker's time by stage, and write a profiler trace")


@dataclass(frozen=True, kw_only=True)
class _Step(Options):
    section = "step"
    kernels: Literal["numba", "triton"] | None = option(
        None, help="embedding kernels (default: triton on CUDA; on the CPU triton is interpreted, and slow)"
    )
    precision: Literal["fp32", "bf16"] = option("fp32", help="of the dense model's arithmetic")
    compile: Literal["off", "forward-train", "complete-update"] = option(
        "off", help="compile the model's forward, or all from forward to the optimizer's step"
    )
    compile_backend: Literal["inductor", "cudagraphs", "aot_eager"] | None = option(None, help="(default: inductor)")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = option(
        "default", metavar="MODE", help="inductor's mode: reduce-overhead, max-autotune, max-autotune-no-cudagraphs"
    )
    accumulate_steps: int = option(1, metavar="K", minimum=1, maximum=4096, help="micro-batches in a batch")
    comm_hook: str = option("allreduce", metavar="NAME", help="allreduce, fp16, bf16 or module:function")


@dataclass(frozen=True, kw_only=True)
class _Workers(Options):
    section = "workers"
    device: Literal["auto", "cpu", "cuda"] = option("auto", help="where workers compute")
    workers: int | None = option(
        None, minimum=1, maximum=256, help="workers on this machine (default: as many as the GPUs hold, or one)"
    )
    gpus_per_worker: float | None = option(
        None, minimum=0.01, maximum=1, help="below 1, workers share a GPU (default: 1)"
    )
    threads_per_worker: int | None = option(
        None, minimum=1, maximum=1024, help="compute threads of a worker (default: from its share of the CPUs)"
    )


@dataclass(frozen=True, kw_only=True)
class _Readers(Options):
    section = "readers"
    readers: int | None = option(
        None, minimum=1, maximum=256, help="reader threads of a worker (default: its share of the CPUs, up to 16)"
    )


@dataclass(frozen=True, kw_only=True)
class _Servers(Options):
    section = "servers"
    shards: int | None = option(None, minimum=1, maximum=256, help="servers to start (default: one per worker)")
    servers: tuple[str, ...] = option((), metavar="HOST:PORT,...", help="running servers to use, in shard order")


@dataclass(frozen=True, kw_only=True)
class _Dump(Options):
    section = "dump"
    dump_fields: tuple[str, ...] = option(
        (), metavar="A,B", help="per instance: label, prediction, input slots, submodules' outputs"
    )
    dump_param: tuple[str, ...] = option((), metavar="A,B", help="parameters and buffers, after every batch")
    dump_file_num: int = option(16, minimum=1, maximum=100_000, help="files in a dump")
    dump_interval: int = option(1, minimum=1, maximum=2**63 - 1, help="keep about one instance in this many")
    dump_sampling: Literal["id", "random"] = option("id", help="choose them by XXH64 of the id, or at random")
    dump_name: str | None = option(None, metavar="NAME", help="replaces the machine's rank in file names")


@dataclass(frozen=True, kw_only=True)
class JobConfig(_Job, _Data, _Model, _Run, _Step, _Workers, _Readers, _Servers, _Dump):
    """Everything that `psgpu-train` takes, as keyword arguments: `--batch-size` is `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train:
            raise InputError("--train needs at least one path")
        if self.servers and self.shards is not None:
            raise InputError("--shards starts servers and --servers uses running ones; give one of them")
        if self.ins_id and self.parse_ins_id:
            raise InputError("--ins-id and --parse-ins-id both give the instance id; give one of them")
        if self.hidden is not None and "hidden" in self.model_arg:
            raise InputError("--hidden and --model-arg hidden=... are the same setting; give one of them")
        if self.compile == "off" and (self.compile_backend or self.compile_mode != "default"):
            raise InputError("--compile-backend and --compile-mode have no effect without --compile")
        if self.compile_backend not in (None, "inductor") and self.compile_mode != "default":
            raise InputError(
                f"--compile-backend {self.compile_backend} has no mode {self.compile_mode}; only inductor has"
            )
        if self.dump_name and "/" in self.dump_name:
            raise InputError(f'--dump-name is "{self.dump_name}"; it must not contain a slash')
        if not (self.dump_fields or self.dump_param) and (self.dump_interval != 1 or self.dump_name):
            raise InputError("--dump-interval and --dump-name have no effect without --dump-fields or --dump-param")

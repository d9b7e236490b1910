"""What a user asks of a training job, and what a prediction job shares with it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from psgpu.config import sections
from psgpu.config.characters import check_characters
from psgpu.config.life_cycle import LifeCycle
from psgpu.config.options import Field, GivenOptions, converted, flag, optional, size_bytes
from psgpu.config.python_values import Frame, is_frame
from psgpu.config.watching import Watching, day_offset
from psgpu.errors import InputError
from psgpu.schema import plain

# Each of the options on the left has no effect without one of those on the right.
_NEEDS = {
    ("compile_backend", "compile_mode"): ("compile",),
    ("dump_interval", "dump_name", "dump_format", "dump_converter"): ("dump_fields", "dump_param", "trainer_desc"),
    ("quantiles",): ("bucketize",),
    ("init_parts",): ("init_from",),
    ("table_dir",): ("cache_memory",),
    ("cache_memory",): ("table_dir",),
    ("tables", "token_file", "tls_ca"): ("servers",),
    ("settle_seconds", "checkpoint_interval", "metrics_window", "end_of_day_at"): ("watch",),
    ("publish_interval", "base_every", "keep_bases"): ("watch",),
    ("publish_every", "publish_precision", "publish_interval", "keep_bases"): ("publish",),
    ("base_every",): ("publish_interval", "publish_every"),
    ("publish",): ("publish_every", "end_of_day", "publish_interval", "end_of_day_at"),
    ("early_stop",): ("eval", "eval_fraction"),
    ("early_stop_metric",): ("early_stop",),
    ("tls_cert", "tls_key"): ("tls_ca",),
    ("dump_converter",): ("allow_pipe_command",),
}
# The option on the left goes with none of those on the right, for the reason given.
_EXCLUDES = {
    "servers": (("shards", "server_threads", "table_dir"), "that is for servers that the job starts itself"),
    "ins_id": (("parse_ins_id", "parse_logkey"), "both give the instance id"),
    "fleet_desc": (
        ("embedding_dim", "sparse_optimizer", "sparse_lr", "sparse_l1", "slot_dim"),
        "the descriptor sets that",
    ),
    "eval": (("eval_fraction",), "both give the data to evaluate on"),
    "slot_dim": (("table_slots",), "both send slots to tables"),
    "resume": (("overwrite",), "one continues a job and the other replaces it"),
    "checkpoint": (("checkpoint_every", "keep_checkpoints", "resume", "early_stop"), "that needs checkpoints"),
    "cache": (("cache_dir", "parsed_memory"), "that needs the cache"),
    "early_stop": (("end_of_day", "publish"), "the last epoch may be given up"),
}
_NOT_WITH_WATCH = {
    ("epochs", "cache_dir", "parsed_memory"): "each file is trained once",
    ("eval", "eval_fraction", "early_stop", "group"): "it has no epochs to evaluate, and reports rolling metrics",
    ("end_of_day",): "its training has no end. Give --end-of-day-at",
    ("checkpoint",): "only a checkpoint knows which files have been trained",
    ("dump_fields", "dump_param", "profile"): "that would grow without end",
}


@dataclass(frozen=True, kw_only=True)
class JobOptions(
    GivenOptions,
    sections.Output,
    sections.Files,
    sections.Data,
    sections.Features,
    sections.Targets,
    sections.Evaluation,
    sections.Table,
    LifeCycle,
    sections.Network,
    sections.Run,
    sections.Step,
    sections.Checkpoints,
    Watching,
    sections.Workers,
    sections.Readers,
    sections.Caches,
    sections.Servers,
    sections.Service,
    sections.Dump,
):
    """The options that every job has, whether it trains or predicts."""

    @property
    def compiles_cuda_graphs(self) -> bool:
        """Whether torch.compile would make CUDA graphs of its own on a GPU."""
        return self.compile_backend == "cudagraphs" or self.compile_mode in ("reduce-overhead", "max-autotune")

    def check(self) -> None:
        if self.watch:
            self._check_watching()
        self._check_pairs()
        check_characters(self.delimiter, self.quote, self.escape)
        for name, count in Counter(map(plain, self.columns)).items():
            if count > 1:
                raise InputError(f'--columns names "{name}" {count} times')
        for name in ("hidden", "dropout", "batch_norm"):
            if getattr(self, name) is not None and name in self.model_arg:
                raise InputError(f"{flag(name)} and --model-arg {name}=... are the same setting; give one of them")
        if self.compile_backend not in (None, "inductor") and self.compile_mode != "default":
            raise InputError(
                f"--compile-backend {self.compile_backend} has no mode {self.compile_mode}; only inductor has"
            )
        if self.cuda_graph and self.compiles_cuda_graphs:
            raise InputError(
                "--cuda-graph does not go with torch.compile's own CUDA graphs (cudagraphs, reduce-overhead, "
                "max-autotune). Use inductor with --compile-mode default or max-autotune-no-cudagraphs."
            )
        if self.early_stop_metric == "gauc" and not self.group:
            raise InputError("--early-stop-metric gauc needs --group")
        for name in ("parsed_memory", "resident_memory", "cache_memory"):
            size_bytes(name, getattr(self, name))
        for name in ("cache_dir", "table_dir"):
            if "://" in (getattr(self, name) or ""):
                raise InputError(f"{flag(name)} {getattr(self, name)}: it must be a local directory")
        if self.dump_name and "/" in self.dump_name:
            raise InputError(f'--dump-name is "{self.dump_name}"; it must not contain a slash')
        if self.dump_format == "parquet" and (self.dump_param or self.dump_converter):
            raise InputError(
                "--dump-format parquet takes neither --dump-param nor --dump-converter, which are for text"
            )
        if self.init_parts and "optimizer" in self.init_parts and "dense" not in self.init_parts:
            raise InputError("--init-parts: the optimizer's state is of no use without dense")

    def _check_watching(self) -> None:
        changed = self.changed_names()
        for names, reason in _NOT_WITH_WATCH.items():
            if refused := [name for name in names if name in changed]:
                raise InputError(f"--watch does not go with {self._flag_as_given(refused[0])}: {reason}")
        if self.publish and changed.isdisjoint({"publish_interval", "publish_every", "end_of_day_at"}):
            raise InputError("--publish has no effect without --publish-interval, --publish-every or --end-of-day-at")
        day_offset(self.end_of_day_at)

    def _flag_as_given(self, name: str) -> str:
        return flag(f"no_{name}" if getattr(self, name) is False else name)

    def _check_pairs(self) -> None:
        changed = self.changed_names()  # a default is never in the way, and job.toml spells them all out
        for names, needed in _NEEDS.items():
            for name in names:
                if name in changed and changed.isdisjoint(needed):
                    raise InputError(f"{flag(name)} has no effect without {' or '.join(map(flag, needed[:2]))}")
        for name, (others, reason) in _EXCLUDES.items():
            for other in others:
                if name in changed and other in changed:
                    raise InputError(f"{self._flag_as_given(name)} does not go with {flag(other)}: {reason}")


@dataclass(frozen=True, kw_only=True)
class JobConfig(sections.Job, JobOptions):
    """Everything that `psgpu-train` takes, as keyword arguments: `--batch-size` is `batch_size`.

    `train` and `eval` also take data frames and Arrow tables, and `model` a class. Without `output`, the job writes
    to a temporary directory. `psgpu.train` turns these into paths and names before it looks at anything else.
    """

    output: str | None = optional(sections.Output, "output")  # type: ignore[assignment]

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """A command has nothing to return its result in, so it needs the directory."""
        if "train" in values and "output" not in values:
            raise InputError("--output is required")
        return super().from_values(values)

    @property
    def has_frames(self) -> bool:
        return any(isinstance(source, Frame) for source in (*self.train, *self.eval))

    def _converted(self, value: Any, field: Field) -> Any:
        if field.name == "model" and callable(value):  # `train` says what is wrong with one that is no model's class
            return value
        if field.name not in ("train", "eval"):
            return converted(value, field)
        is_several = isinstance(value, Iterable) and not isinstance(value, str) and not is_frame(value)
        sources = value if is_several else [value]
        return tuple(_path_or_frame(source, field) for source in sources)

    def check(self) -> None:
        if not self.train:
            raise InputError("--train needs at least one path")
        if self.group and not (self.eval or self.eval_fraction or self.watch):  # a prediction takes it without
            raise InputError("--group has no effect without --eval or --eval-fraction")
        for name in ("resume", "watch"):
            if getattr(self, name) and self.output is None:
                raise InputError(f"{name}=True needs output=, as a temporary directory does not outlast the program")
        if self.has_frames and self.watch:
            raise InputError("watch=True follows directories, and takes no data frame")
        if self.has_frames and self.cache_dir:
            raise InputError("cache_dir= knows data by its files, and takes no data frame. Save that as Parquet.")
        super().check()


def _path_or_frame(source: Any, field: Field) -> Any:
    if is_frame(source):
        return Frame(source)
    if isinstance(source, Collection) and not isinstance(source, str):  # such as a row, too long to be quoted
        raise InputError(
            f"{flag(field.name)} takes paths, and in Python data frames and Arrow tables. "
            f"It has an item of type {type(source).__name__}."
        )
    (path,) = converted([source], field)
    return path

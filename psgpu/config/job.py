"""The options of a training job and of a prediction job."""

from dataclasses import dataclass, fields

from psgpu.config import sections as s
from psgpu.config.options import Options, flag, option
from psgpu.errors import InputError

# An option that has no effect without one of some others.
_NEEDS = {
    ("compile_backend", "compile_mode"): ("compile",),
    ("dump_interval", "dump_name", "dump_format", "dump_converter"): ("dump_fields", "dump_param", "trainer_desc"),
    ("init_parts",): ("init_from",),
    ("tables", "token_file", "tls_ca"): ("servers",),
    ("publish_every",): ("publish",),
    ("publish",): ("publish_every", "end_of_day"),
    ("early_stop",): ("eval",),
    ("tls_cert", "tls_key"): ("tls_ca",),
    ("dump_converter",): ("allow_pipe_command",),
}
_EXCLUDES = {
    "servers": (("shards", "server_threads"), "that is for servers that the job starts itself"),
    "ins_id": (("parse_ins_id", "parse_logkey"), "both give the instance id"),
    "fleet_desc": (("embedding_dim", "sparse_optimizer", "sparse_lr"), "the descriptor sets that"),
    "resume": (("overwrite",), "one continues a job and the other replaces it"),
    "checkpoint": (("checkpoint_every", "keep_checkpoints", "resume", "early_stop"), "that needs checkpoints"),
    "early_stop": (("end_of_day", "publish"), "the last epoch may be given up"),
}


@dataclass(frozen=True, kw_only=True)
class JobConfig(
    s.Job,
    s.Output,
    s.Files,
    s.Data,
    s.Table,
    s.Network,
    s.Run,
    s.Step,
    s.Checkpoints,
    s.Workers,
    s.Readers,
    s.Servers,
    s.Service,
    s.Dump,
):
    """Everything that `psgpu-train` takes, as keyword arguments: `--batch-size` is `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train:
            raise InputError("--train needs at least one path")
        self._check_pairs()
        for name in ("hidden", "dropout", "batch_norm"):
            if getattr(self, name) is not None and name in self.model_arg:
                raise InputError(f"{flag(name)} and --model-arg {name}=... are the same setting; give one of them")
        if self.compile_backend not in (None, "inductor") and self.compile_mode != "default":
            raise InputError(
                f"--compile-backend {self.compile_backend} has no mode {self.compile_mode}; only inductor has"
            )
        if self.dump_name and "/" in self.dump_name:
            raise InputError(f'--dump-name is "{self.dump_name}"; it must not contain a slash')
        if self.dump_format == "parquet" and (self.dump_param or self.dump_converter):
            raise InputError(
                "--dump-format parquet takes neither --dump-param nor --dump-converter, which are for text"
            )
        if self.init_parts and "optimizer" in self.init_parts and "dense" not in self.init_parts:
            raise InputError("--init-parts: the optimizer's state is of no use without dense")

    def _check_pairs(self) -> None:
        given = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        for names, needed in _NEEDS.items():
            for name in names:
                if name in given and given.isdisjoint(needed):
                    raise InputError(f"{flag(name)} has no effect without {' or '.join(map(flag, needed[:2]))}")
        for name, (others, reason) in _EXCLUDES.items():
            for other in others:
                if name in given and other in given:
                    own = flag(name if getattr(self, name) else f"no_{name}")
                    raise InputError(f"{own} does not go with {flag(other)}: {reason}")


@dataclass(frozen=True, kw_only=True)
class _Predict(Options):
    section = "predict"
    checkpoint: str = option(metavar="DIR", help="a checkpoint, or the output directory of a training job")
    data: tuple[str, ...] = option(metavar="PATH", help="files, directories, globs or URIs, with or without labels")
    model: str | None = option(None, metavar="NAME", help="where the model's class is now, if it has moved")
    batch_size: int | None = option(None, minimum=1, maximum=2**24, help="samples in a step (default: as in training)")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(_Predict, s.Output, s.Files, s.Workers, s.Readers, s.Servers, s.Dump):
    """Everything that `psgpu-predict` takes."""

    def as_job(self) -> JobConfig:
        """The job that evaluates the data, and does nothing else."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"train": values.pop("data"), "init_from": self.checkpoint, "checkpoint": False}
        return JobConfig(**values, init_parts=("tables", "dense"))

"""What a job takes from elsewhere: a trainer description, and the checkpoint that it resumes or starts from."""

from dataclasses import dataclass, fields, replace
from typing import Any

from psgpu.checkpoint.manifest import OPTIMIZER, ROOT_SCOPE, Checkpoint, complete_numbers, open_checkpoint
from psgpu.checkpoint.model_record import stored_options
from psgpu.config.job import JobConfig
from psgpu.config.paddle.descriptor import (
    Descriptor,
    check_layouts,
    parse_descriptor,
    plain_descriptor,
    read_descriptor,
)
from psgpu.config.paddle.trainer_desc import read_trainer_desc
from psgpu.errors import InputError
from psgpu.system.storage import locate

_SCHEMA = (
    "label",
    "dense",
    "sparse",
    "bucketize",
    "dense_transform",
    "list_separator",
    "table_slots",
    "use_cvm",
    "data_norm",
)
_MODEL = ("hidden", "dropout", "batch_norm", "model_arg", "stat_vars")
_TABLE = ("embedding_dim", "sparse_optimizer", "sparse_lr")


@dataclass(frozen=True)
class Origin:
    config: JobConfig  # with the options that it inherits
    descriptor: Descriptor
    checkpoint: Checkpoint | None
    parts: tuple[str, ...]  # to take from that; with "progress", the job resumes
    optional_dumps: tuple[str, ...]
    warning: str | None

    @property
    def earlier(self) -> dict[str, Any]:
        """The options of the job that wrote the checkpoint."""
        return _options(self.checkpoint)


def find_origin(config: JobConfig, predicting: bool) -> Origin:
    given, inline, warning = config, "", None
    if config.trainer_desc:
        trainer = read_trainer_desc(config.trainer_desc, config.allow_pipe_command)
        config, inline = filled(config, trainer.options), trainer.fleet_desc
        warning = f"{config.trainer_desc}: psgpu does not use: {'; '.join(trainer.unused)}" if trainer.unused else None
    optional = tuple(
        name
        for name in (*config.dump_fields, *config.dump_param)
        if name not in (*given.dump_fields, *given.dump_param)
    )
    checkpoint, parts = _checkpoint(config, predicting)
    earlier = _options(checkpoint)

    if config.fleet_desc or inline:
        descriptor = (
            read_descriptor(config.fleet_desc)
            if config.fleet_desc
            else parse_descriptor(inline, f"{config.trainer_desc}: fleet_desc")
        )
    elif checkpoint and all(getattr(config, name) is None for name in _TABLE):
        config = filled(config, {name: earlier.get(name) for name in _TABLE})
        descriptor = replace(checkpoint.descriptor(), warning=None)
    else:
        config = filled(config, {name: earlier.get(name) for name in _TABLE})
        dim = 8 if config.embedding_dim is None else config.embedding_dim
        descriptor = plain_descriptor(dim, config.sparse_optimizer or "adagrad", config.sparse_lr)
    if checkpoint and "tables" in parts:
        check_layouts(checkpoint.descriptor(), descriptor, str(checkpoint.directory), config.fleet_desc or "this job")

    if checkpoint and checkpoint.manifest.model and "dense" in parts:
        schema = checkpoint.manifest.model.schema
        names = [*_SCHEMA, "model", *(_MODEL if predicting or config.model in (None, earlier["model"]) else ())]
        names += ["batch_size", "precision"] if predicting else ["show", "weight"]
        names += ["batch_size", "pass_size"] * ("progress" in parts)
        raw = tuple(name for name, mode in zip(schema.sparse, schema.key_modes, strict=True) if mode == "raw")
        config = filled(config, {name: earlier[name] for name in names} | {"raw_keys": None if config.sparse else raw})
    return Origin(config, descriptor, checkpoint, parts, optional, warning)


def filled(config: JobConfig, values: dict[str, Any]) -> JobConfig:
    """With those of the values whose options still have their defaults."""
    unset = {field.name for field in fields(config) if getattr(config, field.name) in (field.default, {})}
    return replace(config, **{name: value for name, value in values.items() if name in unset and value is not None})


def _options(checkpoint: Checkpoint | None) -> dict[str, Any]:
    return stored_options(checkpoint.manifest.model) if checkpoint and checkpoint.manifest.model else {}


def _checkpoint(config: JobConfig, predicting: bool) -> tuple[Checkpoint | None, tuple[str, ...]]:
    own = locate(config.output) / "checkpoint"
    if config.resume and complete_numbers(own):
        checkpoint = open_checkpoint(own).require("checkpoint")
        if not checkpoint.manifest.progress:
            raise InputError(f"{checkpoint.directory} is not a job's own, and cannot be resumed. Use --init-from.")
        return checkpoint, ("tables", "dense", "optimizer", "progress")
    if not config.init_from:
        return None, ()
    checkpoint = open_checkpoint(config.init_from).require("checkpoint", "base" if predicting else "checkpoint")
    held = (
        "tables",
        *(part for part, name in (("dense", ROOT_SCOPE), ("optimizer", OPTIMIZER)) if checkpoint.has(name)),
    )
    for part in config.init_parts or ():
        if part not in held:
            raise InputError(f"{checkpoint.directory} has no {part} part, only {', '.join(held)}")
    return checkpoint, config.init_parts or held

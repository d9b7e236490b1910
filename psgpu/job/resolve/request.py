"""What a job is asked to do, gathered from everywhere that can ask.

An option that was given wins. After it come the trainer description, the checkpoint that the job comes from, and the
option's default. Nothing here looks at the data or at the machine.
"""

from dataclasses import dataclass, replace
from typing import Any

from psgpu.analysis.importance_file import IMPORTANCE, is_importance_file
from psgpu.checkpoint.manifest import DESCRIPTOR, OPTIMIZER, ROOT_SCOPE, Checkpoint, complete_numbers, open_checkpoint
from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.config.job import JobConfig, JobOptions
from psgpu.config.options import Inherit
from psgpu.config.paddle.descriptor import (
    Descriptor,
    check_layouts,
    parse_descriptor,
    plain_descriptor,
    read_descriptor,
)
from psgpu.config.paddle.thresholds import with_thresholds
from psgpu.config.paddle.trainer_desc import TrainerDesc, read_trainer_desc
from psgpu.config.predict_options import ImportanceOptions, PredictConfig
from psgpu.config.python_values import PickledClass
from psgpu.dump.output_directory import DUMP_VALUES, JOB_ID, JOB_OPTIONS, PHASES
from psgpu.errors import InputError
from psgpu.job.output_names import RESULTS
from psgpu.schema import Schema
from psgpu.system.shared_storage import catch_up
from psgpu.system.storage import locate
from psgpu.worker.job_plan import Part, StartingPoint
from psgpu.worker.job_state import Phase

_DEFAULT_EMBEDDING_DIM = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    options: JobOptions  # those that are still None depend on the data or on the machine
    paths: dict[Phase, tuple[str, ...]]  # in the order of an epoch
    descriptor: Descriptor
    start: StartingPoint
    dry_run: bool = False
    importance: ImportanceOptions | None = None  # if a prediction is to measure it
    fleet_desc: str | None = None  # the paths of these files, if they were given
    trainer_desc: str | None = None
    optional_dumps: tuple[str, ...] = ()  # the names that only the trainer description asks for
    trainer_warning: str | None = None
    model_class: type | PickledClass | None = None  # if it was given in place of a name

    @property
    def trains(self) -> bool:
        return Phase.TRAIN in self.paths

    @property
    def earlier_options(self) -> dict[str, Any]:
        """Those of the job that wrote the checkpoint, if there is one with a model."""
        return _earlier_options(self.start)

    @property
    def earlier_schema(self) -> Schema | None:
        """That of the same job."""
        record = self.start.checkpoint.manifest.model if self.start.checkpoint else None
        return stored_schema(record) if record else None

    @property
    def settings_files(self) -> list[str]:
        """The files that it reads apart from the data and the checkpoint."""
        paths = [self.fleet_desc, self.options.data_feed, self.trainer_desc, model_file(self.options.model or "")]
        return [path for path in paths if path]

    @property
    def output_names(self) -> set[str]:
        """The entries of the output directory that are the job's."""
        names = {*RESULTS, JOB_ID, JOB_OPTIONS}
        if not self.fleet_desc:  # the job then writes the descriptor that it has made
            names.add(DESCRIPTOR)
        if self.importance or is_importance_file(locate(self.options.output) / IMPORTANCE):
            names.add(IMPORTANCE)
        return names

    @property
    def not_data(self) -> set[str]:
        """Real paths of the job's settings and of what it writes, which a directory of data may hold too."""
        options = self.options
        paths = [locate(options.output) / name for name in self.output_names]
        paths += [locate(options.output) / DUMP_VALUES / phase for phase in PHASES]
        paths += map(locate, self.settings_files)
        if options.watch:  # it would come upon its own files there
            paths += map(locate, filter(None, [options.publish, options.tensorboard, options.table_dir]))
        return {path.real() for path in paths}


def model_file(model: str) -> str | None:
    """Return the FILE.py of `--model FILE.py:Class`."""
    source = model.rpartition(":")[0]
    return source if source.endswith(".py") else None


def training_request(config: JobConfig) -> Request:
    trainer = TrainerDesc()
    if config.trainer_desc:
        trainer = read_trainer_desc(config.trainer_desc, config.allow_pipe_command)
    options = config.with_fallbacks(trainer.options)
    start = _training_start(options)
    if options.watch and start.resumes:  # a stray file must not pass for data of another format
        options = options.with_fallbacks({"format": _earlier_options(start).get("format")})

    if config.fleet_desc:
        descriptor = read_descriptor(config.fleet_desc)
    elif trainer.fleet_desc:
        descriptor = parse_descriptor(trainer.fleet_desc, f"{config.trainer_desc}: fleet_desc")
    else:
        shaping_names = set(options.names_inherited(Inherit.WITHOUT_DESCRIPTOR)).difference(options.thresholds())
        changes_table = not options.changed_names().isdisjoint(shaping_names)
        options = options.inheriting(_earlier_options(start), Inherit.WITHOUT_DESCRIPTOR)
        if start.checkpoint and not changes_table:
            descriptor = _stored_descriptor(start.checkpoint)
        else:
            descriptor = _descriptor_from_options(options)
    descriptor = with_thresholds(descriptor, options)
    if checkpoint := start.source_of("tables"):
        check_layouts(checkpoint.descriptor(), descriptor, str(checkpoint.directory), config.fleet_desc or "this job")

    occasions = Inherit.FOR_TRAINING
    if start.resumes:
        occasions |= Inherit.ON_RESUME
    if options.model is None or options.model == _earlier_options(start).get("model"):
        occasions |= Inherit.WITH_SAME_MODEL

    paths = {Phase.TRAIN: config.train}
    if config.eval or config.eval_fraction:
        paths[Phase.EVAL] = config.eval or config.train
    given_dumps = (*config.dump_fields, *config.dump_param)
    return Request(
        options=_inherit_with_dense_weights(options, start, occasions),
        paths=paths,
        descriptor=descriptor,
        start=start,
        dry_run=config.dry_run,
        fleet_desc=config.fleet_desc,
        trainer_desc=config.trainer_desc,
        optional_dumps=tuple(name for name in (*options.dump_fields, *options.dump_param) if name not in given_dumps),
        trainer_warning=trainer.warning,
    )


def prediction_request(config: PredictConfig) -> Request:
    options = config.job_options()
    checkpoint = _open_given(config.checkpoint).require("checkpoint", "base")
    start = _start_from(checkpoint, ("tables", "dense"))
    occasions = Inherit.FOR_PREDICTION | Inherit.WITH_SAME_MODEL  # --model only says where the class has moved
    return Request(
        options=_inherit_with_dense_weights(options, start, occasions),
        paths={Phase.PREDICT: config.data},
        descriptor=_stored_descriptor(checkpoint),
        start=start,
        importance=config if config.importance else None,
    )


def _training_start(options: JobOptions) -> StartingPoint:
    own = locate(options.output) / "checkpoint"
    if options.resume:
        catch_up(own)  # an earlier attempt may have looked for it before another machine made it
    if options.resume and complete_numbers(own):
        checkpoint = open_checkpoint(own).require("checkpoint")
        if not checkpoint.manifest.progress:
            raise InputError(f"{checkpoint.directory} is not a job's own, and cannot be resumed. Use --init-from.")
        if options.watch != bool(checkpoint.manifest.progress.ledger):
            had = "no --watch" if options.watch else "--watch"
            raise InputError(f"--resume: the job in {checkpoint.directory} has {had}. --init-from starts a new job.")
        return StartingPoint(checkpoint=checkpoint, parts=("tables", "dense", "optimizer"), resumes=True)
    if options.init_from:
        return _start_from(_open_given(options.init_from).require("checkpoint"), options.init_parts or ())
    return StartingPoint()


def _open_given(path: str) -> Checkpoint:
    """Another machine may have written it a moment ago."""
    catch_up(locate(path) / "checkpoint")
    checkpoint = open_checkpoint(path)
    warn_of_unfinished_pass(checkpoint)
    return checkpoint


def _start_from(checkpoint: Checkpoint, wanted: tuple[Part, ...]) -> StartingPoint:
    """If no parts are `wanted`, the job takes all that the checkpoint has."""
    held: list[Part] = ["tables"]
    if checkpoint.has(ROOT_SCOPE):
        held.append("dense")
    if checkpoint.has(OPTIMIZER):
        held.append("optimizer")
    for part in wanted:
        if part not in held:
            raise InputError(f"{checkpoint.directory} has no {part} part, only {', '.join(held)}")
    return StartingPoint(checkpoint=checkpoint, parts=wanted or tuple(held))


def _earlier_options(start: StartingPoint) -> dict[str, Any]:
    if start.checkpoint and start.checkpoint.manifest.model:
        return stored_options(start.checkpoint.manifest.model)
    return {}


def _stored_descriptor(checkpoint: Checkpoint) -> Descriptor:
    return replace(checkpoint.descriptor(), warning=None)  # the job that wrote it has given the warning


def _descriptor_from_options(options: JobOptions) -> Descriptor:
    dim = _DEFAULT_EMBEDDING_DIM if options.embedding_dim is None else options.embedding_dim
    rule = options.sparse_optimizer or "adagrad"
    return plain_descriptor(dim, rule, options.sparse_lr, l1=options.sparse_l1, other_dims=options.slot_dim.values())


def _inherit_with_dense_weights(options: JobOptions, start: StartingPoint, occasions: Inherit) -> JobOptions:
    """Dense weights fit only the features and the model that they were trained with, so those come along."""
    checkpoint = start.source_of("dense")
    record = checkpoint.manifest.model if checkpoint else None
    if record is None:
        return options
    if not options.sparse:  # with the inherited features comes the way in which each gets its keys
        options = options.with_fallbacks({"raw_keys": stored_schema(record).with_mode("raw")})
    return options.inheriting(stored_options(record), Inherit.WITH_DENSE | occasions)

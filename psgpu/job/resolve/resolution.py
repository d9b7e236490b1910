"""From a request, a placement and the data to a job's plan. Every default that was still open is decided here."""

import math
import os
import time
from dataclasses import asdict, fields
from typing import Any, Literal

from psgpu.config.job import JobOptions
from psgpu.config.model_settings import ModelSettings
from psgpu.config.options import is_path, size_bytes
from psgpu.config.watching import day_offset
from psgpu.data.detect.file_format import default_pass_size
from psgpu.data.detect.later_files import LaterFiles
from psgpu.data.formats.parser import read_slots
from psgpu.errors import InputError, warn
from psgpu.job.resolve.continuity import check_fits_checkpoint, describe_files
from psgpu.job.resolve.data_source import DataSource
from psgpu.job.resolve.placement import Placement
from psgpu.job.resolve.request import Request, model_file
from psgpu.system.storage import locate
from psgpu.worker.job_plan import CachePlan, DataPlan, DumpPlan, JobPlan, Selection, StepPlan, Topology, WatchPlan
from psgpu.worker.job_state import JobState, Phase
from psgpu.worker.ledger import Ledger
from psgpu.worker.schedule import CHECKPOINT_SECONDS, Schedule

_DEFAULT_BATCH_SIZE = 512


def resolve(request: Request, placement: Placement, source: DataSource, *, workers: int, readers: int) -> JobPlan:
    """`workers` counts those of all launchers, and `readers` is the most that any of them has."""
    options = source.options
    data = _data_plan(source, workers)
    _check_step(options, placement, data.batch_size, workers)
    schedule = _schedule(options, data)
    resolved = _resolved_options(request, placement, source, data)
    plan = JobPlan(
        descriptor=request.descriptor,
        data=data,
        watch=_watch_plan(request, source) if options.watch else None,
        cache=_cache_plan(options, data),
        model=ModelSettings.from_options(resolved, request.model_class),
        step=step_plan(options, placement.micro_batches),
        schedule=schedule,
        dump=_dump_plan(request),
        topology=Topology(
            workers=workers,
            stages=placement.stages,
            readers=readers,
            device=placement.device,
            kernels=placement.kernels,
            gpu_share=placement.gpu_share,
        ),
        start=request.start,
        state=_first_state(request, schedule, data),
        output=locate(options.output).absolute(),
        seed=options.seed,
        timeout=options.timeout,
        prefetch=_prefetch(request, workers),
        profile=options.profile,
        uses_running_servers=bool(options.servers),
        options=resolved,
    )
    check_fits_checkpoint(plan)
    return plan


def step_plan(options: JobOptions, micro_batches: int) -> StepPlan:
    return StepPlan(
        optimizer=options.dense_optimizer,
        rate=options.dense_lr,
        rate_decay=options.dense_lr_decay,
        weight_decay=options.weight_decay,
        grad_clip=options.grad_clip or 0,
        sparse_l2=options.sparse_l2,
        negative_rate=options.negative_rate,
        micro_batches=micro_batches,
        pipeline_schedule=options.pipeline_schedule or "1f1b",
        compile=options.compile,
        compile_backend=options.compile_backend or "inductor",
        compile_mode=options.compile_mode,
        cuda_graph=options.cuda_graph,
        comm_hook=options.comm_hook,
    )


def _data_plan(source: DataSource, workers: int) -> DataPlan:
    options = source.options
    if options.batch_size:
        batch_size = options.batch_size
    elif source.feed:
        batch_size = source.feed.batch_size * workers
    else:
        batch_size = _DEFAULT_BATCH_SIZE
    pass_size = options.pass_size or default_pass_size(source.keys_per_sample, batch_size)
    return DataPlan(
        format=source.format,
        columns=source.columns,
        eval_columns=source.eval_columns,
        files=source.files,
        selections=_selections(options),
        batch_size=batch_size,
        pass_size=math.ceil(pass_size / batch_size) * batch_size,
        shuffle=options.shuffle,
        max_bad_lines=options.max_bad_lines,
        feed_text=source.feed.text if source.feed else "",
    )


def _watch_plan(request: Request, source: DataSource) -> WatchPlan:
    options = source.options
    header_names = (source.columns.schema.label, *read_slots(source.columns)) if source.format.tabular else ()
    return WatchPlan(
        paths=tuple(map(_absolute, request.paths[Phase.TRAIN])),
        not_data=frozenset(request.not_data),
        later_files=LaterFiles(
            options=options,
            format_name=source.format.name,
            header_names=header_names,
            command=source.feed.command if source.feed else None,
        ),
        settle_seconds=options.settle_seconds,
        day_offset=day_offset(options.end_of_day_at),
        publish_seconds=options.publish_interval,
        base_every=options.base_every,
        kept_bases=options.keep_bases or 0,
        metrics_window=options.metrics_window,
    )


def _selections(options: JobOptions) -> dict[Phase, Selection]:
    fraction = options.eval_fraction or 0
    selections = {}
    if fraction:
        selections[Phase.TRAIN] = Selection(eval_fraction=fraction)
        selections[Phase.EVAL] = Selection(eval_fraction=fraction, takes_held_out=True)
    if options.negative_rate < 1:
        selections[Phase.TRAIN] = Selection(
            eval_fraction=fraction, negative_rate=options.negative_rate, seed=options.seed
        )
    return selections


def _cache_plan(options: JobOptions, data: DataPlan) -> CachePlan:
    if options.parsed_memory and options.epochs == 1:
        warn("--parsed-memory has no effect with one epoch")
    is_piped = any(file.command for files in data.files.values() for file in files)
    if is_piped and (options.cache_dir or options.parsed_memory):
        warn("data that passes through a pipe_command is not cached, as the command may give other lines each time")
    resident_bytes = size_bytes("resident_memory", options.resident_memory)
    if resident_bytes is None and options.epochs == 1:
        resident_bytes = 0  # most keys that the next pass lacks never come again, and their rows would only pile up
    return CachePlan(
        keeps_parsed=options.cache,
        directory=_absolute(options.cache_dir) if options.cache_dir else "",
        parsed_bytes=size_bytes("parsed_memory", options.parsed_memory),
        resident_bytes=resident_bytes,
    )


def _check_step(options: JobOptions, placement: Placement, batch_size: int, workers: int) -> None:
    if placement.micro_batches > batch_size:
        raise InputError(
            f"--accumulate-steps {placement.micro_batches} is more than the {batch_size} samples of a batch"
        )
    if workers == 1 and options.comm_hook != "allreduce":
        warn(f"--comm-hook {options.comm_hook} has no effect with one worker")


def _schedule(options: JobOptions, data: DataPlan) -> Schedule:
    return Schedule(
        phases=tuple(data.files),
        epochs=options.epochs,
        checkpoints=options.checkpoint,
        checkpoint_every=options.checkpoint_every or 0,
        checkpoint_seconds=options.checkpoint_interval if options.watch else CHECKPOINT_SECONDS,
        keep_checkpoints=options.keep_checkpoints,
        patience=options.early_stop or 0,
        stop_metric=options.early_stop_metric,
        admit_after=options.admit_after or 0,
        max_keys=options.max_keys or 0,
        end_of_day=options.end_of_day,
        publish_to=_absolute(options.publish) if options.publish else "",
        publish_every=options.publish_every or 0,
        publish_precision=options.publish_precision,
    )


def _dump_plan(request: Request) -> DumpPlan:
    options = request.options
    return DumpPlan(
        fields=options.dump_fields,
        parameters=options.dump_param,
        optional=request.optional_dumps,
        optional_source=_absolute(request.trainer_desc) if request.trainer_desc else "",
        file_count=options.dump_file_num,
        interval=options.dump_interval,
        sampling=options.dump_sampling,
        name=options.dump_name or "",
        format=options.dump_format,
        decimals=options.dump_decimals,
        converter=options.dump_converter or "",
        stores_values=not options.dump_converter if options.dump_values is None else options.dump_values,
    )


def _first_state(request: Request, schedule: Schedule, data: DataPlan) -> JobState:
    resumed = request.start.resumed
    if resumed and resumed.manifest.progress:
        return JobState.from_record(resumed.manifest.progress)
    if request.options.watch:
        state = JobState(place=schedule.first, ledger=Ledger(day_began=time.time()))
    else:
        state = JobState(place=schedule.first, data=describe_files(data.files))
    origin = request.start.checkpoint
    if origin and origin.manifest.progress:
        state.earlier_passes = origin.manifest.progress.admission.earlier_passes + origin.manifest.progress.passes
    return state


def _prefetch(request: Request, workers: int) -> Literal["on", "off", "if a CPU is free"]:
    if request.options.prefetch is not None:
        return "on" if request.options.prefetch else "off"
    first_paths = next(iter(request.paths.values()))
    reads_remote_files = any("://" in _absolute(path) for path in first_paths)
    waits_for_network = reads_remote_files or request.options.servers or workers > 1
    return "on" if waits_for_network else "if a CPU is free"


def _model_name(request: Request) -> str:
    name = request.options.model
    if name is None:
        has_embed_w = any(table.embed for table in request.descriptor.tables)
        return "wide_deep" if has_embed_w else "dnn"
    if path := model_file(name):
        return os.path.abspath(path) + name.removeprefix(path)
    return name


def _resolved_options(request: Request, placement: Placement, source: DataSource, data: DataPlan) -> dict[str, Any]:
    """Return options that ask for this very job, from any working directory."""
    values = asdict(source.options)
    for field in fields(source.options):
        value = values[field.name]
        if value and is_path(field):
            values[field.name] = _absolute(value) if isinstance(value, str) else tuple(map(_absolute, value))
    schema = data.columns.schema
    return values | {
        "device": placement.device,
        "kernels": placement.kernels,
        "workers": 0 if placement.in_process else placement.workers,
        "pipeline_stages": placement.stages,
        "accumulate_steps": placement.micro_batches,
        "threads_per_worker": placement.compute_threads or None,
        "readers": placement.readers,
        "shards": placement.shards or None,
        "format": data.format.name,
        "ins_id": data.columns.ins_id,
        "batch_size": data.batch_size,
        "pass_size": data.pass_size,
        "label": ",".join(target.name for target in schema.targets),
        "click_counts": schema.click_counts or source.options.click_counts,
        "show": schema.show,
        "weight": schema.weight,
        "dense": schema.dense,
        "dense_transform": schema.dense_transform,
        "sparse": schema.with_mode("raw", "hashed"),
        "raw_keys": schema.with_mode("raw") if data.format.tabular else None,
        "coerce": schema.coerced if data.format.tabular else None,
        "bucketize": schema.bucketized,
        "model": _model_name(request),
        "overwrite": False,
        "resume": False,
    }


def _absolute(path: str) -> str:
    return str(locate(path).absolute())

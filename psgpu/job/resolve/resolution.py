"""From what the user gave, and the first rows of the data, to a task."""

import codecs
import os
from dataclasses import fields, replace
from typing import Any

from psgpu.checkpoint.manifest import FEED
from psgpu.config.job import JobConfig
from psgpu.config.options import is_path
from psgpu.config.paddle.data_feed import Feed, parse_feed, read_feed
from psgpu.data.columns import choose_columns
from psgpu.data.detect.file_format import choose_format, default_pass_size, first_samples, format_name
from psgpu.data.detect.roles import Names, infer_schema
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, warn
from psgpu.job.placement import check_batch
from psgpu.job.resolve.continuity import check_checkpoint, fingerprints
from psgpu.job.resolve.request import Origin, filled
from psgpu.system.storage import locate
from psgpu.worker.job_plan import JobState, Place, Task

Files = dict[str, list[DataFile]]


def make_task(config: JobConfig, origin: Origin, files: Files, workers: int, readers: int) -> Task:
    """`config` has its layout filled in. Parses the first rows of each phase, so most bad data stops here."""
    config, feed, format, files = _read_format(config, origin, files)
    if "train" not in files:  # data to predict on often has a label column with nothing in it
        label = Names(format.slots).find(config.label)
        format = replace(format, slots=tuple(slot for slot in format.slots if not (slot.empty and slot.name == label)))
    names, descriptor, first_phase = Names(format.slots), origin.descriptor, next(iter(files))
    schema = infer_schema(config, format, descriptor.tables, needs_label=first_phase == "train")
    inherited = origin.earlier.get("ins_id") if "dense" in origin.parts and not config.parse_ins_id else None
    ins_id = names.find(config.ins_id or inherited)
    columns = choose_columns(schema, format.slots, ins_id, config.dump_fields)
    if "label" in config.dump_fields and not columns.labelled:
        raise InputError(f'--dump-fields: the data has no label "{schema.label}"')
    first = {phase: first_samples(format.parser(columns, config.max_bad_lines), files[phase]) for phase in files}[
        first_phase
    ]
    warn(feed.warning if feed else None)

    batch_size = config.batch_size or (feed.batch_size * workers if feed else 512)
    check_batch(config, batch_size, workers)
    features = first.sizes[:, [columns.keys.index(name) for name in schema.sparse]]
    pass_size = config.pass_size or default_pass_size(int(features.sum()) / len(first), batch_size)
    pass_size = -(-pass_size // batch_size) * batch_size
    model = config.model or ("wide_deep" if any(table.embed for table in descriptor.tables) else "dnn")
    source, _, name = model.rpartition(":")
    chosen: dict[str, Any] = {
        name: getattr(schema, name) for name in ("label", "show", "weight", "dense", "dense_transform")
    }
    resolved = replace(
        _with_absolute_paths(config),
        **chosen,
        format=format.name,
        ins_id=ins_id,
        sparse=schema.with_mode("raw", "hashed"),
        raw_keys=schema.with_mode("raw") if format.tabular else None,
        bucketize=schema.bucketized,
        model=f"{os.path.abspath(source)}:{name}" if source.endswith(".py") else model,
        batch_size=batch_size,
        pass_size=pass_size,
        overwrite=False,
    )
    state = JobState(Place(first_phase, 1, 0), data=fingerprints(files))
    if origin.checkpoint and origin.checkpoint.manifest.progress and "progress" in origin.parts:
        state = JobState.from_record(origin.checkpoint.manifest.progress)
    sizes, inherits = (batch_size, pass_size, workers, readers), (origin.checkpoint, origin.parts)
    task = Task(
        resolved,
        descriptor,
        format,
        columns,
        files,
        *sizes,
        state,
        *inherits,
        feed.text if feed else None,
        origin.optional_dumps,
    )
    check_checkpoint(task)
    return task


def _read_format(config: JobConfig, origin: Origin, files: Files) -> tuple[JobConfig, Feed | None, Format, Files]:
    if config.encoding:
        try:
            codecs.lookup(config.encoding)
        except LookupError:
            raise InputError(f'--encoding: no encoding "{config.encoding}"') from None
        files = _with(files, encoding=config.encoding)
    earlier, first = origin.earlier, next(iter(files))
    prefixes = {name: earlier.get(name) for name in ("parse_ins_id", "parse_content", "parse_logkey")}
    name = format_name(
        config, files[first], earlier.get("format"), filled(config, {} if config.ins_id else prefixes).parse_ins_id
    )
    feed = read_feed(config.data_feed, config.allow_pipe_command) if config.data_feed else None
    if (
        origin.checkpoint
        and name == earlier.get("format")
        and not (feed or (config.ins_id and prefixes["parse_ins_id"]))
    ):
        config = filled(config, prefixes)
    if origin.checkpoint and name == "multislot" and not feed and origin.checkpoint.has(FEED):
        feed = parse_feed(
            origin.checkpoint.read(FEED).decode(), str(origin.checkpoint.directory / FEED), config.allow_pipe_command
        )
    if feed and feed.command:
        files = _with(files, command=feed.command)
    return config, feed, choose_format(name, config, feed, files[first], first == "train"), files


def _with(files: Files, **changes: Any) -> Files:
    return {
        phase: [file if file.container else replace(file, **changes) for file in own] for phase, own in files.items()
    }


def _with_absolute_paths(config: JobConfig) -> JobConfig:
    def absolute(path: str) -> str:
        return str(locate(path).absolute())

    paths = {field.name: getattr(config, field.name) for field in fields(config) if is_path(field)}
    changes: dict[str, Any] = {
        name: absolute(value) if isinstance(value, str) else tuple(map(absolute, value))
        for name, value in paths.items()
        if value
    }
    return replace(config, **changes)

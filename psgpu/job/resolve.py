"""From what the user gave, and the first rows of the data, to a task."""

import os
from dataclasses import fields, replace
from typing import Any

from psgpu.config.descriptor import Descriptor
from psgpu.config.feed import read_feed
from psgpu.config.job import JobConfig
from psgpu.config.options import is_path
from psgpu.data.files import DataFile
from psgpu.data.inspection import choose_format, default_pass_size, first_samples
from psgpu.data.parser import Parser
from psgpu.data.schema import choose_columns, infer_schema
from psgpu.errors import warn
from psgpu.worker.task import Task


def make_task(config: JobConfig, descriptor: Descriptor, files: dict[str, list[DataFile]]) -> Task:
    """`config` has its layout filled in. Parses the first rows of each phase, so most bad data stops here."""
    assert config.workers and config.readers
    feed = read_feed(config.data_feed) if config.data_feed else None
    format = choose_format(config, feed, files["train"])
    schema = infer_schema(config, format.slots, descriptor.tables, format.hashes_any)
    columns = choose_columns(schema, format.slots, config.ins_id, config.dump_fields)
    first = {phase: first_samples(Parser(format, columns), files[phase]) for phase in files}["train"]
    warn(feed.warning if feed else None)

    batch_size = config.batch_size or (feed.batch_size * config.workers if feed else 512)
    features = first.sizes[:, [columns.keys.index(name) for name in schema.sparse]]
    pass_size = config.pass_size or default_pass_size(int(features.sum()) / len(first), batch_size)
    pass_size = -(-pass_size // batch_size) * batch_size

    model = config.model or ("wide_deep" if any(table.embed for table in descriptor.tables) else "dnn")
    source, _, name = model.rpartition(":")
    resolved = replace(
        _with_absolute_paths(config),
        format=format.name,
        label=schema.label,
        show=schema.show,
        dense=schema.dense,
        sparse=schema.sparse,
        model=f"{os.path.abspath(source)}:{name}" if source.endswith(".py") else model,
        hidden=(400, 400, 400)
        if config.hidden is None and not source and "hidden" not in config.model_arg
        else config.hidden,
        batch_size=batch_size,
        pass_size=pass_size,
        overwrite=False,
    )
    return Task(
        resolved,
        descriptor,
        format,
        schema,
        columns,
        files,
        batch_size,
        pass_size,
        config.workers,
        config.readers,
    )


def _with_absolute_paths(config: JobConfig) -> JobConfig:
    paths = {field.name: getattr(config, field.name) for field in fields(config) if is_path(field)}
    absolute: dict[str, Any] = {
        name: os.path.abspath(value) if isinstance(value, str) else tuple(map(os.path.abspath, value))
        for name, value in paths.items()
        if value
    }
    return replace(config, **absolute)

"""A job's options and schema, to and from the record that a manifest holds."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

import msgspec

from psgpu.checkpoint.records import ModelRecord, SchemaRecord
from psgpu.config.job import JobConfig
from psgpu.schema import Schema


def model_record(options: Mapping[str, Any], schema: Schema) -> ModelRecord:
    return ModelRecord(options=dict(options), schema=msgspec.convert(asdict(schema), SchemaRecord))


def stored_options(record: ModelRecord) -> dict[str, Any]:
    """Every option that exists today. One that is newer than the record has its default."""
    options = {}
    for field in fields(JobConfig):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        options[field.name] = record.options.get(field.name, default)
    return options


def stored_schema(record: ModelRecord) -> Schema:
    return msgspec.convert(asdict(record.schema), Schema)

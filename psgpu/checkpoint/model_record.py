"""A job's options and schema, to and from the record that a manifest holds."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from psgpu.checkpoint.records import ModelRecord, SchemaRecord, TableSchemaRecord
from psgpu.config.job import JobOptions
from psgpu.config.options import default_of
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target


def model_record(options: Mapping[str, Any], schema: Schema) -> ModelRecord:
    (target,) = schema.targets  # the record has a field for only one
    tables = tuple(
        TableSchemaRecord(id=table.id, slots=table.slots, width=table.width, embed_w=table.embed_w, embedx=table.embedx)
        for table in schema.tables
    )
    stored = SchemaRecord(
        label=target.name,
        show=schema.show,
        weight=schema.weight,
        dense=schema.dense,
        dense_widths=tuple(feature.width for feature in schema.dense_features),
        sparse=schema.sparse,
        key_modes=tuple(feature.key_mode for feature in schema.features),
        tables=tables,
        bucketized=schema.bucketized,
        dense_transform=schema.dense_transform,
        list_separator=schema.list_separator,
    )
    return ModelRecord(options=dict(options), schema=stored)


def stored_options(record: ModelRecord) -> dict[str, Any]:
    """Return a value for each of today's options. One that is newer than the record has its default."""
    return {field.name: record.options.get(field.name, default_of(field)) for field in fields(JobOptions)}


def stored_schema(record: ModelRecord) -> Schema:
    stored = record.schema
    table_of = {name: table.id for table in stored.tables for name in table.slots}
    features = tuple(
        Feature(name=name, table=table_of[name], key_mode=mode)
        for name, mode in zip(stored.sparse, stored.key_modes, strict=True)
    )
    dense_features = tuple(
        DenseFeature(name=name, width=width) for name, width in zip(stored.dense, stored.dense_widths, strict=True)
    )
    tables = tuple(
        TableSchema(id=table.id, slots=table.slots, width=table.width, embed_w=table.embed_w, embedx=table.embedx)
        for table in stored.tables
    )
    return Schema(
        features=features,
        dense_features=dense_features,
        targets=(Target(name=stored.label),),
        tables=tables,
        show=stored.show,
        weight=stored.weight,
        bucketized=stored.bucketized,
        dense_transform=stored.dense_transform,
        list_separator=stored.list_separator,
    )

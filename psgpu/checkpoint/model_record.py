"""A job's options and schema, to and from the record that a manifest holds."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from psgpu.checkpoint.records import (
    DenseFeatureRecord,
    DetailsRecord,
    FeatureRecord,
    ModelRecord,
    SchemaRecord,
    TableSchemaRecord,
    TargetRecord,
)
from psgpu.config.job import JobOptions
from psgpu.config.options import default_of
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target


def model_record(options: Mapping[str, Any], schema: Schema) -> ModelRecord:
    tables = tuple(
        TableSchemaRecord(id=table.id, slots=table.slots, width=table.width, embed_w=table.embed_w, embedx=table.embedx)
        for table in schema.tables
    )
    stored = SchemaRecord(
        label=schema.label,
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
    return ModelRecord(options=dict(options), schema=stored, details=_details(schema))


def _details(schema: Schema) -> DetailsRecord | None:
    features = tuple(
        FeatureRecord(**{field.name: getattr(feature, field.name) for field in fields(FeatureRecord)})
        for feature in schema.features
        if feature != Feature(name=feature.name, table=feature.table, key_mode=feature.key_mode)
        or feature.key_mode == "quantile"  # it may have no edges
    )
    dense = tuple(
        DenseFeatureRecord(**asdict(feature))
        for feature in schema.dense_features
        if feature != DenseFeature(name=feature.name, width=feature.width)
    )
    has_plain_target = schema.targets == (Target(name=schema.label),) and not (schema.click_counts or schema.positive)
    if has_plain_target and not (features or dense):
        return None
    targets = tuple(TargetRecord(name=target.name, loss=target.loss, weight=target.weight) for target in schema.targets)
    return DetailsRecord(
        features=features, targets=targets, click_counts=schema.click_counts, dense=dense, positive=schema.positive
    )


def stored_options(record: ModelRecord) -> dict[str, Any]:
    """Return a value for each of today's options. One that is newer than the record has its default."""
    return {field.name: record.options.get(field.name, default_of(field)) for field in fields(JobOptions)}


def stored_schema(record: ModelRecord) -> Schema:
    stored = record.schema
    details = record.details or DetailsRecord(features=(), targets=(TargetRecord(name=stored.label),))
    records = {name: FeatureRecord(name=name, table=table.id) for table in stored.tables for name in table.slots}
    records |= {feature.name: feature for feature in details.features}
    features = tuple(
        Feature(key_mode=mode, **asdict(records[name]))
        for name, mode in zip(stored.sparse, stored.key_modes, strict=True)
    )
    detailed = {feature.name: DenseFeature(**asdict(feature)) for feature in details.dense}
    dense_features = tuple(
        detailed.get(name) or DenseFeature(name=name, width=width)
        for name, width in zip(stored.dense, stored.dense_widths, strict=True)
    )
    tables = tuple(
        TableSchema(id=table.id, slots=table.slots, width=table.width, embed_w=table.embed_w, embedx=table.embedx)
        for table in stored.tables
    )
    return Schema(
        features=features,
        dense_features=dense_features,
        targets=tuple(Target(**asdict(target)) for target in details.targets),
        tables=tables,
        show=stored.show,
        weight=stored.weight,
        bucketized=stored.bucketized,
        dense_transform=stored.dense_transform,
        list_separator=stored.list_separator,
        click_counts=details.click_counts,
        positive=details.positive,
    )
